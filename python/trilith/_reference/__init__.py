"""The ops in plain PyTorch: what CPU tensors run, and what the kernels are judged against.

They take any float type on any device, compute in float32 (float64 for float64), and are differentiable.
"""
