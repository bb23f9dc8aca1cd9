import subprocess
import sys
from dataclasses import dataclass

import pytest

import trilith
from trilith._cli import opt, pass_names
from trilith.dialect.mlir import ir
from trilith.passes.base import Pass, PassError

BAD = '%0 = "plan.multiprocessors"() : () -> i32'


@dataclass(frozen=True)
class Append(Pass):
    """Appends to a module attribute."""

    name = "append"
    text: str
    repeat_count: int = 1
    refuse: bool = False

    def run(self, module):
        if self.refuse:
            raise PassError(module.regions[0].blocks[0].operations[0], "is refused")
        before = module.attributes["a.log"].value if "a.log" in module.attributes else ""
        module.attributes["a.log"] = ir.StringAttr.get(before + self.text * self.repeat_count)


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pass_names, "_all_passes", lambda: iter([Append]))

    def run(source, *words):
        (tmp_path / "in.mlir").write_text(source)
        try:
            code = opt.main(["in.mlir", *words])
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return run


def test_passes_run_in_order_with_their_options(run):
    code, out, _ = run("", "--append=text=a repeat-count=2", "--cse", "--append=text=b", "--append=text=a")
    assert code == 0
    assert 'a.log = "aaba"' in out


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("--nothing", "there is no pass or option --nothing"),
        ("--append", "--append needs an option"),
        ("--append=text=a size=1", "found the option 'size', expected text or repeat-count or refuse"),
        ("--append=text=a repeat-count=x", "found repeat-count=x, expected a value of type int"),
        ("--append=text=a refuse=maybe", "expected a value of type bool"),
        ("--cse=a=1", "expected none"),
        ("-o/no/such/folder/out", "No such file"),
    ],
)
def test_usage_errors(run, word, message):
    code, _, err = run("", word)
    assert code == 2
    assert message in err


def test_a_failing_pass_reports_its_op_and_writes_no_file(run, tmp_path):
    code, _, err = run("\nfunc.func private @f()", "--append=text=a refuse", "-o", "out.mlir")
    assert (code, err) == (1, "in.mlir:2:1: error: 'func.func' op is refused\n")
    assert not (tmp_path / "out.mlir").exists()


def test_parts_keep_their_line_numbers_and_fail_alone(run):
    code, out, err = run(f"\n// -----\n{BAD}\n// -----\nfunc.func private @last()", "--split-input-file")
    assert code == 1
    assert err.startswith("in.mlir:3:6: error:")
    assert "@last" in out


@pytest.mark.parametrize(
    "source",
    [
        BAD + " // expected-error {{must be of type index}}",
        "// expected-error @+2 {{must be}}\n\n" + BAD,
        "// expected-error@below {{must be}}\n" + BAD,
        BAD + "\n// expected-error @above {{must be}}",
        BAD + "\n// expected-error-re @-1 {{found i{{[0-9]+$}}}}",
    ],
)
def test_expected_errors_pass(run, source):
    assert run(source, "--verify-diagnostics") == (0, "", "")


@pytest.mark.parametrize(
    ("source", "messages"),
    [
        (BAD, ["1:6: error: unexpected error"]),
        ("// expected-error @below {{must be}}\nmodule {}", ['1:1: error: expected error "must be" was not produced']),
        ("// expected-error {{must be}}\n" + BAD, ["unexpected error", "was not produced"]),
        (BAD + " // expected-error {{must.be}}", ["unexpected error", "was not produced"]),
        ("// expected-error @below {{must}}\n// expected-error @below {{must}}\n" + BAD, ["was not produced"]),
        ("// expected-error @beneath {{must be}}\nmodule {}", ["expected 'expected-error[-re]"]),
        ("// expected-error-re {{{{(}}}}\nmodule {}", ["bad regular expression"]),
    ],
)
def test_unexpected_and_missing_errors_fail(run, source, messages):
    code, _, err = run(source, "--verify-diagnostics")
    assert code == 1
    assert len(err.splitlines()) == len(messages)
    assert all(message in err for message in messages)


def test_passes_are_found_without_importing_torch():
    script = "import sys; from trilith._cli import opt; opt.main(['--help']); sys.exit('torch' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "--nsa-decompose" in result.stdout


def test_takes_options_with_one_dash_like_mlir_opt(run, tmp_path):
    source = "module {}\n// -----\nmodule {}"
    assert run(source, "-append=text=ab", "-split-input-file", "-oout.mlir")[0] == 0
    assert (tmp_path / "out.mlir").read_text().count('a.log = "ab"') == 2


def test_shows_its_version(run):
    assert run("", "--version")[:2] == (0, f"trilith {trilith.__version__}\n")
