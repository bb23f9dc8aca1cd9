"""The layers on whole sequences. test_generation.py has them with a cache."""

import json
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import trilith
from test.backends import EMULATORS, GPUS, on
from test.kda.layers import BOTH, Passes, make_layer, with_kernels
from trilith._torch.accuracy import relative_error
from trilith._torch.linears import project
from trilith.kda import GatedDeltaNet, KimiDeltaAttention, chunk_kda

EXAMPLE = str(Path(__file__).parents[2] / "examples/nsa_language_model.py")
SIZES = {"hidden_size": 24, "expand_v": 2, "head_dim": 16, "num_heads": 1, "num_v_heads": 2, "conv_bias": True}

# Those of flash-linear-attention 0.6.0's layer, for these sizes.
FLA_SHAPES = {
    "A_log": (2,),
    "dt_bias": (32,),
    **{f"{name}_proj.weight": (width, 24) for name, width in {"q": 16, "k": 16, "v": 64, "b": 2}.items()},
    **{f"{name}_conv1d.weight": (width, 1, 4) for name, width in {"q": 16, "k": 16, "v": 64}.items()},
    **{f"{name}_conv1d.bias": (width,) for name, width in {"q": 16, "k": 16, "v": 64}.items()},
    "f_proj.0.weight": (32, 24),
    "f_proj.1.weight": (32, 32),
    "g_proj.0.weight": (32, 24),
    "g_proj.1.weight": (64, 32),
    "g_proj.1.bias": (64,),
    "o_norm.weight": (32,),
    "o_proj.weight": (24, 64),
}


@pytest.fixture
def layer():
    torch.manual_seed(0)
    layer = KimiDeltaAttention(**SIZES).double()
    layer.load_state_dict({name: torch.randn(shape) * 0.3 for name, shape in FLA_SHAPES.items()})
    return layer


def hidden(batch, length):
    return torch.randn(batch, length, 24, dtype=torch.float64)


def convolved(weights, x, name, width):
    found = (x @ weights[f"{name}_proj.weight"].T).mT
    if (taps := weights.get(f"{name}_conv1d.weight")) is not None:
        found = functional.conv1d(functional.pad(found, (3, 0)), taps, weights[f"{name}_conv1d.bias"], groups=len(taps))
    return functional.silu(found).mT.unflatten(2, (-1, width))


def test_the_layer_follows_its_formulas(layer):
    x, weights = hidden(2, 9), layer.state_dict()
    q, k = (functional.normalize(convolved(weights, x, name, 16), dim=3) for name in "qk")
    g = -layer.A_log.exp()[:, None] * functional.softplus(layer.f_proj(x) + layer.dt_bias).unflatten(2, (2, 16))
    o, _ = chunk_kda(q, k, convolved(weights, x, "v", 32), g, layer.b_proj(x).sigmoid())
    normed = o * (o.square().mean(3, keepdim=True) + 1e-5).rsqrt() * weights["o_norm.weight"]
    assert relative_error(layer(x)[0], layer.o_proj(normed.flatten(2) * layer.g_proj(x).sigmoid())) < 1e-5


@pytest.mark.parametrize(
    "options",
    [{}, {"use_gate": False, "allow_neg_eigval": True}, {"use_short_conv": False, "output_gate_activation": "sigmoid"}],
)
def test_gated_delta_net_follows_its_formulas(options):
    layer, x = GatedDeltaNet(**SIZES | options).double(), hidden(2, 9)
    has_gate, has_convolutions = (options.get(name, True) for name in ("use_gate", "use_short_conv"))
    shapes = {name: shape for name, shape in FLA_SHAPES.items() if not name.startswith(("f_proj", "g_proj"))}
    shapes = {name: shape for name, shape in shapes.items() if has_convolutions or "conv1d" not in name}
    shapes |= {"dt_bias": (2,), "a_proj.weight": (2, 24)} | ({"g_proj.weight": (64, 24)} if has_gate else {})
    layer.load_state_dict(weights := {name: torch.randn(shape).double() * 0.3 for name, shape in shapes.items()})

    q, k = (functional.normalize(convolved(weights, x, name, 16), dim=3) for name in "qk")
    g = -layer.A_log.exp() * functional.softplus(layer.a_proj(x) + layer.dt_bias)
    beta = layer.b_proj(x).sigmoid() * (1 + ("allow_neg_eigval" in options))
    o, _ = chunk_kda(q, k, convolved(weights, x, "v", 32), g[..., None].expand(2, 9, 2, 16), beta)
    normed = functional.rms_norm(o, [32], weights["o_norm.weight"], 1e-5).flatten(2)
    if has_gate:
        normed = normed * (functional.silu if has_convolutions else torch.sigmoid)(layer.g_proj(x))
    assert relative_error(layer(x)[0], layer.o_proj(normed)) < 1e-5


