"""What the three branches share: their shapes, their results, and the gated epilogue."""

from dataclasses import dataclass
from typing import Any

from trilith.dialect import nsa
from trilith.dialect.arithmetic import Expr, Operand, fma
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.structure import name_of
from trilith.dialect.tile.builder import Box, Buffer, Ring, convert
from trilith.lowering.host import KernelScope, allocate, insist, is_last_reader, size
from trilith.lowering.nsa.softmax import OnlineSoftmax
from trilith.passes.base import PassError

_WIDEST = 256


@dataclass(frozen=True)
class Heads:
    element: ir.Type
    queries: int
    groups: int
    key_width: int
    value_width: int

    @classmethod
    def of(cls, op: Any) -> "Heads":
        *_, queries, key_width = op.q.type.shape
        value_width = op.v.type.shape[3] if isinstance(op, nsa.Branch) else key_width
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

    def vectors(self, buffer: Buffer, width: int) -> Box:
        return buffer.box([self.token, self.head, 0], [self.tokens, self.heads, width], self.limits)

    def scalars(self, buffer: Buffer) -> Box:
        return buffer.box([self.token, self.head], [self.tokens, self.heads], self.limits)


def check_lengths(op: Any, key_length: Expr) -> None:
    insist(size(op.q, 1) <= key_length, f"'q' of {name_of(op)} must not be longer than the keys")


def allocate_results(op: nsa.Branch) -> tuple[Value, Value]:
    """The output takes the place of an addend that nothing else will read."""
    sizes = [size(op.q, 0), size(op.q, 1)]
    reusable = op.addend is not None and is_last_reader(op, op.addend) and op.addend.type.shape == op.output.type.shape
    return op.addend if reusable else allocate(op.output.type, sizes), allocate(op.lse.type, sizes)


class Epilogue:
    """output = gate * attention + addend. Made before the loop over keys, so that the gate is there in time."""

    def __init__(self, kernel: KernelScope, op: nsa.Branch, results: tuple[Value, Value], rows: Rows) -> None:
        self._rows = rows
        self._output, self._lse = (kernel.buffer(result, 2) for result in results)
        self._addend = None if op.addend is None else kernel.buffer(op.addend, 2)
        self._gate: Operand = 1.0
        if op.gate is not None:
            column = rows.scalars(kernel.buffer(op.gate, 2)).load((rows.tokens * rows.heads, 1))
            self._gate = column.to(ir.F32Type.get())

    def finish(self, softmax: OnlineSoftmax, prefetch_addend: bool = False) -> None:
        rows, weighted, factor = self._rows, softmax.weighted, softmax.normaliser() * self._gate
        width = weighted.shape[1]
        if self._addend is None:
            output = weighted * factor
        elif prefetch_addend:
            ring = Ring(1, (weighted.shape[0], width), self._addend.element)
            ring.fill(rows.vectors(self._addend, width))
            output = fma(weighted, factor, ring.take().to(weighted.element))
        else:
            output = fma(weighted, factor, convert(rows.vectors(self._addend, width).load()).to(weighted.element))
        rows.vectors(self._output, width).store(convert(output.to(self._output.element)))
        rows.scalars(self._lse).store(softmax.lse())
