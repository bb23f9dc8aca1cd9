"""The `trilith` command, and what `import trilith` costs."""

import subprocess
import sys

import pytest

import trilith
from test.runtime import simt_programs as programs
from trilith._cli.main import main
from trilith._cli.pass_names import describe_passes, parse_pass
from trilith.lowering import pipeline
from trilith.lowering.nvidia.ptxas import find_ptxas


@pytest.fixture
def run(tmp_path, capfd):
    def run(source, *options):
        (tmp_path / "input.mlir").write_text(source)
        try:
            status = main(["compile", str(tmp_path / "input.mlir"), *options])
        except SystemExit as exit:
            status = exit.code
        return status, *capfd.readouterr()

    return run


def test_emits_ir_that_compiles_to_the_same_assembly(run):
    _, assembly, _ = run(programs.add_twice())
    assert ".entry add(" in assembly
    for stage in ("simt", "llvm"):
        status, text, _ = run(programs.add_twice(), f"--emit={stage}")
        assert (status, f'trilith.stage = "{stage}"' in text, " loc(" in text) == (0, True, False)
        assert run(text, "--target=sm_80") == (0, assembly, "")
    assert 'input.mlir":' in run(programs.add_twice(), "--emit=llvm", "--print-locations")[1]


@pytest.mark.parametrize(
    ("target", "machine"),
    [
        pytest.param("sm_75", 190, marks=pytest.mark.skipif(find_ptxas() is None, reason="needs ptxas")),
        pytest.param("gfx950", 224, marks=pytest.mark.iree),
    ],
)
def test_emits_a_binary(run, tmp_path, target, machine):
    assert run(programs.add_twice(target), "--emit=binary", "--kernel=add", "-o", str(tmp_path / "out")) == (0, "", "")
    header = (tmp_path / "out").read_bytes()
    assert (header[:4], header[18]) == (b"\x7fELF", machine)  # EM_CUDA, EM_AMDGPU


@pytest.mark.parametrize(
    ("source", "options", "status", "message"),
    [
        ("module {", [], 1, "input.mlir:1:"),
        ("module {}", [], 2, "--target is needed"),
        ("// nothing\n", ["--target=sm_80"], 1, "input.mlir:1:1: error: found no op, expected a function"),
        ("module {}", ["--target=sm_70"], 2, "invalid choice: 'sm_70'"),
        (programs.add_twice(), ["--target=sm_75"], 1, "target: found sm_75, expected sm_80"),
        (programs.add_twice(), ["--emit=tile"], 1, "found IR of the simt stage, expected tile or an earlier one"),
        (programs.add_twice(), ["--kernel=sub"], 2, "--kernel: found 'sub', expected one of add"),
        (programs.add_twice(), ["--kernel=add", "--emit=llvm"], 2, "expected assembly or binary"),
        (programs.module("sm_80", "func.func @main() { return }"), ["--emit=binary"], 2, "one kernel, found 0"),
    ],
    ids=lambda value: "" if "module" in str(value) else None,
)
def test_a_failure_says_why_and_writes_nothing(run, tmp_path, source, options, status, message):
    found, _, errors = run(source, *options, "-o", str(tmp_path / "out"))
    assert (found, message in errors, (tmp_path / "out").exists()) == (status, True, False), errors


def test_lists_its_commands(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--help"])
    assert {"compile", "demo"} <= set(capsys.readouterr().out.split())
    with pytest.raises(SystemExit, match="2"):
        main(["link"])


@pytest.mark.parametrize("stage", pipeline.STAGES[1:])
def test_trilith_opt_finds_every_pass_of_the_pipeline(stage):
    listed = describe_passes()
    for step in pipeline._STEPS[stage]("sm_80"):
        if isinstance(step, str):
            assert [parse_pass(f"--{name}") for name in step.split(",")] == step.split(",")
        else:
            options = "=target=sm_80" if hasattr(step, "target") else ""
            assert parse_pass(f"--{step.name}{options}") == step
            assert f"--{step.name}" in listed


def test_importing_trilith_loads_nothing_heavy():
    code = "import sys, trilith; print(*{'torch', 'torch_mlir', 'llvmlite', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_every_public_name_resolves():
    assert all(callable(getattr(trilith, name)) for name in trilith.__all__)
    assert set(trilith.__all__) <= set(dir(trilith))
    assert not hasattr(trilith, "compiled")


def test_the_families_are_attributes_of_the_package():
    code = "import trilith; print(trilith.nsa.__name__, trilith.kda.__name__, trilith.dspark.__name__)"
    found = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert found.split() == ["trilith.nsa", "trilith.kda", "trilith.dspark"]
