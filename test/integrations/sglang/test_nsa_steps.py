"""The steps of NSA's backend on a pool laid out as SGLang's, which need no SGLang and so can run on any GPU."""

from functools import partial

import pytest
import torch

from test.integrations.sglang.graphs import DEVICES, captured
from trilith._integrations.sglang.nsa.steps import Decode, Extend, Pages, Sparsity
from trilith._torch.accuracy import TOLERANCES, relative_error
from trilith.nsa import parallel_nsa

# Every block fits in a list, so rounding cannot change the choice.
SPARSITY = Sparsity(block_size=64, block_counts=4, window_size=48, scale=0.125)
PAGE = 64
ROWS = [[0, 0, 0, 0], [5, 2, 7, 1], [5, 2, 3, 6]]  # Requests 1 and 2 share two pages.


class Engine:
    def __init__(self, device):
        torch.manual_seed(0)
        self.device = device
        shapes = [(16, 64), (1, 64), (1, 64), (16, 3)]
        self.inputs = [torch.randn(3, 4 * PAGE, *shape).half().to(device) for shape in shapes]
        for each in self.inputs:
            each[2, : 2 * PAGE] = each[1, : 2 * PAGE]
        self.slots = (self.tensor(ROWS)[..., None] * PAGE + self.tensor(range(PAGE))).flatten(1).int()
        pool = torch.full((2, 8 * PAGE, 1, 64), torch.nan, dtype=torch.float16, device=device)
        self.pages = Pages.over(*pool, PAGE, SPARSITY.block_size)
        q, k, v, gates = (each.double().cpu() for each in self.inputs)
        self.expected = parallel_nsa(q, k, v, *gates.unbind(3), **SPARSITY._asdict())

    def tensor(self, values):
        return torch.tensor(values, device=self.device)

    def check(self, output, requests, positions):
        assert relative_error(output.cpu(), self.expected[requests, positions]) <= TOLERANCES[torch.float16]

    def extend(self, *spans):
        """Each span is a request, and the start and stop of its new tokens."""
        requests, cached, lengths = zip(*spans, strict=True)
        new = [stop - start for _, start, stop in spans]
        step = Extend.plan(self.slots, *map(self.tensor, (requests, lengths, new)), cached, new, PAGE)
        owners = [request for request, start, stop in spans for _ in range(start, stop)]
        positions = [position for _, start, stop in spans for position in range(start, stop)]
        output = step.attend(*(each[owners, positions] for each in self.inputs), self.pages, SPARSITY)
        self.check(output, owners, positions)
        return step

    def decode(self, requests, lengths, new_slots):
        step = Decode.plan(self.slots, requests, lengths, new_slots, PAGE)
        return step.attend(*(each[requests, lengths - 1] for each in self.inputs), self.pages, SPARSITY)


@pytest.mark.parametrize("device", DEVICES)
def test_each_kind_of_step_gives_the_rows_of_one_pass(device):
    engine = Engine(device)
    requests, lengths, new_slots = (engine.tensor([fill] * 3) for fill in (0, 1, 0))
    decode = captured(partial(engine.decode, requests, lengths, new_slots), device)

    assert engine.extend((1, 0, 150)).key_slots is None
    assert engine.extend((2, 128, 170), (1, 150, 189)).key_slots is not None
    assert engine.extend((1, 189, 190), (2, 170, 171)).key_boundaries is None
    for turn in range(4):  # Request 1 completes a block. The third row is padding that names a live request.
        positions = [190 + turn, 171 + turn]
        requests.copy_(engine.tensor([1, 2, 1]))
        lengths[:2] = engine.tensor(positions) + 1
        new_slots[:2] = engine.slots[[1, 2], positions]
        output = decode()
        engine.check(output[:2], [1, 2], positions)
        assert not output[2].any()
