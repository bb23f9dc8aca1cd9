"""KDA's reference: what it costs, counted in the bytes that PyTorch's ops write, and its range."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from test.kda.cases import Case
from test.torch.public_calls import tensors, trainable
from trilith.kda import chunk_kda, fused_recurrent_kda


class ByteCounter(TorchDispatchMode):
    """All that is allocated, which bounds the memory in use at any time. Views are free."""

    total = 0

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        results = op(*arguments, **keywords or {})
        self.total += 0 if op.is_view else sum(each.nbytes for each in tensors(results))
        return results


def bytes_of_a_training_step(lengths, packed):
    case = Case("", lengths, packed, key_width=4, value_width=4, dtype=torch.float32, gate="softplus", fused=True)
    inputs = trainable(case.inputs())
    with ByteCounter() as counter:
        sum(each.sum() for each in chunk_kda(**inputs)).backward()
    assert inputs["k"].grad.any() and inputs["initial_state"].grad.any()
    return counter.total


@pytest.mark.parametrize(
    ("short", "long", "packed"), [((16,), (160,), False), ((1,) * 16, (1,) * 160, True)], ids=["tokens", "sequences"]
)
def test_training_costs_as_much_for_each_token_at_any_length(short, long, packed):
    assert bytes_of_a_training_step(long, packed) <= 10 * bytes_of_a_training_step(short, packed)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("op", [chunk_kda, fused_recurrent_kda])
def test_huge_queries_and_keys_are_normalized(op, dtype):
    """Their squares overflow in float32."""
    q, k, v, g = torch.randn(4, 1, 5, 1, 16).to(dtype)
    rest = v, -g.abs(), torch.rand(1, 5, 1)
    found, expected = (op(q * size, k * size, *rest, use_qk_l2norm_in_kernel=True)[0] for size in (2.0**100, 2.0**10))
    torch.testing.assert_close(found, expected)
