"""`patch_fla`, on a stand-in with the imports of FLA's package."""

import re
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

import pytest
import torch

import trilith
from trilith._torch.recording import CallRecorder

PAGE = (Path(__file__).parents[2] / "docs/from-fla.md").read_text()
KDA = "chunk_kda, fused_recurrent_kda"
CORE = {
    "__init__": "",
    "ops/__init__": f"from .kda import {KDA}\nfrom .nsa import parallel_nsa",
    "ops/kda/__init__": f"from .chunk import {KDA}",
    "ops/kda/chunk": "def chunk_kda(): pass\ndef fused_recurrent_kda(): pass",
    "ops/nsa/__init__": "from .parallel import parallel_nsa",
    "ops/nsa/parallel": "def parallel_nsa(): pass",
}
LAYERS = {
    "layers/__init__": "",
    "layers/kda": f"from fla.ops.kda import {KDA}",
    "layers/nsa": "from fla.ops.nsa.parallel import parallel_nsa",
    "layers/other": "def chunk_kda(): pass",
}

# The shared ops, each with a form that trilith lacks, and the arguments in an order of its own.
SHARED = {
    "ops/gated_delta_rule/__init__": "from .chunk import chunk_gated_delta_rule, chunk_gdn",
    "ops/gated_delta_rule/chunk": """
def chunk_gated_delta_rule(q, k, v, g, beta, initial_state=None, output_final_state=False, cu_seqlens=None, **kwargs):
    return "FLA"
chunk_gdn = chunk_gated_delta_rule""",
    "modules/__init__": "from .conv import ShortConvolution\nfrom .norm import FusedRMSNormGated",
    "modules/conv": """
def causal_conv1d(x, weight=None, **kwargs): return "FLA"
def causal_conv1d_update(x, cache, residual=None, weight=None): return "FLA"
def ShortConvolution(x, weight, cache=None, **kwargs):
    return causal_conv1d(x, weight, **kwargs) if cache is None else causal_conv1d_update(x, cache, None, weight)""",
    "modules/norm": """
def rms_norm_gated(x, g, weight, bias, activation="swish"): return "FLA"
def FusedRMSNormGated(x, activation): return rms_norm_gated(x, x, None, None, activation)""",
    "layers/mamba": "def causal_conv1d_update(x): return 'another library'",
}


def loaded():
    return [name for name in sys.modules if name.partition(".")[0] == "fla"]


@pytest.fixture
def install(tmp_path, monkeypatch):
    def write(files):
        for name, text in files.items():
            (tmp_path / "fla" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "fla" / f"{name}.py").write_text(text)
        monkeypatch.syspath_prepend(tmp_path)

    for name in loaded():
        monkeypatch.delitem(sys.modules, name)
    yield write
    for name in loaded():
        del sys.modules[name]


@pytest.mark.parametrize("layers_first", [False, True])
def test_the_layers_call_trilith_whenever_they_are_loaded(install, layers_first):
    install(CORE | LAYERS)
    other = import_module("fla.layers.other")
    for name in ("kda", "nsa") * layers_first:
        import_module(f"fla.layers.{name}")
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], {})
    for name in ("fla.layers.kda", "fla.ops", "fla.ops.kda", "fla.ops.kda.chunk"):
        assert import_module(name).chunk_kda is trilith.kda.chunk_kda
        assert import_module(name).fused_recurrent_kda is trilith.kda.fused_recurrent_kda
    assert import_module("fla.layers.nsa").parallel_nsa is trilith.nsa.parallel_nsa
    assert other.chunk_kda is not trilith.kda.chunk_kda


def test_kda_alone_is_patched_in_the_core_package_and_twice(install):
    install(CORE)
    trilith.kda.patch_fla()
    trilith.kda.patch_fla()
    assert sys.modules["fla.ops"].chunk_kda is trilith.kda.chunk_kda
    assert sys.modules["fla.ops"].parallel_nsa is not trilith.nsa.parallel_nsa


def ops_called(function, *arguments, **keywords):
    """The names of trilith's ops, or else what FLA's stand-in says."""
    with CallRecorder() as recorder:
        result = function(*arguments, **keywords)
    return [operator.name for operator, _ in recorder.calls] or result


def test_the_shared_ops_serve_what_they_can_and_leave_the_rest_to_fla(install, caplog, monkeypatch):
    monkeypatch.setattr("trilith._integrations.fla._told", set())
    install(CORE | LAYERS | SHARED)
    mamba = import_module("fla.layers.mamba")
    trilith.patch_fla()
    trilith.patch_fla()
    modules, chunk = import_module("fla.modules"), import_module("fla.ops.gated_delta_rule").chunk_gdn
    x, weight, q, g = torch.ones(1, 1, 8), torch.ones(8, 4), torch.ones(1, 3, 2, 8), -torch.ones(1, 3, 2)
    assert ops_called(modules.ShortConvolution, x, weight) == ["kda_convolve"]
    assert ops_called(modules.ShortConvolution, x, weight, torch.ones(1, 8, 4)) == ["kda_convolve_update"]
    assert ops_called(modules.FusedRMSNormGated, x, "sigmoid") == ["kda_gated_norm"]
    assert chunk(q, q, q, g, -g, None, True)[1].shape == (1, 2, 8, 8)
    assert not caplog.records

    assert modules.ShortConvolution(x, torch.ones(8, 100)) == "FLA"
    assert modules.ShortConvolution(x, weight, cp_context=object()) == "FLA"
    assert modules.ShortConvolution(x, weight.requires_grad_(), torch.ones(1, 8, 4)) == "FLA"
    assert modules.FusedRMSNormGated(x, "relu") == "FLA"
    assert chunk(q, q, q, g, -g, use_exp2=True) == "FLA"
    assert mamba.causal_conv1d_update(x) == "another library"
    caplog.clear()
    compiled = torch.compile(chunk, backend="eager")
    assert [compiled(q, q, q, g, -g, cp_context=object()) for _ in range(2)] == ["FLA"] * 2
    assert caplog.text.count("FLA runs a call of chunk_gated_delta_rule that trilith refuses: cp_context") == 1


@pytest.mark.parametrize("transformers_first", [False, True])
def test_transformers_references_are_patched(install, transformers_first, monkeypatch):
    from transformers.integrations.hub_kernels import _PACKAGE_SUPPORTED_DEVICES, use_kernel_func_from_hub_with_fallback

    install(CORE | SHARED | {"ops/kda/chunk": "def chunk_kda(q, k, v, g, beta): pass\ndef fused_recurrent_kda(): pass"})
    monkeypatch.setitem(_PACKAGE_SUPPORTED_DEVICES, "fla", ("cpu",))
    monkeypatch.setitem(sys.modules, "transformers.models.some.modeling_some", model := ModuleType("modeling_some"))
    if not transformers_first:
        trilith.patch_fla()
    for name in ("chunk_kda", "chunk_gated_delta_rule"):
        setattr(model, name, use_kernel_func_from_hub_with_fallback(name, "fla")(lambda *arguments: "torch"))
    model.imported = import_module("fla.ops.kda").chunk_kda
    trilith.patch_fla()
    q, g = torch.ones(1, 3, 2, 8), -torch.ones(1, 3, 2)
    assert ops_called(model.chunk_kda, q, q, q, g=-q, beta=-g, position_embeddings=None) == ["kda_chunk"]
    assert ops_called(model.imported, q, q, q, -q, -g) == ["kda_chunk"]
    assert ops_called(model.chunk_gated_delta_rule, q, q, q, g=g, beta=-g, use_cache=True) == ["gdn_chunk"]
