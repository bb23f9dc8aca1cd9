"""Back through the gated norm.

A workgroup walks over tokens of one head, and keeps its share of each parameter's gradient. A second kernel adds the
shares. How the tokens are shared depends on the shapes alone, so the sums are the same at every run.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial

from trilith.dialect import kda
from trilith.dialect.composite import tensor_type
from trilith.dialect.definition import Value
from trilith.dialect.layout import next_power_of_two
from trilith.dialect.scalars import f32
from trilith.language.arithmetic import Expr, Variable, ceil_div, loop, minimum, sigmoid, when
from trilith.language.tiles import Box, Buffer, admit_next, full, prefetching_loop, reduce, unsigned
from trilith.lowering.choices import because, tunable
from trilith.lowering.host import Host, Workgroup, allocate, index, size
from trilith.lowering.kda.norm import NormSchedule, affine, biased_gate, load_parameters, normalize_rows
from trilith.lowering.rules import lowers

_BY_TOKEN = "x", "g", "residual", "d_y", "d_summed"
_SUMMING = Workgroup(warps=8)
_SUMMED_ELEMENTS = 8192  # in one tile


@dataclass(frozen=True)
class NormBackwardSchedule(NormSchedule):
    total_warps: int  # the most that share the work


@tunable
def for_gated_norm_backward() -> NormBackwardSchedule:
    because("Memory bounds this kernel. Its workgroups fill a Hopper chip once, and each loads its rows a step ahead.")
    return NormBackwardSchedule(warps=4, elements_a_lane=16, total_warps=1536)


@lowers(kda.GatedNormBackward)
def gated_norm_backward(op: kda.GatedNormBackward, host: Host) -> list[Value]:
    sizes, (_, _, heads, width) = [size(op.x, 0), size(op.x, 1)], op.x.type.shape
    schedule, columns, tokens = for_gated_norm_backward(), next_power_of_two(width), sizes[0] * sizes[1]
    workgroup, rows = schedule.fit(host.target, width)
    count = minimum(ceil_div(tokens, rows), max(schedule.total_warps // workgroup.warps // heads, 1))  # for each head
    given = [name for name in ("x", "g", "residual") if getattr(op, name) is not None]
    results = {name: allocate(getattr(op, name).type, sizes) for name in given}
    names = [name for name in ("weight", "bias", "g_bias") if getattr(op, name) is not None]
    shares = {name: allocate(tensor_type([None, heads, width], f32()), [count]) for name in names}

    with host.kernel("kda_gated_norm_backward", workgroup, count * heads) as kernel:
        admit_next()
        number, head = kernel.item // heads, kernel.item % heads
        parameters = load_parameters(kernel, op, head)
        totals = {name: Variable(full((rows, columns), 0.0)) for name in names}
        stop, step = kernel.number(tokens), kernel.number(count) * rows
        inputs = {name: kernel.buffer(each, 2) for name in _BY_TOKEN if (each := getattr(op, name)) is not None}
        outputs = [kernel.buffer(each, 2) for each in results.values()]

        def boxes(buffers: Iterable[Buffer], row: Expr) -> list[Box]:
            return [each.box([unsigned(row), head, 0], [rows, 1, columns]) for each in buffers]

        reading = partial(boxes, inputs.values())
        with prefetching_loop(number * rows, stop, step, reading, list(totals.values())) as (row, tiles):
            found = {name: tile.to(f32()) for name, tile in zip(inputs, tiles, strict=True)}
            gradients = _gradients(op, parameters, **found)
            for (name, result), box in zip(results.items(), boxes(outputs, row), strict=True):
                box.store(gradients[name].to(result.type.element_type))
            for name, total in totals.items():
                total.set(total + gradients[name])
        for name, total in totals.items():
            kernel.buffer(shares[name]).box([number, head, 0], [1, 1, columns]).store(reduce(total, "sum", 0))
    return [*results.values(), *_sum_shares(host, op, shares)]


def _gradients(
    op: kda.GatedNormBackward,
    parameters: dict[str, Expr],
    x: Expr,
    d_y: Expr,
    g: Expr | None = None,
    residual: Expr | None = None,
    d_summed: Expr | None = None,
) -> dict[str, Expr]:
    """By operand. A parameter's are the terms of its sum."""
    width, found = op.x.type.shape[3], {}
    normal, factors = normalize_rows(x if residual is None else x + residual, width, op.eps)
    if g is not None:
        g = biased_gate(g, parameters)
        gate = opening = sigmoid(g)
        slope = opening * (1.0 - opening)
        if op.activation == "silu":
            gate, slope = g * opening, opening + g * slope
        found["g"] = found["g_bias"] = d_y * slope * affine(normal, parameters)
        d_y *= gate
    d_normal = d_y * parameters["weight"] if "weight" in parameters else d_y
    dx = (d_normal - normal * (reduce(d_normal * normal, "sum") * (1 / width))) * factors
    found["x"] = found["residual"] = dx if d_summed is None else dx + d_summed
    return found | {"weight": d_y * normal, "bias": d_y}


def _sum_shares(host: Host, op: kda.GatedNormBackward, shares: Mapping[str, Value]) -> list[Value]:
    """One launch, in which each parameter has a run of workgroups. Only `g_bias` keeps its heads apart."""
    if not shares:
        return []
    results, first = [allocate(each.type, []) for each in op.d_parameters], 0
    lengths = [each.type.shape[0] for each in results]
    tile_widths = [min(max(next_power_of_two(length) // 64, 8), 256) for length in lengths]
    counts = [-(-length // columns) for length, columns in zip(lengths, tile_widths, strict=True)]
    with host.kernel("kda_gated_norm_sums", _SUMMING, index(sum(counts))) as kernel:
        for (name, share), result, columns, count in zip(shares.items(), results, tile_widths, counts, strict=True):
            parts = kernel.buffer(share, 1, 2) if name == "g_bias" else kernel.buffer(share, 2)
            out, rows = kernel.buffer(result), _SUMMED_ELEMENTS // columns
            with when((kernel.item >= first) & (kernel.item < first + count)):
                column, total = unsigned((kernel.item - first) * columns), Variable(full((rows, columns), 0.0))
                with loop(0, parts.size(0), rows, carry=[total]) as row:
                    total.set(total + parts.box([row, column], [rows, columns]).load())
                out.box([column], [columns]).store(reduce(total, "sum", 0).to(out.element))
            first += count
    return results
