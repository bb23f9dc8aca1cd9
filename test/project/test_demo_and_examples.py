"""`trilith demo` and the examples run as a user would run them."""

import json
import re
import runpy
from pathlib import Path

import pytest
import torch

from trilith._cli.main import main
from trilith.dspark._operators import MARKOV_LOGITS

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.slow


def rows(output):
    return re.findall(r"^  (sm_\w+|gfx950) +\d\.\de[-+]\d\d +(.*)$", output, re.MULTILINE)


@pytest.mark.iree
def test_demo_on_the_emulator(capsys):
    assert main(["demo", "--emulate"]) == 0
    output = capsys.readouterr().out
    expected = {"sm_90a": "mma.m", "sm_80": "mma.m16n8k16", "sm_75": "mma.m16n8k8", "gfx950": "v_mfma_f32_"}
    assert [target for target, _ in rows(output)] == [*expected] * 4
    assert all(expected[target] in instructions for target, instructions in rows(output))
    assert "wgmma.m64n" in output


@pytest.mark.gpu
def test_demo_on_the_gpu(capsys):
    assert main(["demo", "--target", "sm_75"]) == 0
    assert len(re.findall(r"sm_75 .* [\d,.]+ [um]s  mma.m16n8k8", capsys.readouterr().out)) == 4


def test_demo_fails_when_a_result_is_wrong(capsys, monkeypatch):
    monkeypatch.setitem(vars(MARKOV_LOGITS), "reference", lambda base_logits, **rest: base_logits)
    monkeypatch.setattr("trilith._cli.demo._OPS", ("markov", "draft"))
    assert main(["demo", "--emulate", "--target", "sm_80"]) == 1
    assert "1 of 2 results are not within" in capsys.readouterr().out


EXAMPLES = sorted(set(ROOT.glob("examples/*.py")) - {ROOT / "examples/hybrid_block.py"})  # test/driver runs that one


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example(path, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("sys.argv", [path.name])
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(path), run_name="__main__")  # Each checks its own result.
    assert capsys.readouterr().out


def test_the_language_model_saves_its_losses_and_its_lists(monkeypatch, tmp_path):
    options = ["--steps=12", "--no-reference", "--save-indices=1500", f"--out={tmp_path}"]
    monkeypatch.setattr("sys.argv", ["nsa_language_model.py", *options])
    sizes = runpy.run_path(str(ROOT / "examples/nsa_language_model.py"), run_name="__main__")["SIZES"]
    assert [len(each) for each in json.loads((tmp_path / "losses.json").read_text())["losses"].values()] == [12]
    lists = torch.load(tmp_path / "block_indices.pt")
    assert lists.shape == (1, 1500, 4, sizes["block_counts"])
    assert (torch.arange(1500) // sizes["block_size"] == lists.amax(3)[0].T).all()
