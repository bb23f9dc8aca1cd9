"""Each way to install trilith gives a package that works away from the checkout. Nothing is downloaded."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PARTS = ("dialect", "language", "passes", "lowering")
FILES = ("pyproject.toml", "CMakeLists.txt", "LICENSE", "README.md", ".gitignore")
# PYTHONPATH may lead to another trilith, and git's variables to another repository.
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}

USE = """
import importlib.metadata, runpy, sys, torch, trilith
from trilith._runtime import _launcher
source = runpy.run_path(sys.argv[1])["add_twice"]("sm_80")
open("add.mlir", "w").write(source)
ones = torch.ones(3, 4)
assert torch.equal(trilith.compile(source)(ones, ones), 3 * ones)
assert importlib.metadata.version("trilith") == trilith.__version__
print(trilith.__file__, _launcher.__file__, sep="\\n")
"""


def run(*command, cwd, environment=ENVIRONMENT):
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def need(*tools):
    for tool in tools:
        if shutil.which(tool) is None:
            pytest.skip(f"needs {tool} on PATH")


@pytest.fixture
def checkout(tmp_path):
    for module in ("pip", "build", "scikit_build_core"):
        if importlib.util.find_spec(module) is None:
            pytest.skip(f"needs the package {module}")
    copy = tmp_path / "checkout"
    for folder in (*PARTS, "python", "launcher"):
        shutil.copytree(
            ROOT / folder, copy / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__", "*.so")
        )
    for name in FILES:
        if (ROOT / name).exists():
            shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture
def environment(tmp_path):
    """A virtual environment that borrows the running one's packages, though not its .pth files."""
    folder = tmp_path / "environment"
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    borrowed = [entry for entry in sys.path if entry and not Path(entry, "trilith", "__init__.py").exists()]
    (packages / "borrowed.pth").write_text("\n".join(borrowed))
    return folder


def built(kind, checkout, environment):
    run(environment / "bin/python", "-m", "build", "--no-isolation", "--skip-dependency-check", kind, cwd=checkout)
    [archive] = (checkout / "dist").iterdir()
    return [archive]


def git_url(checkout, environment):
    need("git")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], [*identity, "commit", "--message=all"]):
        run("git", *words, cwd=checkout)
    return [f"git+{checkout.as_uri()}"]


WAYS = {
    "wheel": lambda checkout, environment: built("--wheel", checkout, environment),
    "sdist": lambda checkout, environment: built("--sdist", checkout, environment),
    "git": git_url,
    "editable": lambda checkout, environment: ["--editable", checkout],
}


def sources(package):
    folders = [package, *(package / part for part in PARTS)]
    return {path.relative_to(package) for folder in folders for path in folder.rglob("*.py*") if path.suffix != ".pyc"}


@pytest.mark.parametrize("way", WAYS)
def test_installs_and_runs_away_from_the_checkout(way, checkout, environment, tmp_path):
    python, expected = environment / "bin/python", sources(checkout / "python/trilith")
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--ignore-installed"]
    run(python, "-m", "pip", "install", *offline, *WAYS[way](checkout, environment), cwd=tmp_path)
    if way != "editable":
        shutil.rmtree(checkout)

    module, launcher = map(
        Path, run(python, "-c", USE, ROOT / "test/runtime/simt_programs.py", cwd=tmp_path).splitlines()
    )
    assert module.is_relative_to(checkout if way == "editable" else environment)
    assert launcher.is_relative_to(environment)
    assert sources(module.parent) == expected
    assert (module.parent / "py.typed").exists()
    assert ".entry add(" in run(environment / "bin/trilith", "compile", "add.mlir", cwd=tmp_path)
    assert "llvm.func @add" in run(environment / "bin/trilith-opt", "add.mlir", "--simt-to-llvm", cwd=tmp_path)

    if way == "editable":
        (checkout / "passes/newcomer.py").write_text("print('seen')")
        assert run(python, "-c", "import trilith.passes.newcomer", cwd=tmp_path) == "seen\n"


def test_cmake_builds_without_warnings_and_runs_lit(tmp_path):
    need("cmake")
    pytest.importorskip("lit", reason="lit is not installed")
    generator = ["-GNinja"] if shutil.which("ninja") else []
    options = [f"-DPython_EXECUTABLE={sys.executable}", "-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_C_FLAGS=-Werror"]
    run("cmake", "-S", ROOT, "-B", tmp_path, *generator, *options, cwd=tmp_path)
    run("cmake", "--build", tmp_path, cwd=tmp_path)
    one_test = os.environ | {"LIT_FILTER": "opt/upstream"}
    report = run("cmake", "--build", tmp_path, "--target", "check-trilith", cwd=tmp_path, environment=one_test)
    assert ["Passed", ":", "1"] in [line.replace(":", " : ").split()[:3] for line in report.splitlines()]
