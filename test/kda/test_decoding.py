"""fused_recurrent_kda, alone and on a pool of states."""

from dataclasses import replace

import pytest
import torch

import trilith
from test.backends import EMULATORS, GPUS, REFERENCE, bits, everywhere, on, over
from test.kda.cases import TOLERANCES, Case, assert_matches, check, expected_results
from trilith._torch.accuracy import relative_error
from trilith.kda import fused_recurrent_kda

RAW = {"fused": True, "key_width": 128, "value_width": 32}
CASES = [
    Case("one-token", (1, 1), gate="bounded", v_first=True, dtype=torch.bfloat16, **RAW, tier="quick"),
    Case("k-first", (3, 0, 2), packed=True, value_heads=2, gate="softplus", **RAW),
    Case("odd-widths", (4,), key_width=100, value_width=21, dtype=torch.float32, state=False),
    Case("widest", (2,), key_width=256, value_width=3, options=(("output_final_state", False),), tier="single"),
]
POOLED = Case("pooled", packed=True, value_heads=2, key_width=16, value_width=24, gate="softplus", v_first=True)
SLOTS = 9


@over(CASES)
def test_tokens_follow_the_recurrence(backend, case):
    check(backend, fused_recurrent_kda, case.inputs())


def pooled_inputs(*lengths, seed=0):
    inputs = replace(POOLED, lengths=lengths).inputs(seed)
    pool = torch.randn(SLOTS, *inputs["initial_state"].shape[1:], generator=torch.Generator().manual_seed(seed))
    return inputs | {"initial_state": pool}


def decode(backend, inputs, **indices):
    """The output, and the pool afterwards. `inputs` stays as it is."""
    placed = backend.place(inputs | indices | {"initial_state": inputs["initial_state"].clone()})
    with backend.selected():
        output, pool = fused_recurrent_kda(**placed)
    assert pool is placed["initial_state"]
    return output.cpu(), pool.cpu()


def assert_untouched(pool, inputs, written):
    others = [slot for slot in range(SLOTS) if slot not in written]
    assert torch.equal(bits(pool[others]), bits(inputs["initial_state"][others]))


@everywhere
def test_each_sequence_updates_its_own_slot(backend):
    inputs, table = pooled_inputs(1, 3, 0), torch.tensor([[7, 1], [0, 1], [4, 1]])
    output, pool = decode(backend, inputs, ssm_state_indices=backend.place(table)[:, 0])
    expected = expected_results(inputs | {"initial_state": inputs["initial_state"][table[:, 0]]})
    assert_matches((output, pool[table[:, 0]]), expected, POOLED.dtype)
    assert_untouched(pool, inputs, [7, 0])


@pytest.mark.parametrize("null", [0, -1, SLOTS, 2**32 + 1])
@on(REFERENCE, EMULATORS[0], GPUS[0])
def test_a_padding_sequence_gives_zeros_and_writes_nothing(backend, null):
    inputs = pooled_inputs(2, 1)
    inputs["v"][:, :2] = torch.nan
    output, pool = decode(backend, inputs, ssm_state_indices=torch.tensor([null, 5]), null_slot=0)
    assert not output[:, :2].any()
    expected, _ = expected_results(inputs | {"initial_state": inputs["initial_state"][[5, 5]]})
    assert relative_error(output[:, 2:], expected[:, 2:]) <= TOLERANCES[POOLED.dtype]
    assert_untouched(pool, inputs, [5])


