"""Rules on the contents of a call's tensors. They read them on the host."""

from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any

from trilith.dialect.spec import MismatchError, expect


def lengths(boundaries: Any, total: int) -> list[int]:
    return [total] if boundaries is None else [stop - start for start, stop in pairwise(boundaries.tolist())]


def positions(queries: list[int], keys: list[int]) -> list[int]:
    """Of each query among the keys of its sequence, from the sequences' lengths."""
    found: list[int] = []
    for rows, length in zip(queries, keys, strict=True):
        sequence = f"a sequence of {rows} queries and {length} keys"
        expect(rows <= length, "cu_seqlens_q", sequence, "no more queries than keys")
        found += range(length - rows, length)
    return found


def check_boundaries(name: str, boundaries: Any, length: int) -> None:
    if boundaries is not None:
        bounds = boundaries.tolist()
        ascend = bounds[0] == 0 and bounds[-1] == length and bounds == sorted(bounds)
        expect(ascend, name, bounds, f"boundaries that ascend from 0 to the length {length}")


def check_counts(counts: Any, most: int) -> None:
    if (counts > most).any():
        raise MismatchError("block_counts", int(counts.max()), f"at most max_block_count, which is {most}")


def check_distinct(lists: Any, counts: Any, own_blocks: list[int]) -> None:
    live = (lists >= 0) & (lists <= lists.new_tensor(own_blocks)[:, None, None])
    if counts is not None:
        live &= counts.new_tensor(range(lists.shape[3])) < counts[..., None]
    ordered = lists.masked_fill(~live, -1).sort(-1).values
    if len(repeats := ((ordered[..., 1:] == ordered[..., :-1]) & (ordered[..., 1:] >= 0)).nonzero()):
        place = repeats[0].tolist()
        found = f"block {int(ordered[tuple(place)])} twice in the list at {place[:3]}"
        raise MismatchError("block_indices", found, "distinct blocks")


def check_entries(name: str, total: int, cu_entries: Any, keys: list[int], entry_length: int, stride: int) -> None:
    needs = [max(0, (length - entry_length) // stride + 1) for length in keys]
    if cu_entries is None:
        starts = accumulate((-(-length // stride) for length in keys), initial=0)
        needed = max((start + need for start, need in zip(starts, needs, strict=False) if need), default=0)
        expect(total >= needed, name, f"{total} pooled entries", f"at least {needed} for these cu_seqlens")
        return
    bounds = cu_entries.tolist()
    suffice = all(stop - start >= need for (start, stop), need in zip(pairwise(bounds), needs, strict=True))
    expected = f"boundaries within the {total} entries of {name} that leave the sequences at least {needs}"
    expect(bounds[0] >= 0 and bounds[-1] <= total and suffice, "cu_entries", bounds, expected)


def check_requests(rows: int, key_pages: Any, table: Any, totals: Any, boundaries: Any) -> None:
    """Those with new tokens must lie within the cache. Entries past a request's last page may hold anything."""
    pages, page_size, *_ = key_pages.shape
    capacity = table.shape[1] * page_size
    served = rows > 0 if boundaries is None else boundaries[1:] > boundaries[:-1]
    if len(wild := (served & ((totals < 0) | (totals > capacity))).nonzero()):
        found = f"{int(totals[wild[0]])} for request {int(wild[0])}"
        raise MismatchError("lengths", found, f"from 0 to the {capacity} tokens that the cache holds")
    in_use = _page_starts(table, page_size) < (totals * served)[:, None]
    if len(wild := (in_use & ((table < 0) | (table >= pages))).nonzero()):
        request, number = wild[0].tolist()
        found = f"page {int(table[request, number])} at {[request, number]}"
        raise MismatchError("page_table", found, f"one of the cache's {pages} pages")


def check_unshared(key_pages: Any, table: Any, totals: Any, new_counts: list[int]) -> None:
    """Requests may share the pages of a prefix, but not one that takes new tokens."""
    pages, page_size, *_ = key_pages.shape
    starts, new = _page_starts(table, page_size), totals.new_tensor(new_counts)
    in_use = (table >= 0) & (table < pages) & (starts < totals[:, None])
    written = in_use & (starts + page_size > (totals - new)[:, None]) & (new > 0)[:, None]
    uses = table[in_use].bincount(minlength=pages)
    if len(shared := table[written][uses[table[written]] > 1]):
        found = f"page {int(shared[0])} at {(in_use & (table == shared[0])).nonzero().tolist()}"
        raise MismatchError("page_table", found, "a page that takes new tokens to be listed once")


def new_entries(
    rows: int, given: int, totals: Any, cu_seqlens: Any, cu_entries: Any, entry_length: int, stride: int
) -> list[range]:
    """For each request, which of the `given` entries are those that end among its new tokens."""
    if cu_seqlens is None:
        counts, spans = [rows] * len(totals), [range(given)] * len(totals)
    else:
        counts = [len(span) for span in _spans(cu_seqlens.tolist(), rows)]
        starts = accumulate((-(-count // stride) for count in counts), initial=0)
        spans = _spans(starts if cu_entries is None else cu_entries.tolist(), given)
    found = []
    for request, (length, count, span) in enumerate(zip(totals.tolist(), counts, spans, strict=True)):
        before, after = (max(0, (tokens - entry_length) // stride + 1) for tokens in (length - count, length))
        expected = f"at least the {after - before} that end among its new tokens"
        expect(len(span) >= after - before, "k_cmp", f"{len(span)} entries for request {request}", expected)
        found.append(span[: after - before])
    return found


def _spans(boundaries: Iterable[int], total: int) -> list[range]:
    return [range(*pair) for pair in pairwise(min(max(each, 0), total) for each in boundaries)]


def _page_starts(table: Any, page_size: int) -> Any:
    return (table.new_ones(table.shape[1]).cumsum(0) - 1) * page_size
