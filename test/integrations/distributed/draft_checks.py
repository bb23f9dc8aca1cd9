"""DSpark's draft over a sharded vocabulary. Every rank runs each check, and judges the tokens that it holds itself."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch.distributed import get_rank
from torch.distributed.tensor import Shard

import trilith
from test.dspark.draft_cases import Draft, assert_drafted
from test.integrations.distributed.sharding import BATCH, WHOLE, sharded, whole
from trilith.dspark import draft

SMALL = Draft(requests=16, rank=8, vocabulary=37, length=4, hidden=6, dtype=torch.float32)
SAMPLED = replace(SMALL, sampled=True)


def by_vocabulary(arguments, *others):
    return sharded(sharded(arguments, ["base_logits"], *others, Shard(2)), ["projection_t"], *others, Shard(1))


def assert_same_tokens(arguments, *others, target=None):
    given = by_vocabulary(arguments, *others)
    with trilith.emulate(target) if target else nullcontext():
        found, expected = draft(**given), draft(**arguments)
    assert found.tokens.to_local().dtype == expected.tokens.dtype
    assert torch.equal(found.tokens.to_local(), expected.tokens)
    return found._make(whole(list(found)))


def check_draft():
    pruned = replace(SAMPLED, pruned_from=90, index_dtype=torch.int32, checkpoint_order=False)
    padded = replace(SAMPLED, vocab_size=17, everything=True)  # The last rank holds nothing but padding.
    heads = [replace(SAMPLED, head=head, everything=True, dtype=torch.bfloat16) for head in ("gated", "rnn")]
    for case in (SMALL, SAMPLED, pruned, padded, *heads, replace(SAMPLED, rank=0), replace(SAMPLED, requests=0)):
        assert_drafted(assert_same_tokens(case.arguments()), case.arguments())
    assert_same_tokens(SAMPLED.arguments(), WHOLE)
    assert_same_tokens(SMALL.arguments() | {"temperature": 0.9, "seed": 7})
    served = SAMPLED.arguments() | {"seed": torch.arange(16) * 3, "positions": torch.arange(16) % 5}
    assert_same_tokens(served | {"base_logits": served["base_logits"].half()})


def check_draft_ties_go_to_the_lowest_column():
    arguments = replace(SMALL, requests=5, rank=0).arguments()
    logits = arguments["base_logits"].fill_(-1)
    logits[1, :, [12, 25, 36]] = 3
    logits[2, :, 3], logits[2, :, 30] = -0.0, 0.0
    logits[3], logits[4, :, :20] = -torch.inf, torch.nan
    assert assert_same_tokens(arguments).tokens[:, 0].tolist() == [0, 12, 3, 0, 20]


def check_draft_ranks_agree_without_a_seed():
    torch.manual_seed(get_rank())
    tokens = draft(**by_vocabulary(SMALL.arguments()), temperature=5.0).tokens.to_local()
    everyone = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(everyone, tokens.tolist())
    assert all(each == tokens.tolist() for each in everyone)
    assert not torch.equal(tokens, draft(**SMALL.arguments()).tokens)


def check_draft_refusals():
    with pytest.raises(ValueError, match=r"base_logits: found the placement Shard\(dim=0\), .* for its vocabulary$"):
        draft(**sharded(SMALL.arguments(), ["base_logits"], BATCH))
    for name, value in {"top_k": 5, "top_p": 0.9, "min_p": torch.zeros(16)}.items():
        with pytest.raises(ValueError, match=f"{name}: found one for a sharded vocabulary"):
            draft(**by_vocabulary(SAMPLED.arguments()), **{name: value})


def check_draft_refuses_a_backward_pass():
    given = by_vocabulary(replace(SMALL, everything=True).arguments())
    given["projection_t"].requires_grad_()
    with pytest.raises(NotImplementedError, match="dspark_draft has no backward kernels"):
        draft(**given).logits.to_local().sum().backward()


def check_draft_kernels():
    arguments = Draft(sampled=True, vocabulary=144, vocab_size=136, head="rnn", everything=True).arguments()
    arguments |= {
        "seed": torch.arange(5),
        "positions": torch.arange(5),
        "base_logits": arguments["base_logits"].float(),
    }
    assert_drafted(assert_same_tokens(arguments, target="sm_80"), arguments)
