"""Attention under a causal sliding-window mask is NSA's window branch.

`scaled_dot_product_attention` arrives whole, or as torch decomposes it, which is torch-mlir's default:

    scores = unfold(bmm(fold(widen(q) * factor), fold(transpose(repeat(widen(k))) * factor))) + mask
    output = narrow(unfold(bmm(fold(where(all(scores == -inf), 0, softmax(scores))), fold(repeat(widen(v))))))

`fold` merges the batch with the heads, and `repeat` gives each query head a copy of its group's keys.
"""

import math
from typing import Any, NamedTuple

from trilith.dialect import nsa, torch
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import FLOAT_TYPES
from trilith.dialect.structure import name_of
from trilith.dialect.torch import is_literal, known_type, literal, operands_of, type_of
from trilith.passes.nsa.masks import Extent, extent, window_of
from trilith.passes.raising import readers, sole_reader

_WIDEST = 256  # of the heads that the kernels take
_HEADS_AND_TOKENS = (0, 2, 1, 3)
_CONVERSION = "prims.convert_element_type"


class _Attention(NamedTuple):
    q: Value  # [batch, heads, tokens, width], like the next two
    k: Value
    v: Value
    mask: Value
    scale: float | None
    last: Any  # the op that gives the output


def raise_window(op: ir.OpView) -> Any:
    """`op` is the whole attention, or its second product."""
    attention = _decomposed(op) if name_of(op) == "torch.aten.bmm" else _whole(op)
    window = attention and window_of(attention.mask)
    if not attention or not window or not _fits(attention, window[1]):
        return None
    with ir.InsertionPoint(attention.last):
        q, k, v = (torch.to_builtin(torch.permute(each, _HEADS_AND_TOKENS)) for each in attention[:3])
        scale = q.type.shape[3] ** -0.5 if attention.scale is None else attention.scale
        raised = nsa.WindowAttention(q, k, v, window=min(window[0], 2**31 - 1), scale=scale)
        output = torch.permute(torch.to_torch(raised.output), _HEADS_AND_TOKENS)
        attention.last.result.replace_all_uses_with(_with_hidden_nans(output, attention.k, attention.v))
    return attention.last


