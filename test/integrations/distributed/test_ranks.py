"""The ops on DTensors, under torchrun and gloo. One launch for each number of ranks runs all its checks."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from test.integrations.distributed.documented import PAGE, bytes_sent

HERE = Path(__file__).parent
CHECKS = [
    f"{path.stem}.{name}"
    for path in sorted(HERE.glob("*_checks.py"))
    for name in re.findall(r"(?m)^def (check_\w+)", path.read_text())
]
COSTLY = ("kernels", "torch_compile")
# torchrun forks its ranks from a process that has imported what they need, which halves the cost of a launch.
TORCHRUN = [sys.executable, "-c", "import trilith.distributed, torch.distributed.run as run; run.main()"]
TORCHRUN += ["--standalone", "--local-addr=127.0.0.1", "--run-path", "--start-method=fork"]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
def test_every_rank_passes_every_check(ranks, tmp_path):
    checks = [check for check in CHECKS if ranks == 2 or not any(word in check for word in COSTLY)]
    paths = filter(None, [str(HERE.parents[2]), os.environ.get("PYTHONPATH")])
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [*TORCHRUN, f"--nproc-per-node={ranks}", HERE / "each_rank.py", tmp_path, *checks]
    subprocess.run(command, env=environment, check=True)
    for rank in range(ranks):
        outcomes = json.loads((tmp_path / f"{rank}.json").read_text())
        assert checks and list(outcomes) == checks
        if failures := [f"{check} on rank {rank}: {how}" for check, how in outcomes.items() if how != "passed"]:
            pytest.fail("\n".join(failures), pytrace=False)


@pytest.mark.parametrize("step", ["NSA forward", "NSA backward", "KDA forward", "KDA backward"])
def test_the_estimate_follows_from_the_formulas(step):
    sizes = {"B": 1, "T": 2**20, "Hq": 64, "Hk": 4, "n": 16, "e": 2, "HV": 96} | dict.fromkeys(
        ("Dk", "Dv", "K", "V"), 128
    )
    cells = []
    for ranks, bytes_per_second in [(8, 450e9), (64, 50e9)]:
        sent = bytes_sent(step, N=ranks, **sizes)
        cells.append(f"{sent / 1e6:,.0f} MB, {float(f'{sent / bytes_per_second * 1e3:.2g}'):g} ms")
    assert f"| {step} | {' | '.join(cells)} |" in PAGE
