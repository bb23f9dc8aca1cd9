"""Runs each lit test as a pytest test, so that one command covers both."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent
FILES = sorted(str(path.relative_to(ROOT)) for path in ROOT.rglob("*.mlir") if "Inputs" not in path.parts)


@pytest.mark.parametrize("name", FILES)
def test_lit(name, tmp_path):
    pytest.importorskip("lit", reason="lit is not installed")
    pytest.importorskip("filecheck", reason="filecheck is not installed")
    lit = [sys.executable, "-c", "from lit.main import main; main()"]
    command = [*lit, "--verbose", "--workers=1", f"--param=scratch={tmp_path}", str(ROOT / name)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    if "UNSUPPORTED: trilith" in result.stdout:
        pytest.skip("a feature on the test's REQUIRES line is missing")
