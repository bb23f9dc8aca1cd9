"""What an NSA training step allocates, worked out from its plans, grows no faster than the length."""

import math

import pytest
import torch

from test.lowering.headline import NSA_SIZES
from trilith._driver.builder import compile_call
from trilith._torch.recording import CallRecorder
from trilith.nsa import parallel_nsa

MULTIPROCESSORS = 132


def bytes_a_token(tokens):
    def empty(*shape):
        return torch.empty(1, tokens, *shape, dtype=torch.bfloat16, device="meta", requires_grad=True)

    with CallRecorder() as recorder:
        output = parallel_nsa(empty(64, 128), empty(4, 128), empty(4, 128), *(empty(64) for _ in range(3)), **NSA_SIZES)
        output.backward(torch.empty_like(output))
    total = 0
    for operator, fields in recorder.calls:
        plan = compile_call(operator, fields, "sm_90a")._plan
        sizes = plan.evaluate([tensor.shape for _, tensor, _ in operator.operands(fields)], MULTIPROCESSORS)
        for dtype, shape in plan.allocations:
            total += math.prod(sizes[slot] for slot in shape) * getattr(torch, dtype).itemsize
    return total / tokens


@pytest.mark.slow
def test_memory_is_linear_in_length():
    """Below 64k, the partial sums of NSA's compressed keys are still growing to their ceiling of about 140 MB."""
    assert 0 < bytes_a_token(640 * 1024) <= bytes_a_token(64 * 1024)
