"""A short form of the example of speculative decoding. It needs the `examples` extra, and downloads a model."""

import re
import runpy
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_text_is_the_targets_own_and_the_markov_head_gains(capsys, monkeypatch):
    pytest.importorskip("transformers", minversion="5.19")
    monkeypatch.setattr("sys.argv", ["example", "--texts=112", "--tokens=14", "--steps=60", "--prompts=1"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/hub/speculative_decoding.py"), run_name="__main__")
    greedy, sampled = capsys.readouterr().out.split("when sampling")
    assert greedy.count("token for token") == 3
    without, with_head = map(float, re.findall(r"Markov head +([\d.]+)", sampled))
    assert with_head > without
