"""Requests with their whole histories, and a paged cache that holds all but their newest tokens."""

from dataclasses import dataclass
from itertools import accumulate

import torch

from test.backends import assert_close, bits, in_float64
from trilith import nsa
from trilith._torch.accuracy import TOLERANCES
from trilith.nsa._accuracy import selection_error
from trilith.nsa._reference import forward as reference


@dataclass(frozen=True)
class Case:
    name: str
    lengths: tuple[int, ...]
    new: int | tuple[int, ...] = 1  # a count for each request packs them
    heads: tuple[int, int] = (4, 2)
    widths: tuple[int, int] = (16, 16)
    block_size: int = 16
    page_blocks: int = 1
    slots: int = 5
    window: int = 24
    scale: float | None = None
    dtype: torch.dtype = torch.float16
    index_dtype: torch.dtype = torch.int32
    tier: str = "single"

    def __str__(self):
        return self.name

    @property
    def options(self):
        return dict(block_counts=self.slots, block_size=self.block_size, window_size=self.window, scale=self.scale)


class Problem:
    """Pages are shuffled, and every row of the cache that holds no token is NaN."""

    def __init__(self, case, device="cpu", seed=0):
        generator = torch.Generator().manual_seed(seed)

        def normal(*shape):
            return torch.randn(shape, generator=generator).to(device, case.dtype)

        self.case, self.packed = case, isinstance(case.new, tuple)
        self.counts = case.new if self.packed else (case.new,) * len(case.lengths)
        (heads, groups), page_size = case.heads, case.block_size * case.page_blocks
        self.keys, self.values = ([normal(1, n, groups, width) for n in case.lengths] for width in case.widths)
        self.queries = [normal(1, count, heads, case.widths[0]) for count in self.counts]
        self.gates = [[normal(1, count, heads).sigmoid() for count in self.counts] for _ in range(3)]
        width = -(-max(case.lengths) // page_size) + 1
        pages = len(case.lengths) * width
        self.table = torch.randperm(pages, generator=generator).view(-1, width).to(device, case.index_dtype)
        self.lengths = torch.tensor(case.lengths, dtype=case.index_dtype, device=device)
        bounds = torch.tensor([0, *accumulate(self.counts)], dtype=case.index_dtype, device=device)
        self.cu_seqlens = bounds if self.packed else None
        self.caches = self.filled([length - count for length, count in zip(case.lengths, self.counts, strict=True)])

    def filled(self, lengths):
        """The four caches at these lengths, built without trilith."""
        block_size, page_blocks = self.case.block_size, self.case.page_blocks
        tokens, means = [], []
        for history in (self.keys, self.values):
            pages = history[0].new_full(
                (self.table.numel(), page_blocks * block_size, *history[0].shape[2:]), torch.nan
            )
            for row, rows, length in zip(self.table.long(), history, lengths, strict=True):
                numbers = torch.arange(max(length, 0), device=row.device)
                pages[row[numbers // pages.shape[1]], numbers % pages.shape[1]] = rows[0, numbers]
            tokens.append(pages)
            means.append(pages.unflatten(1, (page_blocks, block_size)).double().mean(2).to(pages.dtype))
        return [*tokens, *means]

    def joined(self, parts):
        """Each request's last rows as one tensor. One that has too few is padded in front, with NaN."""
        pairs = zip(parts, self.counts, strict=True)
        padded = [(torch.cat([part.new_full((1, n, *part.shape[2:]), torch.nan), part], 1), n) for part, n in pairs]
        return torch.cat([part[:, part.shape[1] - count :] for part, count in padded], int(self.packed))

    def append_arguments(self):
        return [self.joined(self.keys), self.joined(self.values), *self.caches, self.table, self.lengths]

    def attention_arguments(self):
        return [self.joined(self.queries), *self.caches, self.table, self.lengths, *map(self.joined, self.gates)]

    def append(self):
        nsa.append_to_pages(*self.append_arguments(), self.case.block_size, cu_seqlens=self.cu_seqlens)

    def attend(self):
        keywords = self.case.options | {"cu_seqlens": self.cu_seqlens, "return_block_indices": True}
        return nsa.paged_nsa(*self.attention_arguments(), **keywords)

    def check_caches(self):
        expected = self.filled(self.case.lengths)
        assert all(torch.equal(bits(self.caches[number]), bits(expected[number])) for number in (0, 1))
        for found, means in zip(self.caches[2:], expected[2:], strict=True):
            assert torch.equal(found.isnan(), means.isnan())
            assert_close(found.nan_to_num(0), means.nan_to_num(0))

    def check_attention(self, output, lists):
        """Against the float64 prefill of each request alone, with the lists judged by their scores."""
        case = self.case
        outputs, all_lists = (each.split(self.counts, 1) if self.packed else each.split(1) for each in (output, lists))
        for number, (length, count) in enumerate(zip(case.lengths, self.counts, strict=True)):
            padding, found, chosen = max(count - length, 0), outputs[number], all_lists[number]
            assert (found[:, :padding] == 0).all()
            assert (chosen[:, :padding] == -1).all()
            if padding == count:
                continue
            rows = [each[number][:, padding:] for each in (self.queries, *self.gates)]
            q, *gates, k, v = in_float64([*rows, self.keys[number], self.values[number]])
            chosen, pooled = chosen[:, padding:], reference.compress(self.keys[number], case.block_size)
            assert (
                selection_error(chosen, q, pooled, length, case.block_size, scale=case.scale) <= TOLERANCES[case.dtype]
            )
            shape = (case.block_size, case.slots, case.window)
            expected, _ = reference.attention(q, k, v, *shape, *gates, chosen, scale=case.scale)
            assert_close(found[:, padding:], expected)
