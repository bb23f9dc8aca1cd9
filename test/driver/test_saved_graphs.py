"""A file that holds ordinary ops, as each version of the format wrote it, runs with no compiler."""

import importlib.util
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import trilith
from trilith._runtime.iree_program import IreeProgram

# Each is x * 2 and x * -3, both before a pooling of one token. The first holds IREE's code.
SAMPLES = [Path(__file__).with_name(f"mixed-version-{version}.trilith") for version in (2, 1)]

SCRIPT = """
import sys, torch, trilith
sys.modules.update(dict.fromkeys(["torch_mlir", "llvmlite", "iree.compiler"]))
x = torch.arange(48).view(2, 3, 1, 8).half()
for path in sys.argv[1:]:
    assert torch.equal(trilith.load(path, target="sm_80")(x), x * -6)
    assert ("iree" in sys.modules) == path.endswith("version-1.trilith")
"""


@pytest.mark.slow
def test_the_kept_samples():
    runs_iree = platform.machine() == "x86_64" and importlib.util.find_spec("iree") is not None
    subprocess.run([sys.executable, "-c", SCRIPT, *SAMPLES[: 1 + runs_iree]], check=True)


@pytest.mark.slow
def test_version_1_runs_as_pytorch_where_mlir_is_installed(monkeypatch):
    monkeypatch.setattr(IreeProgram, "bind", None)
    x = torch.arange(48).view(2, 3, 1, 8).half()
    assert torch.equal(trilith.load(SAMPLES[1], target="sm_80")(x), x * -6)
