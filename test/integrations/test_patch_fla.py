"""`patch_fla`, on a stand-in with the imports of FLA's package."""

import re
import sys
from importlib import import_module
from pathlib import Path

import pytest

import trilith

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
