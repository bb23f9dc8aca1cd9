"""Every op's kernels under NVIDIA's compute-sanitizer. Run as a module, this file is the program that it watches."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from test.backends import GPUS
from test.project.pages import ROOT
from trilith._tools.catalogue import ENTRIES, Case
from trilith.nsa import compress

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the sanitizer")]

FAULT = 9  # an exit status
NSA = {"batch": 1, "tokens": 1200, "heads": 16, "groups": 1}
# The tuned widths, with ragged lengths and few enough heads for racecheck.
FAMILIES = {
    "nsa": (["nsa-training", "nsa-decode", "nsa-general-decode"], NSA),
    "nsa-variants": (["nsa", "nsa-general", "nsa-primitives"], NSA | {"tokens": 600, "blocks": 6}),
    "kda": ([name for name in ENTRIES if name.startswith(("kda", "gdn"))], {"heads": 2}),
    "dspark": ([name for name in ENTRIES if not name.startswith(("nsa", "kda", "gdn"))], {"vocabulary": 4000}),
}


def cases(family, target, device="cuda"):
    names, sizes = FAMILIES[family]
    for entry in map(ENTRIES.get, names):
        case = Case(entry, entry.shape, torch.float16 if target == "sm_75" else torch.bfloat16, target, device)
        yield case.shortened().resized({name: size for name, size in sizes.items() if name in entry.shape})


def sanitize(tool, *arguments):
    """torch's own kernels have mangled names, and its caching allocator would hide the ends of buffers."""
    options = ["--tool", tool, "--error-exitcode", str(FAULT), "--kernel-name-exclude", "kns=_Z"]
    command = ["compute-sanitizer", *options, sys.executable, "-m", __name__, *arguments]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("backend", GPUS, ids=str)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_sanitizer_finds_nothing(family, tool, backend):
    with backend.selected():
        done = sanitize(tool, family, backend.target)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-2000:]
    assert "SUMMARY: 0 " in done.stdout


def test_the_sanitizer_sees_our_kernels():
    done = sanitize("memcheck")
    assert done.returncode != 0
    assert "Invalid __global__ read" in done.stdout
    assert "nsa_pool" in done.stdout


if __name__ == "__main__":
    from trilith._runtime import gpu

    gpu._SMALL_BYTES = 0  # A shared allocation would hide the ends of workspaces.
    if len(sys.argv) == 1:
        x = torch.ones(1, 64, 1, 128, dtype=torch.float16, device="cuda")
        x.untyped_storage().resize_(x.nbytes - 256)
        compress(x)
    else:
        for each in cases(*sys.argv[1:]):
            with each.running():
                each.problem().run()
    torch.cuda.synchronize()
