"""KDA under a gate that was broadcast over the channels is the gated delta rule, whose kernels do less."""

from trilith.dialect import kda, torch
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.torch import TensorType, known_type, operands_of, type_of

_BROADCASTS = "aten.expand", "aten.broadcast_to", "aten.repeat"
_COPIES = "aten.clone", "aten.contiguous"
_CONVERSIONS = "prims.convert_element_type", "aten._to_copy", "aten.to.dtype"


def raise_head_gate(op: kda.Chunk | kda.Prefill | kda.Recurrent) -> ir.OpView | None:
    """`dt_bias` would tell the channels apart again."""
    if op.has_head_gate or op.dt_bias is not None or not _is_uniform(g := torch.uncast(op.g)):
        return None
    with ir.InsertionPoint(op):
        raised = type(op)(**op.fields() | {"g": torch.to_builtin(_first_channel(g))})
    for old, new in zip(op.results, raised.results, strict=True):
        old.replace_all_uses_with(new)
    return op


def _is_uniform(value: Value) -> bool:
    """Whether all the elements along its last axis are surely equal."""
    if (found := type_of(value)) is None:
        return False
    if found.sizes[-1:] in ((), (1,)):
        return True
    if source := operands_of(value, *_BROADCASTS, *_COPIES, *_CONVERSIONS):
        return _is_uniform(source[0])
    source = operands_of(value, "aten.repeat_interleave.self_int")
    return bool(source) and not torch.is_literal(source[2], None) and _is_uniform(source[0])


def _first_channel(g: Value) -> Value:
    """Taken from before the copies, so that the whole gate need not be made."""
    source = operands_of(g, *_COPIES) or operands_of(g, "aten.repeat")
    if source and len(known_type(source[0]).sizes) == 4 and (operands_of(g, *_COPIES) or _repeats_channels(source[1])):
        return _first_channel(source[0])
    sizes, element = known_type(g)
    return torch.create("aten.select.int", [g, 3, 0], TensorType(sizes[:3], element))


def _repeats_channels(counts: Value) -> bool:
    *rows, _ = operands_of(counts, "prim.ListConstruct") or [counts]
    return len(rows) == 3 and all(torch.is_literal(each, 1) for each in rows)
