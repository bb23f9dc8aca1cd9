"""The gated norm. A workgroup takes some tokens of one head, and holds whole rows."""

import math
from dataclasses import dataclass
from typing import Any

from trilith.dialect import kda
from trilith.dialect.definition import Value
from trilith.dialect.layout import next_power_of_two
from trilith.dialect.scalars import f32, integer
from trilith.dialect.structure import users
from trilith.dialect.targets import Target
from trilith.language.arithmetic import LOG2_E, Expr, absolute, ceil_div, clamp, exp2, log, sigmoid
from trilith.language.tiles import reduce
from trilith.lowering.choices import because, tunable
from trilith.lowering.host import Host, KernelScope, Workgroup, allocate, size
from trilith.lowering.rules import lowers

_LEAST_NORMAL = 2.0**-126
_EXPONENT_BITS = 0xFF << 23
_MOST_THREADS = 512


@dataclass(frozen=True)
class NormSchedule:
    warps: int
    elements_a_lane: int

    def fit(self, target: Target, width: int) -> tuple[Workgroup, int]:
        """With the rows of its tile. A row that is too wide gets more warps, and then more elements in each lane."""
        columns, a_warp = next_power_of_two(width), target.lanes * self.elements_a_lane
        warps = min(max(self.warps, columns // a_warp), _MOST_THREADS // target.lanes)
        return Workgroup(warps), max(warps * a_warp // columns, 1)


@tunable
def for_gated_norm() -> NormSchedule:
    because("Memory bounds this kernel. Many small workgroups keep loads in flight, and end together.")
    return NormSchedule(warps=4, elements_a_lane=16)


def normalize_rows(x: Expr, width: int, eps: float) -> tuple[Expr, Expr]:
    """The f32 rows over the roots of their mean squares, and the factors that this takes.

    Each row is first scaled by the power of two that brings its largest element near 1, so that no square overflows
    or vanishes. A row of zeros, such as one that pads the tile, stays zeros whatever `eps` is.
    """
    floor = math.sqrt(eps)
    largest = clamp(reduce(absolute(x), "max"), max(floor, _LEAST_NORMAL), 1 / _LEAST_NORMAL)
    scale = ((254 << 23) - (largest.bitcast(integer(32)) & _EXPONENT_BITS)).bitcast(f32())
    scaled, scaled_floor = x * scale, scale * floor
    mean = reduce(scaled * scaled, "sum") * (1 / width) + (scaled_floor * scaled_floor + _LEAST_NORMAL)
    inverse = exp2(log(mean) * (-0.5 * LOG2_E))
    return scaled * inverse, scale * inverse


def _load_rows(kernel: KernelScope, operand: Value | None, place: tuple[list[Any], list[int]]) -> Any:
    """A tile of f32, or None for an operand that is absent."""
    return None if operand is None else kernel.buffer(operand, 2).box(*place).load().to(f32())


def load_parameters(kernel: KernelScope, op: Any, head: Expr) -> dict[str, Expr]:
    """Those that `op` has, each as one row of f32."""
    width = op.x.type.shape[3]
    columns, found = next_power_of_two(width), {}
    for name in ("weight", "bias"):
        if (value := getattr(op, name)) is not None:
            found[name] = kernel.buffer(value).box([0], [columns]).load().to(f32())
    if op.g_bias is not None:
        found["g_bias"] = (
            kernel.buffer(op.g_bias).box([head * width], [columns], {0: (head + 1) * width}).load().to(f32())
        )
    return found


def affine(normal: Expr, parameters: dict[str, Expr]) -> Expr:
    weighted = normal * parameters["weight"] if "weight" in parameters else normal
    return weighted + parameters["bias"] if "bias" in parameters else weighted


def biased_gate(g: Expr, parameters: dict[str, Expr]) -> Expr:
    return g + parameters["g_bias"] if "g_bias" in parameters else g


@lowers(kda.GatedNorm)
def gated_norm(op: kda.GatedNorm, host: Host) -> list[Value]:
    sizes, (_, _, heads, width) = [size(op.x, 0), size(op.x, 1)], op.x.type.shape
    workgroup, rows = for_gated_norm().fit(host.target, width)
    y, summed = allocate(op.y.type, sizes), allocate(op.summed.type, sizes) if users(op.summed) else None
    with host.kernel("kda_gated_norm", workgroup, ceil_div(sizes[0] * sizes[1], rows) * heads) as kernel:
        head = kernel.item % heads
        place = [kernel.item // heads * rows, head, 0], [rows, 1, next_power_of_two(width)]
        x, g, residual = (_load_rows(kernel, each, place) for each in (op.x, op.g, op.residual))
        x = x if residual is None else x + residual
        parameters = load_parameters(kernel, op, head)
        result = affine(normalize_rows(x, width, op.eps)[0], parameters)
        if g is not None:
            g = biased_gate(g, parameters)
            result *= g * sigmoid(g) if op.activation == "silu" else sigmoid(g)
        kernel.buffer(y, 2).box(*place).store(result.to(y.type.element_type))
        if summed is not None:
            kernel.buffer(summed, 2).box(*place).store(x.to(summed.type.element_type))
    return [y, y if summed is None else summed]
