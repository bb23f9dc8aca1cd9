"""The gradients of pooling and of a gate, one op at a time."""

from itertools import pairwise

import pytest
import torch

from test.backends import assert_close, on_kernels
from test.composite_programs import run_op
from trilith.dialect import nsa


def normal(*shape, dtype=torch.half):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def unpool(backend, x, d_pooled, block_size, addend=None, cu_seqlens=None):
    tensors = {"x": x, "d_result": d_pooled, "addend": addend, "cu_seqlens": cu_seqlens}
    return run_op(backend, nsa.CompressBackward, tensors, {"result": "x"}, block_size=block_size)


def shares(x, d_pooled, block_size, boundaries):
    """By autograd, on the means of as many blocks as `d_pooled` has entries for."""
    x = x.double().requires_grad_()
    blocks = [
        block for start, stop in pairwise(boundaries) if stop > start for block in x[:, start:stop].split(block_size, 1)
    ]
    terms = [(block.mean(1) * entry).sum() for block, entry in zip(blocks, d_pooled.unbind(1), strict=False)]
    return torch.autograd.grad(sum(terms), x)[0]


@on_kernels
@pytest.mark.parametrize("entries", [4, 3], ids=["every-block", "whole-blocks"])
def test_a_token_gets_its_share_of_its_block(backend, entries):
    x, d_pooled = normal(2, 41, 3, 100), normal(2, entries, 3, 100)
    assert_close(unpool(backend, x, d_pooled, 12), shares(x, d_pooled, 12, [0, 41]))


@on_kernels
def test_packed_rows_outside_every_sequence_get_only_the_addend(backend):
    x, d_pooled, boundaries = normal(1, 90, 2, 5), normal(1, 9, 2, 5), [17, 20, 20, 53, 69]
    found = unpool(backend, x, d_pooled, 16, x, torch.tensor(boundaries))
    assert_close(found, shares(x, d_pooled, 16, boundaries) + x)
    assert torch.equal(found[:, :17], x[:, :17])
    assert torch.equal(found[:, 69:], x[:, 69:])


@on_kernels
@pytest.mark.parametrize(
    ("width", "dtype", "gate_dtype"),
    [(128, torch.half, torch.half), (5, torch.half, torch.float), (300, torch.float, torch.half)],
)
def test_gate(backend, width, dtype, gate_dtype):
    branch, gate = normal(2, 7, 3, width, dtype=dtype), normal(2, 7, 3, dtype=gate_dtype)
    d_output = branch.roll(1)
    tensors = {"branch": branch, "gate": gate, "d_output": d_output}
    d_branch, d_gate = run_op(backend, nsa.GateBackward, tensors, {"d_branch": "branch", "d_gate": "gate"})
    assert torch.equal(d_branch, (d_output.float() * gate.float()[..., None]).to(dtype))
    assert_close(d_gate, (branch.double() * d_output.double()).sum(-1))
