"""The elementwise kernels that lie between the ops of a decoding step."""

from collections.abc import Callable, Sequence
from math import gcd, prod

from trilith.dialect import kda, plan
from trilith.dialect.definition import Value
from trilith.dialect.scalars import f32, integer
from trilith.dialect.strides import is_strided
from trilith.language.arithmetic import Expr, ceil_div, sigmoid
from trilith.lowering.donation import take_over
from trilith.lowering.host import Host, Workgroup, allocate, index, memref_type, size
from trilith.lowering.rules import lowers

_WORKGROUP = Workgroup(warps=4)
_ROWS, _COLUMNS = 4, 256


@lowers(kda.Reshape)
def reshape(op: kda.Reshape, host: Host) -> list[Value]:
    old, new = op.x.type, op.result.type
    x = _elementwise("kda_pack", host, old, [(op.x, 0)], lambda x: x) if is_strided(old) else op.x
    dynamic = [size(x, axis) for axis in range(old.rank) if old.is_dynamic_dim(axis)]
    before, after = (prod(each for each in type_.shape if each >= 0) for type_ in (old, new))
    common = gcd(before, after)
    sizes = [(index(prod(dynamic) * (before // common)) // (after // common)).value] if dynamic else []
    return [plan.Reshape(x, sizes, memref_type(new)).result]


@lowers(kda.SliceChannels)
def slice_channels(op: kda.SliceChannels, host: Host) -> list[Value]:
    return [_elementwise("kda_slice", host, op.result.type, [(op.x, op.first)], lambda x: x)]


@lowers(kda.JoinChannels)
def join_channels(op: kda.JoinChannels, host: Host) -> list[Value]:
    def join(*parts: Expr) -> Expr:
        """Outside its own channels each part reads as zeros."""
        q, k, v = (each.to(f32()).bitcast(integer(32)) for each in parts)
        return (q | k | v).bitcast(f32())

    shifted = [(x, -number * op.q.type.shape[2]) for number, x in enumerate((op.q, op.k, op.v))]
    return [_elementwise("kda_join", host, op.result.type, shifted, join)]


@lowers(kda.Silu)
def silu(op: kda.Silu, host: Host) -> list[Value]:
    return [_elementwise("kda_silu", host, op.result.type, [(op.x, 0)], lambda x: x.to(f32()) * sigmoid(x.to(f32())))]


@lowers(kda.Overwrite)
def overwrite(op: kda.Overwrite, host: Host) -> list[Value]:
    return [_elementwise("kda_overwrite", host, op.x.type, [(op.x, 0)], lambda x: x, take_over(op, "out", host))]


def _elementwise(
    name: str,
    host: Host,
    like: Value,
    sources: Sequence[tuple[Value, int]],
    formula: Callable[..., Expr],
    into: Value | None = None,
) -> Value:
    """Each source comes with the place on its last axis that goes to the result's first."""
    leading = [size(sources[0][0], axis) for axis in range(like.rank - 1)]
    result, tiles = allocate(like, leading) if into is None else into, -(-like.shape[-1] // _COLUMNS)
    with host.kernel(name, _WORKGROUP, ceil_div(index(prod(leading)), _ROWS) * tiles) as kernel:
        row, column, extents = kernel.item // tiles * _ROWS, kernel.item % tiles * _COLUMNS, [_ROWS, _COLUMNS]
        loaded = [kernel.buffer(x, len(leading)).box([row, column + first], extents).load() for x, first in sources]
        out = kernel.buffer(result, len(leading))
        out.box([row, column], extents).store(formula(*loaded).to(out.element))
    return result
