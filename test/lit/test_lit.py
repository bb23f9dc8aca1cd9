"""Runs the lit tests, all in one run of lit."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("lit", reason="lit is not installed")
pytest.importorskip("filecheck", reason="filecheck is not installed")

ROOT = Path(__file__).parent
FILES = {str(path.relative_to(ROOT)) for path in ROOT.rglob("*.mlir") if "Inputs" not in path.parts}


def test_lit(tmp_path):
    command = [sys.executable, "-m", "test.lit", "--verbose", "--workers=1", f"--param=scratch={tmp_path}", ROOT]
    result = subprocess.run(command, cwd=ROOT.parents[1], capture_output=True, text=True)
    passed = set(re.findall(r"(?m)^(?:PASS|UNSUPPORTED): trilith :: (\S+)", result.stdout))
    if result.returncode or passed != FILES:
        report = re.sub(r"(?m)^PASS: .*\n", "", result.stdout)
        pytest.fail(f"{', '.join(sorted(FILES - passed))}\n{report}{result.stderr}", pytrace=False)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("line", "fails"),
    [
        ("echo wanted | {filecheck}", False),
        ("echo other | {filecheck}", True),
        ("echo other | not {filecheck}", False),
        ("echo wanted | not {filecheck}", True),
        ("false | true", True),
        ("not no-such-command", True),
    ],
)
def test_a_run_line_fails_if_any_of_its_commands_does(line, fails, tmp_path):
    from test.lit.forking import failure_of

    (tmp_path / "checks").write_text("CHECK: wanted\n")
    line = line.format(filecheck=f"{sys.executable} -m filecheck {tmp_path / 'checks'}")
    assert (failure_of(line, os.environ) is not None) == fails
