"""Applying and undoing the patch, the code that it refuses, and the submodules that it must still call."""

import functools
import shutil
import subprocess
import sys
from importlib import import_module

import pytest
import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

import trilith
from test.integrations.transformers import tiny
from trilith._integrations.transformers import recognition
from trilith._torch.recording import CallRecorder

KIMI = "models/kimi_linear/modeling_kimi_linear.py"


def ops_of(model_type):
    """Those that a layer calls on a device that is not the CPU."""
    layer = tiny.delta_layer(tiny.build(model_type)).to("meta")
    with CallRecorder() as recorder:
        layer(torch.empty(1, 2, 32, device="meta"))
    return {operator.name for operator, _ in recorder.calls}


def test_every_model_is_patched_once_and_restored():
    names = trilith.patch_transformers()
    assert {each.layer for each in tiny.MODELS.values()} <= set(names) and len(tiny.MODELS) == 11
    assert trilith.patch_transformers("qwen3_5") == ["Qwen3_5GatedDeltaNet", "Qwen3_5TextModel"]
    assert trilith.patch_transformers("qwen3_5_text") == trilith.patch_transformers("qwen3_5")
    assert trilith.patch_transformers() == names
    assert "gdn_chunk" in ops_of("qwen3_5")
    assert trilith.unpatch_transformers() == names
    assert ops_of("qwen3_5") == set()
    assert trilith.unpatch_transformers() == []


def test_a_stored_method_follows_the_patch():
    forward, x = tiny.delta_layer(tiny.build("qwen3_5")).to("meta").forward, torch.empty(1, 2, 32, device="meta")
    for change, count in ((lambda: trilith.patch_transformers("qwen3_5"), 3), (trilith.unpatch_transformers, 0)):
        change()
        with CallRecorder() as recorder:
            forward(x)
        assert len(recorder.calls) == count


def test_cpu_tensors_outside_the_emulator_run_transformers_own_code():
    model, prompts = tiny.build("kimi_linear"), tiny.prompts(5, 2)
    expected, names = model(**prompts).logits, list(model.state_dict())
    trilith.patch_transformers("kimi_linear")
    assert torch.equal(model(**prompts).logits, expected)
    assert list(tiny.build("kimi_linear").state_dict()) == names


