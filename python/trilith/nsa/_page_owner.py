"""What the paged caches share: giving requests pages, growing, following beams, and refusing a backward pass."""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any, ClassVar

import torch
from torch import Tensor

from trilith._torch.cache import check_beams
from trilith._torch.checks import integer, mismatch, tensor


def _own_pages(batch: int, pages: int, device: torch.device) -> Tensor:
    return torch.arange(batch * pages, dtype=torch.int32, device=device).view(batch, pages)


class PageOwner:
    """`page_rows` has the rows in a page of each pair of stores. The first is the page size."""

    _STORES: ClassVar[tuple[str, ...]]  # the names of the paged tensors, with keys and values in turn
    key_pages: Tensor
    value_pages: Tensor

    def __init__(
        self,
        batch: int,
        max_length: int | None,
        key_heads: int,
        key_width: int,
        value_width: int | None,
        page_rows: Sequence[int],
        dtype: torch.dtype | None,
        device: torch.device | str | None,
    ) -> None:
        batch, key_heads = integer("batch", batch, 0), integer("key_heads", key_heads, 1)
        key_width = integer("key_width", key_width, 1)
        value_width = key_width if value_width is None else integer("value_width", value_width, 1)
        self._grows = max_length is None
        self._appended = 0  # A growing cache counts every row that it is given, and so never reads `lengths`.
        self._is_new = True
        self._is_recorded = False  # in a graph, which adds tokens without the host's knowing
        pages = 1 if max_length is None else -(-integer("max_length", max_length, 0) // page_rows[0])
        for name, (rows, width) in zip(self._STORES, product(page_rows, (key_width, value_width)), strict=True):
            setattr(self, name, torch.empty(batch * pages, rows, key_heads, width, dtype=dtype, device=device))
        self.page_table = _own_pages(batch, pages, self.key_pages.device)
        self.lengths = torch.zeros(batch, dtype=torch.int32, device=device)
        # Empty. In autograd's graph it follows all that a layer made the tokens from, and saves no activation.
        self._origins = self.key_pages.new_empty(0)

    def __getstate__(self) -> dict[str, Any]:
        """A graph cannot be copied."""
        return vars(self) | {"_origins": self._origins.detach().requires_grad_(self._origins.requires_grad)}

    @property
    def _stores(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._STORES]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Request n continues from what request `beam_idx[n]` was. Requests may be repeated or dropped."""
        check_beams(beam_idx)
        beams = beam_idx.to(self.lengths.device)
        table, lengths = (each.index_select(0, beams) for each in (self.page_table, self.lengths))
        if len(beams) != len(self.lengths):
            self._move(table, table.shape[1])
            self.lengths = lengths
            return
        for pages in self._stores:
            pages.detach()[self.page_table.flatten()] = pages.detach()[table.flatten()]
        self.lengths.copy_(lengths)

    def reset(self) -> None:
        """Forgets every token, and keeps the memory."""
        self.lengths.zero_()
        self._appended, self._is_new, self._origins = 0, not self._is_recorded, self._origins.detach()

    def _lengths_after(self, k: Tensor, counts: Tensor | None = None, afresh: bool = False) -> Tensor:
        """Makes room for the rows of `k`. With `counts`, only that many of a request's rows are tokens."""
        if tensor("k", k).dim() != 4:
            raise ValueError(mismatch("k", f"shape {list(k.shape)}", "[batch, length, key head count, key width]"))
        self._make_room(k.shape[1], afresh)
        held = torch.zeros_like(self.lengths) if afresh else self.lengths
        # A length that was lowered past 0 stays negative, so that it never passes for a sound one.
        return held.add(held >= 0, alpha=k.shape[1]) if counts is None else held + counts * (held >= 0)

    def _make_room(self, rows: int, afresh: bool) -> None:
        """For that many more tokens in each request. Doubling keeps the copies to a constant for each token."""
        if is_recording(self.lengths):
            if self._grows:
                raise ValueError(mismatch("max_length", None, "a number, since a graph cannot hold a cache that grows"))
            self._is_recorded = True
        if not self._grows:
            return
        self._appended = rows if afresh else self._appended + rows
        if (needed := -(-self._appended // self.key_pages.shape[1])) > (pages := self.page_table.shape[1]):
            self._move(self.page_table, max(needed, 2 * pages))

    def _move(self, table: Tensor, pages: int) -> None:
        """To new memory, in which each request has that many pages, and starts with those that `table` lists."""
        with torch.enable_grad():
            self._origins = _refusing(self._origins, self._stores)
        moved = []
        for old in self._stores:
            new = old.new_empty(len(table), pages, *old.shape[1:])
            new[:, : table.shape[1]] = old.detach()[table]
            moved.append(new.flatten(0, 1).detach())
        for name, new in zip(self._STORES, moved, strict=True):
            setattr(self, name, new)
        self.page_table = _own_pages(len(table), pages, table.device)

    def _refusing_backward(self, output: Tensor, *inputs: Tensor) -> Tensor:
        """`output` as a function of `inputs` and of the tokens held, through which a backward pass raises."""
        return _refusing(output, (*inputs, *self._stores, self._origins))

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
