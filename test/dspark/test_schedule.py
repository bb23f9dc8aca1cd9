"""DSpark's confidence head and schedulers, against worked examples and exact arithmetic."""

import math
from fractions import Fraction

import pytest
import torch

import trilith
from test.backends import EMULATORS, GPUS, REFERENCE, assert_close, everywhere, on
from trilith.dspark import allocate, confidence, schedule

INF, NAN, LN = math.inf, math.nan, math.log
# Each configuration of the scheduler takes seconds to compile, so only one test runs it for every target.
EMULATOR = {each.target: each for each in EMULATORS}

# Logits, temperatures and curve; then lengths, tokens and throughput.
EXAMPLES = {
    "ordinary": ([[LN(9), 2 * LN(4), 0], [LN(1.5), 0, 0]], [1, 2, 0.5],
                 [0, 0, 100, 90, 80, 72, 64, 56, 50], [2, 1], 4.22, 303.84),
    "first-drop-is-not-the-maximum": ([[LN(4), LN(9)]], None, [0, 100, 50, 45], [0], 1, 100),
    "tie-at-the-cut": ([[INF, 0], [0, 0]], None, [0, 0, 100, 100, 100, 50, 50], [2, 0], 3.5, 350),
    "saturated-tie": ([[20, 0], [0, 0]], None, [0, 0, 100, 100, 100, 50, 50], [2, 0], 3.5, 350),
    "equality-stops": ([[0, 0]], None, [0, 3, 2, 9], [0], 1, 3),
    "zero-survival": ([[0, -INF]], None, [0, 10, 10, 11], [1], 1.5, 15),
    "nan": ([[3, 3], [3, NAN]], None, [1] * 7, [2, 1], 4.812546, 4.812546),
    "flat-curve-verifies-everything": ([[-30, -30], [5, -40]], None, [7] * 7, [2, 2], 2.993307, 20.95315),
}  # fmt: skip


@on(REFERENCE, EMULATOR["sm_75"], GPUS[0])
@pytest.mark.parametrize("name", EXAMPLES)
def test_worked_example(backend, name):
    logits, temperatures, curve, lengths, tokens, throughput = EXAMPLES[name]
    found = backend.run(schedule, torch.tensor(logits, dtype=torch.float32), curve, temperatures)
    assert (found.lengths.tolist(), found.selected_count.tolist()) == (lengths, [sum(lengths)])
    assert [found.expected_tokens.item(), found.expected_throughput.item()] == pytest.approx([tokens, throughput])
    assert [each.dtype for each in found] == [torch.int32, torch.float32, torch.int32, torch.float32, torch.float32]


def ranked(survival, caps=None):
    """The candidates in the order of admission, as (survival, request)."""
    rows = [row[: len(row) if caps is None else max(caps[i], 0)] for i, row in enumerate(survival.tolist())]
    return [
        (-value, i)
        for value, i, _ in sorted(
            (-Fraction(a), i, k) for i, row in enumerate(rows) for k, a in enumerate(row) if a > 0
        )
    ]


def assert_admitted(found, candidates):
    requests = len(found.lengths)
    lengths = torch.bincount(
        torch.tensor([request for _, request in candidates], dtype=torch.int64), minlength=requests
    )
    assert (found.lengths.tolist(), found.selected_count.item()) == (lengths.tolist(), len(candidates))
    assert found.expected_tokens.item() == pytest.approx(float(requests + sum(value for value, _ in candidates)), 1e-5)


def assert_scheduled(found, curve):
    """By exact arithmetic on the op's own survivals. The stop may go either way only where throughputs nearly agree."""
    candidates, tokens, count = ranked(found.survival), Fraction(len(found.lengths)), found.selected_count.item()
    steps = [Fraction(each) for each in curve[len(found.lengths) :].tolist()]
    assert_admitted(found, candidates[:count])
    for number, (value, _) in enumerate(candidates[: count + 1]):
        gain, rounding = (
            (tokens + value) * steps[number + 1] - tokens * steps[number],
            value * steps[number + 1] / 10**5,
        )
        assert gain > -rounding if number < count else gain <= rounding
        tokens += value * (number < count)
    assert found.expected_throughput.item() == pytest.approx(float(tokens * steps[count]), 1e-5)


