"""The example in which a KDA layer, an NSA layer, an MLP and a DSpark head run as one program."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import trilith

EXAMPLE = Path(__file__).parents[2] / "examples/hybrid_block.py"


@pytest.mark.slow
@pytest.mark.iree
def test_on_the_cpu_and_compiled_for_gfx950(tmp_path, monkeypatch, capsys):
    """The example checks its own results, at two batch sizes and lengths."""
    path = tmp_path / "block.trilith"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("sys.argv", [EXAMPLE.name, "--target=gfx950", "--save", str(path)])
    monkeypatch.setattr("trilith._driver.retracing._MOST_TRACES", 0)  # Those for small sizes take seconds each.
    example = runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert re.search("launches: kda_.* nsa_.* markov_logits", capsys.readouterr().out)
    loaded = trilith.load(path)
    assert all(kernel.binary.startswith(b"\x7fELF") for kernel in loaded.kernels)
    assert max(example["errors"](loaded, example["make_inputs"](1, 3, "cpu"))) <= example["TOLERANCE"]


@pytest.mark.gpu
def test_on_a_gpu_in_the_order_of_the_current_stream():
    example = SimpleNamespace(**runpy.run_path(str(EXAMPLE)))
    program = trilith.compile(example.make_block().cuda(), *example.make_inputs(2, 24, "cuda"))
    torch.manual_seed(0)
    for batch, length in (2, 24), (3, 61):
        x, ids = example.make_inputs(batch, length, "cuda")
        assert all(error <= example.TOLERANCE for error in example.errors(program, (x, ids)))

    expected, late = program(x, ids), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # cycles, so that the input is still unwritten when the call begins
        found = [each.clone() for each in program(late.copy_(x), ids)]
    torch.cuda.synchronize()
    torch.testing.assert_close(found, list(expected))
