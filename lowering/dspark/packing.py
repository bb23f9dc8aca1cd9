"""Target logits that are packed, so that each request has a range of their rows."""

from trilith.dialect import dspark
from trilith.language.arithmetic import Expr, maximum
from trilith.language.tiles import as_index
from trilith.lowering.host import runtime_assert, size


def check_offsets(op: dspark.Judge | dspark.Accept) -> None:
    if op.cu_seqlens is not None:
        fits = size(op.cu_seqlens, 0) == size(op.draft_tokens, 0) + 1
        runtime_assert(fits, "'cu_seqlens' must have one entry more than there are requests")


def row_range(start: Expr, stop: Expr) -> tuple[Expr, Expr]:
    """The first row and the number of rows, from two entries of `cu_seqlens`. Neither is negative."""
    first = maximum(as_index(start), 0)
    return first, maximum(as_index(stop), first) - first
