"""Paged caches that manage their own pages, each for one layer and one batch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from trilith._torch.checks import integer
from trilith.dialect.nsa.base import check_nesting
from trilith.dialect.nsa.decoding import CACHES, GENERAL_CACHES
from trilith.nsa._general_paged import append_to_general_pages, paged_general_nsa
from trilith.nsa._page_owner import PageOwner
from trilith.nsa._paged import append_to_pages, paged_nsa
from trilith.nsa._reference.decoding import as_bad_argument


class Step(NamedTuple):
    """The requests of one call, as `append_to_pages` and `paged_nsa` take them."""

    page_table: Tensor
    lengths: Tensor
    cu_seqlens: Tensor | None = None

    @classmethod
    def padded(cls, page_table: Tensor, lengths: Tensor, counts: Tensor, rows: int) -> "Step":
        """Each request's first `counts` rows are tokens. The rest are packed after it as a request of length 0."""
        starts = torch.arange(counts.shape[0] + 1, device=counts.device) * rows
        boundaries = torch.cat([_interleaved(starts[:-1], starts[:-1] + counts), starts[-1:]])
        return cls(_interleaved(page_table, page_table), _interleaved(lengths, torch.zeros_like(lengths)), boundaries)

    def rows(self, x: Tensor) -> Tensor:
        return x if self.cu_seqlens is None else x.flatten(0, 1)[None]


def _interleaved(even: Tensor, odd: Tensor) -> Tensor:
    return torch.stack([even, odd], 1).flatten(0, 1)


class PagedCache(PageOwner):
    """The tensors of one layer's cache, for a batch in which every request has pages of its own.

    `lengths` lives on the cache's device, and is changed only in place, so a step can be captured in a CUDA graph.
    To take tokens back, lower it: `cache.lengths -= rejected`. A request that outgrows the cache raises where shapes
    or CPU tensors show it, and otherwise gives NaN. With `max_length=None` the cache grows instead, and so its tensors
    move, and no graph can hold them.
    """

    _STORES = CACHES
    pooled_keys: Tensor
    pooled_values: Tensor

    def __init__(
        self,
        batch: int,
        max_length: int | None,
        key_heads: int,
        key_width: int,
        value_width: int | None = None,
        *,
        block_size: int = 64,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        self.block_size = integer("block_size", block_size, 1)
        super().__init__(batch, max_length, key_heads, key_width, value_width, (self.block_size, 1), dtype, device)

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
        """The cache as `append_to_pages` and `paged_nsa` take it."""
        return self.key_pages, self.value_pages, self.pooled_keys, self.pooled_values, self.page_table, self.lengths

    def append(self, k: Tensor, v: Tensor, *, batch_invariant: bool = False) -> None:
        """Adds [batch, Tq, Hk, D] tokens to the end of each request. A call that raises leaves the cache as it was."""
        self._append(k, v, batch_invariant=batch_invariant)

    def attend(
        self,
        q: Tensor,
        g_cmp: Tensor,
        g_slc: Tensor | None = None,
        g_swa: Tensor | None = None,
        *,
        block_counts: int = 16,
        window_size: int = 0,
        scale: float | None = None,
        batch_invariant: bool = False,
    ) -> Tensor:
        """`paged_nsa` for the last Tq tokens of each request."""
        sizes = {"block_counts": block_counts, "window_size": window_size, "scale": scale}
        step = Step(self.page_table, self.lengths)
        output = self._attend(step, q, (g_cmp, g_slc, g_swa), **sizes, batch_invariant=batch_invariant)
        return self._refusing_backward(output) if self._origins.requires_grad else output

    def _append(self, k: Tensor, v: Tensor, counts: Tensor | None = None, afresh: bool = False, **options: Any) -> Step:
        """With `counts`, only that many leading rows of a request are tokens."""
        grown = self._lengths_after(k, counts, afresh)
        step = (
            Step(self.page_table, grown) if counts is None else Step.padded(self.page_table, grown, counts, k.shape[1])
        )
        cache = (*self.tensors[:4], step.page_table, step.lengths)
        append_to_pages(step.rows(k), step.rows(v), *cache, self.block_size, cu_seqlens=step.cu_seqlens, **options)
        self.lengths.copy_(grown)
        self._is_new = False
        return step

    def _attend(self, step: Step, q: Tensor, gates: tuple[Any, ...], **sizes: Any) -> Tensor:
        cache = (*self.tensors[:4], step.page_table, step.lengths)
        options = {"block_size": self.block_size, "cu_seqlens": step.cu_seqlens, **sizes}
        output: Tensor = paged_nsa(step.rows(q), *cache, *map(step.rows, gates), **options)
        return output if step.cu_seqlens is None else output.view(*q.shape[:3], output.shape[3])


class GeneralPagedCache(PageOwner):
    """A `PagedCache` for the paper's variant, which `general_nsa` computes."""

    _STORES = GENERAL_CACHES
    k_cmp_pages: Tensor
    v_cmp_pages: Tensor
    k_swa_pages: Tensor
    v_swa_pages: Tensor

    def __init__(
        self,
        batch: int,
        max_length: int | None,
        key_heads: int,
        key_width: int,
        value_width: int | None = None,
        *,
        block_size: int = 64,
        entry_length: int = 32,
        stride: int = 16,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        self.block_size = block_size = integer("block_size", block_size, 1)
        self.entry_length, self.stride = integer("entry_length", entry_length, 1), integer("stride", stride, 1)
        with as_bad_argument():
            check_nesting(self.entry_length, self.stride, block_size)
        rows = block_size, block_size // self.stride, block_size
        super().__init__(batch, max_length, key_heads, key_width, value_width, rows, dtype, device)

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
        """The cache as `append_to_general_pages` and `paged_general_nsa` take it."""
        others = self.k_cmp_pages, self.v_cmp_pages, self.k_swa_pages, self.v_swa_pages
        return self.key_pages, self.value_pages, *others, self.page_table, self.lengths

    def append(self, k: Tensor, v: Tensor, k_cmp: Tensor, v_cmp: Tensor, k_swa: Tensor, v_swa: Tensor) -> None:
        """Adds [batch, Tq, Hk, D] tokens to each request, with the entries whose last tokens are among them.

        Those come first in `k_cmp` and `v_cmp`, whose other rows are not read.
        """
        grown, new = self._lengths_after(k), (k, v, k_cmp, v_cmp, k_swa, v_swa)
        append_to_general_pages(*new, *self.tensors[:7], grown, entry_length=self.entry_length, stride=self.stride)
        self.lengths.copy_(grown)

    def attend(
        self,
        q: Tensor,
        g_cmp: Tensor,
        g_slc: Tensor,
        g_swa: Tensor,
        *,
        block_counts: int = 16,
        window_size: int = 512,
        scale: float | None = None,
        batch_invariant: bool = False,
    ) -> Tensor:
        """`paged_general_nsa` for the last Tq tokens of each request."""
        options: dict[str, Any] = {
            "block_size": self.block_size,
            "entry_length": self.entry_length,
            "stride": self.stride,
        }
        options |= {"block_counts": block_counts, "window_size": window_size, "scale": scale}
        output: Tensor = paged_general_nsa(
            q, *self.tensors, g_cmp, g_slc, g_swa, **options, batch_invariant=batch_invariant
        )
        return self._refusing_backward(output) if self._origins.requires_grad else output
