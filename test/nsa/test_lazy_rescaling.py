"""A softmax that rescales only when a row's maximum has grown by much, as gfx950's does."""

import math

import pytest
import torch

from test.backends import EMULATORS, GPUS, on
from test.nsa.cases import Case, run_and_judge
from trilith._runtime.overrides import overriding

LAZY = {site: {"rescales_lazily": True} for site in ("nsa.for_sweep", "nsa.for_selection")}
KEYS = 320
STEP = torch.arange(KEYS) // 32

# The logits in base 2, by key. The headroom is 8, and float16 ends at 2^16.
LOGITS = {
    "creeping": STEP * 3.0,
    "just within": STEP.clamp(max=1) * 7.99,
    "just past": STEP * 8.01,
    "leaping": STEP * 40.0 - 200,
    "falling": STEP * -30.0,
    "one late key": (torch.arange(KEYS) == KEYS - 70) * 20.0,
}


@pytest.fixture
def lazily(backend):
    """It is the default on gfx950 alone."""
    with overriding({} if backend.target == "gfx950" else LAZY):
        yield


def arguments_with(logits):
    """The heads' logits are multiples of these from -1 to 1, so the rows of a warp rescale at different steps."""
    arguments = Case(keys=KEYS, queries=2, block_size=32, slots=10, window=KEYS).arguments()
    arguments["q"].mul_(0.25)[..., 0] = torch.linspace(-1, 1, 16)
    arguments["k"][0, :, 0, 0] = logits * math.log(2) * 32**0.5
    return arguments


@on(EMULATORS[3], *GPUS)
def test_any_course_of_the_maximum(backend, lazily):
    for logits in LOGITS.values():
        run_and_judge(backend, arguments_with(logits))


@on(EMULATORS[3], *GPUS)
def test_a_row_keeps_its_bits_when_its_neighbours_rescale(backend, lazily):
    arguments = arguments_with(LOGITS["creeping"])
    before, _ = run_and_judge(backend, arguments)
    arguments["q"][:, :, :12] *= -8
    after, _ = run_and_judge(backend, arguments)
    assert torch.equal(after[:, :, 12:], before[:, :, 12:])
