"""fused_recurrent_kda reads strided inputs, and updates a padded pool, where they lie."""

from dataclasses import replace

import pytest
import torch

from test import slices
from test.backends import EMULATORS, GPUS, bits, on, rearranged, strided
from test.kda.cases import Case, assert_matches, expected_results
from trilith.kda import fused_recurrent_kda

CASE = Case("raw", (2, 2, 2), value_heads=2, key_width=20, value_width=12, gate="softplus", fused=True, v_first=True)
TOKENS = "beta", "q", "k", "v", "g"


@pytest.fixture
def copied():
    with slices.copies() as names:
        yield names


def from_one_projection(inputs, gap=1):
    """Slices of one matrix, as an engine has them, with NaN before each. The last one ends where the storage ends."""
    rows = [inputs[name].flatten(2) for name in TOKENS]
    nan = rows[0].new_full((*rows[0].shape[:2], gap), torch.nan)
    pieces = [piece for row in rows for piece in (nan, row)]
    slices = torch.cat(pieces, 2).split([piece.shape[2] for piece in pieces], 2)[1::2]
    return inputs | {name: each.view(inputs[name].shape) for name, each in zip(TOKENS, slices, strict=True)}


def in_pages(states):
    """Each state at the end of a page, behind two rows of NaN. Gives the pages too."""
    pad = 2 * states.shape[3]
    pages = torch.nn.functional.pad(states.flatten(1), (pad, 0), value=torch.nan)
    return pages, pages[:, pad:].view(states.shape)


def decode(backend, inputs):
    with backend.selected():
        return fused_recurrent_kda(**inputs)


@on(*EMULATORS[1:3], GPUS[0], GPUS[2])
def test_slices_of_one_projection_are_read_in_place(backend, copied):
    for gap, lengths in [(1, (2, 2, 2)), (2, (1, 1))]:
        inputs = replace(CASE, lengths=lengths).inputs()
        placed = from_one_projection(backend.place(inputs), gap)
        placed["initial_state"] = in_pages(placed["initial_state"])[1]
        assert_matches(decode(backend, placed), expected_results(inputs), CASE.dtype)
    assert copied == []


@on(EMULATORS[0], GPUS[0])
def test_each_token_of_a_longer_tensor(backend, copied):
    """The calls have one signature, but not one alignment. q's heads are expanded, and v's lie before its tokens."""
    inputs = replace(CASE, lengths=(3, 3), heads=2).inputs()
    inputs["q"][:, :, 1] = inputs["q"][:, :, 0]
    placed = backend.place(inputs)
    placed["q"] = placed["q"][:, :, :1].expand_as(placed["q"])
    placed["v"] = placed["v"].transpose(1, 2).contiguous().transpose(1, 2)
    outputs, state = [], placed["initial_state"]
    for row in range(3):
        token = {name: placed[name][:, row, None] for name in TOKENS}
        output, state = decode(backend, placed | token | {"initial_state": state})
        outputs.append(output)
    assert_matches((torch.cat(outputs, 1), state), expected_results(inputs), CASE.dtype)
    assert copied == []


@pytest.mark.parametrize(("drafts", "v_first"), [(False, False), (True, True)], ids=["slots", "drafts"])
@on(EMULATORS[3], GPUS[0])
def test_a_padded_pool_is_updated_in_place(backend, drafts, v_first, copied):
    inputs = replace(CASE, lengths=(3, 1, 0, 1, 2), packed=True, v_first=v_first).inputs()
    table = torch.tensor([[0, 4, 2], [-1, -1, 1], [2, 2, 2], [5, 5, 1], [3, -1, 1]])

    def indices(table):
        chosen = {"ssm_state_indices": table[:, :2], "num_accepted_tokens": table[:, 2]}
        return chosen if drafts else {"ssm_state_indices": table[:, 0]}

    placed = from_one_projection(backend.place(inputs)) | indices(table.to(backend.device))
    pages, pool = in_pages(placed["initial_state"])
    output, returned = decode(backend, placed | {"initial_state": pool})
    assert returned is pool and copied == []
    before = inputs["initial_state"].clone()
    assert_matches((output, pool), fused_recurrent_kda(**inputs, **indices(table)), CASE.dtype)
    assert pages.isnan().sum() == pages.numel() - pool.numel()
    assert torch.equal(bits(pool[1:3].cpu()), bits(before[1:3]))


@on(EMULATORS[0], GPUS[0])
def test_gaps_between_channels(backend, copied):
    inputs = CASE.inputs()
    assert_matches(decode(backend, rearranged(strided, backend.place(inputs))), expected_results(inputs), CASE.dtype)
    assert copied == ["A_log", "dt_bias", "initial_state"]


@pytest.mark.gpu
@pytest.mark.gpu_memory(10)
def test_a_graph_follows_a_projection_into_a_pool_past_32_bits():
    backend, inputs, graph = GPUS[0], CASE.inputs(), torch.cuda.CUDAGraph()
    placed, page = from_one_projection(backend.place(inputs)), 20 * (2**26 - 2**23)
    pool = torch.empty(2 * page + 480, device="cuda").as_strided((3, 2, 12, 20), (page, 240, 20, 1))
    placed |= {"initial_state": pool, "ssm_state_indices": torch.arange(3, device="cuda")}
    decode(backend, placed)
    with torch.cuda.graph(graph):
        output, _ = decode(backend, placed)
    pool.copy_(inputs["initial_state"])
    graph.replay()
    assert_matches((output, pool), expected_results(inputs), CASE.dtype)
