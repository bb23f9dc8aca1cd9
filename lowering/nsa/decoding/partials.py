"""Attention over a share of a branch's keys, and the kernel that merges the shares and applies the gates."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from trilith.dialect.composite import tensor_type
from trilith.dialect.definition import Value
from trilith.dialect.layout import Shape, next_power_of_two
from trilith.dialect.mlir import ir
from trilith.language.arithmetic import LOG2_E, Expr, Operand, exp2, log, maximum, when, where
from trilith.language.tiles import iota, reduce
from trilith.lowering.host import Host, KernelScope, Workgroup, allocate, index, size
from trilith.lowering.nsa.branch import Heads
from trilith.lowering.nsa.decoding.schedules import FEW_SPLITS, Tuning
from trilith.lowering.nsa.softmax import HIDDEN

_MOST_COLUMNS = 128  # of a warp that merges


@dataclass(frozen=True)
class Partials:
    """One branch's workspace. Each split of each head leaves its own softmax attention, and its log-sum-exp."""

    attention: Value  # [rows, heads, splits, value width]
    lse: Value  # [rows, heads, splits]
    first: Expr  # of this branch's splits, where branches share the buffers
    splits: Expr

    @classmethod
    def allocate(cls, rows: Expr, heads: Heads, splits: Expr) -> "Partials":
        shape, sizes = [None, heads.queries, None], [rows, rows, splits]
        types = (tensor_type(each, ir.F32Type.get()) for each in ([*shape, heads.value_width], shape))
        attention, lse = (allocate(each, sizes) for each in types)
        return cls(attention, lse, index(0), splits)

    def part(self, first: Expr, splits: Expr) -> "Partials":
        return Partials(self.attention, self.lse, first, splits)


def _weights(lse: Expr, axis: int) -> tuple[Expr, Expr]:
    """The splits' denominators over the greatest of them, and the log of that one."""
    peak = reduce(lse, "max", axis)
    peak = where(peak == HIDDEN, 0.0, peak)
    return exp2((lse - peak) * LOG2_E), peak


def whole_lse(lse: Expr, splits: Expr) -> Expr:
    """Of each row, whose first `splits` elements are those of the splits."""
    weights, peak = _weights(where(iota((1, lse.shape[1]), 1) < splits, lse, HIDDEN), axis=1)
    return peak + log(reduce(weights, "sum"))


def merge(host: Host, tuning: Tuning, branches: Sequence[tuple[Partials, Value | None]], output: Value) -> None:
    """Each branch comes with its gate. A warp serves a range of one head's columns, a long one if splits are few."""
    _, _, heads, width = output.type.shape
    deep = tuning.splits, min(next_power_of_two(width), tuning.merged_columns)
    wide = FEW_SPLITS, min(next_power_of_two(width), _MOST_COLUMNS)
    most = functools.reduce(maximum, (partials.splits for partials, _ in branches))
    column_tiles = where(most <= wide[0], index(-(-width // wide[1])), index(-(-width // deep[1])))
    items = size(output, 0) * size(output, 1) * heads * column_tiles
    with host.kernel("nsa_decode_merge", Workgroup(warps=1), items) as kernel:
        readers, splits = [_Reader(kernel, *branch) for branch in branches], kernel.number(most)
        result = kernel.buffer(output, 3)
        for shape, suits in ((wide, splits <= wide[0]), (deep, splits > wide[0])):
            with when(suits):
                count = -(-width // shape[1])
                row, column = kernel.item // count, kernel.item % count * shape[1]
                merged = _gated_sum([reader.load(row, column, shape) for reader in readers])
                result.box([row, column], [1, shape[1]]).store(merged.to(result.element))


def _gated_sum(loaded: Sequence[tuple[Expr, Expr, Operand]]) -> Expr:
    """Padding has no key in any branch, and gives zeros whatever its gates hold."""
    terms, totals = [], []
    for attention, lse, gate in loaded:
        weights, _ = _weights(lse, axis=0)
        totals.append(total := reduce(weights, "sum", axis=0))
        terms.append(attention * (weights * (where(total == 0.0, 0.0, 1.0 / total) * gate)))
    return where(sum(totals[1:], totals[0]) == 0.0, 0.0, reduce(sum(terms[1:], terms[0]), "sum", axis=0))


class _Reader:
    def __init__(self, kernel: KernelScope, partials: Partials, gate: Value | None) -> None:
        self._attention, self._lse = kernel.buffer(partials.attention, 2), kernel.buffer(partials.lse, 2)
        self._first, self._splits = kernel.number(partials.first), kernel.number(partials.splits)
        self._gate = None if gate is None else kernel.buffer(gate, 3)

    def load(self, row: Expr, column: Expr, shape: Shape) -> tuple[Expr, Expr, Operand]:
        """One head's attention and log-sum-exp, with a row for each split, and its gate."""
        own = {1: self._first + self._splits}
        attention = self._attention.box([row, self._first, column], [1, *shape], own).load()
        lse = self._lse.box([row, self._first], [1, shape[0]]).load((shape[0], 1))
        gate = 1.0 if self._gate is None else self._gate.read(row).to(lse.element)
        return attention, where(iota((shape[0], 1), 0) < self._splits, lse, HIDDEN), gate
