"""Training on the reference takes memory linear in the length."""

import weakref
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from test.nsa.cases import Case, gradients, trainable, upstream, whole_op
from trilith import nsa
from trilith.nsa._reference import chunks

PLAIN = Case(heads=(2, 1), widths=(4, 4), block_size=4, window=2**20, dtype=torch.float32)
CASES = [
    replace(PLAIN, name="given-lists", given_lists=True),
    replace(PLAIN, name="straight-through", straight_through=True),
    replace(PLAIN, name="paper", entries=(2, 1), straight_through=True),
]


class Allocations(TorchDispatchMode):
    """Counts the bytes of the storages that ops return, for as long as each lives."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        results = op(*arguments, **keywords or {})
        for each in tree_leaves(results):
            if isinstance(each, torch.Tensor):
                self.live[each.untyped_storage()] = each.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self.live.values()))
        return results


@pytest.mark.parametrize("case", CASES, ids=str)
def test_four_times_the_tokens_take_four_times_the_bytes(case):
    def peak(length):
        arguments = trainable(replace(case, keys=length).arguments())
        with Allocations() as allocations:
            whole_op(arguments)(**arguments).sum().backward()
        return allocations.peak

    assert 2 < peak(1024) / peak(256) < 4.5


@pytest.mark.parametrize("case", CASES, ids=str)
def test_recomputed_pieces_give_the_gradients_of_plain_autograd(case, monkeypatch):
    """Autograd follows the reference's own ops in forward mode."""
    monkeypatch.setattr(chunks, "ROWS_PER_CHUNK", 7)
    arguments = trainable(replace(case, keys=(23, 0, 9), dtype=torch.float64).arguments())

    def first_and_second():
        output = whole_op(arguments)(**arguments)
        (dq,) = torch.autograd.grad(output, arguments["q"], upstream(output), create_graph=True)
        return dq, gradients(arguments, dq.square().sum() + output.square().sum(), None)

    found = first_and_second()
    with torch.autograd.forward_ad.dual_level():
        torch.testing.assert_close(found, first_and_second())


def test_one_tensor_may_be_queries_keys_and_values():
    x = torch.randn(1, 6, 1, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: nsa.window_attention(x, x, x, 3), x, check_batched_grad=True)
