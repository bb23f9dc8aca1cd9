"""One step of an engine that keeps keys and values in rows, or slots, and lists the slots of each request."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from trilith.nsa import append_to_pages, paged_nsa, parallel_nsa

# The paged kernels share no loads between tokens, and their workspace grows with both the chunk and the context. So a
# long chunk gathers its context for the prefill kernels. At this ratio the copy is about as large as that workspace.
_MOST_GATHERED_PER_TOKEN = 64


class Sparsity(NamedTuple):
    block_size: int
    block_counts: int
    window_size: int
    scale: float


class Pages(NamedTuple):
    """A layer's cache. Pooled entries go by physical page, so requests that share a page share them too."""

    keys: Tensor
    values: Tensor
    pooled_keys: Tensor
    pooled_values: Tensor

    @classmethod
    def over(cls, keys: Tensor, values: Tensor, page_size: int, block_size: int) -> Self:
        """Views the engine's [slots, heads, width] buffers as pages, and allocates the pooled entries."""
        count = len(keys) // page_size
        keys, values = (each[: count * page_size].view(count, page_size, *each.shape[1:]) for each in (keys, values))
        pooled = (each.new_zeros(count, page_size // block_size, *each.shape[2:]) for each in (keys, values))
        return cls(keys, values, *pooled)


@dataclass(frozen=True)
class Decode:
    """One new token for each request. Nothing is read on the host, so a graph can capture both methods."""

    page_table: Tensor
    lengths: Tensor

    @classmethod
    def plan(cls, slots: Tensor, requests: Tensor, lengths: Tensor, new_slots: Tensor, page_size: int) -> Self:
        """Page 0 is the engine's sink: a request whose new token goes there is padding, whichever row it names."""
        return cls(_page_table(slots, requests, page_size), lengths * (new_slots >= page_size))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, gates: Tensor, pages: Pages, sparsity: Sparsity) -> Tensor:
        """Takes [tokens, heads, width], with a width of 3 for the gates, and returns the like."""
        cache = (*pages, self.page_table, self.lengths)
        append_to_pages(k[:, None], v[:, None], *cache, sparsity.block_size)
        return paged_nsa(q[:, None], *cache, *_by_branch(gates[:, None]), **sparsity._asdict())[:, 0]


@dataclass(frozen=True)
class Extend:
    """Any number of new tokens for each request, after a cached prefix or none."""

    page_table: Tensor
    lengths: Tensor
    boundaries: Tensor  # of the new tokens
    key_boundaries: Tensor | None  # of all the tokens, unless the paged kernels are to read them in place
    key_slots: Tensor | None  # where to gather those from, unless the new tokens are all that there are

    @classmethod
    def plan(
        cls,
        slots: Tensor,
        requests: Tensor,
        lengths: Tensor,
        counts: Tensor,
        cached: Sequence[int],
        new: Sequence[int],
        page_size: int,
    ) -> Self:
        """`lengths` and `counts` of new tokens are on the device. `cached` and `new` say the same on the host."""
        longest = max(map(sum, zip(cached, new, strict=True)))
        page_table, boundaries = _page_table(slots[:, :longest], requests, page_size), _boundaries(counts)
        lengths, total = lengths.clone(), sum(cached) + sum(new)
        if not any(cached):
            return cls(page_table, lengths, boundaries, boundaries, None)
        if total > _MOST_GATHERED_PER_TOKEN * sum(new):
            return cls(page_table, lengths, boundaries, None, None)
        key_boundaries, owners = _boundaries(lengths), torch.repeat_interleave(lengths, output_size=total)
        positions = torch.arange(total, device=slots.device) - key_boundaries[owners]
        return cls(page_table, lengths, boundaries, key_boundaries, slots[requests[owners], positions])

    def attend(self, q: Tensor, k: Tensor, v: Tensor, gates: Tensor, pages: Pages, sparsity: Sparsity) -> Tensor:
        """Takes [tokens, heads, width], with a width of 3 for the gates, and returns the like."""
        cache, branches = (*pages, self.page_table, self.lengths), _by_branch(gates[None])
        q, k, v = (each[None].contiguous() for each in (q, k, v))
        append_to_pages(k, v, *cache, sparsity.block_size, cu_seqlens=self.boundaries)
        if self.key_boundaries is None:
            return paged_nsa(q, *cache, *branches, cu_seqlens=self.boundaries, **sparsity._asdict())[0]
        if self.key_slots is None:
            return parallel_nsa(q, k, v, *branches, cu_seqlens=self.boundaries, **sparsity._asdict())[0]
        k, v = (each.flatten(0, 1).index_select(0, self.key_slots)[None] for each in (pages.keys, pages.values))
        packing = self.boundaries, self.key_boundaries
        return parallel_nsa(q, k, v, *branches, cu_seqlens=packing, **sparsity._asdict())[0]


def _page_table(slots: Tensor, requests: Tensor, page_size: int) -> Tensor:
    return slots[:, ::page_size][requests] // page_size


def _boundaries(counts: Tensor) -> Tensor:
    return functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))


def _by_branch(gates: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    compressed, selected, window = gates.movedim(-1, 0).contiguous()
    return compressed, selected, window
