"""The checks that stand before KDA's timings, and the form in which each peer is given the problem."""

import sys
from types import SimpleNamespace

import pytest
import torch

from bench import precompile
from bench.case import Draw
from bench.cases import kda, kda_backward, kda_exact, kda_intra, kda_problem
from bench.cases.kda_problem import Shape
from bench.jobs import prepare
from trilith.kda import chunk_kda, chunk_kda_bwd_intra
from trilith.kda._reference import forward as reference

BATCH, RAGGED = Shape(2, 9, 3), Shape(1, 12, 2, (3, 9))
GROUPED = Shape(2, 12, 4, group=2)


def name_of(case):
    return case.name


def trial_of(case, name="trilith"):
    return prepare(case, next(each for each in case.contenders if each.name == name), "cpu")


@pytest.mark.parametrize(
    "case",
    [*map(kda.forward_case, (BATCH, RAGGED, GROUPED), ("slow", "mixed", "head")), kda.decoding_case(2, 3)],
    ids=name_of,
)
def test_the_check_tells_right_from_wrong(case):
    trial = trial_of(case)

    def failures(*results):
        return [name for name, error in trial.check(results).items() if not error.passes]

    output, state = trial.run()
    assert failures(output, state) == []
    assert failures(output, state.mT) == ["state"]
    assert failures(output.roll(1, 2), state) == ["o"]
    output[0, 0, 1, 0] = torch.nan
    assert failures(output, state) == ["o"]


@pytest.mark.parametrize(
    "case",
    [
        kda_intra.intra_case((5, 70), 1),
        kda_backward.training_case(RAGGED, "mixed"),
        kda_backward.training_case(GROUPED, "head"),
        kda_backward.training_case(Shape(2, 12, 1), "unbounded", with_forward=True),
    ],
    ids=name_of,
)
def test_a_wrong_gradient_is_seen(case, monkeypatch):
    monkeypatch.setattr(kda_problem, "JUDGED_TOKENS", 6)
    trial = trial_of(case)
    assert all(error.passes for error in trial.check(trial.run()).values())
    assert not any(error.passes for error in trial.check([each * 1.1 for each in trial.run()]).values())


@pytest.mark.parametrize("decay", [0.01, 5.0])
def test_the_blocked_oracle_is_the_recurrence(decay):
    torch.manual_seed(0)
    q, k, v, g = torch.randn(4, 2, 150, 3, 8, dtype=torch.float64)
    x = {"q": q, "k": k, "v": v, "g": -decay * (g + 3).sigmoid(), "beta": torch.rand(2, 150, 3).double()}
    state = torch.randn(2, 3, 8, 8, dtype=torch.float64)
    found, expected = (each.attention(state, normalize=True, **x) for each in (kda_exact, reference))
    torch.testing.assert_close(list(found), expected, rtol=0, atol=1e-11)


def test_mixed_gates_have_biases_across_their_range():
    biases = kda_problem.inputs(BATCH, "mixed", Draw("cpu", torch.bfloat16, seed=0)).dt_bias
    assert -6.9 <= biases.min() < -6.8 and -2.4 < biases.max() <= -2.3


def test_ragged_lengths_add_up():
    assert all(sum(shape.lengths) == shape.batch * shape.length for shape, _ in kda_problem.SHAPES_AND_GATES)


@pytest.mark.parametrize("case", [kda.forward_case(RAGGED, "mixed"), kda_intra.intra_case((5, 70), 1)], ids=name_of)
def test_packed_cases_are_compiled_ahead(case):
    assert precompile.first_uses([(case, case.contenders[0])], "sm_90a")


# Stand-ins with the signatures, layouts and dtypes of the peers, which run only on a GPU.


def cudnn(q, k, v, g, beta, cu_seqlens, scale=None, initial_state=None, output_final_state=False, *, plan_name):
    assert [x.dtype for x in (q, k, v, g, beta, cu_seqlens)] == [torch.bfloat16] * 3 + [torch.float32] * 2 + [
        torch.int32
    ]
    assert q.dim() == 3 and all(x.is_contiguous() for x in (q, k, v, g, beta))
    tokens = (x[None] for x in (q, k, v, g, beta))
    output, state = chunk_kda(
        *tokens, scale, initial_state, output_final_state, state_v_first=True, cu_seqlens=cu_seqlens
    )
    return output[0], state


def flash_kda(q, k, v, g, beta, scale, out, A_log, dt_bias, lower_bound, initial_state, final_state, cu_seqlens):
    assert dt_bias.shape == q.shape[2:] and (cu_seqlens is None or cu_seqlens.dtype == torch.int64)
    x = kda_problem.Inputs(q, k, v, g, beta, A_log, dt_bias.flatten(), lower_bound, cu_seqlens, initial_state)
    out[:], final_state[:] = chunk_kda(**x.keywords(), scale=scale)


def intra_in_place(dg, **others):
    *gradients, total = chunk_kda_bwd_intra(dg=dg, **others)
    return *gradients, dg.copy_(total)


@pytest.mark.parametrize(
    ("case", "peer"),
    [
        *(
            (kda.forward_case(shape, "mixed"), peer)
            for shape in (BATCH, RAGGED)
            for peer in ("cuDNN", "FlashKDA", "FLA")
        ),
        (kda_backward.training_case(BATCH, "fast"), "cuDNN"),
        (kda_backward.training_case(RAGGED, "mixed", with_forward=True), "cuDNN"),
        (kda_intra.intra_case((5, 20), 1), "FLA"),
    ],
    ids=lambda each: getattr(each, "name", each),
)
def test_each_peer_is_given_the_same_problem(case, peer, monkeypatch):
    modules = {
        "cudnn.linear_attention.ops.kda": {"kimi_delta_attention": cudnn},
        "flash_kda": {"fwd": flash_kda},
        "fla.ops.kda": {"chunk_kda": chunk_kda},
        "fla.ops.kda.chunk_bwd_intra": {"chunk_kda_bwd_intra": intra_in_place},
    }
    for name, contents in modules.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**contents))
    monkeypatch.setenv("FLA_FLASH_KDA", "1")
    trial = trial_of(case, peer)
    assert all(error.passes for error in trial.check(trial.run()).values())
