"""Flags by which one launch hands its results to the next while both run. See `passes/tile/join.py`."""

from trilith.dialect import tile
from trilith.dialect.composite import tensor_type
from trilith.dialect.scalars import integer
from trilith.language.arithmetic import Expr, ceil_div
from trilith.language.tiles import full
from trilith.lowering.host import Host, KernelScope, Workgroup, allocate

_AT_ONCE = 512


class Flags:
    """`count` flags, which the kernel `name` lowers. They follow the word that counts the tickets."""

    def __init__(self, host: Host, name: str, count: Expr) -> None:
        self._buffer = allocate(tensor_type([None], integer(32)), [count + 1])
        with host.kernel(name, Workgroup(4), ceil_div(count + 1, _AT_ONCE)) as kernel:
            kernel.buffer(self._buffer).box([kernel.item * _AT_ONCE], [_AT_ONCE]).store(full((1, _AT_ONCE), 0))

    def raise_(self, kernel: KernelScope, number: Expr) -> None:
        tile.RaiseFlag(kernel.buffer(self._buffer).value, (number + 1).value)

    def wait(self, kernel: KernelScope, number: Expr) -> None:
        tile.AwaitFlag(kernel.buffer(self._buffer).value, (number + 1).value)
