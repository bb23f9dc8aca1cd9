"""How a scan is split exactly into segments.

A segment takes the transposed state from S to S M + Z, and so it does with the state's gradient. The two matrices are
its *summary*. All segments are summarized at once, and `chain.py` then gives the state that each starts from.

Z is where a segment leads from zero, and M where it leads from the identity when all values are zero, so one scan of
the wider state [0; I] gives both. Where registers allow, `adjoint.py` gives them with half the workgroups.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from trilith.dialect import kda
from trilith.dialect.composite import tensor_type
from trilith.dialect.definition import Value
from trilith.dialect.scalars import element_info, f32
from trilith.language.arithmetic import Expr, when
from trilith.lowering.host import Host, KernelScope, allocate
from trilith.lowering.kda.adjoint import Adjoint, fits_adjoint
from trilith.lowering.kda.attempts import Attempt
from trilith.lowering.kda.carried import Carried, StateSlice, StateSlices
from trilith.lowering.kda.schedules import ScanSchedule
from trilith.lowering.kda.segments import Segments

C = TypeVar("C", bound=Carried)


class Summaries:
    """Z and then M, K first, for each segment that the scan leaves for another. They are in the order of the scan."""

    def __init__(self, op: Any, schedule: ScanSchedule) -> None:
        self._op, self._schedule, self._is_backward = op, schedule, isinstance(op, kda.ScanBackward)
        self.values: Value = op.d_output if self._is_backward else op.v
        self.key_width, (_, _, self._heads, width) = op.read_keys.type.shape[3], self.values.type.shape
        self.segments = Segments(self.values, op.cu_seqlens)
        self.first_of_m = -(-width // schedule.values) * schedule.values
        shape = [None, self._heads, self.key_width, self.first_of_m + self.key_width]
        self.buffer = allocate(tensor_type(shape, f32()), [self.segments.count])

    def find(self, host: Host, name: str, new: Callable[..., C], scan: Callable[[C], None]) -> None:
        """`new` makes what the scan carries, and `scan` takes that through its span and stores nothing."""
        is_adjoint = fits_adjoint(self._schedule, self.values, self.key_width)
        first_of_identity = 0 if is_adjoint else self.first_of_m  # Past their width, values read as zeros.
        slices = StateSlices(self._schedule, self.segments, self._heads, first_of_identity + self.key_width)
        attempt = Attempt(in_units=element_info(self.values.type).lacks_range)  # M is often tiny, and still matters.
        with host.kernel(name, self._schedule.workgroup, slices.count) as kernel:
            carried: Any = (Adjoint if is_adjoint else new)(self._op, slices, host, kernel, attempt)
            carried.set_identity(first_of_identity)
            carried.skip_if(~self._is_left(carried.slice))
            (Adjoint.scan if is_adjoint else scan)(carried)
            with when(self._is_left(carried.slice)):
                carried.store(self.buffer, False, self._number(kernel, carried.slice))

    def _is_left(self, found: StateSlice) -> Expr:
        span, whole = found.span, found.whole
        return (span.first < span.stop) & (whole.first < span.first if self._is_backward else span.stop < whole.stop)

    def _number(self, kernel: KernelScope, found: StateSlice) -> Expr:
        return self.segments.mirrored(kernel, found.number, found.whole) if self._is_backward else found.number
