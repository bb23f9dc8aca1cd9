"""Views between the ops of a decoding step. As PyTorch's ops they would cut the step into parts, which cannot fuse."""

from math import prod
from typing import Any, NamedTuple

from trilith.dialect import kda, torch
from trilith.dialect.declared import overwritten
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.structure import name_of, producer

_IN_ORDER = "view", "_unsafe_view", "reshape", "unsqueeze", "squeeze", "squeeze.dim", "squeeze.dims", "clone"
_PIECES = "split.Tensor", "split_with_sizes", "unbind.int"


class _Channels(NamedTuple):
    """A tensor that holds, in row-major order, all of `source` or a run of each token's channels."""

    source: Value
    run: range | None = None


def raise_views(cast: Any) -> Any:
    """`cast` gives a composite op its operand. The ops that it may come from have no gradients, so none is lost."""
    found, shape = _trace(cast.operands[0]), torch.known_type(cast.result).sizes
    if found is None or torch.uncast(cast.result) == found.source or not shape or 0 in shape:
        return None
    if shape.count(None) != (None in torch.known_type(found.source).sizes):
        return None
    updated = (overwritten(each) for op in cast.operation.block.operations for each in op.results)
    if any((other := _trace(each)) and other.source == found.source for each in updated if each is not None):
        return None
    with ir.InsertionPoint(cast):
        source, run = found
        taken = source if run is None else kda.SliceChannels(source, run.start, len(run)).result
        cast.result.replace_all_uses_with(kda.Reshape.to(taken, shape))
    return cast


def _trace(value: Value) -> _Channels | None:
    value = torch.uncast(value)
    if (op := producer(value)) is None:
        return None
    if isinstance(op, kda.ConvolveUpdate | kda.Recurrent):
        return _Channels(value) if value == op.results[0] else None
    view = producer(op.operands[0]) if name_of(op) == "torch.prim.ListUnpack" else op
    name = "" if view is None else torch.full_name(view).removeprefix("torch.aten.")
    if name not in (*_IN_ORDER, *_PIECES, "slice.Tensor", "select.int") or not (found := _trace(view.operands[0])):
        return None
    if name in _IN_ORDER:
        return found
    sizes, axis = torch.known_type(view.operands[0]).sizes, torch.literal(view.operands[-1 if name in _PIECES else 1])
    lengths = [_row_length(each) for each in op.results]
    if not isinstance(axis, int) or None in (whole := _row_length(view.operands[0]), *lengths):
        return None
    if name in _PIECES:
        first = sum(each or 0 for each in lengths[: value.result_number])
    elif isinstance(start := torch.literal(view.operands[2]) or 0, int) and _has_unit_step(view):
        first = slice(start, None).indices(sizes[axis] or 0)[0] * prod(each or 0 for each in sizes[axis:][1:])
    else:
        return None
    if axis % len(sizes) == 0 or any(each != 1 for each in sizes[1 : axis % len(sizes)]):
        return None
    return found if lengths == [whole] else _narrowed(found, whole or 0, first, lengths[value.result_number] or 0)


def _row_length(value: Value) -> int | None:
    """The elements at one place of the first axis."""
    sizes = torch.known_type(value).sizes[1:]
    return None if None in sizes else prod(each or 0 for each in sizes)


def _has_unit_step(view: Any) -> bool:
    return len(view.operands) < 5 or torch.is_literal(view.operands[4], 1)


def _narrowed(found: _Channels, whole: int, first: int, count: int) -> _Channels | None:
    """Only for one token of each sequence: a slice is a copy unless the convolution fuses with what reads it."""
    op = producer(found.source)
    if not isinstance(op, kda.ConvolveUpdate) or op.cu_seqlens is not None or found.source.type.shape[1] != 1:
        return None
    run = found.run or range(found.source.type.shape[2])
    return _Channels(found.source, run[first : first + count]) if len(run) == whole and count else None
