"""A graph's writes go where eager PyTorch's go, and cost as little."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import trilith
from test.driver.test_mixed_programs import TARGET, half
from trilith import kda, nsa

pytestmark = pytest.mark.slow


class Allocations(TorchDispatchMode):
    def __init__(self, *given):
        super().__init__()
        self.given, self.largest = {each.untyped_storage().data_ptr() for each in given}, 0

    def __torch_dispatch__(self, op, types, arguments, keywords=None):
        result = op(*arguments, **keywords or {})
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor) and each.untyped_storage().data_ptr() not in self.given:
                self.largest = max(self.largest, each.untyped_storage().nbytes() // each.itemsize)
        return result


def compare(step, *inputs):
    """Gives the most elements that the program allocated at once."""
    program, expected = trilith.compile(step, *inputs, target=TARGET), [each.clone() for each in inputs]
    with Allocations(*inputs) as allocations:
        found = program(*inputs)
    torch.testing.assert_close((found, inputs), (step(*expected), expected), rtol=0, atol=0)
    return allocations.largest


def test_a_write_to_a_cache_copies_none_of_it():
    def step(cache, k, rows):
        cache[:, 2] = k
        cache[1, 3:5] = k
        cache[0, 7, 1:] += 1
        cache[:, rows] = k
        cache[1].index_add_(0, rows, k)
        cache.view(-1, 4)[rows + 9] = -k
        return cache[1, 4] * 2

    assert compare(step, half(2, 50, 4), half(2, 4), torch.tensor([8, 30])) <= 8


def test_a_write_spares_what_is_still_needed():
    def step(x, y, z, rows):
        first, row = x.index_fill(0, rows, 1), y[1].index_fill(0, rows, 2)
        x.zero_()
        y[0] = row
        y.index_copy_(0, rows, y[:2].clone())
        wide = (z[0] + 1).expand(4, 4).index_fill(0, rows, 3)
        kept = z * 2
        return first, row, wide, kept.index_fill(0, rows, 4), kept, z.index_fill(1, rows, 5)

    compare(step, half(4, 4), half(4, 4) + 1, half(4, 4) + 2, torch.tensor([1, 2]))


def test_a_function_updates_the_cache_that_it_closes_over():
    caches = [nsa.PagedCache(1, 32, 1, 16, block_size=16, dtype=torch.half) for _ in range(2)]
    program = trilith.compile(lambda k: (caches[0].append(k * 2, k), k + 1)[1], k := half(1, 2, 1, 16), target=TARGET)
    for _ in range(2):
        program(k)
        caches[1].append(k * 2, k)
    assert caches[0].lengths.tolist() == [4] and torch.equal(*(each.key_pages[0, :4] for each in caches))


def test_a_gradient_through_what_was_overwritten_raises():
    class Remembering(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
            self.register_buffer("last", torch.zeros(4))
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x, out):
            out.copy_(self.norm(self.linear(x)))
            self.last.copy_(out[0])
            self.calls += 1
            return x + 1

    module, out = Remembering(), torch.zeros(3, 4)
    program = trilith.compile(module, out, out, target=TARGET)
    for _ in range(2):
        program(torch.randn(3, 4), out)
    for each in out, module.last:
        with pytest.raises(NotImplementedError, match="it updates a tensor in place"):
            (each * torch.ones(4, requires_grad=True)).sum().backward()
    assert not module.calls.requires_grad and not module.norm.running_mean.requires_grad


def test_equal_calls_give_results_that_can_be_written_apart():
    def twice(x, g):
        return kda.rms_norm_gated(x, g), kda.rms_norm_gated(x, g)

    x, g = half(1, 4, 2, 16), half(1, 4, 2, 16).flip(1)
    first, second = trilith.compile(twice, x, g, target=TARGET)(x, g)
    first.zero_()
    torch.testing.assert_close(second, twice(x, g)[1])
