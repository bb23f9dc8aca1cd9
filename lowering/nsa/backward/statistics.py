"""What the backward kernels need to know of each (token, head), in 16 bytes that one copy can fetch."""

from dataclasses import dataclass
from math import gcd

from trilith.dialect import nsa
from trilith.dialect.definition import Value
from trilith.dialect.layout import next_power_of_two
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import integer
from trilith.language.arithmetic import LOG2_E, Expr, Variable, exp2, fma, where
from trilith.language.tiles import concat, full, iota, part, reduce
from trilith.lowering.host import Host, Workgroup, allocate, size
from trilith.lowering.nsa.branch import Heads, Rows, allocate_like
from trilith.lowering.nsa.sequences import Queries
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


def row_statistics(op: nsa.BranchBackward, host: Host, pooled: bool) -> tuple[Value, Value]:
    """The statistics, as [batch, length, heads, FIELDS], and the gate's gradient."""
    heads, f32 = Heads.of(op), ir.F32Type.get()
    width = next_power_of_two(heads.value_width)
    count = min(_WARPS * host.target.lanes * _ELEMENTS_A_LANE // width, _WARPS * host.target.lanes)
    tile_heads = gcd(heads.queries, count)
    queries, head_tiles = Queries(host, op, count // tile_heads, pooled), heads.queries // tile_heads
    statistics = allocate(ir.MemRefType.get([*op.lse.type.shape, FIELDS], f32), [size(op.q, 0), size(op.q, 1)])
    d_gate = allocate_like(op.d_gate, op.q)

    with host.kernel("nsa_statistics", Workgroup(_WARPS), queries.count * head_tiles) as kernel:
        span = queries.span(kernel, kernel.item // head_tiles)
        rows = Rows(span.first, count // tile_heads, kernel.item % head_tiles * tile_heads, tile_heads, {0: span.stop})

        def column(value: Value | None, default: float) -> Expr:
            return full((count, 1), default) if value is None else rows.column(kernel.buffer(value, 2)).to(f32)

        d_output, attention = (
            rows.vectors(kernel.buffer(each, 2), width).load().to(f32) for each in (op.d_output, op.attention)
        )
        product, gate, lse = reduce(d_output * attention, "sum"), column(op.gate, 1.0), column(op.lse, 0.0)
        rows.scalars(kernel.buffer(d_gate, 2)).store(product.to(d_gate.type.element_type))
        shift, bias = where(lse == HIDDEN, 0.0, lse * -LOG2_E), column(op.d_lse, 0.0) - gate * product
        positions = span.position + iota((count, 1), 0) // tile_heads
        rows.vectors(kernel.buffer(statistics, 2), FIELDS).store(concat([shift, gate, bias, positions.bitcast(f32)]))
    return statistics, d_gate
