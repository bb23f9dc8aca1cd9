"""The rules on NSA's arguments that go beyond each tensor's rank, dtype and shared axes."""

from itertools import accumulate, pairwise

import torch
from torch import Tensor

from trilith._torch.checks import mismatch
from trilith._torch.operator import Fields
from trilith.nsa._reference.chunks import chunks, spans
from trilith.nsa._reference.views import entries_within, entry_shape


def check_scoring(fields: Fields) -> None:
    q, k = fields["q"], fields["k"]
    if q.shape[2] % k.shape[2] != 0:
        raise ValueError(mismatch("q", f"{q.shape[2]} heads", f"a multiple of the {k.shape[2]} heads of k"))
    if fields.get("window_size") and "g_swa" in fields and fields["g_swa"] is None:
        raise ValueError(mismatch("g_swa", None, f"a gate for the window of {fields['window_size']} keys"))
    queries, keys = q.shape[1], _key_length(fields)
    if queries > keys:
        raise ValueError(mismatch("q", f"query length {queries}", f"at most the key length {keys}"))
    if fields["cu_seqlens"] is not None:
        _check_one_batch("q", q)
        if fields["cu_seqlens_k"] is None and queries != keys:
            expected = f"a (query, key) pair of them for {queries} queries and {keys} keys"
            raise ValueError(mismatch("cu_seqlens", "one tensor", expected))
    elif fields["cu_seqlens_k"] is not None:
        raise ValueError(mismatch("cu_seqlens", None, "the queries' boundaries beside cu_seqlens_k"))
    if name := _compressed_keys(fields):
        _check_entries(fields, name)


def _compressed_keys(fields: Fields) -> str | None:
    """The name of the caller's compressed keys, if the op takes any."""
    return "k" if "key_length" in fields else "k_cmp" if fields.get("k_cmp") is not None else None


def _check_entries(fields: Fields, name: str) -> None:
    block_size = fields["block_size"]
    length, stride = entry_shape(block_size, fields["entry_length"], fields["stride"])
    if stride > length:
        raise ValueError(mismatch("stride", stride, f"at most the entry length {length}"))
    if "slots" in fields and length > block_size:
        raise ValueError(mismatch("entry_length", length, f"at most block_size, which is {block_size}"))
    if "slots" in fields and (length % stride or block_size % stride):
        raise ValueError(mismatch("stride", stride, f"a divisor of entry_length {length} and block_size {block_size}"))
    if fields["cu_seqlens"] is None:
        if fields["cu_entries"] is not None:
            raise ValueError(mismatch("cu_seqlens", None, "the tokens' boundaries beside cu_entries"))
        found, keys = fields[name].shape[1], _key_length(fields)
        if found < (needed := (keys - length) // stride + 1):
            raise ValueError(mismatch(name, f"{found} pooled entries", f"at least {needed} for key_length {keys}"))


def check_pooling(fields: Fields) -> None:
    if fields["cu_seqlens"] is not None:
        _check_one_batch("x", fields["x"])


def check_combining(fields: Fields) -> None:
    branches, gates = len(fields["branches"]), len(fields["gates"])
    if gates != branches:
        raise ValueError(mismatch("gates", f"{gates} tensors", f"{branches}, one for each of branches"))


def check_values(fields: Fields) -> None:
    q, key_length = fields["q"], _key_length(fields)
    _check_boundaries("cu_seqlens", fields["cu_seqlens"], q.shape[1])
    _check_boundaries("cu_seqlens_k", fields["cu_seqlens_k"], key_length)
    if name := _compressed_keys(fields):
        _check_entry_boundaries(fields, name)
    counts, slots = fields.get("block_counts"), fields.get("slots")
    if counts is not None and slots is not None and (counts > slots).any():
        raise ValueError(mismatch("block_counts", int(counts.max()), f"at most max_block_count, which is {slots}"))
    # `chunks` itself refuses a sequence with more queries than keys.
    for chunk in chunks(q, key_length, fields["cu_seqlens"], fields["cu_seqlens_k"]):
        if fields.get("block_indices") is not None:
            lists = fields["block_indices"][:, chunk.rows, :, :slots]
            live = (lists >= 0) & (lists <= chunk.positions[..., None] // fields["block_size"])
            if counts is not None:
                live &= torch.arange(lists.shape[3], device=lists.device) < counts[:, chunk.rows, :, None]
            _check_distinct(lists.masked_fill(~live, -1), chunk.rows.start)


def check_pooling_values(fields: Fields) -> None:
    _check_boundaries("cu_seqlens", fields["cu_seqlens"], fields["x"].shape[1])


def _key_length(fields: Fields) -> int:
    length: int = fields["key_length"] if "key_length" in fields else fields["k"].shape[1]
    return length


def _check_one_batch(name: str, value: Tensor) -> None:
    if value.shape[0] != 1:
        raise ValueError(mismatch(name, f"batch {value.shape[0]}", "1, since cu_seqlens packs the sequences"))


def _check_boundaries(name: str, cu_seqlens: Tensor | None, length: int) -> None:
    if cu_seqlens is None:
        return
    bounds = cu_seqlens.tolist()
    if bounds[0] != 0 or bounds[-1] != length or any(first > second for first, second in pairwise(bounds)):
        raise ValueError(mismatch(name, bounds, f"boundaries that ascend from 0 to the length {length}"))


def _check_entry_boundaries(fields: Fields, name: str) -> None:
    length, stride = entry_shape(fields["block_size"], fields["entry_length"], fields["stride"])
    key_bounds = fields["cu_seqlens"] if fields["cu_seqlens_k"] is None else fields["cu_seqlens_k"]
    sizes, total = [len(span) for span in spans(key_bounds, _key_length(fields))], fields[name].shape[1]
    needs = [entries_within(size, length, stride) for size in sizes]
    if fields["cu_entries"] is None:
        starts = accumulate((-(-size // stride) for size in sizes[:-1]), initial=0)
        needed = max((start + need for start, need in zip(starts, needs, strict=False) if need), default=0)
        if total < needed:
            raise ValueError(mismatch(name, f"{total} pooled entries", f"at least {needed} for these cu_seqlens"))
        return
    bounds = fields["cu_entries"].tolist()
    short = any(stop - start < need for (start, stop), need in zip(pairwise(bounds), needs, strict=True))
    if bounds[0] < 0 or bounds[-1] > total or short:
        expected = f"boundaries within the {total} entries of {name} that leave the sequences at least {needs}"
        raise ValueError(mismatch("cu_entries", bounds, expected))


def _check_distinct(lists: Tensor, first_row: int) -> None:
    ordered = lists.sort(-1).values
    repeats = ((ordered[..., 1:] == ordered[..., :-1]) & (ordered[..., 1:] >= 0)).nonzero()
    if len(repeats):
        batch, row, head, slot = repeats[0].tolist()
        found = f"block {int(ordered[batch, row, head, slot])} twice in the list at {[batch, first_row + row, head]}"
        raise ValueError(mismatch("block_indices", found, "distinct blocks"))
