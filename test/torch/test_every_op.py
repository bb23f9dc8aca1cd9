"""What holds for every public op and layer: torch.compile, opcheck, autocast, checkpointing and inference_mode."""

import functools
import inspect
import sys
from unittest.mock import Mock

import pytest
import torch
from torch.fx.experimental import _config as symbolic_config
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten
from torch.utils.checkpoint import checkpoint

import trilith
from test.backends import EMULATORS, GPUS, REFERENCE, assert_close, in_float64, on
from test.torch.public_calls import CALLS, OTHER_RESULTS, assert_all_close, place, step, tensors, trainable
from trilith import dspark, kda, nsa
from trilith._cli.shapes import HELPERS
from trilith._driver import builder
from trilith._torch.autograd import DERIVATIVES
from trilith._torch.recording import CallRecorder
from trilith._torch.registration import OPERATORS
from trilith.dspark._operators import HEAD, NOMINATE

BY_NAME = {str(call): call for call in CALLS}
OPS = {operator.name: op for op, operator in OPERATORS.items()}


def over(calls):
    return pytest.mark.parametrize("call", calls, ids=str)


every_call = over(CALLS)
unpacked = [call for call in CALLS if not call.packed]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def operator_calls(call, *size):
    """What a step asks of the kernels. Under the recorder's eye a meta tensor keeps each op whole."""
    arguments = place(call.arguments(*size), "meta")
    with CallRecorder() as recorder:
        step(call, call.function, trainable(arguments))
        call.function(**arguments)
    return recorder.calls


def test_no_public_op_is_left_out():
    public = {getattr(family, name) for family in (nsa, kda, dspark) for name in family.__all__}
    results = {each for each in public if inspect.isclass(each) and issubclass(each, tuple)}
    missing = public - results - {each for call in CALLS for each in call.public}
    assert {each.__name__ for each in missing} == set(HELPERS), "add a row to public_calls.py"


