"""Order among workgroups, through global memory. Each op does nothing where its `mask` is false."""

from trilith.dialect.definition import Value
from trilith.dialect.effects import Effects, Scope
from trilith.dialect.simt.kernel import Simt, ThreadOp, TmaOp
from trilith.dialect.simt.types import BUFFER, require_types
from trilith.dialect.targets import Target


class _AddressOp(ThreadOp):
    buffer: Value
    offset: Value
    mask: Value

    @staticmethod
    def exists_on(target: Target) -> bool:
        return target.flags

    def check(self) -> None:
        require_types(self, buffer=BUFFER, offset="i64", mask="i1")


class FlagRaise(_AddressOp, dialect=Simt, name="flag_raise", effects=Effects(writes="buffer", synchronizes=Scope.GRID)):
    """st.release.gpu: stores the i32 1, after all that this thread has done or is ordered after."""


class FlagWait(_AddressOp, dialect=Simt, name="flag_wait", effects=Effects(reads="buffer", synchronizes=Scope.GRID)):
    """ld.acquire.gpu, until the i32 is not 0."""


class Discard(_AddressOp, dialect=Simt, name="discard", effects=Effects(writes="buffer")):
    """discard.global.L2: makes an aligned line of 128 bytes undefined, which spares writing it to memory."""


class GlobalProxyFence(TmaOp, dialect=Simt, name="global_proxy_fence", effects=Effects(synchronizes=Scope.THREAD)):
    """fence.proxy.async.global: this thread's later TMA copies see the ordinary stores that it is ordered after."""
