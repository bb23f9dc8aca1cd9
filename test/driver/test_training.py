"""Training through `trilith.compile`: the gradients, the kernels that give them, and what is refused."""

import copy
import gc
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import trilith
from test.backends import EMULATORS, GPUS, assert_close, in_float64, on
from test.launches import watch_launches
from trilith import dspark, kda, nsa

EMULATOR = EMULATORS[1]
TARGET = EMULATOR.target


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that have run, in order."""
    names = []
    watch_launches(monkeypatch, lambda _, kernels: names.extend(kernels))
    return names


@pytest.fixture(autouse=True)
def skip_what_this_gpu_cannot_run(request):
    if "backend" in request.fixturenames:
        request.getfixturevalue("backend").selected()


def leaves(tensors):
    return [each.detach().requires_grad_(each.is_floating_point()) for each in tensors]


def gradients(function, inputs, weights=()):
    """Of a fixed random projection of the results."""
    inputs, generator = leaves(inputs), torch.Generator().manual_seed(1)
    results = function(*inputs)
    results = [each for each in (results if isinstance(results, tuple) else [results]) if each.requires_grad]
    given = [torch.randn(each.shape, generator=generator).half().to(each) for each in results]
    return torch.autograd.grad(
        results, [*(each for each in inputs if each.requires_grad), *weights], given, allow_unused=True
    )


def assert_same_gradients(found, expected, dtype=torch.float16):
    assert [each is None for each in found] == [each is None for each in expected]
    for one, other in zip(found, expected, strict=True):
        if one is not None:
            assert_close(one, other, dtype)


def refusal(reason):
    return pytest.raises(NotImplementedError, match=f"(?s)cannot give gradients.*{reason}")


def kda_inputs(batch=1, length=20):
    q, k, v, g = torch.randn(4, batch, length, 1, 16).half()
    return [q, k, v, g, torch.rand(batch, length, 1).half(), torch.randn(1) / 4, torch.randn(16) - 3]


def gated_kda(q, k, v, g, beta, a_log, dt_bias):
    gates = kda.fused_kda_gate(g, a_log, dt_bias)
    return kda.chunk_kda(q, k, v, gates, beta, output_final_state=True, use_qk_l2norm_in_kernel=True)


def straight_through_nsa(q, k, v, g_cmp, g_slc, g_swa):
    return nsa.parallel_nsa(q, k, v, g_cmp, g_slc, g_swa, None, 4, 16, 32, straight_through=True)


def nsa_on_given_lists(q, k, v, g_swa, lists):
    """The gate has no window, and the lists are longer than what is read of them."""
    return nsa.parallel_nsa(q, k, v, g_swa=g_swa, block_indices=lists, block_counts=2, block_size=16)


def gate(g):
    return kda.fused_kda_gate(g, lower_bound=-5.0)


def gate_input(*shape):
    return torch.randn(shape or (1, 3, 2, 8))


@on(EMULATOR, *GPUS)
def test_a_separate_gate_is_folded_into_the_kernels_of_both_directions(backend, launched):
    def fused(q, k, v, g, beta, a_log, dt_bias):
        options = {"use_gate_in_kernel": True, "use_qk_l2norm_in_kernel": True, "output_final_state": True}
        return kda.chunk_kda(q, k, v, g, beta, A_log=a_log, dt_bias=dt_bias, **options)

    program = trilith.compile(gated_kda, *kda_inputs(), target=backend.target)
    inputs = kda_inputs(2, 70)
    found = gradients(program, backend.place(inputs))
    own = launched.copy()
    launched.clear()
    with backend.selected():
        eager = gradients(fused, backend.place(inputs))
    assert own == launched and "kda_prepare" in own and not any("gate" in name for name in own)
    assert all(map(torch.equal, found, eager))
    assert_same_gradients(found, gradients(gated_kda, in_float64(inputs)))


@on(EMULATOR, GPUS[0])
def test_a_result_that_is_not_used_has_a_gradient_of_zero(backend, launched):
    def window(q, k):
        return nsa.window_attention(q, k, k, 32)

    inputs = nsa_inputs()[:2]
    program = trilith.compile(window, *inputs, target=backend.target)
    found = gradients(lambda *given: program(*given)[1], backend.place(inputs))
    assert "grad_zeros" in launched
    assert_same_gradients(found, gradients(lambda *given: window(*given)[1], in_float64(inputs)))


def nsa_inputs(length=40):
    q, k, v = (torch.randn(1, length, heads, 16).half() for heads in (2, 1, 1))
    return [q, k, v, *torch.rand(3, 1, length, 2).half()]


def whole_nsa(q, k, v, *gates):
    return nsa.parallel_nsa(q, k, v, *gates, block_counts=4, block_size=16, window_size=32)


def nsa_of_primitives(q, k, v, *gates):
    pooled_k, pooled_v = nsa.compress(k, 16), nsa.compress(v, 16)
    compressed, lse = nsa.compressed_attention(q, pooled_k, pooled_v, k.shape[1], 16)
    blocks = nsa.select_blocks(q.detach(), pooled_k, lse, k.shape[1], 4, 16)
    selected, _ = nsa.selected_attention(q, k, v, blocks, block_size=16)
    return nsa.gated_combine([compressed, selected, nsa.window_attention(q, k, v, 32)[0]], list(gates))


@on(EMULATOR, *GPUS)
def test_a_variant_of_nsa_trains_with_the_kernels_of_the_whole_op(backend, launched):
    inputs, kernels = nsa_inputs(50), []
    expected = gradients(whole_nsa, in_float64(inputs))
    for function in whole_nsa, nsa_of_primitives:
        program = trilith.compile(function, *nsa_inputs(), target=backend.target)
        assert_same_gradients(gradients(program, backend.place(inputs)), expected)
        kernels.append(sorted(launched))
        launched.clear()
    assert kernels[0] == kernels[1] and "nsa_ranked" in kernels[1]
    assert not any(word in name for name in kernels[1] for word in ("combine", "gate", "select_blocks", "grad_sum"))


def three_gates(g, other):
    first = gate(g)
    return gate(first), kda.fused_kda_gate(first, lower_bound=-1.0), first, gate(other.detach())


@on(*EMULATORS, *GPUS)
def test_the_gradients_of_a_value_with_several_uses_are_summed(backend, launched):
    program = trilith.compile(three_gates, gate_input(1, 3, 3, 100), gate_input(), target=backend.target)
    for inputs in [gate_input(2, 9, 3, 100), gate_input()], [gate_input(0, 2, 3, 100), gate_input()]:
        found = gradients(program, backend.place(inputs))
        assert found[1] is None
        torch.testing.assert_close(found[0].cpu(), gradients(three_gates, inputs)[0], atol=1e-4, rtol=1e-4)
    assert sum("grad_sum" in name for name in launched) == 1


def test_only_what_needs_a_gradient_is_differentiated(launched):
    program = trilith.compile(lambda x, y: (gate(x), gate(y)), gate_input(), gate_input(), target=TARGET)
    x, y = leaves([gate_input(), gate_input()])
    assert [each.requires_grad for each in program(x, y.detach())] == [True, False]
    first, _ = program(x, y)
    launched.clear()
    first.sum().backward()
    assert len(launched) == 1 and y.grad is None and x.grad is not None


class Gating(nn.Module):
    def __init__(self):
        super().__init__()
        self.rates, self.bias = nn.Parameter(torch.randn(2) / 4), nn.Parameter(torch.randn(8, 2))

    def forward(self, g):
        return kda.fused_kda_gate(g, self.rates, self.bias.t().flatten())


class Projecting(Gating):
    """It writes in place, detaches, and replaces elements of a tensor that `sigmoid` saves."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, g):
        hidden = self.linear(g).tanh().exp().clone()
        hidden[:, 0] = g[:, 1]
        squashed = hidden.sigmoid().index_fill(3, torch.tensor([1], device=g.device), 0.5)
        return super().forward(squashed * g.detach()) * g, gate(hidden.detach())