def _with_hidden_nans(output: Value, k: Value, v: Value) -> Value:
    """PyTorch computes with the tokens that its mask hides, so a NaN in any of them reaches every query of the head."""
    like, (batch, groups, _, width) = known_type(output), known_type(v).sizes

    def mean(tensor: Value, axes: list[int], columns: int | None) -> Value:
        reduced = like._replace(sizes=(batch, groups, 1, columns))
        return torch.create("aten.mean.dim", [tensor, axes, True, None], reduced)

    # A term times 0 adds nothing, unless it is NaN or infinite.
    of_values = mean(v, [2], width)
    found = torch.create("aten.add.Tensor", [of_values, mean(k, [2, 3], 1), 0], known_type(of_values))
    if (heads := like.sizes[1]) and groups and groups not in (1, heads):
        each = like._replace(sizes=(batch, heads, 1, width))
        found = torch.create("aten.repeat_interleave.self_int", [found, heads // groups, 1, None], each)
    return torch.create("aten.add.Tensor", [output, found, 0], like)


def _fits(attention: _Attention, side: Extent) -> bool:
    """Whether nothing is broadcast but the mask, and there are as many queries as keys."""
    types = [type_of(each) for each in (*attention[:3], attention.last.result)]
    q, k, v, output = (each if each and len(each.sizes) == 4 else None for each in types)
    if not (q and k and v and output) or q.element not in FLOAT_TYPES or not q.element == k.element == v.element:
        return False
    (batch, heads, tokens, width), (_, groups, _, value_width) = q.sizes, v.sizes
    if not (heads and groups and width and value_width) or heads % groups or max(width, value_width) > _WIDEST:
        return False
    square = tokens == (side if isinstance(side, int) else None)
    shapes = k.sizes == (batch, groups, tokens, width) and v.sizes[:3] == k.sizes[:3]
    finite = attention.scale is None or math.isfinite(attention.scale)
    return square and shapes and finite and output == q._replace(sizes=(*q.sizes[:3], value_width))


def _whole(op: ir.OpView) -> _Attention | None:
    q, k, v, mask, dropout, causal, scale, _ = op.operands
    plain = is_literal(dropout, 0) and is_literal(causal, False) and isinstance(literal(scale), float | None)
    return _Attention(q, k, v, mask, literal(scale), op) if plain else None


def _decomposed(product: Any) -> _Attention | None:
    last = sole_reader(product.result, "aten.view")
    rows = _leading(last.operands[1], 3) if last else None
    if last is None or rows is None:
        return None
    weights, v = (_unfolded(each, rows[:2]) for each in product.operands)
    scores = weights and _softmax_input(weights)
    masked = operands_of(scores, "aten.add.Tensor") if scores and v else []
    unfolding = operands_of(masked[0], "aten.view") if masked and is_literal(masked[2], 1) else []
    factors = operands_of(unfolding[0], "aten.bmm") if unfolding and _leading(unfolding[1], 3) == rows else []
    if not factors or not (mask := type_of(masked[1])) or mask.element == "i1":  # That one would be added as 0 and 1.
        return None
    q, keys = (_unfolded(each, rows[:2]) for each in factors)
    if q is None or keys is None:
        return None
    (q, q_factor), (keys, k_factor) = _scaled(q), _scaled(keys)
    transposing = operands_of(keys, "aten.permute")
    if not transposing or not is_literal(transposing[1], [0, 1, 3, 2]):
        return None
    inputs = q, _unrepeated(transposing[0], rows), _unrepeated(v, rows)
    widened, narrowing = [operands_of(each, _CONVERSION) for each in inputs], sole_reader(last.result, _CONVERSION)
    if all(widened) and narrowing is not None and known_type(last.result).element == "f32":
        inputs, last = (widened[0][0], widened[1][0], widened[2][0]), narrowing
    return _Attention(*inputs, masked[1], q_factor * k_factor, last)


def _leading(sizes: Value, count: int) -> list[Extent] | None:
    """The first of the four sizes in a list."""
    found = literal(sizes)
    return [extent(each) for each in found[:count]] if isinstance(found, list) and len(found) == 4 else None


def _unfolded(value: Value, batch_and_heads: list[Extent]) -> Value | None:
    """The tensor of rank 4 whose first two axes `value` merges."""
    folding = operands_of(value, "aten.view")
    if folding and (copied := operands_of(folding[0], "aten.clone")):
        folding[0] = copied[0]
    expanding = operands_of(folding[0], "aten.expand") if folding else []
    if not expanding or _leading(expanding[1], 2) != batch_and_heads or type_of(expanding[0]) != type_of(folding[0]):
        return None
    before, after = literal(expanding[1]), literal(folding[1])
    kept = isinstance(after, list) and [*map(extent, after[1:])] == [*map(extent, before[2:])]
    return expanding[0] if kept else None


def _softmax_input(weights: Value) -> Value | None:
    """No row of a window is empty, so the guard against one changes nothing."""
    guard = operands_of(weights, "aten.where.self")
    softmax = operands_of(guard[2] if guard else weights, "aten._softmax")
    if not softmax or not is_literal(softmax[1], 3, -1) or len(readers(weights)) != 1:
        return None
    if guard:
        every = operands_of(guard[0], "aten.all.dim")
        hidden = operands_of(every[0], "aten.eq.Scalar") if every and is_literal(every[1], 3, -1) else []
        if not hidden or hidden[0] != softmax[0] or not is_literal(hidden[1], -math.inf):
            return None
    return softmax[0]


def _scaled(value: Value) -> tuple[Value, float]:
    found = operands_of(value, "aten.mul.Scalar")
    return (found[0], factor) if found and isinstance(factor := literal(found[1]), float) else (value, 1.0)


def _unrepeated(value: Value, rows: list[Extent]) -> Value:
    """The keys or values from which each group's heads were copied, or else `value`."""
    merging = operands_of(value, "aten.view")
    copying = operands_of(merging[0], "aten.clone") if merging and _leading(merging[1], 3) == rows else []
    expanding = operands_of(copying[0], "aten.expand") if copying else []
    widening = operands_of(expanding[0], "aten.unsqueeze") if expanding else []
    if not widening or not is_literal(widening[1], 2) or not isinstance(sizes := literal(expanding[1]), list):
        return value
    source = type_of(widening[0])
    if source is None or len(source.sizes) != 4 or len(sizes) != 5 or source.sizes[1] != extent(sizes[1]):
        return value
    return widening[0] if [extent(sizes[0]), extent(sizes[3])] == rows[::2] else value
