"""The kernel of `nsa.select_blocks`, on entries of any length and stride, against the definition in float64."""

from dataclasses import dataclass
from itertools import accumulate

import pytest
import torch

import trilith
from test.backends import EMULATORS, GPUS, on, parameter
from trilith.dialect.targets import TARGETS

_ELEMENTS = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32"}
_SCALE = 0.25
_NEAR_TIE = 1e-4  # the inputs are exact, so only f32 sums and the approximate exponential part the scores


@dataclass(frozen=True)
class Ranking:
    name: str
    lengths: tuple[tuple[int, int], ...]  # of each sequence's queries and keys
    packing: str = "batch"  # or "packed", or "cu_entries", which leaves a gap of NaN before each sequence's entries
    sizes: tuple[int, int, int] = (8, 4, 16)  # entry length, stride and block size
    heads: tuple[int, int] = (4, 2)
    width: int = 32
    slots: int = 6
    dtype: torch.dtype = torch.float16

    def __str__(self):
        return self.name

    def source(self):
        element, packed = _ELEMENTS[self.dtype], self.packing != "batch"
        batch, (heads, groups), (length, stride, block_size) = "1" if packed else "?", self.heads, self.sizes
        types = {
            "q": f"tensor<{batch}x?x{heads}x{self.width}x{element}>",
            "k": f"tensor<{batch}x?x{groups}x{self.width}x{element}>",
            "lse": f"tensor<{batch}x?x{heads}xf32>",
            "tokens": "tensor<?xi32>",
        }
        bounds = {"cu_q": packed, "cu_k": packed, "cu_entries": self.packing == "cu_entries"}
        types |= {name: "tensor<?xi32>" for name, given in bounds.items() if given}
        operands = {"length" if name == "tokens" else name: type_ for name, type_ in types.items()} | {
            "length": "index"
        }
        lists = f"tensor<{batch}x?x{groups}x{self.slots}xi32>"
        return f"""
        func.func @rank({", ".join(f"%{name}: {type_}" for name, type_ in types.items())}) -> {lists} {{
          %zero = arith.constant 0 : index
          %length = tensor.dim %tokens, %zero : tensor<?xi32>
          %lists = "nsa.select_blocks"({", ".join(f"%{name}" for name in operands)})
              {{block_size = {block_size}, entry_length = {length}, stride = {stride}, scale = {_SCALE},
               operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, {", ".join(str(int(x)) for x in bounds.values())}>}}
              : ({", ".join(operands.values())}) -> {lists}
          return %lists : {lists}
        }}"""

    def sequence(self, queries, keys, generator):
        """q, k and lse, and the importance [queries, groups, blocks] of every block."""
        (heads, groups), (length, stride, block_size) = self.heads, self.sizes
        q = torch.randn(queries, heads, self.width, generator=generator).to(self.dtype)
        k = torch.randn(-(-keys // stride), groups, self.width, generator=generator).to(self.dtype)
        starts, positions = torch.arange(len(k)) * stride, torch.arange(keys - queries, keys)
        logits = _SCALE * torch.einsum("thd,chd->thc", q.double(), k.double().repeat_interleave(heads // groups, 1))
        logits = logits.masked_fill(starts + length - 1 > positions[:, None, None], -torch.inf)
        edges = torch.arange(0, keys, block_size)
        shared = torch.minimum(starts[:, None] + length, edges + block_size) - torch.maximum(starts[:, None], edges)
        importance = logits.softmax(-1).nan_to_num() @ shared.clamp(min=0).double() / stride
        return q, k, logits.logsumexp(-1).float(), importance.unflatten(1, (groups, -1)).sum(2)

    def arguments(self, qs, ks, lses):
        queries, keys = zip(*self.lengths, strict=True)
        if self.packing == "batch":
            return [*map(torch.stack, (qs, ks, lses)), torch.zeros(keys[0], dtype=torch.int32)]
        bounds = [[0, *accumulate(queries)], [0, *accumulate(keys)]]
        if self.packing == "cu_entries":
            ks = [torch.cat([k.new_full((3, *k.shape[1:]), torch.nan), k]) for k in ks]
            bounds.append([start + 3 for start in (0, *accumulate(map(len, ks)))])
            bounds[-1][-1] -= 3
        numbers = [torch.tensor(each, dtype=torch.int32) for each in ([0] * sum(keys), *bounds)]
        return [*(torch.cat(each)[None] for each in (qs, ks, lses)), *numbers]


def assert_best(chosen, importance, own):
    forced, live = {0, max(own - 1, 0), own}, [block for block in chosen if block >= 0]
    assert chosen == sorted(set(live)) + [-1] * (len(chosen) - len(live))
    assert len(live) == min(len(chosen), own + 1)
    assert forced <= set(live) <= set(range(own + 1))
    if passed_over := set(range(own + 1)) - set(live):
        worst = min(importance[block] for block in set(live) - forced)
        assert worst >= max(importance[block] for block in passed_over) * (1 - _NEAR_TIE)


PACKED = ((5, 150), (0, 21), (7, 7), (20, 131))
SMALL = [
    Ranking("overlapping", ((20, 200), (20, 200))),
    Ranking("several-tiles", ((3, 2300),)),
    Ranking("packed", PACKED, "packed"),
    Ranking("entry-starts", PACKED, "cu_entries"),
]
SINGLE = [
    Ranking("plain-entry-starts", PACKED, "cu_entries", sizes=(16, 16, 16)),
    Ranking("plain", ((3, 2300),), sizes=(16, 16, 16), heads=(3, 1)),
    Ranking("no-overlap", ((9, 200),), sizes=(8, 8, 16)),
    Ranking("block-long-entries-odd-width", ((9, 200),), sizes=(12, 4, 12), width=20),
    Ranking("paper", ((4, 1400),), sizes=(32, 16, 64), heads=(16, 1), width=192, slots=16),
    Ranking("heads-in-turns", ((3, 200),), sizes=(16, 4, 16), heads=(36, 2)),
    Ranking("fp32", ((9, 200),), width=16, dtype=torch.float32),
]
FULL = Ranking("full", ((300, 9000), (1500, 1500)), "cu_entries", (32, 16, 64), (32, 2), 128, 16)
RUNS = [
    *((backend, case) for case in SMALL for backend in EMULATORS),
    *((EMULATORS[number % len(EMULATORS)], case) for number, case in enumerate(SINGLE)),
    *((backend, case) for case in (SMALL[0], SINGLE[4], FULL) for backend in GPUS),
]


@pytest.mark.parametrize(("backend", "case"), [parameter(*run) for run in RUNS])
def test_the_most_important_blocks_are_chosen(backend, case):
    generator = torch.Generator().manual_seed(0)
    *inputs, scores = zip(*(case.sequence(*lengths, generator) for lengths in case.lengths), strict=True)
    lists = backend.run(trilith.compile(case.source(), target=backend.target), *case.arguments(*inputs))
    positions = [position for queries, keys in case.lengths for position in range(keys - queries, keys)]
    rows = [row for sequence in scores for row in sequence.tolist()]
    for found, importance, position in zip(lists.flatten(0, 1).tolist(), rows, positions, strict=True):
        for group in range(case.heads[1]):
            assert_best(found[group], importance[group], position // case.sizes[2])


@on(*EMULATORS, *GPUS)
def test_ties_and_crowded_columns_over_many_tiles(backend):
    """Each head gives an entry a probability of exactly 1 or 0, so the importances are small integers."""
    case, blocks = Ranking("exact", (), sizes=(2, 1, 2), heads=(4, 1), slots=8), 700
    entries = torch.arange(2 * blocks)[:, None]
    crowded = (entries + 1) % 256 < 3  # all that overlap the first block of a tile
    odds = [entries * 0.0, entries * 0 + 0.1, entries / (2 * blocks), torch.where(crowded, 0.9, 0.2)]
    sure = torch.rand(4, 2 * blocks, 4, generator=torch.Generator().manual_seed(0)) < torch.stack(odds)
    q, k = torch.eye(4, 32).expand(4, 1, 4, 32), torch.nn.functional.pad(torch.where(sure, 0, -1e4), (0, 28))
    arguments = q.half(), k[:, :, None].half(), torch.zeros(4, 1, 4), torch.zeros(2 * blocks, dtype=torch.int32)
    lists = backend.run(trilith.compile(case.source(), target=backend.target), *arguments)
    mass = sure.sum(2)
    importance = mass[:, 1:-5:2] + 2 * mass[:, 2:-4:2] + mass[:, 3:-3:2]  # of the free blocks
    best = importance.sort(descending=True, stable=True).indices[:, :5].sort().values + 1
    assert lists[:, 0, 0].tolist() == [[0, *row, blocks - 2, blocks - 1] for row in best.tolist()]


@pytest.mark.slow
@pytest.mark.parametrize(("sizes", "width"), [((64, 64, 64), 128), ((32, 16, 64), 192)], ids=["plain", "paper"])
@pytest.mark.parametrize(
    "target", [pytest.param(name, marks=[pytest.mark.iree] * (name == "gfx950")) for name in TARGETS]
)
def test_nothing_spills_at_the_tuned_shape(target, sizes, width):
    case = Ranking("tuned", (), sizes=sizes, heads=(64, 4), width=width, slots=16)
    *_, kernel = trilith.compile(case.source(), target=target).kernels
    if kernel.spill_bytes is None:
        pytest.skip("needs ptxas, which counts spills")
    assert kernel.spill_bytes == 0


@pytest.mark.slow
def test_overlapping_entries_come_by_tma_and_are_not_padded():
    case = Ranking("tuned", (), sizes=(32, 16, 64), heads=(64, 4), width=192, slots=16)
    program = trilith.compile(case.source(), target="sm_90a")
    assert program.ir("scheduled").count('"tile.tensor_copy"') == 4  # two pieces each of the queries and the keys
    assert program.kernels[-1].assembly.count("wgmma.mma_async") == 192 // 16