@on(EMULATOR, GPUS[0], quick=True)
@pytest.mark.parametrize("kind", [Gating, Projecting])
def test_a_module_trains_its_weights(backend, kind):
    module = kind().to(backend.device)
    program = trilith.compile(module, gate_input().to(backend.device), target=backend.target)
    for x in gate_input(), gate_input(1, 5, 2, 8):
        exact = copy.deepcopy(module).cpu().double()
        found = gradients(program, backend.place([x]), module.parameters())
        assert_same_gradients(found, gradients(exact, [x.double()], exact.parameters()), torch.float32)
        with torch.no_grad():
            for weight, gradient in zip(module.parameters(), found[1:], strict=True):
                weight -= gradient / 100


@pytest.mark.parametrize("finish", [lambda x: x, torch.neg], ids=["kernels", "mixed"])
def test_tensors_that_a_function_closes_over_get_their_own_gradients(finish):
    rates, bias = leaves([torch.randn(2) / 4, torch.randn(16)])
    frozen, far = rates.detach(), [[[[[[bias]]]]]]

    def function(g):
        return finish(kda.fused_kda_gate(g, rates, far[0][0][0][0][0][0])), finish(kda.fused_kda_gate(g, frozen))

    x = gate_input(1, 1, 2, 8)
    found = gradients(trilith.compile(function, x, target=TARGET), [x], [rates, bias])
    assert_same_gradients(found, gradients(function, [x], [rates, bias]), torch.float32)


