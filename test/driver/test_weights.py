"""A program follows its module's weights, and drops no gradient in silence."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import trilith
from test.driver.test_mixed_programs import RELU, TARGET, assert_close, half
from trilith import kda, nsa
from trilith.dspark import markov_logits

pytestmark = pytest.mark.slow

LOGITS, IDS = half(3, 40), torch.tensor([0, 5, 7])


class Head(nn.Module):
    """Only trilith's ops."""

    def __init__(self):
        super().__init__()
        self.projection = nn.Linear(16, 40, bias=False)
        self.register_buffer("table", torch.randn(24, 16))

    def forward(self, logits, ids):
        return markov_logits(logits, ids, self.table, self.projection.weight.t())


class Ordinary(Head):
    def forward(self, logits, ids):
        return logits * self.projection(self.table[ids]) * (2 if self.training else 1)


@pytest.mark.parametrize(("kind", "closed_over"), [(Head, False), (Ordinary, True)])
def test_replaced_weights_are_followed(kind, closed_over):
    module = kind().half()
    program = trilith.compile((lambda *inputs: module(*inputs)) if closed_over else module, LOGITS, IDS, target=TARGET)
    for change in (
        lambda: setattr(module.projection.weight, "data", half(40, 16)),
        lambda: setattr(module.projection, "weight", nn.Parameter(-half(40, 16))),
        lambda: setattr(module, "table", half(24, 16)),
        lambda: module.load_state_dict(kind().half().state_dict(), assign=True),
        lambda: setattr(module, "projection", nn.Linear(16, 40).half()),
        module.eval,
    ):
        change()
        assert_close(program(LOGITS, IDS), module(LOGITS, IDS))
    assert torch.equal(copy.deepcopy(program)(LOGITS, IDS), program(LOGITS, IDS))
    module.table = half(23, 16)
    with pytest.raises(ValueError, match=r"found shape \[23, 16\], expected \[24, 16\]"):
        program(LOGITS, IDS)


def test_a_new_dtype_and_weights_that_are_untied():
    module, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(2, 4)
    module[1].weight = module[0].weight
    program = trilith.compile(module, x, target=TARGET)
    module[1].weight = nn.Parameter(torch.randn(4, 4))
    assert torch.equal(program(x), module(x))
    module.half()
    assert torch.equal(program(x.half()), module(x.half()))


def test_a_call_looks_only_at_the_layers_that_it_runs():
    model = nn.Sequential(Head().half(), nn.Sequential(*(nn.Linear(2, 2) for _ in range(50))))
    program = trilith.compile(lambda *inputs: model[0](*inputs), LOGITS, IDS, target=TARGET)
    assert len(program._weights._modules) == 3
    model[0] = Head().half()
    assert_close(program(LOGITS, IDS), model[0](LOGITS, IDS))


def test_what_a_function_of_kernels_computes_from_a_tensor_is_computed_again():
    table, projection, size, x = torch.randn(24, 16), half(40, 16).t(), torch.tensor(2), half(1, 4, 1, 8)

    def step(logits, ids, x):
        return markov_logits(logits, ids, (table * 2).half(), projection), nsa.compress(x, int(size))

    program = trilith.compile(step, LOGITS, IDS, x, target=TARGET)
    table.neg_(), size.add_(2)
    for found, expected in zip(program(LOGITS, IDS, x), step(LOGITS, IDS, x), strict=True):
        assert_close(found, expected)


def test_the_backward_pass_raises_for_a_weight():
    module = Head().half()
    program = trilith.compile(module, LOGITS, IDS, target=TARGET)
    twice = program(program(LOGITS, IDS).mul_(0.5), IDS)
    with pytest.raises(NotImplementedError, match=r"'dspark\.markov_logits' op has no backward op"):
        (twice.sum() + module.projection.weight.sum()).backward()
    module.requires_grad_(False)
    assert not program(LOGITS, IDS).requires_grad


def test_programs_from_ir_give_gradients_and_refuse_tangents(tmp_path):
    x = torch.zeros(1, 4, 1, 8)
    kernels = trilith.compile(lambda x: kda.fused_kda_gate(x, lower_bound=-2.0), x, target=TARGET).ir("composite")
    for text, given, slope in (kernels, x, -0.5), (RELU, torch.ones(4), 1):
        program = trilith.compile(text, target=TARGET)
        program.save(tmp_path / "program")
        for each in program, copy.copy(program), trilith.load(tmp_path / "program", target=TARGET):
            each(leaf := given.clone().requires_grad_()).sum().backward()
            assert (leaf.grad == slope).all()
            with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="a tensor with a tangent"):
                each(forward_ad.make_dual(given, given))
