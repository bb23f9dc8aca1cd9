"""The rules on a paged cache that go beyond each tensor's rank, dtype and shared axes."""

from itertools import pairwise

import torch
from torch import Tensor

from trilith._torch.checks import mismatch
from trilith._torch.operator import Fields


def check_cache(fields: Fields) -> None:
    page_size, block_size = fields["key_pages"].shape[1], fields["block_size"]
    if page_size % block_size:
        raise ValueError(mismatch("key_pages", f"page size {page_size}", f"a multiple of block_size {block_size}"))
    if (blocks := fields["pooled_keys"].shape[1]) != page_size // block_size:
        expected = f"{page_size // block_size}, one for each block of {block_size} in a page of {page_size}"
        raise ValueError(mismatch("pooled_keys", f"{blocks} entries a page", expected))
    name, new = _new_tokens(fields)
    requests, boundaries = fields["lengths"].shape[0], fields["cu_seqlens"]
    if boundaries is None:
        if new.shape[0] != requests:
            raise ValueError(mismatch(name, f"batch {new.shape[0]}", f"{requests}, one for each of lengths"))
        if new.shape[1] > (capacity := fields["page_table"].shape[1] * page_size):
            raise ValueError(mismatch(name, f"{new.shape[1]} tokens", f"at most the {capacity} that the cache holds"))
    elif new.shape[0] != 1:
        raise ValueError(mismatch(name, f"batch {new.shape[0]}", "1, since cu_seqlens packs the sequences"))
    elif boundaries.shape[0] != requests + 1:
        expected = f"{requests + 1} for the {requests} requests of lengths"
        raise ValueError(mismatch("cu_seqlens", f"{boundaries.shape[0]} boundaries", expected))


def check_attention(fields: Fields) -> None:
    check_cache(fields)
    heads, groups = fields["q"].shape[2], fields["key_pages"].shape[2]
    if heads % groups:
        raise ValueError(mismatch("q", f"{heads} heads", f"a multiple of the {groups} heads of key_pages"))
    if fields["window_size"] and fields["g_swa"] is None:
        raise ValueError(mismatch("g_swa", None, f"a gate for the window of {fields['window_size']} keys"))


def check_requests(fields: Fields) -> None:
    """Those with new tokens must lie within the cache. Entries past a request's last page may hold anything."""
    (pages, page_size, *_), table, lengths = fields["key_pages"].shape, fields["page_table"], fields["lengths"]
    capacity, boundaries = table.shape[1] * page_size, fields["cu_seqlens"]
    served = _new_tokens(fields)[1].shape[1] > 0 if boundaries is None else boundaries[1:] > boundaries[:-1]
    if len(wild := (served & ((lengths < 0) | (lengths > capacity))).nonzero()):
        found = f"{int(lengths[wild[0]])} for request {int(wild[0])}"
        raise ValueError(mismatch("lengths", found, f"from 0 to the {capacity} tokens that the cache holds"))
    in_use = _page_starts(fields) < (lengths * served)[:, None]
    if len(wild := (in_use & ((table < 0) | (table >= pages))).nonzero()):
        request, number = wild[0].tolist()
        found = f"page {int(table[request, number])} at {[request, number]}"
        raise ValueError(mismatch("page_table", found, f"one of the cache's {pages} pages"))


def check_values(fields: Fields) -> None:
    """A length of 0 marks a request as padding."""
    capacity = fields["page_table"].shape[1] * fields["key_pages"].shape[1]
    for request, (length, new) in enumerate(zip(fields["lengths"].tolist(), _new_counts(fields), strict=True)):
        if length != 0 and not new <= length <= capacity:
            expected = f"0, or from its {new} new tokens to the {capacity} that page_table can hold"
            raise ValueError(mismatch("lengths", f"{length} for request {request}", expected))
    check_requests(fields)


def check_append_values(fields: Fields) -> None:
    """Requests may share the pages of a prefix, but not one that takes new tokens."""
    check_values(fields)
    table, lengths, page_size = fields["page_table"], fields["lengths"], fields["key_pages"].shape[1]
    known = (table >= 0) & (table < fields["key_pages"].shape[0])
    in_use = known & (_page_starts(fields) < lengths[:, None])
    new = torch.tensor(_new_counts(fields), device=table.device)
    written = in_use & (_page_starts(fields) + page_size > (lengths - new)[:, None]) & (new > 0)[:, None]
    uses = torch.bincount(table[in_use], minlength=fields["key_pages"].shape[0])
    if len(shared := table[written][uses[table[written]] > 1]):
        found = f"page {int(shared[0])} at {(in_use & (table == shared[0])).nonzero().tolist()}"
        raise ValueError(mismatch("page_table", found, "a page that takes new tokens to be listed once"))


def _new_tokens(fields: Fields) -> tuple[str, Tensor]:
    name = "q" if "q" in fields else "k"
    return name, fields[name]


def _new_counts(fields: Fields) -> list[int]:
    batch, rows, *_ = _new_tokens(fields)[1].shape
    if fields["cu_seqlens"] is None:
        return [rows] * batch
    bounds = fields["cu_seqlens"].tolist()
    counts = [second - first for first, second in pairwise(bounds)]
    if bounds[0] != 0 or bounds[-1] > rows or min(counts, default=0) < 0:
        raise ValueError(mismatch("cu_seqlens", bounds, f"boundaries that ascend from 0 to at most {rows}"))
    return counts


def _page_starts(fields: Fields) -> Tensor:
    table, page_size = fields["page_table"], int(fields["key_pages"].shape[1])
    return torch.arange(table.shape[1], device=table.device) * page_size
