"""An override reaches the kernel through the IR, and never through a cache that was filled without it."""

import torch

import trilith
from trilith._runtime.overrides import overriding
from trilith._torch.accuracy import TOLERANCES, relative_error
from trilith.dspark import markov_logits

EIGHT_WARPS = {"dspark.for_markov": {"0.workgroup.warps": 8}}


def inputs():
    base, embedding, projection = torch.randn(3, 64, 64, generator=torch.Generator().manual_seed(0)).half()
    return base[:4], torch.arange(4), embedding, projection


def threads(program):
    [launch] = program.launches(*inputs())
    return launch.block[0]


def test_the_composite_ir_carries_the_override():
    before = trilith.compile(markov_logits, *inputs(), target="sm_80")
    with overriding(EIGHT_WARPS):
        during = trilith.compile(markov_logits, *inputs(), target="sm_80")
    after = trilith.compile(markov_logits, *inputs(), target="sm_80")
    again = trilith.compile(during.ir("composite"), target="sm_80")
    assert [threads(each) for each in (before, during, after, again)] == [128, 256, 128, 256]


def test_a_repeated_call_sees_the_override():
    def instructions():
        with trilith.emulate("sm_80") as run:
            found = markov_logits(*inputs())
        assert relative_error(found, markov_logits(*inputs())) < TOLERANCES[torch.float16]
        return run.instructions

    before = instructions()
    with overriding(EIGHT_WARPS):
        assert instructions() != before
    assert instructions() == before
