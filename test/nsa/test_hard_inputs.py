"""Inputs on which other implementations of NSA have gone wrong, and the rules that only a made-up input shows."""

import math

import pytest
import torch

from test.backends import EMULATORS, GPUS, REFERENCE, assert_close, everywhere, on
from test.nsa.cases import GATES, GIVEN, PACKED, TINY, Case, run_and_judge
from trilith import nsa
from trilith.nsa._reference import forward as reference
from trilith.nsa._reference.chunks import chunks


def rows_of(arguments, rows):
    return arguments | {name: arguments[name][:, rows] for name in ("q", *GATES)}


@on(REFERENCE, EMULATORS[1], *GPUS)
def test_worked_example(backend):
    k = torch.tensor([0.0, 0, 1, 1, 2, 2, 0, 0, 1, 1]).view(1, 10, 1, 1)
    v = torch.arange(10.0).view(1, 10, 1, 1)
    # One batch element for each branch, with the other two gates shut.
    gates = torch.eye(3).view(3, 3, 1, 1).expand(3, 3, 10, 1)
    q, k, v = (each.expand(3, 10, 1, 1) for each in (torch.ones_like(k), k, v))
    sizes = {"block_counts": 4, "block_size": 2, "window_size": 3}
    output, indices = backend.run(nsa.parallel_nsa, q, k, v, *gates, **sizes, scale=1, return_block_indices=True)
    rows = [0, 1, 4, 8, 9]
    lists = [[0, -1, -1, -1], [0, -1, -1, -1], [0, 1, 2, -1], [0, 2, 3, 4], [0, 2, 3, 4]]
    assert indices[0, rows, 0].tolist() == lists
    expected = [
        [0, 0.5, 1.962117, 3.885780, 4.731799],
        [0, 0.5, 2.977793, 4.756508, 5.232872],
        [0, 0.5, 3.364175, 7.364175, 8.266956],
    ]
    assert_close(output[:, rows, 0, 0], torch.tensor(expected))


@everywhere
def test_no_row_sees_the_future(backend):
    arguments = Case(keys=32, queries=4).arguments()
    before = backend.run(nsa.parallel_nsa, **arguments)
    arguments["v"][:, -1] += 100
    after = backend.run(nsa.parallel_nsa, **arguments)
    assert torch.equal(after[:, :-1], before[:, :-1])
    assert not torch.equal(after[:, -1], before[:, -1])


@everywhere
def test_a_pooled_block_appears_with_its_last_token(backend):
    arguments = Case(keys=16, queries=3).arguments()
    arguments["g_slc"].zero_()
    arguments["g_swa"].zero_()
    output, _ = run_and_judge(backend, arguments)
    assert not output[:, :-1].any()
    assert output[:, -1].any()


@everywhere
def test_decoding_gives_the_rows_of_a_prefill(backend):
    arguments = Case(keys=34, queries=5).arguments()
    longer = backend.run(nsa.parallel_nsa, **arguments)
    step = rows_of(arguments, slice(2, 3)) | {"k": arguments["k"][:, :32], "v": arguments["v"][:, :32]}
    assert_close(backend.run(nsa.parallel_nsa, **step), longer[:, 2:3])


@everywhere
def test_nan_stays_in_its_own_packed_sequence(backend):
    arguments = PACKED.arguments()
    clean = backend.run(nsa.parallel_nsa, **arguments)
    for name in ("q", "k", "v"):
        arguments[name][:, 17] = math.nan
    output = backend.run(nsa.parallel_nsa, **arguments)
    others = [*range(17), *range(18, 37)]
    assert_close(output[:, others], clean[:, others])


@everywhere
def test_nan_stays_in_its_own_batch_element(backend):
    arguments = Case(batch=2, keys=19, queries=2).arguments()
    clean = backend.run(nsa.parallel_nsa, **arguments)
    for name in ("q", "k", "v"):
        arguments[name][1] = math.nan
    assert_close(backend.run(nsa.parallel_nsa, **arguments)[0], clean[0])


@everywhere
def test_equal_scores_go_to_the_lower_block(backend):
    arguments = Case(keys=128, queries=2).arguments()
    arguments["k"] = arguments["k"][:, :16].repeat(1, 8, 1, 1)
    _, indices = run_and_judge(backend, arguments)
    assert indices[0, :, 0].tolist() == [[0, 1, 6, 7]] * 2


@everywhere
def test_a_block_whose_score_underflows_still_fills_a_slot(backend):
    arguments = Case(keys=100, queries=1).arguments()
    arguments["q"].fill_(8)
    arguments["k"].fill_(-32)
    arguments["k"][:, :16] = 32
    _, indices = run_and_judge(backend, arguments)
    assert indices.flatten().tolist() == [0, 1, 5, 6]


@everywhere
def test_heads_vote_with_probabilities_and_not_logits(backend):
    arguments = Case(keys=100, queries=1).arguments()
    q, k = arguments["q"].zero_(), arguments["k"].zero_()
    q[0, 0, 0, 0], k[0, 16:32, 0, 0] = 100, 10  # One head is sure of block 1, with a huge logit.
    q[0, 0, 1:4, 1], k[0, 48:64, 0, 1] = 5, 5  # Three favour block 3, with small ones.
    _, indices = run_and_judge(backend, arguments)
    assert indices.flatten().tolist() == [0, 3, 5, 6]


