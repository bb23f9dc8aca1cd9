"""DSpark's draft loop."""

import torch
from backends import over
from draft_cases import Draft, assert_drafted

from trilith.dspark import draft

BF16, FP32 = {"dtype": torch.bfloat16}, {"dtype": torch.float32}

CASES = [
    Draft("tiny", "quick"),
    Draft("sampled", requests=70, vocabulary=200, rank=256, length=2, sampled=True, everything=True),
    Draft("rank-512", rank=512, vocabulary=128, length=2, checkpoint_order=False),
    Draft("rnn", rank=40, head="rnn", everything=True),
    Draft("gated", "single", head="gated", everything=True, **BF16),
    Draft("pruned-and-padded", "single", pruned_from=300, vocab_size=101, index_dtype=torch.int32, everything=True),
    Draft("odd-sizes", "single", rank=13, vocabulary=67, checkpoint_order=False),
    Draft("fp32", "single", rank=80, vocabulary=70, sampled=True, **FP32),
    Draft("no-head", "single", rank=0, length=1),
    Draft("benchmark", "full", 128, 256, 32000, 7),
    Draft("qwen", "full", 64, 256, 151936, 7, sampled=True, **BF16),
    Draft("shard", "full", 300, 512, 16160, 5, vocab_size=16001, everything=True),
    Draft("odd-vocabulary", "full", 1, 256, 50257, 15, pruned_from=151936),
    Draft("rnn-large", "full", 130, 256, 32000, 7, head="rnn", hidden=2560, everything=True),
]


@over(CASES)
def test_draft(backend, case):
    arguments = backend.place(case.arguments())
    assert_drafted(backend.run(draft, **arguments), arguments)
