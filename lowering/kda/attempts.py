"""A scan in f16 first rounds its tiles as they are, since finding their units would double its time.

That fails only in ways which the slice's last state shows. An overflow leaves it without a finite sum, and what
underflowed matters only if it is tiny too, or zero. A second launch scans those slices again, in units.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from trilith.dialect.composite import tensor_type
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_info, f32
from trilith.language.arithmetic import Expr, when
from trilith.lowering.host import Host, KernelScope, Workgroup, allocate

_LEAST_NORMAL = 2.0**-14  # of f16


@dataclass(frozen=True)
class Attempt:
    in_units: bool
    sizes: Value | None = None  # for each slice, the mean magnitude of the state that the first attempt ends with

    @classmethod
    def all(cls, element: ir.Type, slices: Expr) -> list["Attempt"]:
        if not element_info(element).lacks_range:
            return [cls(in_units=False)]
        sizes = allocate(tensor_type([None], f32()), [slices])
        return [cls(False, sizes), cls(True, sizes)]

    @property
    def is_on_trial(self) -> bool:
        return self.sizes is not None and not self.in_units

    @property
    def is_second(self) -> bool:
        return self.sizes is not None and self.in_units

    @contextmanager
    def kernel(self, host: Host, name: str, workgroup: Workgroup, slices: Expr) -> Iterator[KernelScope]:
        with (
            host.kernel(f"{name}_in_units" if self.in_units else name, workgroup, slices) as kernel,
            when(self._has_failed(kernel)) if self.in_units else nullcontext(),
        ):
            yield kernel

    def report(self, kernel: KernelScope, size: Expr) -> None:
        kernel.buffer(self.sizes).box([kernel.item], [1]).store(size)

    def _has_failed(self, kernel: KernelScope) -> Expr:
        return ~passes(kernel.buffer(self.sizes).read(kernel.item))


def passes(size: Expr) -> Expr:
    """Whether an attempt on trial may end with a state of this mean magnitude."""
    return (size >= _LEAST_NORMAL) & (size < math.inf)
