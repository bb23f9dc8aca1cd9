"""The kernels of NSA over a paged cache.

A step is bound by memory at large batch and by latency at small batch. So it takes few launches, and each splits its
keys over as many workgroups as the chip has room for: see `attention.py`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from trilith.dialect.definition import Value
from trilith.dialect.nsa.decoding import Append, PagedAttention
from trilith.lowering.host import Host
from trilith.lowering.nsa.decoding.append import append
from trilith.lowering.nsa.decoding.attention import paged_attention

RULES: dict[type, Callable[[Any, Host], Sequence[Value]]] = {Append: append, PagedAttention: paged_attention}
