"""Every Python block of the manual runs. The blocks of one page run in order, and share their names."""

import inspect
import re
from types import SimpleNamespace

import pytest
import torch

import trilith
from test.project.pages import PAGES, ROOT, blocks
from trilith import nsa
from trilith._torch.accuracy import TOLERANCES, relative_error
from trilith.dialect.context import mlir_context
from trilith.dialect.mlir import ir
from trilith.dialect.printing import print_module
from trilith.language.arithmetic import ceil_div
from trilith.language.tiles import Ring, convert
from trilith.lowering.host import Host, Workgroup, allocate, size
from trilith.lowering.products import warp_multiplier

# Pages whose one block needs more than a process, and the file that runs it.
RUN_APART = {
    "docs/architecture.md": "test/project/test_docs_python.py",  # an op to lower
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
def test_a_page_that_runs_apart_has_one_block(page):
    assert len(blocks(page, "python")) == 1
    assert page in (ROOT / RUN_APART[page]).read_text()


def test_no_block_hides_under_another_label():
    labels = {label for text in PAGES.values() for label in re.findall(r"(?m)^ *```(.*)", text)[::2]}
    assert labels == {"python", "sh", "mlir", "toml", "text"}


def test_the_rule_of_the_architecture_page_multiplies():
    vocabulary = size, allocate, warp_multiplier, Workgroup, ceil_div, Ring, convert
    exec(*blocks("docs/architecture.md", "python"), names := {each.__name__: each for each in vocabulary})
    with mlir_context():
        module = ir.Operation.parse("""module attributes {trilith.stage = "tile", trilith.target = "sm_80"} {
          func.func @main(%x: memref<?x64xf16>, %w: memref<64x64xf16>) -> memref<?x64xf16> {
            return %x : memref<?x64xf16>
        }}""").operation
        [function] = module.regions[0].blocks[0].operations
        (x, w), [returned] = function.regions[0].blocks[0].arguments, function.regions[0].blocks[0].operations
        with ir.InsertionPoint(returned):
            [returned.operands[0]] = names["project"](SimpleNamespace(x=x, w=w, result=x), Host(function))
        source = print_module(module)
    x, w = torch.randint(-3, 4, (300, 64)).half(), torch.randint(-3, 4, (64, 64)).half()
    assert torch.equal(trilith.compile(source)(x, w), x @ w)


def test_the_signatures_of_the_decoding_page():
    def parameters(function):
        return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]

    written = re.findall(r"(\w+)\((.*?)\)", *blocks("docs/nsa-decoding.md", "text"), re.DOTALL)
    assert [name for name, _ in written] == ["append_to_pages", "paged_nsa"]
    for name, arguments in written:
        assert parameters(eval(f"(lambda {arguments}: None)")) == parameters(getattr(nsa, name))
