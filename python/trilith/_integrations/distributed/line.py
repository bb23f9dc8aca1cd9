"""Ranks that hold consecutive parts of one axis."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp, all_reduce, all_to_all_single


@dataclass(frozen=True)
class Line:
    group: ProcessGroup
    rank: int
    ranks: int
    length: int  # of the whole axis

    def part(self, rank: int | None = None) -> range:
        """What a rank holds, by default this one. DTensor cuts an axis as `torch.chunk` does."""
        rank, size = self.rank if rank is None else rank, -(-self.length // self.ranks)
        return range(self.length)[rank * size : (rank + 1) * size]

    def exchange(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Sends each rank its count of rows, in order, and gives those that arrive. Gradients travel back."""
        arrived: Tensor = _Exchange.apply(rows, self.group, list(sent), list(received))  # type: ignore[no-untyped-call]
        return arrived

    def reduce(self, values: Tensor, how: ReduceOp.RedOpType) -> None:
        """In place, and to the same result on every rank."""
        all_reduce(values, how, self.group)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, group: ProcessGroup, sent: list[int], received: list[int]) -> Tensor:
        context.way_back = group, received, sent
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        all_to_all_single(arrived, rows.contiguous(), received, sent, group)
        return arrived

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Exchange.apply(gradient, *context.way_back), None, None, None  # type: ignore[no-untyped-call]
