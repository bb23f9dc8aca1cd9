"""Which calls are split into segments, and where."""

import pytest
import torch

from test.backends import GPUS, on
from test.kda.cases import Case, check
from trilith._torch.recording import CallRecorder
from trilith.kda import chunk_kda
from trilith.kda._splitting import splits

BF16, F16 = torch.bfloat16, torch.float16


@pytest.mark.parametrize(
    ("batch", "length", "sequences", "heads", "dtype", "split"),
    [
        (1, 2048, None, 4, BF16, True),
        (1, 2047, None, 4, BF16, False),
        (1, 8192, None, 12, BF16, True),
        (1, 2048, None, 12, BF16, False),
        (1, 8192, None, 12, F16, False),
        (1, 8192, None, 8, F16, True),
        (1, 10**6, None, 32, BF16, False),
        (3, 10**6, None, 8, BF16, False),
        (1, 8192, 1, 12, BF16, True),
        (1, 8192, 16, 12, BF16, False),
        (1, 8192, 16, 4, BF16, True),
        (1, 8192, 1000, 4, BF16, False),
    ],
)
def test_only_long_sequences_with_few_heads_are_split(batch, length, sequences, heads, dtype, split):
    x = torch.empty(batch, length, heads, 128, dtype=dtype, device="meta")
    boundaries = sequences and torch.empty(sequences + 1, dtype=torch.int32, device="meta")
    with CallRecorder() as recorder:
        chunk_kda(x, x, x, x, x[..., 0], cu_seqlens=boundaries)
    assert recorder.calls[0][1]["split"] is split


def test_a_compiled_graph_chooses_without_counting_its_sequences():
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True, fullgraph=True)
    def choose(x, is_boundary):
        return torch.tensor(splits(None, x, x, is_boundary.nonzero()[:, 0]))

    tokens = (torch.empty(1, length, 12, 128, dtype=BF16, device="meta") for length in (100, 2100, 5000, 9000))
    assert [choose(x, torch.ones(3)).item() for x in tokens] == [False, False, True, True]
    assert len(graphs) == 2


def test_an_exported_program_takes_any_count_of_sequences():
    class Packed(torch.nn.Module):
        def forward(self, x, boundaries):
            return chunk_kda(x, x, x, x, x[..., 0], cu_seqlens=boundaries)[0]

    inputs = torch.empty(1, 4096, 4, 128, dtype=BF16), torch.tensor([0, 5, 9, 4096], dtype=torch.int32)
    program = torch.export.export(Packed(), inputs, dynamic_shapes=(None, {0: torch.export.Dim("n", max=4096)}))
    assert [each.upper for each in program.range_constraints.values()] == [4096]


@on(GPUS[0])
def test_a_short_packed_sequence_is_left_whole_beside_a_long_one(backend):
    """A segment is 9 chunks here, and sequences of up to 24 are left whole."""
    inputs = Case("ragged", (1500, 6000, 600), True, 4, 4, 128, 128, BF16, gate=0.002).inputs()
    (split, _), (whole, _) = (check(backend, chunk_kda, inputs | {"split_sequences": each}) for each in (None, False))
    assert torch.equal(split[:, :1500], whole[:, :1500])
    assert not torch.equal(split, whole)
