"""NSA over a paged cache in plain PyTorch: each request's pages are gathered, and given to the dense reference."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from trilith._torch.checks import mismatch
from trilith.dialect.nsa import contents
from trilith.dialect.nsa.decoding import GENERAL_CACHES
from trilith.dialect.spec import MismatchError
from trilith.nsa._reference import forward as nsa
from trilith.nsa._reference.chunks import spans


@dataclass(frozen=True)
class _Request:
    number: int
    pages: Tensor  # its row of the page table
    length: int
    rows: tuple[slice, slice]  # where its new tokens are, padding apart

    @property
    def kept(self) -> int:
        return self.length - int(self.rows[1].stop - self.rows[1].start)

    def _places(self, cache: Tensor, start: int, stop: int) -> tuple[Tensor, Tensor]:
        numbers = torch.arange(start, stop, device=cache.device)
        return self.pages[numbers // cache.shape[1]].long(), numbers % cache.shape[1]

    def read(self, cache: Tensor, start: int, stop: int) -> Tensor:
        """A batch of one."""
        return cache[self._places(cache, start, stop)][None]

    def write(self, cache: Tensor, start: int, rows: Tensor) -> None:
        cache[self._places(cache, start, start + rows.shape[1])] = rows[0]

    def token_by_token(self) -> Iterator["_Request"]:
        batch, rows = self.rows
        for length, row in enumerate(range(rows.start, rows.stop), self.kept + 1):
            yield replace(self, length=length, rows=(batch, slice(row, row + 1)))


@contextmanager
def as_bad_argument() -> Iterator[None]:
    try:
        yield
    except MismatchError as error:
        raise ValueError(mismatch(error.field, error.found, error.expected)) from None


@as_bad_argument()
def check_requests(new: Tensor, key_pages: Tensor, table: Tensor, lengths: Tensor, cu_seqlens: Tensor | None) -> None:
    contents.check_requests(new.shape[1], key_pages, table, lengths, cu_seqlens)


@as_bad_argument()
def new_entries(
    k: Tensor,
    k_cmp: Tensor,
    lengths: Tensor,
    cu_seqlens: Tensor | None,
    cu_entries: Tensor | None,
    entry_length: int,
    stride: int,
) -> list[range]:
    return contents.new_entries(k.shape[1], k_cmp.shape[1], lengths, cu_seqlens, cu_entries, entry_length, stride)


def _requests(
    new: Tensor, page_table: Tensor, lengths: Tensor, cu_seqlens: Tensor | None, batch_invariant: bool = False
) -> Iterator[_Request]:
    """Those that have new tokens. Their lengths and pages have been checked.

    The order of torch's sums depends on the shapes, so a batch-invariant call takes one token at a time.
    """
    packed = spans(cu_seqlens, new.shape[1])
    for number, length in enumerate(lengths.tolist()):
        batch, span = (number, packed[0]) if cu_seqlens is None else (0, packed[number])
        if span and length > 0:
            rows = slice(max(span.start, span.stop - length), span.stop)
            request = _Request(number, page_table[number], length, (slice(batch, batch + 1), rows))
            yield from request.token_by_token() if batch_invariant else [request]


@torch.no_grad()
def append(
    k: Tensor,
    v: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    pooled_keys: Tensor,
    pooled_values: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    block_size: int,
    cu_seqlens: Tensor | None = None,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    check_requests(k, key_pages, page_table, lengths, cu_seqlens)
    for request in _requests(k, page_table, lengths, cu_seqlens, batch_invariant):
        first, stop = request.kept // block_size, request.length // block_size
        for new, pages, pooled in ((k, key_pages, pooled_keys), (v, value_pages, pooled_values)):
            request.write(pages, request.kept, new[request.rows])
            completed = request.read(pages, first * block_size, stop * block_size)
            request.write(pooled, first, nsa.compress(completed, block_size))
    return key_pages, value_pages, pooled_keys, pooled_values


@torch.no_grad()
def general_append(
    page_table: Tensor,
    lengths: Tensor,
    cu_seqlens: Tensor | None,
    cu_entries: Tensor | None,
    entry_length: int,
    stride: int,
    **x: Tensor,
) -> tuple[Tensor, ...]:
    """`x` has the new tensors and the caches."""
    check_requests(x["k"], x["key_pages"], page_table, lengths, cu_seqlens)
    entries = new_entries(x["k"], x["k_cmp"], lengths, cu_seqlens, cu_entries, entry_length, stride)
    for request in _requests(x["k"], page_table, lengths, cu_seqlens):
        own = entries[request.number]
        for name, pages in zip(("k", "v", "k_cmp", "v_cmp", "k_swa", "v_swa"), GENERAL_CACHES, strict=True):
            if name.endswith("cmp"):
                request.write(
                    x[pages], request.length // stride - len(own), x[name][request.rows[0], own.start : own.stop]
                )
            else:
                request.write(x[pages], request.kept, x[name][request.rows])
    return tuple(x[name] for name in GENERAL_CACHES)


def paged_attention(
    key_pages: Tensor, value_pages: Tensor, pooled_keys: Tensor, pooled_values: Tensor, block_size: int, **rest: Any
) -> list[Tensor]:
    """It is the paper's variant with an entry for each block, and one set of keys and values."""
    caches = key_pages, value_pages, pooled_keys, pooled_values, key_pages, value_pages
    return paged_general_attention(*caches, block_size=block_size, entry_length=block_size, stride=block_size, **rest)


