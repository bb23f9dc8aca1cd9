"""The ops under autograd, dispatch modes, torch.export and CUDA graphs."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from test.backends import EMULATORS, GPUS, REFERENCE, assert_close, on
from test.dspark.markov_cases import Markov, assert_corrected
from test.nsa.cases import PACKED, TUNED, assert_right
from trilith import nsa
from trilith.dspark import markov_logits


def test_meta_tensors_give_shapes_and_are_checked():
    q, k, v = (torch.empty(2, 9, heads, width, device="meta") for heads, width in ((4, 8), (2, 8), (2, 5)))
    output, lse = nsa.window_attention(q, k, v)
    assert (output.shape, lse.shape, output.device.type) == ((2, 9, 4, 5), (2, 9, 4), "meta")
    with pytest.raises(ValueError, match="k: found key width 5"):
        nsa.window_attention(q, v, v)


@on(REFERENCE, EMULATORS[1])
def test_a_dispatch_mode_sees_one_op(backend):
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            seen.append(op)
            return op(*arguments, **keywords or {})

    arguments = Markov().arguments()
    backend.run(markov_logits, **arguments)
    with backend.selected(), Recorder():
        found = markov_logits(**arguments)
    assert seen == [torch.ops.trilith.markov_logits.default]
    assert_corrected(found, **arguments)


class Head(torch.nn.Module):
    def __init__(self, token_embedding, projection_t):
        super().__init__()
        self.embedding, self.projection = torch.nn.Parameter(token_embedding), torch.nn.Parameter(projection_t)

    def forward(self, logits, ids):
        return markov_logits(logits, ids, self.embedding, self.projection)


@on(EMULATORS[1], GPUS[0])
def test_export_keeps_the_op_and_a_dynamic_batch(backend):
    logits, ids, *weights = backend.place(Markov().arguments()).values()
    requests = {0: torch.export.Dim("requests")}
    exported = torch.export.export(Head(*weights), (logits, ids), dynamic_shapes=(requests, requests))
    calls = [node.target for node in exported.graph.nodes if node.op == "call_function"]
    assert calls == [torch.ops.trilith.markov_logits.default]
    assert_corrected(backend.run(exported.module(), logits[:3], ids[:3]), logits[:3], ids[:3], *weights)


@on(EMULATORS[1], GPUS[0])
def test_torch_compile_of_a_module_with_trainable_weights_fails_only_at_backward(backend):
    logits, ids, *weights = backend.place(Markov().arguments()).values()
    found = backend.run(torch.compile(Head(*weights), backend="aot_eager", fullgraph=True), logits, ids)
    assert_corrected(found, logits, ids, *weights)
    with pytest.raises(NotImplementedError, match="markov_logits has no backward"):
        found.sum().backward()


def test_the_reference_is_differentiable_by_torch_func():
    logits, ids, embedding, projection = Markov(dtype=torch.float64).arguments().values()
    gradient = torch.func.grad(lambda weight: markov_logits(logits, ids, embedding, weight).sum())(projection)
    torch.testing.assert_close(gradient, embedding[ids].sum(0)[:, None].expand_as(projection))


@on(EMULATORS[1], GPUS[2])
def test_an_op_without_backward_kernels_fails_only_at_backward(backend):
    logits, ids, *weights = backend.place(Markov().arguments()).values()
    found = backend.run(Head(*weights), logits, ids)
    assert_corrected(found, logits, ids, *weights)
    with pytest.raises(NotImplementedError, match="markov_logits has no backward"):
        found.sum().backward()


@on(EMULATORS[1], GPUS[2])
def test_weights_that_need_a_gradient_run_under_no_grad(backend):
    logits, ids, *weights = backend.place(Markov().arguments()).values()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            found = backend.run(Head(*weights), logits, ids)
        assert not found.requires_grad
        assert_corrected(found, logits, ids, *weights)


ONE_CALL = """
import sys, torch, trilith
from trilith.dspark import markov_logits
device, *modules = sys.argv[1:]
ones = torch.ones(16, 16, dtype=torch.float16, device=device)
with trilith.emulate("sm_80"):
    assert (markov_logits(ones, torch.arange(16, device=device), ones, ones) == 17).all()
print(*(module in sys.modules for module in modules))
"""


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_warm_disk_cache_spares_the_compiler(tmp_path, monkeypatch, device):
    monkeypatch.setenv("TRILITH_CACHE_DIR", str(tmp_path))
    command = [sys.executable, "-c", ONE_CALL, device, "torch_mlir", "torch._dynamo"]
    assert [subprocess.check_output(command, text=True) for _ in range(2)] == ["True False\n", "False False\n"]


def test_importing_the_ops_imports_no_mlir():
    code = "import sys, trilith.nsa, trilith.dspark; print('torch_mlir' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def replay(backend, op, captured, replayed):
    """Captures a call on one set of values and replays it on another."""
    graph = torch.cuda.CUDAGraph()
    with backend.selected():
        op(**captured)
        with torch.cuda.graph(graph):
            results = op(**captured)
    for name, value in captured.items():
        if isinstance(value, torch.Tensor):
            value.copy_(replayed[name])
    graph.replay()
    return results


@on(*GPUS)
def test_a_cuda_graph_replays_nsa_with_other_boundaries(backend):
    first, second = (backend.place(replace(PACKED, keys=keys).arguments()) for keys in ((100, 3, 97), (0, 150, 50)))
    second["q"].neg_()
    assert_right(second, *replay(backend, nsa.parallel_nsa, first | {"return_block_indices": True}, second))


@on(*GPUS)
def test_a_cuda_graph_replays_markov_logits_with_other_ids(backend):
    first, second = backend.place(Markov().arguments()), backend.place(Markov().arguments())
    second["previous_token_ids"] = torch.arange(5, device="cuda")
    assert_corrected(replay(backend, markov_logits, first, second), **second)


@on(*GPUS)
def test_runs_on_the_current_stream_and_never_synchronizes(backend):
    arguments = backend.place(replace(TUNED, keys=(1100, 200), heads=(32, 2), counts=True).arguments())
    expected = backend.run(nsa.parallel_nsa, **arguments)
    torch.cuda.synchronize()
    with backend.selected(), torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros_like(arguments["q"])
        torch.cuda._sleep(10**9)  # A launch on any other stream would read the zeros.
        late.copy_(arguments["q"])
        torch.cuda.set_sync_debug_mode("error")
        try:
            found = nsa.parallel_nsa(**arguments | {"q": late})
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert_close(found, expected)