def assert_survivals(found, logits, temperatures=1.0):
    expected = (logits.double() / temperatures).sigmoid().nan_to_num(0.0).cumprod(1)
    torch.testing.assert_close(found.cpu().double(), expected, rtol=1e-4, atol=1e-30)
    assert (found[:, 1:] <= found[:, :-1]).all()


def smooth_curve(requests, length):
    return 1000 / (2 * requests + torch.arange(requests * (length + 1) + 1.0))


def hard_logits(generator, requests, length):
    """Few values, and so many ties; among them chances of exactly 1 and 0, and NaN."""
    values = torch.tensor([0.0, 0.0, 1.0, 1.0, 2.5, 2.5, 20.0, 20.0, INF, -1.0, -100.0, NAN])
    return values[torch.randint(len(values), (requests, length), generator=generator)]


@everywhere
@pytest.mark.parametrize("requests", [1, 17, 128, 146, 147, 160])
def test_matches_exact_arithmetic(backend, requests):
    generator = torch.Generator().manual_seed(requests)
    logits, curve = (torch.randn(requests, 7, generator=generator) * 2 + 1).half(), smooth_curve(requests, 7)
    temperatures = torch.linspace(0.5, 2, 7)
    found = backend.run(schedule, logits, curve, temperatures)
    assert_survivals(found.survival, logits, temperatures)
    assert_scheduled(found, curve)
    assert 0 < found.selected_count < logits.numel()


@on(REFERENCE, EMULATOR["sm_75"], GPUS[0])
@pytest.mark.parametrize("seed", range(12))
def test_jagged_curves_with_ties_zeros_and_nan(backend, seed):
    generator, requests = torch.Generator().manual_seed(seed), (3, 40, 512, 513, 1100, 9)[seed % 6]
    logits = (
        hard_logits(generator, requests, 2) if seed < 10 else torch.randn(requests, 2, generator=generator) * 12 + 12
    )
    stairs = (torch.rand(requests * 3 + 1, generator=generator) < 2 / requests) * torch.randn(
        requests * 3 + 1, generator=generator
    )
    curve = 100 * (0.05 * stairs - 0.1 / requests).cumsum(0).exp()
    found = backend.run(schedule, logits, curve)
    assert_survivals(found.survival, logits)
    assert_scheduled(found, curve)


@on(REFERENCE, EMULATOR["sm_75"], GPUS[0])
def test_a_stop_among_ties_that_span_many_tiles(backend):
    logits, curve = hard_logits(torch.Generator().manual_seed(0), 5000, 2), torch.ones(15001)
    curve[5000 + 4200 :] = 0.5
    found = backend.run(schedule, logits, curve)
    assert_scheduled(found, curve)
    assert found.selected_count == 4199


@on(REFERENCE, GPUS[0])
@pytest.mark.parametrize("shape", [(4096, 16), (32, 32), (5000, 1)], ids=str)
def test_large_batches(backend, shape):
    logits, curve = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 2 + 2, smooth_curve(*shape)
    found = backend.run(schedule, logits, curve)
    assert_survivals(found.survival, logits)
    assert_scheduled(found, curve)


@on(REFERENCE, EMULATOR["sm_75"], GPUS[0])
def test_no_requests(backend):
    found = backend.run(schedule, torch.empty(0, 2), torch.ones(1))
    assert [each.tolist() for each in found] == [[], [], [0], [0], [0]]


# Cuts before, within and after the sorted tiles, and between two of them. The last has enough to merge in two passes.
MANY_TILES = [(700, 0), (700, 333), (700, 2**40), (2800, 1024)]