def test_what_is_saved_follows_autograd():
    program = trilith.compile(lambda g: gate(gate(g)), gate_input(), target=TARGET)
    x = gate_input()
    (expected,) = gradients(program, [x])
    for reentrant in True, False:
        (given,) = leaves([x])
        result = checkpoint(program, given, use_reentrant=reentrant).mul_(1)
        result.backward(torch.randn(x.shape, generator=torch.Generator().manual_seed(1)).half().float())
        assert torch.equal(given.grad, expected)

    result = program(given := leaves([x])[0] * 1)
    given.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()

    result = program(*leaves([x]))
    between = weakref.ref(result.grad_fn.saved_tensors[1])
    assert between() is not None
    result.sum().backward()
    gc.collect(0)
    assert between() is None


def test_a_second_backward_pass_raises():
    (x,) = leaves([gate_input()])
    (gradient,) = torch.autograd.grad(trilith.compile(gate, x, target=TARGET)(x).sum(), x, create_graph=True)
    with refusal("second derivatives"):
        (gradient + x).sum().backward()


def test_the_backward_pass_keeps_the_target_of_the_program(launched):
    (x,) = leaves([gate_input()])
    program = trilith.compile(gate, x, target="gfx950")
    with trilith.emulate("sm_75") as run:
        result = program(x)
        stored = run.bytes_stored
        result.sum().backward()
    assert run.bytes_stored > stored
    assert {half.program.target for half in program._program._derived.values() if half.program} == {"gfx950"}


def test_an_op_with_no_backward_op_raises_only_if_a_gradient_reaches_it():
    def step(g, logits, ids, table, projection):
        return gate(g), dspark.markov_logits(logits, ids, table, projection.detach())

    inputs = [gate_input(), torch.randn(2, 24), torch.tensor([1, 2]), torch.randn(24, 16), torch.randn(24, 16).t()]
    inputs = leaves(inputs)
    gates, logits = trilith.compile(step, *inputs, target=TARGET)(*inputs)
    assert_close(logits, step(*inputs)[1])
    gates.sum().backward(retain_graph=True)
    assert inputs[0].grad is not None and inputs[1].grad is None
    with refusal("'dspark.markov_logits' op has no backward op"):
        logits.sum().backward()


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.round()

    @staticmethod
    def backward(context, gradient):
        return gradient


