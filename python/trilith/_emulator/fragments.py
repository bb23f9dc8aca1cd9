"""Which element of a matrix each register of each lane holds.

The formulas are those of the PTX ISA ("Matrix Fragments for mma.m16n8k8", "... mma.m16n8k16" and "... wgmma.mma_async
.m64nNk16") and of the CDNA4 ISA ("Matrix Arithmetic Instructions").
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from trilith._emulator.values import Array


@dataclass(frozen=True, eq=False)
class Fragment:
    rows: int
    columns: int
    lanes: int
    place: Callable[[Array, Array], tuple[Array, Array]]  # the row and column of (element, lane)

    @property
    def count(self) -> int:
        return self.rows * self.columns // self.lanes

    def to_matrices(self, value: Array) -> Array:
        """A matrix for each warp."""
        return value.take(_indices(self, value.shape[1] // self.lanes)[1])

    def from_matrices(self, matrices: Array) -> Array:
        return matrices.take(_indices(self, len(matrices))[0])


@cache
def _indices(fragment: Fragment, warps: int) -> tuple[Array, Array]:
    """Where in the matrices each register is, and where in the registers each matrix element is."""
    element, thread = np.indices((fragment.count, warps * fragment.lanes))
    row, column = fragment.place(element, thread % fragment.lanes)
    in_matrices = (thread // fragment.lanes * fragment.rows + row) * fragment.columns + column
    return in_matrices, np.argsort(in_matrices.ravel()).reshape(warps, fragment.rows, fragment.columns)


@cache
def sixteen_rows(columns: int) -> Fragment:
    """NVIDIA's A operands and accumulators: a lane holds two neighbours in rows g and g + 8 of every eight columns."""
    return Fragment(16, columns, 32, lambda i, lane: (lane // 4 + i // 2 % 2 * 8, lane % 4 * 2 + i % 2 + i // 4 * 8))


def _eight_columns(rows: int) -> Fragment:
    return Fragment(rows, 8, 32, lambda i, lane: (lane % 4 * 2 + i % 2 + i // 2 * 8, lane // 4))


# A, B and the accumulator
MMA_FRAGMENTS = {
    "m16n8k8": (sixteen_rows(8), _eight_columns(8), sixteen_rows(8)),
    "m16n8k16": (sixteen_rows(16), _eight_columns(16), sixteen_rows(8)),
    "m16n8k8_tf32": (
        Fragment(16, 8, 32, lambda i, lane: (lane // 4 + i % 2 * 8, lane % 4 + i // 2 * 4)),
        Fragment(8, 8, 32, lambda i, lane: (lane % 4 + i * 4, lane // 4)),
        sixteen_rows(8),
    ),
    "mfma_16x16x32": (
        Fragment(16, 32, 64, lambda i, lane: (lane % 16, lane // 16 * 8 + i)),
        Fragment(32, 16, 64, lambda i, lane: (lane // 16 * 8 + i, lane % 16)),
        Fragment(16, 16, 64, lambda i, lane: (lane // 16 * 4 + i, lane % 16)),
    ),
    "mfma_16x16x4": (
        Fragment(16, 4, 64, lambda i, lane: (lane % 16, lane // 16)),
        Fragment(4, 16, 64, lambda i, lane: (lane // 16, lane % 16)),
        Fragment(16, 16, 64, lambda i, lane: (lane // 16 * 4 + i, lane % 16)),
    ),
    "mfma_32x32x16": (
        Fragment(32, 16, 64, lambda i, lane: (lane % 32, lane // 32 * 8 + i)),
        Fragment(16, 32, 64, lambda i, lane: (lane // 32 * 8 + i, lane % 32)),
        Fragment(32, 32, 64, lambda i, lane: (i // 4 * 8 + lane // 32 * 4 + i % 4, lane % 32)),
    ),
}


@cache
def transfer_fragment(instruction: str) -> Fragment:
    """Of a matrix load or store. Row r is the 16-bit elements at the address that lane r gives."""
    if instruction == "ds_read_b64_tr_b16":
        return Fragment(64, 4, 64, lambda i, lane: (lane // 16 * 16 + 4 * i + lane % 16 // 4, lane % 4))
    _, count, *transposed = instruction.split(".")
    rows = 8 * int(count.removeprefix("x"))
    if transposed:
        return Fragment(rows, 8, 32, lambda i, lane: (i // 2 * 8 + lane % 4 * 2 + i % 2, lane // 4))
    return Fragment(rows, 8, 32, lambda i, lane: (i // 2 * 8 + lane // 4, lane % 4 * 2 + i % 2))
