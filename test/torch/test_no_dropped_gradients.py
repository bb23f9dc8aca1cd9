"""A derivative of an op or layer is either given or refused. None is left out in silence."""

import pytest
import torch
from torch.autograd import forward_ad

from test.backends import EMULATORS, GPUS, REFERENCE, assert_close, in_float64, on
from test.torch.public_calls import CALLS, OTHER_RESULTS, place, tensors, trainable
from trilith import dspark, kda, nsa

BY_NAME = {str(call): call for call in (*CALLS, *OTHER_RESULTS) if not call.packed}
_LAYERS = ("nsa-layer", "nsa-layer-padded", "nsa-layer-generating", "kda-layer")
FORWARD_ONLY = [call for name, call in BY_NAME.items() if not call.trains and name not in _LAYERS]
TRAINING = [call for call in BY_NAME.values() if call.trains and call.is_op]

on_kernels = on(EMULATORS[1], GPUS[0])
anywhere = on(REFERENCE, EMULATORS[1], GPUS[0])


def over(calls):
    return pytest.mark.parametrize("call", calls, ids=str)


def refusal():
    return pytest.raises(NotImplementedError, match="has no backward kernels")


def arguments_on(backend, call):
    return place(call.arguments(1, 19), backend.device)


def floats(tree):
    return [each for each in tensors(tree) if each.is_floating_point()]


@on_kernels
@over(FORWARD_ONLY)
def test_each_result_of_a_forward_only_op_refuses_a_backward_pass(backend, call):
    with backend.selected():
        results = floats(call.function(**trainable(arguments_on(backend, call))))
    for result in results:
        with refusal():
            result.sum().backward(retain_graph=True)


@over(FORWARD_ONLY)
def test_no_reference_detaches_a_result(call):
    results = floats(call.function(**trainable(call.arguments(1, 19))))
    assert all(result.requires_grad for result in results)


@pytest.mark.parametrize("name", ["schedule", "allocate", "draft-logits", "draft-embeddings"])
def test_the_references_of_dspark_give_their_slopes(name):
    call = BY_NAME[name]
    arguments = in_float64(call.arguments(2, 19))
    varied = "token_embedding" if "token_embedding" in arguments else "confidence_logits"
    if name == "schedule":
        arguments["step_curve"] = arguments["step_curve"].float()

    def function(x):
        return tuple(floats(call.function(**arguments | {varied: x})))

    x = arguments[varied].requires_grad_()
    direction = torch.randn_like(x) * 1e-3  # The schedulers compute in float32.
    _, slopes = torch.func.jvp(function, (x,), (direction,))
    for slope, after, before in zip(slopes, function(x + direction), function(x - direction), strict=True):
        torch.testing.assert_close(slope, (after - before) / 2, rtol=0.02, atol=1e-6)


def test_a_head_trains_through_its_block_on_the_reference():
    head, base, anchors = dspark.DSparkMarkovHead(9, 4), torch.randn(2, 3, 9), torch.tensor([3, 5])
    tokens, logits = head.sample_block(base, anchors)
    plain = base + head.token_embedding[torch.cat([anchors[:, None], tokens[:, :-1]], 1)] @ head.projection_t
    found, expected = (torch.autograd.grad(each.square().sum(), list(head.parameters())) for each in (logits, plain))
    torch.testing.assert_close(found, expected)


def eager(function):
    return function


def aot_eager(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


routes = pytest.mark.parametrize("route", [eager, aot_eager])


@anywhere
@routes
@pytest.mark.parametrize("name", ["k", "v"])
def test_what_was_appended_to_a_cache_refuses_a_backward_pass(backend, route, name):
    """Later calls see it too, although none of their own arguments needs a gradient."""
    arguments = arguments_on(backend, BY_NAME["paged-cache"])
    cache, token = arguments["cache"], {each: arguments[each] for each in "kv"}
    token[name].requires_grad_()
    with backend.selected():
        route(lambda k, v: cache.append(k, v))(**token)
        output = cache.attend(arguments["q"], arguments["g_cmp"], block_counts=4)
        with refusal():
            torch.autograd.grad(output.sum() + token[name].sum(), token[name])


@anywhere
@routes
@pytest.mark.parametrize("result", [0, 1], ids=["output", "pool"])
def test_a_pool_and_its_output_refuse_a_backward_pass(backend, route, result):
    arguments = arguments_on(backend, BY_NAME["fused_recurrent_kda-pooled"])
    v = arguments["v"].requires_grad_()
    with backend.selected():
        results = route(kda.fused_recurrent_kda)(**arguments)
        with refusal():
            (results[result].sum() + v.sum()).backward()


def test_a_cache_keeps_no_graph_unless_a_gradient_is_wanted():
    cache, k = nsa.PagedCache(1, 32, 1, 8, block_size=16), torch.randn(1, 2, 1, 8, requires_grad=True)
    cache.append(k.detach(), k.detach())
    with torch.no_grad():
        cache.append(k, k)
    assert not any(each.requires_grad for each in cache.tensors)


@on_kernels
@over(TRAINING)
def test_the_gradients_of_kernels_refuse_a_second_backward_pass(backend, call):
    arguments = trainable(arguments_on(backend, call))
    with backend.selected():
        output = floats(call.function(**arguments))[0]
        loss = (output.square() if call.name == "rotate" else output).sum()  # Its gradient would be a constant.
        gradients = torch.autograd.grad(loss, floats(arguments), create_graph=True)
    for gradient in gradients:
        with refusal():
            gradient.sum().backward(retain_graph=True)


def first_float(call, backend):
    """The call as a function of its first float, which gives its results and the arguments as it leaves them."""
    arguments = arguments_on(backend, call)
    name = next(name for name, value in arguments.items() if floats(value))
    return lambda x: floats([call.function(**arguments | {name: x}), arguments]), arguments[name]


_OPS = [call for call in BY_NAME.values() if call.is_op and floats(call.arguments(1, 19))]


@on_kernels
@over(_OPS)
def test_kernels_refuse_forward_mode(backend, call):
    function, x = first_float(call, backend)
    with backend.selected(), forward_ad.dual_level(), pytest.raises(NotImplementedError, match=r"forward.mode"):
        function(trainable(x, lambda each: forward_ad.make_dual(each, torch.ones_like(each))))


@anywhere
@pytest.mark.parametrize("name", ["fused_kda_gate", "window_attention", "markov_logits", "fused_recurrent_kda-pooled"])
@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacfwd], ids=["grad", "jacfwd"])
def test_torch_func_gives_the_gradient_or_raises(backend, name, transform):
    """It would give zeros for an input that the result does not seem to depend on."""
    function, x = first_float(BY_NAME[name], backend)

    def loss(x):
        return function(x)[0].float().square().sum()

    if backend is REFERENCE and "pooled" not in name:
        (expected,) = torch.autograd.grad(loss(x.requires_grad_()), x)
        assert_close(transform(loss)(x).to(x.dtype), expected)
    else:
        with backend.selected(), pytest.raises(NotImplementedError, match=r"cannot differentiate trilith's \w+"):
            transform(loss)(x)
