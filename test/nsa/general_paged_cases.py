"""Requests of the paper's variant with their whole histories, and a cache that holds all but their newest tokens."""

from dataclasses import dataclass
from itertools import accumulate

import torch

from test.backends import assert_close, bits, in_float64
from test.nsa.cases import GATES
from test.nsa.paged_cases import Case
from trilith import nsa
from trilith._torch.accuracy import TOLERANCES
from trilith.dialect.nsa.decoding import GENERAL_CACHES
from trilith.nsa._accuracy import selection_error
from trilith.nsa._reference import forward as reference

NEW = ("k", "v", "k_cmp", "v_cmp", "k_swa", "v_swa")


@dataclass(frozen=True)
class GeneralCase(Case):
    entries: tuple[int, int] = (8, 4)

    @property
    def entry_shape(self):
        return dict(zip(("entry_length", "stride"), self.entries, strict=True))

    @property
    def options(self):
        return super().options | self.entry_shape

    def entries_within(self, tokens):
        return max(0, (tokens - self.entries[0]) // self.entries[1] + 1)


class GeneralProblem:
    """Pages are shuffled. Every row of the cache or of a call that should not be read is NaN."""

    def __init__(self, case, device="cpu"):
        generator = torch.Generator().manual_seed(0)

        def normal(counts, *shape):
            return [torch.randn(1, count, *shape, generator=generator).to(device, case.dtype) for count in counts]

        self.case, self.packed = case, isinstance(case.new, tuple)
        self.counts = case.new if self.packed else (case.new,) * len(case.lengths)
        self.kept = [max(length - count, 0) for length, count in zip(case.lengths, self.counts, strict=True)]
        (heads, groups), self.page_size = case.heads, case.block_size * case.page_blocks
        queries = [length - kept for length, kept in zip(case.lengths, self.kept, strict=True)]
        self.histories = {"q": normal(queries, heads, case.widths[0])}
        self.histories |= {gate: [each.sigmoid() for each in normal(queries, heads)] for gate in GATES}
        for name in NEW:
            self.histories[name] = normal(self._rows(name, case.lengths), groups, case.widths[name[0] == "v"])
        pages = len(case.lengths) * (-(-max(case.lengths) // self.page_size) + 1)
        self.table = torch.randperm(pages, generator=generator).view(len(case.lengths), -1).to(device, case.index_dtype)
        self.lengths = self.table.new_tensor(case.lengths)
        self.cu_seqlens = self.table.new_tensor([0, *accumulate(self.counts)]) if self.packed else None
        self.caches = self.filled(self.kept)

    def _rows(self, name, lengths):
        return [
            self.case.entries_within(length) if name.endswith("_cmp") and name in NEW else length for length in lengths
        ]

    def filled(self, lengths):
        """The six caches at these lengths, built without trilith. An entry lies where its last token does."""
        caches = {}
        for name, cache in zip(NEW, GENERAL_CACHES, strict=True):
            (length, stride), history = self.case.entries if name.endswith("cmp") else (1, 1), self.histories[name]
            pages = history[0].new_full(
                (self.table.numel(), self.page_size // stride, *history[0].shape[2:]), torch.nan
            )
            for own, rows, count in zip(self.table.long(), history, self._rows(name, lengths), strict=True):
                last = torch.arange(count, device=own.device) * stride + length - 1
                pages[own[last // self.page_size], last % self.page_size // stride] = rows[0, :count]
            caches[cache] = pages
        return caches

    def _new(self, name):
        """A request with too few tokens is padded in front, and one with too few entries behind."""
        parts = []
        for rows, start, count in zip(self.histories[name], self._rows(name, self.kept), self.counts, strict=True):
            padding, room = rows.new_full((1, count, *rows.shape[2:]), torch.nan), -(-count // self.case.entries[1])
            if name in ("k_cmp", "v_cmp"):
                parts.append(torch.cat([rows[:, start:], padding], 1)[:, :room])
            else:
                parts.append(
                    torch.cat([padding.nan_to_num(1) if name in GATES else padding, rows], 1)[:, rows.shape[1] :]
                )
        return torch.cat(parts, int(self.packed))

    def _arguments(self, *names):
        cache = self.caches | {"page_table": self.table, "lengths": self.lengths, "cu_seqlens": self.cu_seqlens}
        return {name: self._new(name) for name in names} | cache

    def append_arguments(self):
        return self._arguments(*NEW) | self.case.entry_shape

    def attention_arguments(self):
        return self._arguments("q", *GATES) | self.case.options

    def append(self):
        nsa.append_to_general_pages(**self.append_arguments())

    def attend(self):
        return nsa.paged_general_nsa(**self.attention_arguments(), return_block_indices=True)

    def check_caches(self):
        for name, expected in self.filled(self.case.lengths).items():
            assert torch.equal(bits(self.caches[name]), bits(expected)), name

    def check_attention(self, output, lists):
        """Against the float64 prefill of each request alone, with the lists judged by their scores."""
        case = self.case
        pairs = zip(
            *(each.split(self.counts, 1) if self.packed else each.split(1) for each in (output, lists)), strict=True
        )
        for number, (found, chosen) in enumerate(pairs):
            length, kept = case.lengths[number], self.kept[number]
            padding = found.shape[1] - (length - kept)
            assert (found[:, :padding] == 0).all() and (chosen[:, :padding] == -1).all()
            if length == kept:
                continue
            x = in_float64({name: each[number] for name, each in self.histories.items()})
            chosen, sizes = chosen[:, padding:], {"block_size": case.block_size, "scale": case.scale} | case.entry_shape
            assert selection_error(chosen, x["q"], x["k_cmp"], length, **sizes) <= TOLERANCES[case.dtype]
            expected, _ = reference.attention(**x, **sizes, window_size=case.window, block_indices=chosen)
            assert_close(found[:, padding:], expected)
