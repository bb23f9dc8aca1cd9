"""Flags by which one launch hands its results to the next while both run. See `passes/tile/join.py`."""

from trilith.dialect import tile
from trilith.dialect.tile.flags import FIRST_FLAG
from trilith.language.arithmetic import Expr
from trilith.lowering.counters import cleared
from trilith.lowering.host import Host, KernelScope


class Flags:
    """`count` flags, which the kernel `name` lowers. They follow the counters."""

    def __init__(self, host: Host, name: str, count: Expr) -> None:
        self._buffer = cleared(host, name, count + FIRST_FLAG)

    def raise_(self, kernel: KernelScope, number: Expr) -> None:
        tile.RaiseFlag(kernel.buffer(self._buffer).value, (number + FIRST_FLAG).value)

    def wait(self, kernel: KernelScope, number: Expr) -> None:
        tile.AwaitFlag(kernel.buffer(self._buffer).value, (number + FIRST_FLAG).value)