@BOTH
def test_packed_and_padded_sequences_equal_those_alone(kind):
    layer, x = kind(**SIZES).double(), hidden(1, 9)
    packed, _, _ = layer(x, cu_seqlens=torch.tensor([0, 2, 2, 9]))
    torch.testing.assert_close(packed, torch.cat([layer(x[:, :2])[0], layer(x[:, 2:])[0]], 1))
    mask = torch.tensor([[0, 0, 1, 1, 0, 1, 1, 1, 0]])
    padded, _, _ = layer(x, mask)
    torch.testing.assert_close(padded[mask == 1], layer(x[mask == 1][None])[0][0])
    assert not padded[mask == 0].any()


@BOTH
def test_the_gates_parameters_are_marked_as_in_fla(kind):
    parameters = kind(**SIZES).named_parameters()
    assert [name for name, each in parameters if getattr(each, "_no_weight_decay", False)] == ["A_log", "dt_bias"]


@pytest.mark.parametrize("assign", [False, True])
def test_a_checkpoint_may_store_the_gates_parameters_in_any_shape(layer, assign):
    model, x = torch.nn.Sequential(KimiDeltaAttention(**SIZES).double()), hidden(1, 3)
    weights = layer.state_dict(prefix="0.")
    weights |= {"0.A_log": weights["0.A_log"].view(1, 1, 2, 1), "0.dt_bias": weights["0.dt_bias"].view(2, 16)}
    model.load_state_dict(weights, assign=assign)
    assert torch.equal(model(x)[0], layer(x)[0])
    assert (model[0].A_log.shape, weights["0.A_log"].shape) == ((2,), (1, 1, 2, 1))
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.A_log"):
        model.load_state_dict(weights | {"0.A_log": torch.zeros(1, 1, 3, 1)})


def test_every_parameter_gets_a_gradient(layer):
    layer(hidden(1, 6))[0].square().sum().backward()
    assert all(parameter.grad.any() for parameter in layer.parameters())


def train(layer, x, mask=None):
    x = x.detach().requires_grad_()
    output = layer(x, mask)[0]
    leaves = [each for each in (x, *layer.parameters()) if each.requires_grad]
    return [output, *torch.autograd.grad(output, leaves, x.detach())]


@with_kernels(emulated=KimiDeltaAttention)
def test_the_kernels_train(kind, backend):
    layer, x, mask = make_layer(kind), torch.randn(2, 37, 128).half(), (torch.rand(2, 37) < 0.8).long()
    expected = train(layer.double(), x.double(), mask)
    found = backend.run(train, layer.half().to(backend.device), x, mask)
    for name, ours, right in zip(["output", "x", *dict(layer.named_parameters())], found, expected, strict=True):
        assert relative_error(ours.cpu(), right) < 0.015, name


@BOTH
@pytest.mark.parametrize("padded", [False, True])
def test_beside_the_products_only_kernels_pass_over_an_activation(kind, padded):
    """The one op of PyTorch's joins the gradients of the narrow projections, in place of adding two gradients of x."""
    layer, x = make_layer(kind).to("meta"), torch.empty(2, 37, 128, device="meta")
    mask = x[..., 0] > 0 if padded else None
    with Passes(tokens=37) as passes:
        train(layer, x, mask)
    assert passes.found == ["cat"]


