"""Under torch.compile, an op updates the view that it was given, wherever that and its base start."""

import pytest
import torch

from trilith import kda

VIEWS = {
    "layer": lambda layers: layers[1],
    "slots": lambda pool: pool[1:],
    "transposed": lambda pool: pool.mT,
}


@pytest.mark.parametrize(
    ("view", "given", "backend"),
    [
        ("slots", 1, "aot_eager"),
        pytest.param("layer", ..., "inductor", marks=pytest.mark.slow),
        pytest.param("transposed", 1, "inductor", marks=pytest.mark.slow),
    ],
)
def test_a_compiled_call_updates_a_view_where_it_lies(view, given, backend):
    def step(x, weight, slots, states):
        return kda.causal_conv1d_update(x, VIEWS[view](states), weight=weight, conv_state_indices=slots)[0]

    torch.manual_seed(0)
    torch.compiler.reset()
    inputs, memory = (torch.randn(2, 3), torch.randn(3, 4), torch.tensor([3, 0])), torch.randn(4, 5, 3, 3)
    expected = memory.clone()
    compiled = torch.compile(step, backend=backend, fullgraph=True, dynamic=True)
    with torch.compiler.config.patch(force_disable_caches=True):
        found = compiled(*inputs, memory[given])
    assert torch.equal(found, step(*inputs, expected[given]))
    assert torch.equal(memory, expected)


@pytest.mark.slow
def test_inductor_takes_a_call_that_has_one_result_and_updates_nothing():
    torch.compiler.reset()
    with torch.compiler.config.patch(force_disable_caches=True):
        found = torch.compile(kda.tree_parents, fullgraph=True)(
            torch.tensor([[1, -1, -1]]), torch.tensor([[-1, 2, -1]])
        )
    assert found.tolist() == [[-1, 0, 0]]
