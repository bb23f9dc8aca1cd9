"""The tensors that NSA's ops take, and the types of those that they give."""

from dataclasses import replace

from trilith.dialect.composite import INDEX_TYPES, Axis, Tensor, size_of, tensor_type
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import integer

BATCH = Axis("batch", dynamic=True, least=0)
QUERY_LENGTH = Axis("query length", dynamic=True, least=0)
KEY_LENGTH = Axis("key length", dynamic=True, least=0)
POOLED_LENGTH = Axis("pooled length", dynamic=True, least=0)
BOUNDARIES = Axis("boundary count", dynamic=True)
QUERY_HEADS = Axis("query head count")
KEY_HEADS = Axis("key head count")
KEY_WIDTH = Axis("key width")
VALUE_WIDTH = Axis("value width")
LIST_LENGTH = Axis("list length")

_ROWS = (BATCH, QUERY_LENGTH, QUERY_HEADS)
_GROUPS = (BATCH, QUERY_LENGTH, KEY_HEADS)

RAW = {
    "q": Tensor((*_ROWS, KEY_WIDTH)),
    "k": Tensor((BATCH, KEY_LENGTH, KEY_HEADS, KEY_WIDTH), like="q"),
    "v": Tensor((BATCH, KEY_LENGTH, KEY_HEADS, VALUE_WIDTH), like="q"),
    **dict.fromkeys(("gate", "g_cmp", "g_slc", "g_swa"), Tensor(_ROWS)),
    **dict.fromkeys(("addend", "forced"), Tensor((*_ROWS, VALUE_WIDTH), like="q")),
    "forced_lse": Tensor(_ROWS, ("f32",)),
    "block_indices": Tensor((*_GROUPS, LIST_LENGTH), INDEX_TYPES),
    "block_counts": Tensor(_GROUPS, INDEX_TYPES),
    **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k", "cu_entries"), Tensor((BOUNDARIES,), INDEX_TYPES)),
}
LOCAL = {name: rule for name, rule in RAW.items() if name not in ("forced", "forced_lse")}  # which are its results
POOLED = RAW | {
    "k": Tensor((BATCH, POOLED_LENGTH, KEY_HEADS, KEY_WIDTH), like="q"),
    "v": Tensor((BATCH, POOLED_LENGTH, KEY_HEADS, VALUE_WIDTH), like="q"),
}
SCORING = POOLED | {"lse": Tensor(_ROWS, ("f32",))}
POOLING = {
    "x": Tensor((BATCH, KEY_LENGTH, KEY_HEADS, Axis("width"))),
    "cu_seqlens": Tensor((BOUNDARIES,), INDEX_TYPES),
}
UNPOOLING = POOLING | {
    "d_pooled": Tensor((BATCH, POOLED_LENGTH, KEY_HEADS, Axis("width")), like="x"),
    "addend": replace(POOLING["x"], like="x"),
}
UNCOMBINING = {
    "branch": Tensor((*_ROWS, VALUE_WIDTH)),
    "gate": Tensor(_ROWS),
    "d_output": Tensor((*_ROWS, VALUE_WIDTH), like="branch"),
}
COMBINING = {"branches": Tensor((*_ROWS, VALUE_WIDTH)), "gates": Tensor(_ROWS)}


def with_gradients(forward: dict[str, Tensor]) -> dict[str, Tensor]:
    """The operands of a branch's backward op."""
    return (
        forward
        | dict.fromkeys(("attention", "d_output"), forward["addend"])
        | dict.fromkeys(("lse", "d_lse"), Tensor(_ROWS, ("f32",)))
        | {f"d{name}_addend": replace(forward[name], like="q") for name in "qkv"}
    )


def output_type(q: Value, v: Value) -> ir.Type:
    return tensor_type([size_of(q, 0), size_of(q, 1), size_of(q, 2), size_of(v, 3)], q.type.element_type)


def lse_type(q: Value) -> ir.Type:
    return tensor_type([size_of(q, 0), size_of(q, 1), size_of(q, 2)], ir.F32Type.get())


def indices_type(q: Value, k: Value, slots: int) -> ir.Type:
    return tensor_type([size_of(q, 0), size_of(q, 1), size_of(k, 2), slots], integer(32))


def pooled_type(x: Value, cu_seqlens: Value | None, block_size: int) -> ir.Type:
    length = size_of(x, 1)
    if cu_seqlens is None:
        entries = None if length is None else -(-length // block_size)
    else:
        boundaries = size_of(cu_seqlens, 0)
        entries = None if length is None or boundaries is None else length // block_size + boundaries - 1
    return tensor_type([size_of(x, 0), entries, size_of(x, 2), size_of(x, 3)], x.type.element_type)
