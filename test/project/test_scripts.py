"""When the scripts install, in a small checkout whose environment only notes what it is asked to run."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FILES = ("pyproject.toml", "CMakeLists.txt", "launcher/module.c")
MODULES = ("python/a.py", "dialect/b.py", "passes/c.py", "lowering/d.py", "language/e.py")
INSTALL = "python -m pip install --quiet --disable-pip-version-check --editable ."


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "a checkout"
    shutil.copytree(ROOT / "scripts", folder / "scripts")
    for name in (*FILES, *MODULES, ".venv/bin/activate"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    (folder / ".venv/bin/activate").write_text(f'VIRTUAL_ENV="{folder}/.venv"\nPATH="$VIRTUAL_ENV/bin:$PATH"\n')
    for name in ("python", "trilith"):
        (folder / ".venv/bin" / name).write_text(f'#!/bin/sh\necho {name} "$@"\n')
        (folder / ".venv/bin" / name).chmod(0o755)
    return folder


def run(checkout, *command):
    environment = {name: value for name, value in os.environ.items() if name != "TRILITH_VENV"}
    return subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)


def demo(checkout):
    return run(checkout, "scripts/demo", "--emulate")


CHANGES = {
    "a new module": (lambda checkout: (checkout / "passes/new.py").touch(), False),
    "an edited module": (lambda checkout: (checkout / "passes/c.py").write_text("edited"), False),
    "a module that went": (lambda checkout: (checkout / "passes/c.py").unlink(), True),
    "the launcher": (lambda checkout: (checkout / "launcher/module.c").write_text("edited"), True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_installs_again_only_when_the_install_is_stale(checkout, change):
    make, stale = CHANGES[change]
    assert demo(checkout).stdout.splitlines() == [INSTALL, "trilith demo --emulate"]
    make(checkout)
    assert demo(checkout).stdout.splitlines() == [INSTALL] * stale + ["trilith demo --emulate"]
    assert demo(checkout).stdout.splitlines() == ["trilith demo --emulate"]


def test_an_install_of_several_extras_serves_for_each(checkout):
    installs = "".join(f"; install_trilith {extras}" for extras in ("lint,test", "lint,test", "test", "", "examples"))
    (checkout / "scripts/several").write_text(f"set -eu; source scripts/environment.sh{installs}")
    assert run(checkout, "bash", "scripts/several").stdout.splitlines() == [
        f"{INSTALL}[lint,test]",
        f"{INSTALL}[examples]",
    ]


def test_refuses_an_environment_that_was_made_elsewhere(checkout, tmp_path):
    done = demo(shutil.copytree(checkout, tmp_path / "copy"))
    assert (done.returncode, done.stdout) == (1, "")
    assert "cannot be moved: delete it" in done.stderr
