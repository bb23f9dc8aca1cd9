"""Cuts NSA's queries into runs that stay within one sequence and whose logits fit in memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

LOGITS_PER_CHUNK = 1 << 24
ROWS_PER_CHUNK = 128  # so that even below that limit, memory is linear in the length


@dataclass(frozen=True)
class Chunk:
    rows: slice  # of the query tensor
    start: int  # the position of the first row in its sequence
    stop: int
    first_key: int  # where the sequence begins in the raw keys
    first_entry: int  # and where in the pooled ones
    positions: Tensor  # [rows, 1]


def spans(cu_seqlens: Tensor | None, length: int) -> list[range]:
    """The tokens of each sequence."""
    if cu_seqlens is None:
        return [range(length)]
    bounds = cu_seqlens.tolist()
    if any(first > second for first, second in pairwise([0, *bounds, length])):
        raise ValueError(f"cu_seqlens: found {bounds}, expected boundaries that ascend from 0 to the length {length}")
    return [range(first, second) for first, second in pairwise(bounds)]


def chunks(
    q: Tensor,
    key_length: int,
    cu_seqlens: Tensor | None,
    cu_seqlens_k: Tensor | None,
    stride: int = 1,
    cu_entries: Tensor | None = None,
) -> Iterator[Chunk]:
    """`stride` is the number of tokens from one key to the next. Keys share the queries' boundaries by default."""
    key_bounds = cu_seqlens if cu_seqlens_k is None else cu_seqlens_k
    batch, query_length, heads, _ = q.shape
    first_entry = 0
    sequences = zip(spans(cu_seqlens, query_length), spans(key_bounds, key_length), strict=True)
    for number, (queries, keys) in enumerate(sequences):
        if cu_entries is not None:
            first_entry = int(cu_entries[number])
        if len(queries) > len(keys):
            found = f"a sequence of {len(queries)} queries and {len(keys)} keys"
            raise ValueError(f"cu_seqlens: found {found}, expected no more queries than keys")
        entries = -(-len(keys) // stride)
        step = max(1, min(ROWS_PER_CHUNK, LOGITS_PER_CHUNK // max(1, batch * heads * entries)))
        # An empty sequence gets an empty chunk, so that an empty result still has a gradient.
        for offset in range(0, max(1, len(queries)), step):
            rows = queries[offset : offset + step]
            start = len(keys) - len(queries) + offset
            stop = start + len(rows)
            positions = torch.arange(start, stop, device=q.device)[:, None]
            yield Chunk(slice(rows.start, rows.stop), start, stop, keys.start, first_entry, positions)
        first_entry += entries