def partly_frozen(g):
    with torch.no_grad():
        frozen = gate(g)
    return gate(frozen)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (partly_frozen, r"Use detach\(\)"),
        (lambda g: partly_frozen(g) + g, r"Use detach\(\)"),
        (lambda g: gate(StraightThrough.apply(g)), "autograd.Function"),
    ],
    ids=["no_grad", "no_grad-mixed", "Function"],
)
def test_what_a_trace_loses_is_refused_by_copies_too(function, reason, tmp_path):
    (x,) = leaves([gate_input(1, 1, 1, 8)])
    program = trilith.compile(function, x, target=TARGET)
    program.save(tmp_path / "program")
    for each in program, copy.deepcopy(program), trilith.load(tmp_path / "program", target=TARGET):
        with refusal(reason):
            each(x).sum().backward()


def test_a_copy_refuses_if_it_has_lost_the_way_to_a_weight():
    program = copy.deepcopy(trilith.compile(Gating(), gate_input(), target=TARGET))
    with refusal("it is a copy"):
        program(gate_input()).sum().backward()


@pytest.mark.parametrize("function", [gate, lambda g: gate(g.sin())], ids=["kernels", "mixed"])
def test_a_loaded_program_trains(function, tmp_path):
    x = gate_input(1, 1, 1, 8)
    with torch.inference_mode():
        program = trilith.compile(function, x, target=TARGET)
    program.save(tmp_path / "program")
    for each in (
        trilith.load(tmp_path / "program", target=TARGET),
        trilith.compile(program.ir("composite"), target=TARGET),
    ):
        assert_same_gradients(gradients(each, [x]), gradients(function, [x.double()]), torch.float32)


def test_without_mlir_a_loaded_program_runs_and_its_backward_pass_raises(tmp_path, monkeypatch):
    (x,) = leaves([gate_input(1, 1, 1, 8)])
    trilith.compile(gate, x, target=TARGET).save(tmp_path / "program")
    monkeypatch.setenv("TRILITH_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "trilith.lowering.training", None)
    result = trilith.load(tmp_path / "program", target=TARGET)(x)
    assert_close(result, gate(x))
    with refusal("needs MLIR"):
        result.sum().backward()


def test_ir_of_a_later_stage_is_refused():
    (x,) = leaves([gate_input()])
    program = trilith.compile(trilith.compile(gate, x, target=TARGET).ir("tile"))
    with refusal("not compiled from composite ops"):
        program(x).sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize("function", [straight_through_nsa, nsa_on_given_lists])
def test_nsa_trains_and_its_whole_op_has_the_kernels_of_an_eager_call(function, launched):
    inputs = [torch.randn(1, 4, 2, 16).half(), *torch.randn(2, 1, 60, 1, 16).half(), *torch.rand(3, 1, 4, 2).half()]
    if function is nsa_on_given_lists:
        inputs[4:] = [torch.tensor([3, 1, 0]).repeat(1, 4, 1, 1)]
    floats = [each for each in inputs if each.is_floating_point()]

    def of_floats(callee):
        return lambda *given: callee(*given, *inputs[len(floats) :])

    with EMULATOR.selected():
        found = gradients(of_floats(trilith.compile(function, *inputs)), floats)
        kernels = launched.copy()
        gradients(of_floats(function), floats)
        assert launched == kernels * 2
    assert_same_gradients(found, gradients(of_floats(function), [each.double() for each in floats]))


@pytest.mark.iree
def test_a_program_whose_ordinary_ops_are_irees_is_refused():
    (x,) = leaves([torch.ones(4)])
    with refusal('ordinary="torch"'):
        trilith.compile(torch.neg, x, target=TARGET, ordinary="iree")(x).sum().backward()


def test_an_exported_program_trains_unless_it_switches_gradients_off():
    class Frozen(nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                scale = x.exp()
            return super().forward(x) * scale

    x, linear = torch.randn(3, 4), nn.Linear(4, 4)
    program = trilith.compile(torch.export.export(linear, (x,)), target=TARGET)
    torch.testing.assert_close(*(gradients(each, [x], linear.parameters()) for each in (program, linear)))
    with refusal(r"Use detach\(\)"):
        trilith.compile(torch.export.export(Frozen(4, 4), (x,)), target=TARGET)(x).sum().backward()
