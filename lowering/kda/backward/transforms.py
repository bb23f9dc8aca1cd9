"""Back through the norm, the gate and beta's sigmoid, and the sums that reach across workgroups."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

from trilith.dialect import kda
from trilith.dialect.composite import tensor_type
from trilith.dialect.definition import Value
from trilith.dialect.layout import next_power_of_two
from trilith.dialect.scalars import f32
from trilith.language.arithmetic import LOG2_E, Expr, Operand, Variable, ceil_div, exp2, loop, sigmoid
from trilith.language.tiles import full, reduce
from trilith.lowering.host import Host, Workgroup, allocate, index, size
from trilith.lowering.kda.inputs import Gates, inverse_norm_in_steps, softplus
from trilith.lowering.kda.units import Unit
from trilith.lowering.rules import lowers

_SUMMING = Workgroup(warps=8)
_ELEMENTS_A_LANE = 16
_LEAST_COLUMNS = 32  # With fewer, a warp would have too many rows to sum.


def through_norm(dy: Expr, y: Expr, factors: Expr) -> Expr:
    return (dy - y * reduce(dy * y, "sum")) * factors


def through_strength(weighted: Expr, strength: Expr, form: str) -> Expr:
    """For a given beta, `weighted` is its gradient. Otherwise it has the factor beta, as the sigmoid's slope has."""
    factor = kda.BETA_FACTORS[form]
    return weighted if factor is None else weighted * (1.0 - strength * (1 / factor))


@dataclass(frozen=True)
class LoadedGates(Gates):
    """The gate of some channels, whose parameters are read once, and well ahead of the blocks that use them."""

    loaded_rate: Expr
    bias: Expr

    @classmethod
    def of(cls, gates: Gates, column: Expr, channels: int) -> "LoadedGates":
        return cls(gates.kernel, gates.op, gates.head, gates.rate(), gates.biased(full((1, channels), 0.0), column))

    def rate(self) -> Expr:
        return self.loaded_rate

    def biased(self, g: Expr, column: Operand) -> Expr:
        return g.to(f32()) if self.op.dt_bias is None else g.to(f32()) + self.bias


def through_gate(dg: Expr, x: Expr, gates: Gates, unit: Unit, rough: bool = False) -> tuple[Expr, dict[str, Expr]]:
    """The gradient of the biased gate `x`, and the terms whose sums are the gradients of the parameters.

    They are true values, and `dg` is in `unit`.
    """
    rate = gates.rate()
    if gates.op.gate_form == "softplus":
        scaled = dg * (unit * (0.0 - rate))
        dx = scaled * sigmoid(x)
        return dx, {"a_log": scaled * softplus(x, rough), "dt_bias": dx}
    opening = 1.0 / (1.0 + exp2(x * (rate * -LOG2_E)))
    dx = dg * (opening - opening * opening) * (unit * (rate * gates.op.lower_bound))
    return dx, {"a_log": dx * x, "dt_bias": dx}


def _tile(host: Host, width: int) -> tuple[int, int]:
    columns = next_power_of_two(width)
    return _SUMMING.warps * host.target.lanes * _ELEMENTS_A_LANE // columns, columns


def finish_keys(host: Host, op: kda.InputsBackward, x: Value, by_value_head: Value) -> Value:
    """The gradient of `x`, which is q or k, from that of what each value head made of it."""
    (_, _, heads, width), result = x.type.shape, allocate(x.type, [size(x, 0), size(x, 1)])
    (rows, columns), group = _tile(host, width), by_value_head.type.shape[2] // heads
    with host.kernel("kda_finish_keys", _SUMMING, ceil_div(size(x, 0) * size(x, 1), rows) * heads) as kernel:
        row, head, extents = kernel.item // heads * rows, kernel.item % heads, [rows, 1, columns]
        total = Variable(full((rows, columns), 0.0))
        with loop(head * group, (head + 1) * group, carry=[total]) as value_head:
            total.set(total + kernel.buffer(by_value_head, 2).box([row, value_head, 0], extents).load())
        if op.normalize:
            raw = kernel.buffer(x, 2).box([row, head, 0], extents).load()
            factors = inverse_norm_in_steps(rows, columns, columns, lambda _: raw)
            total.set(through_norm(total, raw.to(f32()) * factors, factors))
        kernel.buffer(result, 2).box([row, head, 0], extents).store(total.to(x.type.element_type))
    return result


@lowers(kda.GateBackward)
def gate_backward(op: kda.GateBackward, host: Host) -> list[Value]:
    sizes, (_, _, heads, width) = [size(op.g, 0), size(op.g, 1)], op.g.type.shape
    (rows, columns), dg = _tile(host, width), allocate(op.dg.type, sizes)
    count = ceil_div(sizes[0] * sizes[1], rows)
    shares = allocate_shares(op, count)
    with host.kernel("kda_gate_backward", _SUMMING, count * heads) as kernel:
        number, head = kernel.item // heads, kernel.item % heads
        place, gates = ([number * rows, head, 0], [rows, 1, columns]), Gates(kernel, op, head)
        raw, d_gates = (kernel.buffer(each, 2).box(*place).load() for each in (op.g, op.d_gates))
        dx, terms = through_gate(d_gates.to(f32()), gates.biased(raw, 0), gates, Unit())
        kernel.buffer(dg, 2).box(*place).store(dx.to(raw.element))
        for name, share in shares.items():
            kernel.buffer(share).box([number, head, 0], [1, 1, columns]).store(reduce(terms[name], "sum", 0))
    return [dg, *sum_shares(host, op, shares)]


def allocate_shares(op: kda.InputsBackward | kda.GateBackward, count: Expr) -> dict[str, Value]:
    """For each parameter, `count` shares of its gradient for each head and channel."""
    return {name: allocate(tensor_type([None, *_gate_shape(op)], f32()), [count]) for name in gate_parameters(op)}


def _gate_shape(op: kda.InputsBackward | kda.GateBackward) -> tuple[int, int]:
    """Its heads and channels."""
    return op.g.type.shape[2], prod(op.g.type.shape[3:])


def sum_shares(host: Host, op: kda.InputsBackward | kda.GateBackward, shares: Mapping[str, Value]) -> list[Value]:
    """The parameters' gradients, summed in a fixed order."""
    if not shares:
        return []
    (heads, width), results = _gate_shape(op), [allocate(each.type, []) for each in op.d_parameters]
    rows, columns = _tile(host, max(width, _LEAST_COLUMNS))
    with host.kernel("kda_sum_parameters", _SUMMING, index(heads)) as kernel:
        for (name, share), result in zip(shares.items(), results, strict=True):
            parts, out, total = kernel.buffer(share), kernel.buffer(result), Variable(full((rows, columns), 0.0))
            with loop(0, parts.size(0), rows, carry=[total]) as number:
                total.set(total + parts.box([number, kernel.item, 0], [rows, 1, columns]).load())
            channels = reduce(total, "sum", 0)
            if name == "a_log":
                out.box([kernel.item], [1]).store(reduce(channels, "sum").to(out.element))
            else:
                first = kernel.item * width
                out.box([first], [columns], {0: first + width}).store(channels.to(out.element))
    return results


def gate_parameters(op: kda.InputsBackward | kda.GateBackward) -> dict[str, Value]:
    """The operands whose gradients are `d_parameters`."""
    return {name: value for name in ("a_log", "dt_bias") if (value := getattr(op, name)) is not None}
