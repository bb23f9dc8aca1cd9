"""The manual's commands and links, against what the code does. test_docs_python.py runs its Python."""

import argparse
import os
import re
import runpy
import shlex
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest

import trilith
from test.project.pages import PAGES, ROOT, blocks
from trilith._cli import main, opt
from trilith._cli.options import choose_cases
from trilith._tools.catalogue import ENTRIES
from trilith.dialect.context import mlir_context
from trilith.dialect.parsing import parse_module
from trilith.lowering import pipeline
from trilith.lowering.choices import OVERRIDES_ATTRIBUTE

COMMANDS = PAGES["docs/commands.md"]
PROGRAMS = {"trilith": main.main, "trilith-opt": opt.main}


def commands(page):
    """The words of each line of its shell blocks, and of each call of the benchmarks in its text."""
    lines = "".join(blocks(page, "sh")).splitlines() + re.findall(r"`(python -m bench [a-z-][^`]*)`", PAGES[page])
    return [shlex.split(re.sub(r"^[A-Z]+=\S+ ", "", line), comments=True) for line in lines]


@pytest.mark.parametrize("stage", pipeline.STAGES[1:])
def test_the_page_lists_the_passes_of_each_stage(stage):
    words = []
    for step in pipeline._STEPS[stage]("NAME"):
        if isinstance(step, str):
            words += [f"--{name}" for name in step.split(",")]
        else:
            words.append(f'--{step.name}="target=NAME"' if hasattr(step, "target") else f"--{step.name}")
    assert re.findall(rf"(?m)^\| {stage} \| `(.*)` \|$", COMMANDS) == [" ".join(words)]


@pytest.mark.parametrize("command", [*(f"trilith {name}" for name in main._COMMANDS), "trilith-opt"])
def test_the_page_lists_the_options_of_each_command(command, capsys):
    program, *words = command.split()
    try:
        PROGRAMS[program]([*words, "--help"])
    except SystemExit as stop:
        assert stop.code == 0
    described = capsys.readouterr().out.partition("\npasses:")[0]
    section = COMMANDS.partition(f"## `{command}`")[2].partition("\n## ")[0]
    options = set(re.findall(r"(?m)^  (--?[a-z-]+)", described)) - {"-h", "--help", "--version"}
    assert set(re.findall(r"(?m)^\| `(--?[a-z][a-z-]*)", section)) == options


@pytest.mark.iree
@pytest.mark.parametrize(("page", "output"), [("docs/commands.md", "op.hsaco"), ("docs/graphs.md", "model.trilith")])
def test_the_commands_that_compile_a_file_run(page, output, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    Path("op.mlir").write_text(*blocks("docs/commands.md", "mlir"))
    exported = (ROOT / "test/lit/torch/Inputs/markov.mlir").read_text()
    Path("model.mlir").write_text(re.search(r"(?ms)^func.func .*?^}", exported)[0])
    for program, *words in commands(page):
        assert program not in PROGRAMS or PROGRAMS[program](words) == 0, words
    printed = capfd.readouterr().out
    assert re.search("wgmma.mma_async|v_mfma", printed) and '"dspark.markov_logits"' in printed
    binary = Path(output).read_bytes() if output == "op.hsaco" else trilith.load(output).kernels[0].binary
    assert binary.startswith(b"\x7fELF")


class Parsed(BaseException):
    """Stops a command once it has read its options."""


def parse(command, monkeypatch):
    def stop(parser, *words, parse_args=argparse.ArgumentParser.parse_args):
        options = parse_args(parser, *words)
        if parser.prog == "trilith":  # which only chooses the command
            return options
        raise Parsed(parser, options)

    with monkeypatch.context() as patch, pytest.raises(Parsed) as parsed:
        patch.setattr(argparse.ArgumentParser, "parse_args", stop)
        command()
    return parsed.value.args


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_every_command_takes_its_options_and_knows_its_names(page, monkeypatch):
    """Most of these need a GPU, or minutes."""
    monkeypatch.syspath_prepend(ROOT)
    for command in commands(page):
        match command:
            case ["trilith" | "trilith-opt" as program, *words]:
                parser, options = parse(partial(PROGRAMS[program], words), monkeypatch)
                if "shape" in options:
                    names = [options.op] if "op" in options else options.ops or list(ENTRIES)
                    assert choose_cases(parser, options, names, "sm_90a", "meta")
            case ["python", "-m", "bench", *words]:
                assert import_module("bench.__main__").main([*words, "--list"]) == 0
            case ["python", "-m", module, *words]:
                parse(partial(import_module(module).main, words), monkeypatch)
            case ["python", script, *words]:
                monkeypatch.setattr("sys.argv", [script, *words])
                parse(partial(runpy.run_path, str(ROOT / script), run_name="__main__"), monkeypatch)
            case [program, *_]:  # test_install.py runs pip and CMake, and SGLang has an environment of its own.
                assert program in ("pip", "cmake", "sglang") or os.access(ROOT / program, os.X_OK), command


def test_the_override_of_the_tuning_page_parses():
    with mlir_context():
        module = parse_module(blocks("docs/tuning.md", "mlir")[0].replace("...", ""))
        assert OVERRIDES_ATTRIBUTE in module.attributes


def anchors(path):
    headings = re.findall(r"(?m)^#+ (.*)", path.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    for link, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", PAGES[page]):
        path = (ROOT / page).parent / link if link else ROOT / page
        assert path.exists() and (not anchor or anchor in anchors(path)), f"{link}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if f"]({page}) |" not in PAGES["README.md"]] == ["README.md"]
