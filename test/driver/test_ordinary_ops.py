"""A program's ordinary ops give what eager PyTorch gives, from every source."""

import math

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch_mlir import fx

import trilith
from test.driver.ordinary_ops import ONLY_FROM_TORCH, OPS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*degrees of freedom")]

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])

TARGET = "sm_80"


def inputs(rows, device, special=False):
    generator = torch.Generator().manual_seed(rows)
    x, y = torch.randn(2, rows, 6, generator=generator)
    if special:
        x[0, :5] = torch.tensor([math.nan, math.inf, -0.0, 131071.0, 1e6])
        y[-1, 1:4] = torch.tensor([math.nan, -math.inf, 0.0])
    return x.to(device, copy=True), y.to(device, copy=True), torch.randperm(rows, generator=generator).to(device)


def variants(rows, device):
    """Plain values, special ones, and one tensor for both operands."""
    x, y, i = inputs(rows, device, special=rows > 0)
    return inputs(rows, device), (x, y, i), (x, x, i)


class Every(torch.nn.Module):
    def __init__(self, ops):
        super().__init__()
        self.ops = ops

    def forward(self, x, y, i):
        return tuple(leaf for op in self.ops.values() for leaf in tree_leaves(op(x, y, i)))


def assert_like_eager(program, ops, given):
    before, found = [each.clone() for each in given], iter(program(*given))
    for name, op in ops.items():
        for expected in tree_leaves(op(*given)):
            torch.testing.assert_close(
                next(found), expected, equal_nan=True, rtol=0, atol=0, msg=f"{name}: {{}}".format
            )
    assert next(found, None) is None
    torch.testing.assert_close(list(given), before, rtol=0, atol=0, equal_nan=True)


@on_each_device
def test_a_module_and_its_saved_program(device, tmp_path):
    ops = OPS | ONLY_FROM_TORCH
    assert len(ops) > 100
    program = trilith.compile(Every(ops), *inputs(5, device), target=TARGET)
    program.save(tmp_path / "ops.trilith")
    loaded = trilith.load(tmp_path / "ops.trilith", target=TARGET)
    for rows in 5, 9, 1, 0:
        for given in variants(rows, device):
            assert_like_eager(program, ops, given)
            if rows > 1:
                assert_like_eager(loaded, ops, given)
    x, y, i = inputs(5, device)
    assert_like_eager(loaded, ops, (x, y.t().contiguous().t(), i))


@on_each_device
@pytest.mark.parametrize("rows", [5, 0])
def test_the_text_of_torch_mlir(device, rows):
    """The graph is made functional and left whole, since a decomposed op may round differently."""
    exported = torch.export.export(Every(OPS), inputs(rows, "cpu")).run_decompositions({})
    program = trilith.compile(str(fx.export_and_import(exported, decomposition_table={})), target=TARGET)
    for given in variants(rows, device):
        assert_like_eager(program, OPS, given)