@functools.cache
def operator_samples():
    """Real arguments for each registered op, taken from the packed calls where there are any."""
    samples = {}
    for call in (each for each in (*OTHER_RESULTS, *CALLS) if each.is_op):
        # A proxy tracer would keep the ops whole too, but only this leaves real tensors behind.
        with CallRecorder() as recorder, pytest.MonkeyPatch.context() as patch:
            patch.setattr("trilith._torch.registration._runs_the_reference", lambda tensors: False)
            step(call, call.function, trainable(call.arguments(2, 19)))
            call.function(**call.arguments(2, 19))
        samples |= {operator.name: tuple(fields.values()) for operator, fields in recorder.calls}
    draft = BY_NAME["draft"].arguments()
    rows, sampling = draft["token_embedding"][:2].clone(), (draft["temperature"], draft["seed"])
    tokens, places = torch.randn(1, 3, 8), torch.tensor([[2, -1, 0]])
    return samples | {  # No public op on one device reaches these.
        "move_tokens": (tokens, places, places),
        "move_tokens_backward": (tokens, places),
        NOMINATE.name: (draft["base_logits"], rows, draft["projection_t"], *sampling, 1, 136, None, None, 300, True),
        HEAD.name: (rows, draft["hidden_states"][:, 0], None, draft["joint_weight"], draft["joint_bias"], True),
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
def test_opcheck(name):
    """The ops that have no backward kernels are given no tensor that needs a gradient."""
    arguments = tree_map_only(torch.Tensor, torch.Tensor.detach, operator_samples()[name])
    if OPERATORS[OPS[name]] in DERIVATIVES:
        arguments = trainable(in_float64(arguments))
    assert set(torch.library.opcheck(OPS[name], arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", OPS)
def test_every_op_has_kernels_for_autograd_and_autocast(name):
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, f"trilith::{name}")
    assert all(map(has_kernel, ("Autograd", "AutocastCPU", "AutocastCUDA")))


@pytest.mark.slow
@every_call
def test_torch_compile_makes_one_graph_for_all_sizes(call):
    """`test_opcheck` takes each op on through AOTAutograd."""
    torch.compiler.reset()
    compiled = torch.compile(call.function, backend="eager", fullgraph=True, dynamic=True)
    for size, stance in (((2, 19), "default"), ((3, 35), "fail_on_recompile")):
        # With duck sizing, a batch that happens to equal a head count would be tied to it.
        with torch.compiler.set_stance(stance), symbolic_config.patch(use_duck_shape=False):
            found = step(call, compiled, trainable(call.arguments(*size)))
        assert_same(found, step(call, call.function, trainable(call.arguments(*size))))


@every_call
def test_a_new_batch_size_or_length_needs_no_new_program(call, monkeypatch):
    def programs(*size):
        found = []
        monkeypatch.setattr(builder, "tuned_program", lambda graph, *_: found.append(graph))
        for operator, fields in operator_calls(call, *size):
            builder.compile_call(operator, fields, "sm_90a")
        return found

    first = programs(1, 17)
    assert first and first == programs(2, 64) == programs(5, 131)


@over(unpacked)
def test_inference_mode_changes_no_result(call):
    with torch.no_grad():
        expected = step(call, call.function, call.arguments())
    with torch.inference_mode():
        assert_same(step(call, call.function, call.arguments()), expected)


def checkpointed(function):
    return lambda **arguments: checkpoint(function, use_reentrant=False, **arguments)


@over([call for call in unpacked if call.trains])
def test_checkpointing_changes_no_gradient(call, monkeypatch):
    monkeypatch.setattr("trilith._torch.registration._runs_the_reference", lambda tensors: False)
    expected = step(call, call.function, trainable(call.arguments(2, 19)))
    assert_same(step(call, checkpointed(call.function), trainable(call.arguments(2, 19))), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["parallel_nsa-packed", "chunk_kda-packed"])
def test_torch_compile_takes_a_checkpoint_under_autocast(name):
    call = BY_NAME[name]

    def function(q, **rest):
        with torch.autocast("cpu", torch.float16):
            return checkpoint(lambda q: call.function(q=q.float(), **rest), q, use_reentrant=False)

    torch.compiler.reset()
    found = step(call, torch.compile(function, backend="aot_eager", fullgraph=True), trainable(call.arguments(2, 19)))
    assert_all_close(found, step(call, call.function, trainable(call.arguments(2, 19))))


_WIDENED = ("q", "v", "projection_t")


@over([call for call in unpacked if call.is_op])
def test_autocast_narrows_a_float32_operand_that_must_match_the_others(call):
    """float16 values survive the trip through float32, so nothing may change."""

    def widening(**arguments):
        found = [name for name in _WIDENED if name in arguments]
        with torch.autocast("cpu", torch.float16):
            return call.function(**arguments | {name: arguments[name].float() for name in found[:1]})

    expected = step(call, call.function, trainable(call.arguments(2, 19)))
    assert_same(step(call, widening, trainable(call.arguments(2, 19))), expected)
    found = tensors(widening(**call.arguments(2, 19)))  # With no gradient, a call takes another path.
    assert_same(found, expected[: len(found)])


def test_autocast_leaves_operands_that_agree_and_never_casts_float64_or_a_cache():
    single, paged = torch.randn(1, 5, 1, 8), BY_NAME["paged_nsa"].arguments()
    with torch.autocast("cpu", torch.bfloat16):
        assert nsa.window_attention(single, single, single)[0].dtype == torch.float32
        assert nsa.gated_combine([single, single.half()], [single[..., 0]] * 2).dtype == torch.bfloat16
        assert nsa.paged_nsa(**paged | {"q": paged["q"].bfloat16()}).dtype == paged["key_pages"].dtype
        with pytest.raises(TypeError, match=r"k: found torch\.float64"):
            nsa.window_attention(single, single.double(), single)
    with pytest.raises(TypeError, match=r"k: found torch\.float16"):
        nsa.window_attention(single, single.half(), single)


@on(REFERENCE, EMULATORS[1], GPUS[0])
def test_a_float32_head_corrects_narrow_logits_under_autocast(backend):
    head = dspark.DSparkMarkovHead(136, 32).to(backend.device)
    logits, ids = backend.place((torch.randn(5, 136).half(), torch.arange(5)))
    with backend.selected(), torch.no_grad(), torch.autocast(backend.device, torch.float16):
        found = head(logits, ids)
    assert found.dtype == torch.float16
    assert_close(found, logits.double() + head.token_embedding[ids].double() @ head.projection_t.double())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["parallel_nsa-packed", "chunk_kda-packed", "fused_recurrent_kda-pooled", "draft"])
def test_reduce_overhead_replays_cuda_graphs(name):
    from torch._inductor.cudagraph_trees import get_manager

    call = BY_NAME[name]
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    compiled = torch.compile(call.function, mode="reduce-overhead", fullgraph=True)
    arguments = place(call.arguments(), "cuda")
    if "ssm_state_indices" in arguments:
        torch._dynamo.mark_static_address(arguments["initial_state"])  # or an update in place rules out a graph
    arguments = trainable(arguments) if call.trains else arguments
    for _ in ("warm-up", "recording", "replay", "replay"):
        torch.compiler.cudagraph_mark_step_begin()
        next(iter(arguments.values())).detach().mul_(-0.9)
        copies = tree_map_only(torch.Tensor, lambda each: each.detach().clone(), arguments)
        expected = step(call, call.function, trainable(copies) if call.trains else copies)
        assert_all_close(step(call, compiled, arguments), expected)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert get_manager(torch.cuda.current_device(), create_if_none_exists=False) is not None


@over([call for call in CALLS if call.is_op and not call.name.startswith("append_to")])  # which return nothing
def test_an_op_on_tensors_compiles_to_kernels_alone(call, monkeypatch):
    """One stray use of a tensor would send it through IREE, and a CUDA graph could no longer capture it."""
    numbers = {"temperature": torch.ones(2), "seed": torch.ones(1).long(), "budget": torch.ones(1).int()}
    arguments = call.arguments()
    leaves, tree = tree_flatten(arguments | {name: numbers[name] for name in numbers if name in arguments})

    def function(*given):
        given = iter(given)
        filled = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        return tensors(call.function(**tree_unflatten(filled, tree)))

    kernels = Mock()
    monkeypatch.setattr(builder.GraphBuilder, "compile", lambda *_, **__: kernels)
    monkeypatch.setitem(sys.modules, "trilith._driver.graphs.exporting", None)
    assert trilith.compile(function, *tensors(leaves), target="sm_80") is kernels
