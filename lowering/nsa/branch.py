"""What the three branches share: their shapes, their results, and the gated epilogue."""

from dataclasses import dataclass
from typing import NamedTuple

from trilith.dialect import nsa
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.spec import Declaration
from trilith.dialect.structure import name_of, users
from trilith.language.arithmetic import Expr, Operand, fma
from trilith.language.tiles import Box, Buffer, Ring, convert, part, unsigned
from trilith.lowering.host import KernelScope, allocate, is_last_reader, runtime_assert, size
from trilith.lowering.nsa.softmax import OnlineSoftmax
from trilith.passes.base import PassError

_WIDEST = 256
_STORED_COLUMNS = 64  # at a time, of a sum so wide that it leaves no registers for a second copy


@dataclass(frozen=True)
class Heads:
    element: ir.Type
    queries: int
    groups: int
    key_width: int
    value_width: int

    @classmethod
    def of(cls, op: nsa.Scoring) -> "Heads":
        *_, queries, key_width = op.q.type.shape
        value_width = op.v.type.shape[3] if isinstance(op, nsa.Branch | nsa.BranchBackward) else key_width
        if max(key_width, value_width) > _WIDEST:
            raise PassError(op, f"takes head widths up to {_WIDEST}, found {max(key_width, value_width)}")
        return cls(op.q.type.element_type, queries, op.k.type.shape[2], key_width, value_width)

    @property
    def group_size(self) -> int:
        return self.queries // self.groups


@dataclass(frozen=True)
class Rows:
    """The (token, head) pairs of one tile, token-major."""

    token: Expr
    tokens: int
    head: Expr
    heads: int
    limits: dict[int, Operand]

    def vectors(self, buffer: Buffer, width: int, start: Operand = 0) -> Box:
        return buffer.box([unsigned(self.token), self.head, start], [self.tokens, self.heads, width], self.limits)

    def scalars(self, buffer: Buffer) -> Box:
        return buffer.box([unsigned(self.token), self.head], [self.tokens, self.heads], self.limits)

    def column(self, buffer: Buffer) -> Expr:
        return self.scalars(buffer).load((self.tokens * self.heads, 1))


def check_lengths(op: nsa.Scoring, key_length: Expr) -> None:
    runtime_assert(size(op.q, 1) <= key_length, f"'q' of {name_of(op)} must not be longer than the keys")


def allocate_like(like: Value, tensor: Value) -> Value:
    """A buffer for the result `like`, with the batch and length of `tensor`."""
    return allocate(like.type, [size(tensor, 0), size(tensor, 1)])


def allocate_sum(op: Declaration, result: Value, addend: Value | None, tensor: Value) -> Value:
    """A sum takes the place of an addend that nothing else will read."""
    reusable = addend is not None and is_last_reader(op, addend) and addend.type.shape == result.type.shape
    return addend if reusable else allocate_like(result, tensor)


class Results(NamedTuple):
    output: Value
    lse: Value
    attention: Value

    @classmethod
    def of(cls, op: nsa.Branch) -> "Results":
        output = allocate_sum(op, op.output, op.addend, op.q)
        apart = users(op.attention) and (op.gate is not None or op.addend is not None)
        return cls(output, allocate_like(op.lse, op.q), allocate_like(op.attention, op.q) if apart else output)


def store_sum(
    rows: Rows, result: Buffer, tile: Expr, factor: Operand, addend: Buffer | None, ring: Ring | None, first: int = 0
) -> None:
    """result = tile * factor + addend, from column `first`. Through a ring, a producer fetches the addend early."""
    count, width = tile.shape
    columns = _STORED_COLUMNS if width == _WIDEST else width
    for start in range(first, min(first + width, result.value.type.shape[2]), columns):
        terms = tile if columns == width else part(tile, (0, start), (count, columns))
        if addend is None:
            total = terms * factor
        elif ring is None or columns < width:
            total = fma(terms, factor, convert(rows.vectors(addend, columns, start).load()).to(tile.element))
        else:
            ring.fill(rows.vectors(addend, width), (count, width))
            total = fma(terms, factor, ring.take().to(tile.element))
        rows.vectors(result, columns, start).store(convert(total.to(result.element)))


class Epilogue:
    """output = gate * attention + addend. Made before the loop over keys, so that the gate is there in time."""

    def __init__(self, kernel: KernelScope, op: nsa.Branch, results: Results, rows: Rows) -> None:
        self._kernel, self._results, self._rows = kernel, results, rows
        self._addend = None if op.addend is None else kernel.buffer(op.addend, 2)
        self._gate: Operand = 1.0
        if op.gate is not None:
            self._gate = rows.column(kernel.buffer(op.gate, 2)).to(ir.F32Type.get())

    def finish(self, softmax: OnlineSoftmax, prefetch_addend: bool = False) -> None:
        rows, weighted, normaliser = self._rows, softmax.weighted, softmax.normaliser()
        output, lse = self._kernel.buffer(self._results.output, 2), self._kernel.buffer(self._results.lse, 2)
        ring = (
            Ring(1, (weighted.shape[0], weighted.shape[1]), output.element)
            if prefetch_addend and self._addend
            else None
        )
        store_sum(rows, output, weighted, normaliser * self._gate, self._addend, ring)
        if self._results.attention != self._results.output:
            store_sum(rows, self._kernel.buffer(self._results.attention, 2), weighted, normaliser, None, None)
        rows.scalars(lse).store(softmax.lse())
