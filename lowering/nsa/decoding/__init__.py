"""The kernels of NSA over a paged cache.

A step is bound by memory at large batch and by latency at small batch. So it takes few launches, and each splits its
keys over as many workgroups as the chip has room for: see `attention.py`.
"""
