"""Default calls of the three main ops at the shapes of their tuned kernels, under Inductor."""

import pytest
import torch

from test.dspark.draft_cases import Draft, assert_drafted
from test.kda.cases import Case as KDACase
from test.kda.cases import assert_matches, expected_results
from test.nsa.cases import Case as NSACase
from test.nsa.cases import assert_right
from test.torch.public_calls import place, tensors, trainable
from trilith.dspark import draft
from trilith.kda import chunk_kda
from trilith.nsa import parallel_nsa

pytestmark = pytest.mark.gpu

NSA = NSACase(keys=1500, widths=(128, 128), block_size=64, slots=16, window=512, dtype=torch.bfloat16)
KDA = KDACase("", (300, 300), False, 2, 2, 128, 128, torch.bfloat16, gate="bounded", fused=True, state=False)
DRAFT = Draft(requests=16, rank=256, vocabulary=32064, length=7, dtype=torch.bfloat16)


def judge_nsa(output, arguments):
    _, lists = parallel_nsa(**arguments, return_block_indices=True)
    assert_right(arguments, output, lists)


def judge_kda(results, arguments):
    assert_matches(results, expected_results(place(arguments, "cpu")), KDA.dtype)


JOBS = {
    "parallel_nsa": (parallel_nsa, NSA.arguments, judge_nsa),
    "chunk_kda": (chunk_kda, lambda: KDA.inputs() | {"output_final_state": False}, judge_kda),
    "draft": (draft, DRAFT.arguments, assert_drafted),
}


def step(function, arguments):
    """The one result, and the gradients if it has any."""
    (result,) = tensors(function(**arguments))
    if not result.requires_grad:
        return [result]
    inputs = [each for each in tensors(arguments) if each.requires_grad]
    return [result, *torch.autograd.grad(result, inputs, result.detach().cos())]


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("name", JOBS)
def test_inductor_runs_the_tuned_kernels(name, trains, mode):
    """The inputs change at each step, which a replayed graph must see. The kernels repeat bit for bit."""
    from torch._inductor.cudagraph_trees import get_manager

    (op, make, judge), counters = JOBS[name], torch._dynamo.utils.counters
    torch.compiler.reset()
    counters.clear()
    compiled, arguments = torch.compile(op, fullgraph=True, mode=mode), place(make(), "cuda")
    given = trainable(arguments) if trains else arguments
    for _ in ("warm-up", "recording", "replay", "replay"):
        torch.compiler.cudagraph_mark_step_begin()
        next(iter(arguments.values())).mul_(-0.9)
        torch.testing.assert_close(step(compiled, given), step(op, given), rtol=0, atol=0)
    assert not counters["inductor"]["cudagraph_skips"]
    if mode == "reduce-overhead":
        assert get_manager(torch.cuda.current_device(), create_if_none_exists=False) is not None
    elif not trains:
        judge(compiled(**arguments), arguments)
