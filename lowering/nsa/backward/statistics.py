"""What the backward kernels need to know of each (token, head), in 16 bytes that one copy can fetch."""

from collections.abc import Callable
from dataclasses import dataclass
from math import gcd

from trilith.dialect import nsa
from trilith.dialect.layout import next_power_of_two
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import f32, integer
from trilith.language.arithmetic import LOG2_E, Expr, Variable, exp2, fma, where
from trilith.language.tiles import concat, full, iota, part, reduce
from trilith.lowering.host import Host, KernelScope, Workgroup, allocate, size
from trilith.lowering.nsa.branch import Heads, Rows, allocate_like
from trilith.lowering.nsa.sequences import Queries, Span
from trilith.lowering.nsa.softmax import HIDDEN

FIELDS = 4
_WARPS = 4
_ELEMENTS_A_LANE = 32


@dataclass(frozen=True)
class Statistics:
    """With P = exp(scale * S - lse), the gradient of the scaled scores is P * (gate * dP + bias).

    A row that lies outside a box reads as zeros, and then adds nothing to any gradient.
    """

    shift: Expr  # -lse in base 2
    gate: Expr
    bias: Expr  # d_lse - gate * <d_output, attention>
    position: Expr

    @classmethod
    def unpack(cls, packed: Expr, axis: int) -> "Statistics":
        """`axis` is the one of `packed` that runs over the fields."""
        rows, columns = packed.shape
        if axis:
            shift, gate, bias, position = (part(packed, (0, field), (rows, 1)) for field in range(FIELDS))
        else:
            shift, gate, bias, position = (part(packed, (field, 0), (1, columns)) for field in range(FIELDS))
        return cls(shift, gate, bias, position.bitcast(integer(32)))

    def probabilities(self, scores: Expr, scale: float) -> Variable:
        return Variable(exp2(fma(scores, scale * LOG2_E, self.shift)))

    def score_gradients(self, probabilities: Expr, d_probabilities: Expr) -> Expr:
        return probabilities * fma(d_probabilities, self.gate, self.bias)


class StatisticsTable:
    """`buffer` has the statistics, as [batch, length, heads, FIELDS]. The gate's gradient is a by-product."""

    def __init__(self, op: nsa.BranchBackward) -> None:
        self._op, like = op, ir.MemRefType.get([*op.lse.type.shape, FIELDS], f32())
        self.buffer, self.d_gate = allocate(like, [size(op.q, 0), size(op.q, 1)]), allocate_like(op.d_gate, op.q)

    def fill(self, host: Host, pooled: bool) -> None:
        """With a kernel of its own."""
        op, heads = self._op, Heads.of(self._op)
        width = next_power_of_two(heads.value_width)
        count = min(_WARPS * host.target.lanes * _ELEMENTS_A_LANE // width, _WARPS * host.target.lanes)
        tile_heads = gcd(heads.queries, count)
        queries, head_tiles = Queries(host, op, count // tile_heads, pooled), heads.queries // tile_heads
        with host.kernel("nsa_statistics", Workgroup(_WARPS), queries.count * head_tiles) as kernel:
            span, head = queries.span(kernel, kernel.item // head_tiles), kernel.item % head_tiles * tile_heads
            rows = Rows(span.first, count // tile_heads, head, tile_heads, {0: span.stop})
            factors = [rows.vectors(kernel.buffer(each, 2), width).load() for each in (op.d_output, op.attention)]
            self.former(kernel, span, rows)(*factors)

    def former(self, kernel: KernelScope, span: Span, rows: Rows) -> Callable[[Expr, Expr], Statistics]:
        """Starts some rows' small loads. Given d_output and attention, the result stores and gives their statistics."""
        op, count = self._op, rows.tokens * rows.heads
        gate, lse, d_lse = (
            full((count, 1), default) if value is None else rows.column(kernel.buffer(value, 2)).to(f32())
            for value, default in ((op.gate, 1.0), (op.lse, 0.0), (op.d_lse, 0.0))
        )

        def form(d_output: Expr, attention: Expr) -> Statistics:
            product = reduce(d_output.to(f32()) * attention.to(f32()), "sum")
            rows.scalars(kernel.buffer(self.d_gate, 2)).store(product.to(self.d_gate.type.element_type))
            shift, bias = where(lse == HIDDEN, 0.0, lse * -LOG2_E), d_lse - gate * product
            positions = span.position + iota((count, 1), 0) // rows.heads
            packed = concat([shift, gate, bias, positions.bitcast(f32())])
            rows.vectors(kernel.buffer(self.buffer, 2), FIELDS).store(packed)
            return Statistics(shift, gate, bias, positions)

        return form

    def read(self, kernel: KernelScope, rows: Rows) -> Statistics:
        return Statistics.unpack(rows.vectors(kernel.buffer(self.buffer, 2), FIELDS).load(), axis=1)
