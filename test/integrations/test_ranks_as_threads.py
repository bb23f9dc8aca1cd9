"""The kernels that only sharded calls use, with a thread for each rank, so that one GPU can run them."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from test.backends import GPUS, REFERENCE, in_float64, parameter
from test.dspark.draft_cases import Draft, assert_drafted
from test.kda.cases import Case, assert_matches, expected_results
from test.kda.test_backward import TOLERANCES, gradients
from trilith._integrations.distributed import line
from trilith._torch.accuracy import relative_error
from trilith.dspark import DraftResult, draft
from trilith.dspark import _sharding as shared_draft
from trilith.dspark._operators import DRAFT
from trilith.kda import _sharding as shared_kda
from trilith.kda._operators import CHUNK

RANKS = 3


@pytest.fixture
def on_each_rank(monkeypatch):
    """Calls a function of a `Line` in a thread for each rank. A rank's group is its number."""
    barrier, offered = threading.Barrier(RANKS, timeout=600), [None] * RANKS

    def meet(rank, offer):
        offered[rank] = offer
        barrier.wait()
        everyone = list(offered)
        barrier.wait()
        return everyone

    def all_to_all_single(arrived, rows, received, sent, rank):
        torch.cat([parts[rank] for parts in meet(rank, rows.split(sent))], out=arrived)

    def all_reduce(values, how, rank):
        stacked = torch.stack(meet(rank, values.clone()))
        values.copy_(stacked.amax(0) if how == line.ReduceOp.MAX else stacked.sum(0))

    monkeypatch.setattr(line, "all_to_all_single", all_to_all_single)
    monkeypatch.setattr(line, "all_reduce", all_reduce)

    def run(backend, length, function):
        def one(rank):
            try:
                with backend.selected():
                    return function(line.Line(rank, rank, RANKS, length))
            except threading.BrokenBarrierError:
                return None  # Another rank has the cause.
            except BaseException:
                barrier.abort()
                raise

        with ThreadPoolExecutor(RANKS) as pool:
            return list(pool.map(one, range(RANKS)))

    return run


def part_of(tensor, axis, ranks):
    return tensor.narrow(axis, ranks.part().start, len(ranks.part()))


@pytest.mark.parametrize(("backend", "lengths"), [parameter(REFERENCE, (2, 11)), parameter(GPUS[0], (70, 430))])
def test_kda_over_tokens(on_each_rank, backend, lengths):
    """The gates are slow enough for the first rank's state to reach the last."""
    case = Case("long", lengths, True, 2, 2, 128, 128, torch.bfloat16, gate=0.005)
    inputs, d_output, by_token = case.inputs(), case.inputs(seed=1)["v"], ("q", "k", "v", "g", "beta")
    options = {"normalize": False, "gate_form": "given", "beta_form": "given", "safe_gate": False, "split": False}
    fields = backend.place({name: (inputs | options).get(name) for name in CHUNK.parameters})

    def train(ranks):
        leaves = {name: part_of(fields[name], 1, ranks).requires_grad_() for name in by_token}
        output, state = shared_kda.attend(CHUNK, fields | leaves, ranks)
        upstream = part_of(backend.place(d_output), 1, ranks)
        return state, output, *torch.autograd.grad(output, list(leaves.values()), upstream)

    states, *parts = zip(*on_each_rank(backend, sum(lengths), train), strict=True)
    output, *found = (torch.cat(each, 1).cpu() for each in parts)
    assert_matches((output, states[-1]), expected_results(inputs), case.dtype)
    expected = gradients(in_float64(inputs), [d_output.double(), None])
    for name, gradient in zip(by_token, found, strict=True):
        assert relative_error(gradient, expected[name]) <= 2 * TOLERANCES[name], name


_TUNED = {"requests": 70, "rank": 256, "vocabulary": 3 * 10688, "length": 7}


@pytest.mark.parametrize(
    ("backend", "case"),
    [
        parameter(REFERENCE, Draft(sampled=True)),
        parameter(GPUS[0], Draft("tuned", sampled=True, vocab_size=32000, dtype=torch.bfloat16, **_TUNED)),
        parameter(GPUS[2], Draft("rnn", sampled=True, head="rnn", everything=True, **_TUNED)),
    ],
)
def test_draft_over_a_vocabulary(on_each_rank, backend, case):
    arguments = backend.place(case.arguments())

    def loop(ranks):
        shards = {name: part_of(arguments[name], -1, ranks) for name in ("base_logits", "projection_t")}
        return shared_draft.draft(DRAFT, {name: (arguments | shards).get(name) for name in DRAFT.parameters}, ranks)

    tokens, *others = zip(*on_each_rank(backend, case.vocabulary, loop), strict=True)
    expected = backend.run(draft, **arguments).tokens
    assert all(torch.equal(each, expected) for each in tokens)
    if case.everything:
        assert_drafted(DraftResult(tokens[0], torch.cat(others[0], 2), others[1][0]), arguments)
