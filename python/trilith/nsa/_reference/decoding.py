"""NSA over a paged cache in plain PyTorch: each request's pages are gathered, and given to the dense reference."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from trilith._torch.checks import mismatch
from trilith.dialect.nsa import contents
from trilith.dialect.spec import MismatchError
from trilith.nsa._reference import forward as nsa
from trilith.nsa._reference.chunks import spans


@dataclass(frozen=True)
class _Request:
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
            yield _Request(self.pages, length, (batch, slice(row, row + 1)))


def check_requests(new: Tensor, key_pages: Tensor, table: Tensor, lengths: Tensor, cu_seqlens: Tensor | None) -> None:
    try:
        contents.check_requests(new.shape[1], key_pages, table, lengths, cu_seqlens)
    except MismatchError as error:
        raise ValueError(mismatch(error.field, error.found, error.expected)) from None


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
            request = _Request(page_table[number], length, (slice(batch, batch + 1), rows))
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


def paged_attention(
    q: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    pooled_keys: Tensor,
    pooled_values: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    g_cmp: Tensor,
    g_slc: Tensor | None,
    g_swa: Tensor | None,
    slots: int,
    block_size: int,
    window_size: int,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    return_block_indices: bool = False,
    batch_invariant: bool = False,
) -> list[Tensor]:
    check_requests(q, key_pages, page_table, lengths, cu_seqlens)
    output = q.new_zeros(*q.shape[:3], value_pages.shape[3])
    indices = q.new_full((*q.shape[:2], key_pages.shape[2], slots), -1, dtype=torch.int32)
    for request in _requests(q, page_table, lengths, cu_seqlens, batch_invariant):
        rows, length = request.rows, request.length
        x = q[rows].clone(memory_format=torch.contiguous_format)  # A product's order may depend on its alignment.
        k, v = (request.read(cache, 0, length) for cache in (key_pages, value_pages))
        keys, values = (request.read(cache, 0, length // block_size) for cache in (pooled_keys, pooled_values))
        compressed, lse = nsa.compressed_attention(x, keys, values, length, block_size, scale)
        indices[rows] = lists = nsa.select_blocks(x, keys, lse, length, slots, block_size, scale=scale)
        branches = [compressed, nsa.selected_attention(x, k, v, lists, block_size, scale=scale)[0]]
        gates = [g_cmp[rows], q.new_ones(()) if g_slc is None else g_slc[rows]]
        if window_size > 0 and g_swa is not None:
            branches.append(nsa.window_attention(x, k, v, window_size, scale)[0])
            gates.append(g_swa[rows])
        output[rows] = nsa.gated_combine(branches, gates)
    return [output, indices] if return_block_indices else [output]