def paged_general_attention(
    key_pages: Tensor,
    value_pages: Tensor,
    k_cmp_pages: Tensor,
    v_cmp_pages: Tensor,
    k_swa_pages: Tensor,
    v_swa_pages: Tensor,
    *,
    q: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    g_cmp: Tensor,
    g_slc: Tensor | None,
    g_swa: Tensor | None,
    slots: int,
    block_size: int,
    window_size: int,
    entry_length: int,
    stride: int,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    return_block_indices: bool = False,
    batch_invariant: bool = False,
) -> list[Tensor]:
    check_requests(q, key_pages, page_table, lengths, cu_seqlens)
    output = q.new_zeros(*q.shape[:3], value_pages.shape[3])
    indices = q.new_full((*q.shape[:2], key_pages.shape[2], slots), -1, dtype=torch.int32)
    entries: dict[str, Any] = {"scale": scale, "entry_length": entry_length, "stride": stride}
    for request in _requests(q, page_table, lengths, cu_seqlens, batch_invariant):
        rows, length = request.rows, request.length
        x = q[rows].clone(memory_format=torch.contiguous_format)  # A product's order may depend on its alignment.
        k, v = (request.read(cache, 0, length) for cache in (key_pages, value_pages))
        k_cmp, v_cmp = (
            request.read(cache, 0, length // stride)[:, entry_length // stride - 1 :]
            for cache in (k_cmp_pages, v_cmp_pages)
        )
        compressed, lse = nsa.compressed_attention(x, k_cmp, v_cmp, length, block_size, **entries)
        indices[rows] = lists = nsa.select_blocks(x, k_cmp, lse, length, slots, block_size, **entries)
        branches = [compressed, nsa.selected_attention(x, k, v, lists, block_size, scale=scale)[0]]
        gates = [g_cmp[rows], q.new_ones(()) if g_slc is None else g_slc[rows]]
        if window_size > 0 and g_swa is not None:
            oldest = max(request.kept - window_size + 1, 0)
            k_swa, v_swa = (request.read(cache, oldest, length) for cache in (k_swa_pages, v_swa_pages))
            branches.append(nsa.window_attention(x, k_swa, v_swa, window_size, scale)[0])
            gates.append(g_swa[rows])
        output[rows] = nsa.gated_combine(branches, gates)
    return [output, indices] if return_block_indices else [output]
