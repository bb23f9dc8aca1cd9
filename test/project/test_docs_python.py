"""Every Python block of the manual runs. The blocks of one page run in order, and share their names."""

import inspect
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from test.project.pages import PAGES, ROOT, blocks
from trilith import nsa
from trilith._torch.accuracy import TOLERANCES, relative_error

# Pages whose code needs more than a process, and the file that runs it.
RUN_APART = {
    "docs/adding-an-op.md": "test/project/added_op.py",  # a new op
    "docs/distributed.md": "test/integrations/distributed/documented.py",  # torchrun
    "docs/from-fla.md": "test/integrations/test_patch_fla.py",  # FLA's package
}


def is_the_reference(page):
    expected = page.markov_logits(page.logits, page.ids, *page.weights)[:3]
    return relative_error(page.corrected, expected) <= TOLERANCES[torch.float16]


# What must hold of a page's names, beyond finite values and the shapes in its comments.
CLAIMS = {
    "README.md": lambda page: any("mma" in mnemonic for mnemonic in page.run.instructions),
    "docs/ahead-of-time.md": is_the_reference,
    "docs/emulator.md": lambda page: any("mfma" in mnemonic for mnemonic in page.run.instructions),
    "docs/extending.md": lambda page: (page.y == 32).all(),
    "docs/kda-training.md": lambda page: page.g.grad.isfinite().all(),
    "docs/runtime.md": lambda page: page.run.bytes_loaded == page.x.nbytes,
}


def runs():
    for page in PAGES:
        if (code := "".join(blocks(page, "python"))) and page not in RUN_APART:
            yield pytest.param(page, "cpu", marks=pytest.mark.slow)
            if "cuda" in code:
                yield pytest.param(page, "gpu", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("page", "device"), list(runs()))
def test_the_code_of_a_page(page, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "gpu")
    names = {}
    for code in blocks(page, "python"):
        exec(code, names)
        for name, shape in re.findall(r"(?m)^ *(\w+)[\w, ]* = .*# (\[[\d, ]+\])$", code):
            assert str(list(names[name].shape)) == shape, name
        assert [name for name, each in names.items() if torch.is_tensor(each) and not each.isfinite().all()] == []
    assert page not in CLAIMS or CLAIMS[page](SimpleNamespace(**names))


@pytest.mark.parametrize("page", RUN_APART)
def test_a_page_that_runs_apart_has_only_the_blocks_that_run(page):
    assert len(blocks(page, "python")) == (3 if page == "docs/adding-an-op.md" else 1)
    assert page in (ROOT / RUN_APART[page]).read_text()


def test_no_block_hides_under_another_label():
    labels = {label for text in PAGES.values() for label in re.findall(r"(?m)^ *```(.*)", text)[::2]}
    assert labels == {"python", "sh", "mlir", "toml", "text"}


@pytest.mark.slow
def test_the_recipe_adds_an_op():
    subprocess.run([sys.executable, "-m", "test.project.added_op"], cwd=ROOT, check=True)


def test_the_signatures_of_the_decoding_page():
    def parameters(function):
        return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]

    written = re.findall(r"(\w+)\((.*?)\)", "".join(blocks("docs/nsa-decoding.md", "text")), re.DOTALL)
    assert [name for name, _ in written] == [
        "append_to_pages",
        "paged_nsa",
        "append_to_general_pages",
        "paged_general_nsa",
    ]
    for name, arguments in written:
        assert parameters(eval(f"(lambda {arguments}: None)")) == parameters(getattr(nsa, name))
