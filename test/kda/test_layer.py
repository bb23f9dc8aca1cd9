"""The KimiDeltaAttention module."""

import json
import runpy
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from test.backends import EMULATORS, GPUS, on
from trilith._torch.accuracy import relative_error
from trilith.kda import KimiDeltaAttention, chunk_kda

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


def test_the_layer_follows_its_formulas(layer):
    x, weights = hidden(2, 9), layer.state_dict()

    def convolved(name, width):
        projected = functional.pad((x @ weights[f"{name}_proj.weight"].T).mT, (3, 0))
        taps, bias = weights[f"{name}_conv1d.weight"], weights[f"{name}_conv1d.bias"]
        return functional.silu(functional.conv1d(projected, taps, bias, groups=len(taps))).mT.unflatten(2, (-1, width))

    q, k = (functional.normalize(convolved(name, 16), dim=3) for name in "qk")
    g = -layer.A_log.exp()[:, None] * functional.softplus(layer.f_proj(x) + layer.dt_bias).unflatten(2, (2, 16))
    o, _ = chunk_kda(q, k, convolved("v", 32), g, layer.b_proj(x).sigmoid())
    normed = o * (o.square().mean(3, keepdim=True) + 1e-5).rsqrt() * weights["o_norm.weight"]
    assert relative_error(layer(x)[0], layer.o_proj(normed.flatten(2) * layer.g_proj(x).sigmoid())) < 1e-5


def test_packed_and_padded_sequences_equal_those_alone(layer):
    x = hidden(1, 9)
    packed, _, _ = layer(x, cu_seqlens=torch.tensor([0, 2, 2, 9]))
    torch.testing.assert_close(packed, torch.cat([layer(x[:, :2])[0], layer(x[:, 2:])[0]], 1))
    mask = torch.tensor([[0, 0, 1, 1, 0, 1, 1, 1, 0]])
    padded, _, _ = layer(x, mask)
    torch.testing.assert_close(padded[mask == 1], layer(x[mask == 1][None])[0][0])
    assert not padded[mask == 0].any()


def test_the_gates_parameters_are_marked_as_in_fla():
    parameters = KimiDeltaAttention(**SIZES).named_parameters()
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
    [({"num_heads": 3}, "num_v_heads"), ({"expand_v": 1.1}, "expand_v"), ({"head_dim": 0}, "head_dim")],
)
def test_wrong_sizes_are_named(changes, name):
    with pytest.raises(ValueError, match=f"^{name}: found"):
        KimiDeltaAttention(**SIZES | changes)


def test_a_cache_is_refused(layer):
    with pytest.raises(TypeError, match="keeps no cache"):
        layer(hidden(1, 2), past_key_values=[])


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