@pytest.mark.gpu
@BOTH
def test_no_op_copies_a_slice_that_a_layer_gives_it(kind):
    layer, x = make_layer(kind).half().cuda(), torch.randn(2, 37, 128).half().cuda()
    train(layer, x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        train(layer, x)
    shapes = [event.input_shapes[0] for event in profile.events() if event.name == "aten::copy_"]
    assert [shape for shape in shapes if 37 in shape] == []


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def _by_hook(module):
    module.register_forward_hook(lambda module, given, y: (2 * y[0], y[1]) if isinstance(y, tuple) else 2 * y)


def _by_class(module):
    module.__class__ = Doubled


def _by_forward(module):
    module.forward = lambda *given, forward=module.forward: 2 * forward(*given)


@pytest.mark.parametrize(
    ("name", "double"),
    [
        ("v_proj", _by_hook),
        ("b_proj", _by_class),
        ("f_proj.0", _by_forward),
        ("g_proj.1", _by_hook),
        ("g_proj", _by_forward),
        ("o_norm", _by_hook),
    ],
)
def test_a_submodule_that_was_changed_is_called(name, double):
    changed, scaled, x = (*(make_layer(KimiDeltaAttention).double() for _ in range(2)), torch.randn(1, 4, 128).double())
    double(changed.get_submodule(name))
    for parameter in scaled.get_submodule(
        name.replace("g_proj.1", "g_proj").replace("g_proj", "g_proj.1")
    ).parameters():
        parameter.data *= 2
    torch.testing.assert_close(train(changed, x)[:2], train(scaled, x)[:2])
    with torch.no_grad():
        cache = trilith.Cache()
        steps = [changed(token, past_key_values=cache)[0] for token in x.split(1, 1)]
        torch.testing.assert_close(torch.cat(steps, 1), scaled(x)[0])


@BOTH
@pytest.mark.parametrize("autocast", [False, True])
def test_joined_projections_train_as_separate_ones_do(kind, autocast):
    """A global hook has each of them called."""
    layer, x, called = make_layer(kind), torch.randn(2, 5, 128), []
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        found = train(layer, x)
        with nn.modules.module.register_module_forward_pre_hook(lambda module, given: called.append(module)):
            expected = train(layer, x)
    assert set(called) == set(layer.modules())
    for ours, right in zip(found, expected, strict=True):
        assert ours.dtype == right.dtype and relative_error(ours, right) < (0.005 if autocast else 1e-5)


def test_frozen_weights_pass_gradients_on_and_second_derivatives_hold():
    layer, x = make_layer(KimiDeltaAttention).double(), torch.randn(1, 3, 128).double().requires_grad_()
    layer.q_proj.requires_grad_(False)
    assert torch.autograd.gradgradcheck(lambda x: layer(x)[0], x, fast_mode=True)
    assert torch.autograd.gradcheck(lambda x: layer(x)[0], x, fast_mode=True, check_forward_ad=True)


@pytest.mark.parametrize("widths", [(8, 8), (3, 5, 8)])
def test_a_projection_that_is_to_be_split_trains_in_parts(widths):
    linears = [nn.Linear(128, width, bias=False).double() for width in (16, 8, 40, 8)]
    x = torch.randn(2, 3, 128).double().requires_grad_()
    found, expected = project(x, linears, widths), [*linears[0](x).split(widths, 2), *(f(x) for f in linears[1:])]
    torch.testing.assert_close(found, expected)
    leaves, upstream = [x, *(each.weight for each in linears)], [torch.randn_like(each) for each in found]
    torch.testing.assert_close(*(torch.autograd.grad(each, leaves, upstream) for each in (found, expected)))


@on(EMULATORS[0], GPUS[0])
def test_the_kernels_run_under_autocast(layer, backend):
    x = hidden(1, 70)
    with torch.no_grad():
        expected, _, _ = layer(x)
        with backend.selected(), torch.autocast(backend.device, torch.float16):
            found, _, _ = layer.float().to(backend.device)(x.float().to(backend.device))
    assert relative_error(found.cpu(), expected) < 0.005


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"num_heads": 3}, "num_v_heads"),
        ({"expand_v": 1.1}, "expand_v"),
        ({"head_dim": 0}, "head_dim"),
        ({"conv_size": 17}, "conv_size"),
    ],
)
def test_wrong_sizes_are_named(changes, name):
    with pytest.raises(ValueError, match=f"^{name}: found"):
        KimiDeltaAttention(**SIZES | changes)


@pytest.mark.slow
@pytest.mark.parametrize("machine", ["CPU", pytest.param("GPU", marks=pytest.mark.gpu)])
def test_the_language_model_learns_with_kda(machine, monkeypatch, tmp_path):
    monkeypatch.setattr("torch.cuda.is_available", lambda: machine == "GPU")
    monkeypatch.setattr("sys.argv", [EXAMPLE, "--attention=kda", "--steps=12", "--length=70", f"--out={tmp_path}"])
    runpy.run_path(EXAMPLE, run_name="__main__")
    losses = json.loads((tmp_path / "losses.json").read_text())["losses"]
    assert list(losses) == (["trilith", "reference"] if machine == "GPU" else ["reference"])
    assert all(each[-1] < each[0] - 1 for each in losses.values())


def test_the_language_models_reference_is_the_layer(layer):
    reference = runpy.run_path(EXAMPLE)["ReferenceKDA"](**SIZES).double()
    reference.load_state_dict(layer.state_dict())
    x = hidden(2, 5)
    torch.testing.assert_close(reference(x)[0], layer(x)[0])


@pytest.mark.slow
def test_torch_compile_trains_the_joined_projections():
    layer, x = make_layer(KimiDeltaAttention), torch.randn(2, 5, 128)
    layer.k_proj.requires_grad_(False)
    torch.compiler.reset()
    torch.testing.assert_close(train(torch.compile(layer, backend="aot_eager", fullgraph=True), x), train(layer, x))