@on(REFERENCE, EMULATORS[0], *GPUS)
def test_forced_blocks_rank_own_then_first_then_previous(backend):
    arguments = Case(keys=100, queries=4, counts=True, index_dtype=torch.int64).arguments()
    arguments["block_counts"] = torch.arange(4).view(1, 4, 1)
    _, indices = run_and_judge(backend, arguments)
    assert indices[0, :, 0].tolist() == [[-1, -1, -1, -1], [6, -1, -1, -1], [0, 6, -1, -1], [0, 5, 6, -1]]


@everywhere
def test_padding_may_stand_anywhere_in_a_list(backend):
    arguments = GIVEN.arguments()
    lists = arguments["block_indices"]
    lists[:] = torch.tensor([0, 2, -1, -1])
    expected, _ = run_and_judge(backend, arguments)
    lists[:] = torch.tensor([-1, 75, 2, 0])  # Older examples pad with the length.
    output, _ = run_and_judge(backend, arguments)
    assert_close(output, expected)


@everywhere
def test_a_list_with_no_block_gives_zero(backend):
    arguments = GIVEN.arguments()
    arguments["block_indices"].fill_(-1)
    assert not backend.run(nsa.parallel_nsa, **arguments).any()


@everywhere
@pytest.mark.parametrize("sign", [1, -1])
def test_logits_far_from_zero(backend, sign):
    """A mask of a large finite number, or a running maximum that starts at 0, fails here."""
    arguments = Case(keys=40, queries=3).arguments()
    arguments["q"].zero_()[..., 0] = 256 * sign
    arguments["k"].zero_()[..., 0] = 256
    run_and_judge(backend, arguments)


@everywhere
def test_equals_dense_attention_when_every_block_fits(backend):
    arguments = TINY.arguments()
    arguments["g_cmp"].zero_()
    arguments["g_slc"].fill_(0.25)
    arguments["g_swa"].fill_(0.75)
    q, k, v = (arguments[name].double().transpose(1, 2) for name in ("q", "k", "v"))
    dense = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    assert_close(backend.run(nsa.parallel_nsa, **arguments), dense.transpose(1, 2))


@on(REFERENCE, EMULATORS[2], *GPUS)
def test_the_scale_reaches_the_window(backend):
    q, k, v = (Case(keys=20, queries=1).arguments()[name] for name in "qkv")
    shut = torch.zeros_like(q[..., 0])
    output = backend.run(nsa.parallel_nsa, q, k, v, shut, shut, shut + 1, None, 4, 16, 24, scale=1.0)
    assert_close(output[0, 0], (q[0, 0].double() @ k[0, :, 0].double().T).softmax(-1) @ v[0, :, 0].double())


@on(REFERENCE, EMULATORS[3], *GPUS)
def test_a_count_is_not_rounded_to_a_power_of_two(backend):
    _, indices = run_and_judge(backend, Case(keys=160, queries=1, slots=5).arguments())
    assert (indices >= 0).sum() == 5


@on(REFERENCE, EMULATORS[1], *GPUS)
def test_two_blocks_share_one_softmax_in_a_batch(backend):
    arguments = Case(batch=2, keys=128, queries=2, block_size=64, slots=2, window=0, gates=("g_cmp",)).arguments()
    arguments["g_cmp"].zero_()
    q, k, v = (arguments[name].double() for name in "qkv")
    dense = (q[:, -1] @ k[:, :, 0].mT / 32**0.5).softmax(-1) @ v[:, :, 0]
    assert_close(backend.run(nsa.parallel_nsa, **arguments)[:, -1], dense)


@everywhere
def test_the_scale_is_not_rounded_into_the_queries(backend):
    arguments = Case(keys=100, queries=1).arguments()
    q, k = arguments["q"].zero_(), arguments["k"].zero_()
    neighbours = torch.arange(1536, 1544).half() / 1024
    scaled = (neighbours.double() * 32**-0.5).half()
    lower = int((scaled[1:] == scaled[:-1]).nonzero()[0])  # Scaling in float16 would make a tie of these two.
    q[..., :2] = neighbours[lower : lower + 2]
    k[0, 16:32, 0, 0], k[0, 32:48, 0, 1] = 256, 256
    _, indices = backend.run(nsa.parallel_nsa, **arguments, return_block_indices=True)
    assert indices.flatten().tolist() == [0, 2, 5, 6]


def test_an_overlapping_entry_counts_by_the_tokens_that_it_shares_with_a_block():
    """Entries of 32 every 16 weigh 1, 2, 2, 2, 1 in a block of 64, starting with the entry before the block."""
    q, keys = torch.eye(15)[None, None] * 1e4, torch.eye(15)[None, :, None]  # Head h is sure of entry h.
    chunk = next(chunks(q, 256, None, None, 16))
    importance = [
        reference.block_importance(head, keys, torch.full((1, 1, 1), 1e4), chunk, 64, 1.0, 32, 16)[0, 0, 0]
        for head in q.split(1, 2)
    ]
    assert torch.stack(importance)[:, 2].tolist() == [0] * 7 + [1, 2, 2, 2, 1] + [0] * 3


def test_an_integer_count_reads_that_many_leading_entries():
    arguments = GIVEN.arguments()
    shortened = arguments | {"block_indices": arguments["block_indices"][..., :2]}
    assert torch.equal(nsa.parallel_nsa(**arguments | {"block_counts": 2}), nsa.parallel_nsa(**shortened))


def test_a_count_tensor_needs_no_bound_for_any_count_that_fla_takes():
    arguments = Case(keys=64 * 40, queries=1, block_size=64).arguments()
    arguments["block_counts"] = torch.full((1, 1, 1), 32)
    _, indices = nsa.parallel_nsa(**arguments, return_block_indices=True)
    assert (indices >= 0).sum() == 32