@everywhere
def test_drafts_roll_back_to_the_accepted_token(backend):
    table, accepted = torch.tensor([[2, 6, 3], [8, 1, 5]], dtype=torch.int32), torch.tensor([1, 3], dtype=torch.int32)
    drafts, later = pooled_inputs(3, 3), pooled_inputs(2, 3, seed=1)
    later |= {name: drafts[name] for name in ("A_log", "dt_bias")}
    _, pool = decode(backend, drafts, ssm_state_indices=table, num_accepted_tokens=torch.ones_like(accepted))
    output, pool = decode(
        backend, later | {"initial_state": pool}, ssm_state_indices=table, num_accepted_tokens=accepted
    )

    kept = {
        name: torch.cat([drafts[name][:, :1], later[name][:, :2], drafts[name][:, 3:], later[name][:, 2:]], 1)
        for name in ("q", "k", "v", "g", "beta")
    }
    start = {"initial_state": drafts["initial_state"][[2, 8]], "cu_seqlens": torch.tensor([0, 3, 9])}
    expected, states = expected_results(drafts | kept | start)
    assert_matches((output, pool[[6, 5]]), (expected[:, [1, 2, 6, 7, 8]], states), POOLED.dtype)
    assert_untouched(pool, drafts, table.flatten().tolist())


@on(REFERENCE, EMULATORS[1], GPUS[0])
def test_tokens_beyond_the_table_and_null_drafts_are_not_stored(backend):
    inputs = pooled_inputs(4)
    output, pool = decode(backend, inputs, ssm_state_indices=torch.tensor([[3, -1]]))
    expected, _ = expected_results(inputs | {"initial_state": inputs["initial_state"][3, None]})
    assert relative_error(output, expected) <= TOLERANCES[POOLED.dtype]
    assert not torch.equal(pool[3], inputs["initial_state"][3])
    assert_untouched(pool, inputs, [3])


@on(REFERENCE, EMULATORS[3], GPUS[0])
def test_a_pool_may_hold_16_bits_and_a_batch_needs_no_boundaries(backend):
    inputs = replace(POOLED, lengths=(1, 1), packed=False, v_first=False).inputs()
    inputs["initial_state"] = inputs["initial_state"].bfloat16()
    output, pool = decode(backend, inputs, ssm_state_indices=torch.tensor([1, 0]))
    expected = expected_results(inputs | {"initial_state": inputs["initial_state"].flip(0)})
    assert_matches((output, pool.flip(0).float()), expected, POOLED.dtype)


def _two_steps(q, k, v, g, beta, pool, slots):
    fused_recurrent_kda(q, k, v, g, beta, initial_state=pool, ssm_state_indices=slots)
    return fused_recurrent_kda(q, k, v, g, beta, initial_state=pool, ssm_state_indices=slots)[0]


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["trilith", "torch"])
def test_a_compiled_function_keeps_its_updates_in_order(compiler):
    inputs = Case("given", (1, 1)).inputs()
    tokens, slots = [inputs[name] for name in ("q", "k", "v", "g", "beta")], torch.tensor([1, 0])
    pool, expected_pool = inputs["initial_state"], inputs["initial_state"].clone()
    expected = _two_steps(*tokens, expected_pool, slots)
    if compiler == "trilith":
        compiled = trilith.compile(_two_steps, *tokens, pool, slots, target="sm_80")
    else:
        compiled = torch.compile(_two_steps, backend="aot_eager", fullgraph=True)
    with trilith.emulate("sm_80"):
        assert_matches((compiled(*tokens, pool, slots), pool), (expected, expected_pool), torch.float16)


def test_autograd_learns_that_the_pool_changed():
    inputs, weight = pooled_inputs(1), torch.ones(1, requires_grad=True)
    loss = (weight * inputs["initial_state"]).sum()
    fused_recurrent_kda(**inputs, ssm_state_indices=torch.tensor([0]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.gpu
def test_a_graph_follows_its_slots():
    backend, inputs = GPUS[0], pooled_inputs(1, 1)
    placed, slots, graph = backend.place(inputs), torch.tensor([-1, -1], device="cuda"), torch.cuda.CUDAGraph()
    with backend.selected():
        fused_recurrent_kda(**placed, ssm_state_indices=slots)
        with torch.cuda.graph(graph):
            output, pool = fused_recurrent_kda(**placed, ssm_state_indices=slots)
    slots.copy_(torch.tensor([6, 2]))
    graph.replay()
    expected = expected_results(inputs | {"initial_state": inputs["initial_state"][[6, 2]]})
    assert_matches((output, pool[[6, 2]]), expected, POOLED.dtype)
