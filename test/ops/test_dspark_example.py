"""The example of speculative decoding, at its smallest. It needs the `examples` extra, and downloads a model."""

import runpy
from pathlib import Path

import pytest


@pytest.mark.slow
def test_speculative_decoding_gives_the_targets_own_text(capsys, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr("sys.argv", ["speculative_decoding.py", "--texts=8", "--steps=10", "--tokens=6"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/hub/speculative_decoding.py"), run_name="__main__")
    assert capsys.readouterr().out.count("token for token") == 3
