"""Tensors past 2^31 elements. A small case is put at their far end, behind zeros, and judged as it always is.

The reference takes the same steps with little in front. test_unusual_tensors.py has NSA's prefill and `markov_logits`.
"""

from dataclasses import replace

import pytest
import torch

from test.backends import GPUS, REFERENCE, on
from test.dspark.draft_cases import Draft, assert_drafted
from test.kda.cases import Case, assert_matches, expected_results
from test.kda.test_backward import TOLERANCES, gradients
from test.nsa.paged_cases import Case as Paged
from test.nsa.paged_cases import Problem
from trilith._torch.accuracy import relative_error
from trilith.dspark import draft, verify
from trilith.kda import chunk_kda, fused_recurrent_kda

pytestmark = [on(REFERENCE, GPUS[0]), pytest.mark.gpu_memory(46)]

KDA = Case(
    "huge", (256,), key_width=128, value_width=128, dtype=torch.bfloat16, fused=True, state=False, gate="bounded"
)
BY_TOKEN = ("q", "k", "v", "g", "beta")


def rows_before(backend, tensor, elements=2**31):
    """Enough rows like the tensor's that its own begin past so many elements."""
    return elements // tensor[0].numel() + 1 if backend.kind == "gpu" else 2


def behind_zeros(backend, rows, tensor):
    huge = torch.zeros(rows + len(tensor), *tensor.shape[1:], dtype=tensor.dtype, device=backend.device)
    huge[rows:] = tensor
    return huge


def enlarged(backend, rows, arguments, names):
    return backend.place(arguments) | {name: behind_zeros(backend, rows, arguments[name]) for name in names}


def test_chunk_kda(backend):
    inputs = KDA.inputs()
    rows = rows_before(backend, inputs["q"])
    found = chunk_kda(**enlarged(backend, rows, inputs, BY_TOKEN))
    assert_matches([each[rows:] for each in found], expected_results(inputs), KDA.dtype)


@pytest.mark.slow
def test_the_gradients_of_chunk_kda(backend):
    """Inputs of 2^31 elements would not leave room for the workspace. At half that, its chunks' states are as large."""
    inputs = KDA.inputs() | {"output_final_state": False}
    rows, d_output = rows_before(backend, inputs["q"], 2**30), KDA.inputs(seed=1)["v"]
    huge = enlarged(backend, rows, inputs, BY_TOKEN)
    leaves = [huge[name].requires_grad_() for name in BY_TOKEN]
    found = torch.autograd.grad(chunk_kda(**huge)[0], leaves, behind_zeros(backend, rows, d_output))
    exact = inputs | {name: inputs[name].double() for name in BY_TOKEN}
    expected = gradients(exact, [d_output.double(), None])
    for name, gradient in zip(BY_TOKEN, found, strict=True):
        assert relative_error(gradient[rows:].cpu(), expected[name]) <= 2 * TOLERANCES[name], name


def test_a_pool_of_kda_states(backend):
    inputs = replace(KDA, lengths=(1, 1), state=True).inputs()
    rows = rows_before(backend, inputs["initial_state"])
    slots = torch.arange(2, device=backend.device) + rows
    output, pool = fused_recurrent_kda(**enlarged(backend, rows, inputs, ["initial_state"]), ssm_state_indices=slots)
    assert_matches((output, pool[rows:]), expected_results(inputs), KDA.dtype)
    assert not pool[:rows].any()


def test_the_pages_of_nsa(backend):
    problem = Problem(Paged("huge", (96, 37)), backend.device)
    rows = rows_before(backend, problem.caches[0])
    problem.caches, problem.table = [behind_zeros(backend, rows, each) for each in problem.caches], problem.table + rows
    problem.append()
    found = problem.attend()
    assert not any(each[:rows].any() for each in problem.caches)
    problem.caches, problem.table = [each[rows:] for each in problem.caches], problem.table - rows
    problem.check_caches()
    problem.check_attention(*found)


def test_draft(backend):
    arguments = Draft(requests=2, rank=32, vocabulary=151936, length=7, everything=True).arguments()
    rows = rows_before(backend, arguments["base_logits"])
    found = draft(**enlarged(backend, rows, arguments, ["base_logits", "anchor_ids"]))
    assert_drafted(found._make(each[rows:].cpu() for each in found), arguments)


def test_verify(backend):
    logits = torch.randn(2, 8, 151936, generator=torch.Generator().manual_seed(0)).half()
    drafts = logits[:, :-1].argmax(2)
    drafts[1, 3] += 1
    rows = rows_before(backend, logits)
    found, expected = verify(*(behind_zeros(backend, rows, each) for each in (drafts, logits))), verify(drafts, logits)
    assert all(torch.equal(mine[rows:].cpu(), theirs) for mine, theirs in zip(found, expected, strict=True))
