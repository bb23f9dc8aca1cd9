"""A paged cache that manages its own pages, for one layer and one batch."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trilith._torch.cache import check_beams
from trilith._torch.checks import integer, mismatch, tensor
from trilith.nsa._paged import append_to_pages, paged_nsa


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


def _own_pages(batch: int, pages: int, device: torch.device) -> Tensor:
    return torch.arange(batch * pages, dtype=torch.int32, device=device).view(batch, pages)


class PagedCache:
    """The tensors of one layer's cache, for a batch in which every request has pages of its own.

    `lengths` lives on the cache's device, and is changed only in place, so a step can be captured in a CUDA graph.
    To take tokens back, lower it: `cache.lengths -= rejected`. A request that outgrows the cache raises where shapes
    or CPU tensors show it, and otherwise gives NaN. With `max_length=None` the cache grows instead, and so its tensors
    move, and no graph can hold them.
    """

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
        batch, key_heads = integer("batch", batch, 0), integer("key_heads", key_heads, 1)
        key_width = integer("key_width", key_width, 1)
        value_width = key_width if value_width is None else integer("value_width", value_width, 1)
        self.block_size = integer("block_size", block_size, 1)
        self._grows = max_length is None
        self._appended = 0  # A growing cache counts every row that it is given, and so never reads `lengths`.
        self._is_new = True
        self._is_recorded = False  # in a graph, which adds tokens without the host's knowing
        pages = 1 if max_length is None else -(-integer("max_length", max_length, 0) // self.block_size)
        self.key_pages, self.value_pages, self.pooled_keys, self.pooled_values = (
            torch.empty(batch * pages, rows, key_heads, width, dtype=dtype, device=device)
            for rows in (self.block_size, 1)
            for width in (key_width, value_width)
        )
        self.page_table = _own_pages(batch, pages, self.key_pages.device)
        self.lengths = torch.zeros(batch, dtype=torch.int32, device=device)
        # Empty. In autograd's graph it follows all that a layer made the tokens from, and saves no activation.
        self._origins = self.key_pages.new_empty(0)

    def __getstate__(self) -> dict[str, Any]:
        """A graph cannot be copied."""
        return vars(self) | {"_origins": self._origins.detach().requires_grad_(self._origins.requires_grad)}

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

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Request n continues from what request `beam_idx[n]` was. Requests may be repeated or dropped."""
        check_beams(beam_idx)
        beams = beam_idx.to(self.lengths.device)
        table, lengths = (each.index_select(0, beams) for each in (self.page_table, self.lengths))
        if len(beams) != len(self.lengths):
            self._move(table, table.shape[1])
            self.lengths = lengths
            return
        for pages in self.tensors[:4]:
            pages.detach()[self.page_table.flatten()] = pages.detach()[table.flatten()]
        self.lengths.copy_(lengths)

    def reset(self) -> None:
        """Forgets every token, and keeps the memory."""
        self.lengths.zero_()
        self._appended, self._is_new, self._origins = 0, not self._is_recorded, self._origins.detach()

    def _make_room(self, rows: int, afresh: bool) -> None:
        """For that many more tokens in each request. Doubling keeps the copies to a constant for each token."""
        if is_recording(self.lengths):
            if self._grows:
                raise ValueError(mismatch("max_length", None, "a number, since a graph cannot hold a cache that grows"))
            self._is_recorded = True
        if not self._grows:
            return
        self._appended = rows if afresh else self._appended + rows
        if (needed := -(-self._appended // self.block_size)) > (pages := self.page_table.shape[1]):
            self._move(self.page_table, max(needed, 2 * pages))

    def _move(self, table: Tensor, pages: int) -> None:
        """To new memory, in which each request has that many pages, and starts with those that `table` lists."""
        with torch.enable_grad():
            self._origins = _refusing(self._origins, self.tensors[:4])
        moved = []
        for old in self.tensors[:4]:
            new = old.new_empty(len(table), pages, *old.shape[1:])
            new[:, : table.shape[1]] = old.detach()[table]
            moved.append(new.flatten(0, 1).detach())
        self.key_pages, self.value_pages, self.pooled_keys, self.pooled_values = moved
        self.page_table = _own_pages(len(table), pages, table.device)

    def _append(self, k: Tensor, v: Tensor, counts: Tensor | None = None, afresh: bool = False, **options: Any) -> Step:
        """With `counts`, only that many leading rows of a request are tokens."""
        if tensor("k", k).dim() != 4:
            raise ValueError(mismatch("k", f"shape {list(k.shape)}", "[batch, length, key head count, key width]"))
        self._make_room(k.shape[1], afresh)
        held = torch.zeros_like(self.lengths) if afresh else self.lengths
        # A length that was lowered past 0 stays negative, so that it never passes for a sound one.
        if counts is None:
            grown = held.add(held >= 0, alpha=k.shape[1])
            step = Step(self.page_table, grown)
        else:
            grown = held + counts * (held >= 0)
            step = Step.padded(self.page_table, grown, counts, k.shape[1])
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

    def _refusing_backward(self, output: Tensor, *inputs: Tensor) -> Tensor:
        """`output` as a function of `inputs` and of the tokens held, through which a backward pass raises."""
        return _refusing(output, (*inputs, *self.tensors[:4], self._origins))

    def _note_origins(self, origins: Iterable[Tensor], afresh: bool) -> None:
        if afresh and self._origins.requires_grad:
            self._origins = self._origins.detach()
        if torch.is_grad_enabled():
            self._origins = _refusing(self._origins, origins)


def is_recording(x: Tensor) -> bool:
    """A CUDA graph or an exported one repeats the kernels of a call, and nothing that the host counts or decides."""
    if torch.compiler.is_compiling():
        return torch.compiler.is_exporting()
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def _refusing(output: Tensor, sources: Iterable[Tensor]) -> Tensor:
    wanting = [each for each in sources if each.requires_grad] if torch.is_grad_enabled() else []
    return _Refusal.apply(output, *wanting) if wanting else output  # type: ignore[no-untyped-call]


class _Refusal(torch.autograd.Function):
    """Unlike those that run inside the dispatcher, torch.compile must be able to trace this one."""

    @staticmethod
    def forward(context: Any, *tensors: Tensor) -> Tensor:
        context.inputs = [(each.shape, each.dtype) for each in tensors]
        return tensors[0].clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.ops.trilith._missing_gradient(gradient, "PagedCache", *like) for like in context.inputs)