@on(REFERENCE, EMULATOR["gfx950"], GPUS[0])
@pytest.mark.parametrize(("requests", "budget"), [(30, 0), (30, 17), (30, 2**40), (30, -3), *MANY_TILES])
def test_allocate(backend, requests, budget):
    generator = torch.Generator().manual_seed(0)
    logits, caps = hard_logits(generator, requests, 3), torch.randint(-1, 5, (requests,), generator=generator)
    found = backend.run(allocate, logits, torch.tensor(budget), 2.0, caps=caps)
    assert_survivals(found.survival, logits, 2.0)
    assert_admitted(found, ranked(found.survival, caps.tolist())[: max(budget, 0)])


@on(REFERENCE, GPUS[0])
def test_ranks_that_share_a_budget_verify_equally_many(backend):
    curve = torch.tensor([0.0, 0, 100, 100, 100, 50, 50])
    ours, theirs = (torch.tensor([[INF, 0], [nudge, 0]]) for nudge in (1e-3, -1e-3))
    first, again = backend.run(schedule, ours, curve), backend.run(schedule, ours, curve)
    assert all(map(torch.equal, first, again))
    assert first.lengths.tolist() == [1, 1]
    assert backend.run(allocate, theirs, first.selected_count).lengths.tolist() == [2, 0]


@pytest.mark.slow
def test_one_launch_up_to_1024_candidates():
    curve = torch.empty(10**5, device="meta")
    program = trilith.compile(schedule, torch.empty(9, 2, device="meta"), curve, target="sm_75")
    counts = [len(program.launches(torch.empty(requests, 2, device="meta"), curve)) for requests in (512, 513, 4097)]
    assert counts == [1, 4, 5]
    with pytest.raises(ValueError, match=r"'step_curve' .* at least requests \* 3 \+ 1"):
        program(torch.zeros(4, 2), torch.ones(12))


def head_arguments(requests=5, length=3, hidden=300, rank=24):
    generator = torch.Generator().manual_seed(0)
    return {
        "hidden_states": torch.randn(requests, length, hidden, generator=generator).half(),
        "weight": torch.randn(1, hidden + rank, generator=generator) * hidden**-0.5,
        "bias": torch.tensor([1.5]),
        "anchor_ids": torch.randint(50, (requests,), generator=generator),
        "tokens": torch.randint(50, (requests, length), generator=generator, dtype=torch.int32),
        "token_embedding": torch.randn(50, rank, generator=generator).half(),
    }


def expected_logits(hidden_states, weight, bias, anchor_ids, tokens, token_embedding):
    rows = token_embedding[torch.cat([anchor_ids[:, None], tokens[:, :-1]], 1)]
    return torch.cat([hidden_states, rows], 2).double() @ weight[0].double() + bias


@everywhere
def test_confidence(backend):
    arguments = head_arguments(length=9, hidden=1101)
    assert_close(backend.run(confidence, **arguments), expected_logits(**arguments))


@on(REFERENCE, EMULATOR["sm_80"], GPUS[0])
def test_confidence_without_tokens_or_bias(backend):
    states, weight, *_ = head_arguments(rank=0).values()
    assert_close(backend.run(confidence, states, weight), states.double() @ weight[0].double())


@on(EMULATOR["sm_80"], GPUS[0])
def test_the_confidence_head_fuses_into_the_scheduler(backend):
    def decide(states, weight, bias, anchor_ids, tokens, token_embedding, curve, temperatures):
        logits = confidence(states, weight, bias, anchor_ids=anchor_ids, tokens=tokens, token_embedding=token_embedding)
        return schedule(logits, curve, temperatures)

    arguments, curve, temperatures = head_arguments(), smooth_curve(5, 3), torch.tensor([1.0, 2.0, 0.5])
    inputs = backend.place([*arguments.values(), curve, temperatures])
    program = trilith.compile(decide, *inputs, target=backend.target)
    found = trilith.dspark.ScheduleResult(*backend.run(program, *inputs))
    assert_survivals(found.survival, expected_logits(**arguments), temperatures)
    assert_scheduled(found, curve)
    sorting = program.ir("tile").partition('sym_name = "confidence"')[2]
    assert "tile.pick" in sorting
    assert "math.exp2" not in sorting