@pytest.mark.slow
def test_importing_trilith_loads_neither_torch_nor_transformers():
    code = "import sys, trilith; assert not {'torch', 'transformers'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_unknown_model_type_is_refused():
    with pytest.raises(ValueError, match=r"model_types: found 'llama', expected any of .*kimi_linear"):
        trilith.patch_transformers("qwen3_5", "llama")
    with pytest.raises(TypeError, match=r"^model_types: found Identity, expected .* model\.config\.model_type"):
        trilith.patch_transformers(torch.nn.Identity())


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Changes a file in a copy of the sources, which recognition then reads."""
    for name in ("cache_utils.py", KIMI, "models/qwen3_5/modeling_qwen3_5.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(recognition._folder() / name, tmp_path / name)
    monkeypatch.setattr(recognition, "_folder", lambda: tmp_path)

    def replace(name, old, new):
        text = (tmp_path / name).read_text()
        assert old in text
        (tmp_path / name).write_text(text.replace(old, new))

    return replace


def assert_refused(name, *model_types):
    versions = f"transformers {transformers.__version__}, expected .* 5.27.1, .* trilith {trilith.__version__}"
    with pytest.raises(RuntimeError, match=f"{name}.*{versions}"):
        trilith.patch_transformers(*model_types)
    assert trilith.unpatch_transformers() == [] and ops_of("qwen3_5") == set()


@pytest.mark.parametrize(
    ("file", "old", "new", "name"),
    [
        (KIMI, "torch.sigmoid(self.b_proj(", "torch.tanh(self.b_proj(", "KimiLinearDeltaAttention"),
        (KIMI, "-decay_rate * g_softplus", "-2 * decay_rate * g_softplus", "KimiLinearForgetGate"),
        (KIMI, "class KimiLinearRMSNormGated", "class KimiLinearGatedNorm", "KimiLinearRMSNormGated"),
        (KIMI, "keepdim=True) + eps)", "keepdim=True)) + eps", "l2norm"),
        ("cache_utils.py", "cumulative_length_linear", "token_count", "LinearAttentionCacheLayerMixin"),
    ],
    ids=["layer", "gate", "renamed", "function", "cache"],
)
def test_other_code_is_refused_and_nothing_is_patched(edit, file, old, new, name):
    edit(file, old, new)
    assert_refused(name, "qwen3_5", "kimi_linear")


def test_comments_docstrings_annotations_and_other_classes_may_change(edit):
    edit(KIMI, "# Zero out padding", "# Padding becomes zero.\n\n")
    edit(KIMI, "this is essentialy the same", "much the same")
    edit(
        KIMI,
        "def forward(self, hidden_states, gate=None) -> torch.Tensor:",
        "def forward(self, hidden_states: 'T', gate=None):\n        'New.'",
    )
    edit(KIMI, "residual + hidden_states", "hidden_states + residual")
    assert trilith.patch_transformers("kimi_linear") == ["KimiLinearDeltaAttention", "KimiLinearModel"]


def test_a_new_model_is_refused(edit):
    (folder := recognition._folder() / "models/kimi_next").mkdir()
    (folder / "modeling_kimi_next.py").write_text("class Plain:\n    'Unlike chunk_kda.'")
    recognition.refuse_other_models()
    (folder / "modeling_kimi_next.py").write_text((folder.parents[1] / KIMI).read_text().replace("KimiLinear", "Next"))
    assert_refused("NextDeltaAttention")


@pytest.mark.parametrize("name", ["KimiLinearDeltaAttention", "KimiLinearForgetGate", "KimiLinearModel"])
def test_a_forward_that_other_code_has_replaced_is_refused(name, monkeypatch):
    module = import_module(f"transformers.{KIMI.removesuffix('.py').replace('/', '.')}")
    monkeypatch.setattr(getattr(module, name), "forward", lambda self, x: x)
    assert_refused(name, "qwen3_5", "kimi_linear")


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *inputs):
        return 3 * self.inner(*inputs)


def triple(kind, parent, name):
    module = getattr(parent, name)
    if kind == "hook":
        module.register_forward_hook(lambda module, inputs, output: 3 * output)
    elif kind == "wrapper":
        setattr(parent, name, Wrapper(module))
    elif kind == "subclass":
        base = type(module)
        module.__class__ = type("Tripled", (base,), {"forward": lambda self, *inputs: 3 * base.forward(self, *inputs)})
    else:
        forward = module.forward
        module.forward = lambda *inputs: 3 * forward(*inputs)


@pytest.mark.parametrize("kind", ["hook", "wrapper", "subclass", "method"])
@pytest.mark.parametrize("model_type", ["glm5_next", "qwen3_5"])
def test_submodules_that_are_hooked_or_wrapped_are_called(model_type, kind, patch):
    model, prompts = tiny.build(model_type), tiny.prompts(5, 2)
    layer = tiny.delta_layer(model)
    for name in [name for name, _ in layer.named_children() if name != "conv1d"]:  # transformers never calls that one
        triple(kind, layer, name)
    expected = tiny.generate(model, **prompts)
    patch(model_type)
    with CallRecorder() as recorder:
        tiny.assert_same(tiny.generate(model, **prompts), expected)
    assert recorder.calls and not any(fields.get("safe_gate") for _, fields in recorder.calls)


@pytest.mark.parametrize("model_type", ["kimi_linear", "olmo_hybrid", "qwen3_next"])
def test_a_global_hook_sees_the_same_calls(model_type, patch):
    layer, seen = tiny.delta_layer(tiny.build(model_type)), []
    submodules = list(layer.modules())

    def note(module, inputs, output):
        if module in submodules:
            seen[-1].append((submodules.index(module), [each.shape for each in (*inputs, output)]))

    with register_module_forward_hook(note):
        for change in (lambda: None, lambda: patch(model_type)):
            change()
            seen.append([])
            layer(torch.randn(2, 3, 32))
    assert seen[0] == seen[1]


class AlignDevicesHook:
    """What accelerate's hook of this name does with a module that it offloads."""

    def __init__(self, module):
        self.weights, module._hf_hook, forward = dict(module._parameters), self, module.forward
        self.post_forward(module, None)

        @functools.wraps(forward)
        def hooked(*inputs):
            self.pre_forward(module)
            return self.post_forward(module, forward(*inputs))

        module.forward = hooked

    def pre_forward(self, module):
        module._parameters.update(self.weights)

    def post_forward(self, module, output):
        module._parameters.update({name: each.to("meta") for name, each in self.weights.items() if each is not None})
        return output


def test_offloaded_weights_come_back_for_the_kernels(patch):
    model, prompts = tiny.build("bailing_hybrid"), tiny.prompts(5, 2)
    expected, layer = tiny.generate(model, **prompts), tiny.delta_layer(model)
    for module in layer.children():
        AlignDevicesHook(module)
    patch("bailing_hybrid")
    with CallRecorder() as recorder:
        tiny.assert_same(tiny.generate(model, **prompts), expected)
    calls = {operator.name: fields for operator, fields in recorder.calls}
    assert calls["kda_chunk"]["safe_gate"] and "kda_gated_norm" in calls
    assert layer.o_norm.weight.is_meta and layer.forget_gate.A_log.is_meta
