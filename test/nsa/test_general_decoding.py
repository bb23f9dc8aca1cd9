"""Decoding the paper's variant over pages gives the rows of `general_nsa`, however the tokens arrive."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

import trilith
from test.backends import EMULATORS, GPUS, REFERENCE, assert_close, bits, in_float64, on, over
from test.nsa.general_paged_cases import NEW, GeneralCase, GeneralProblem
from trilith import nsa

_MODEL = {"heads": (64, 4), "widths": (192, 128), "block_size": 64, "entries": (32, 16), "slots": 16, "window": 512}
STEP = GeneralCase("drafts", (150, 96, 7, 2, 0), new=5)
HISTORY = GeneralCase("history", (30,), 30, heads=(2, 1), block_size=4, entries=(4, 2), window=9, dtype=torch.float32)

CASES = [
    GeneralCase("paper", (1312,), **_MODEL | {"heads": (16, 1)}, dtype=torch.bfloat16),
    STEP,
    GeneralCase("packed", (100, 40, 9, 64), new=(9, 0, 9, 1), page_blocks=2, entries=(16, 4), index_dtype=torch.int64),
    GeneralCase("apart", (90,), heads=(3, 3), widths=(20, 7), block_size=12, entries=(4, 4), scale=-0.3),
    GeneralCase("model-step", (65536,), **_MODEL, dtype=torch.bfloat16, tier="full"),
    GeneralCase("model-batch", tuple(range(1, 20000, 613)), new=2, **_MODEL, tier="full"),
    GeneralCase("model-chunk", (9000,), new=700, **_MODEL, tier="full"),
]


@over(CASES)
def test_a_step_matches_the_prefill(backend, case):
    problem = GeneralProblem(case, backend.device)
    with backend.selected():
        problem.append()
        results = problem.attend()
    problem.check_caches()
    problem.check_attention(*results)


@on(REFERENCE, EMULATORS[2], *GPUS)
def test_an_entry_counts_for_both_of_its_blocks(backend):
    """The ranking takes 1,024 blocks at a time, so one of the two entries also spans two of its rounds."""
    problem = GeneralProblem(GeneralCase("across", (2200,), heads=(2, 1), block_size=2, entries=(2, 1), slots=7))
    entries = problem.histories["k_cmp"][0].zero_()
    entries[:, [2 * 300 - 1, 2 * 1024 - 1]] = problem.histories["q"][0][0, -1].sum(0)
    problem.caches = problem.filled(problem.case.lengths)
    _, lists = backend.run(nsa.paged_general_nsa, **problem.attention_arguments(), return_block_indices=True)
    assert lists.flatten().tolist() == [0, 299, 300, 1023, 1024, 1098, 1099]


def history(backend, max_length):
    """A sequence, its prefill and an empty cache. In float32, where no rounding is coarse enough to change a list."""
    x = {name: each[0] for name, each in GeneralProblem(HISTORY).histories.items()}
    cache = nsa.GeneralPagedCache(1, max_length, 1, 16, block_size=4, **HISTORY.entry_shape, device=backend.device)
    return backend.place(x), nsa.general_nsa(**in_float64(x), **HISTORY.options), cache


@on(REFERENCE, GPUS[0])
def test_one_graph_serves_steps_with_and_without_an_entry(backend):
    """The reference runs the same step, without the graph."""
    x, expected, cache = history(backend, max_length=30)
    fixed, outputs = {name: each[:, :1].clone() for name, each in x.items()}, []

    def step():
        cache.append(*(fixed[name] for name in NEW))
        rows = (fixed[name] for name in ("q", "g_cmp", "g_slc", "g_swa"))
        outputs.append(cache.attend(*rows, block_counts=HISTORY.slots, window_size=HISTORY.window))

    if backend.kind == "gpu":
        with backend.selected():
            step()  # Compiling and loading must come before the capture.
            cache.reset()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
    for position in range(30):
        for name, each in fixed.items():
            row = max(position // 2 - 1, 0) if name in ("k_cmp", "v_cmp") else position
            each.copy_(x[name][:, row : row + 1])
        graph.replay() if backend.kind == "gpu" else step()
        assert_close(outputs[-1], expected[:, position : position + 1])


@on(REFERENCE, EMULATORS[1], *GPUS)
def test_a_cache_that_grows_and_rolls_back_matches_the_prefill_and_repeats_its_bits(backend):
    x, expected, cache = history(backend, max_length=None)

    def step(start, stop, rejected=0):
        spans = dict.fromkeys(("k_cmp", "v_cmp"), slice(max(start // 2 - 1, 0), max(stop // 2 - 1, 0)))
        new = {name: each[:, spans.get(name, slice(start, stop))] for name, each in x.items()}
        new = {name: torch.cat([each, 1 - x[name][:, :rejected]], 1) for name, each in new.items()}
        cache.append(*(new.pop(name) for name in NEW))
        output = cache.attend(**new, block_counts=HISTORY.slots, window_size=HISTORY.window, batch_invariant=True)
        cache.lengths -= rejected
        return output[:, : stop - start]

    choose, cuts = random.Random(0), [0, 1, 2, 3, 4, 5, 18, 19, 20, 23, 24, 30]
    with backend.selected():
        pieces = [step(start, stop, choose.choice([0, 0, 3])) for start, stop in pairwise(cuts)]
        cache.reorder_cache(torch.tensor([0]))
        cache.lengths -= 8
        again = step(22, 30)
    assert_close(torch.cat(pieces, 1), expected)
    assert torch.equal(bits(again), bits(torch.cat(pieces, 1)[:, 22:]))


@on(REFERENCE, EMULATORS[2], GPUS[0])
def test_packed_entries_may_have_boundaries_of_their_own(backend):
    problem = GeneralProblem(CASES[2], backend.device)
    arguments = problem.append_arguments()
    shifted = {name: torch.cat([-arguments[name][:, :2], arguments[name]], 1) for name in ("k_cmp", "v_cmp")}
    with backend.selected():
        nsa.append_to_general_pages(**arguments | shifted, cu_entries=problem.lengths.new_tensor([2, 5, 5, 8, 9]))
    problem.check_caches()


@on(EMULATORS[1], GPUS[0])
def test_faults_that_no_host_sees_give_nan_and_spoil_no_other_request(backend):
    """A compiled program reads nothing on the host, and the emulator reports any access out of bounds."""
    problem = GeneralProblem(replace(STEP, lengths=(64, 64, 64, 64, 66)), backend.device)
    before = {name: each.clone() for name, each in problem.caches.items()}
    problem.table[0, :4], problem.lengths[[1, 2]] = 2**30, problem.lengths.new_tensor([-5, 2**31 - 1])
    fields = problem.append_arguments() | problem.attention_arguments()
    fields |= {name: fields[name][:, :1].clone() for name in ("k_cmp", "v_cmp")}  # Request 3 needs two.
    tensors = {name: each for name, each in fields.items() if torch.is_tensor(each)}
    new, attended = list(problem.append_arguments()), list(problem.attention_arguments())

    def step(*values):
        given = fields | dict(zip(tensors, values, strict=True))
        nsa.append_to_general_pages(**{name: given[name] for name in new})
        return nsa.paged_general_nsa(**{name: given[name] for name in attended})

    sound = GeneralProblem(problem.case, backend.device)
    with backend.selected():
        output = trilith.compile(step, *tensors.values())(*tensors.values())
        sound.append()
        expected, _ = sound.attend()
    assert output[:3].isnan().all() and output[3, 4].isnan().all()
    assert torch.equal(output[3, :4], expected[3, :4]) and torch.equal(output[4], expected[4])
    untouched = sound.table[:3].flatten()
    assert all(
        torch.equal(bits(each[untouched]), bits(before[name][untouched])) for name, each in problem.caches.items()
    )


@on(REFERENCE, EMULATORS[1])
def test_cpu_tensors_show_a_missing_entry(backend):
    problem = GeneralProblem(STEP)
    arguments = problem.append_arguments()
    arguments |= {name: arguments[name][:, :1] for name in ("k_cmp", "v_cmp")}
    message = "k_cmp: found 1 entries for request 1, expected at least the 2 that end among its new tokens"
    with backend.selected(), pytest.raises(ValueError, match=message):
        nsa.append_to_general_pages(**arguments)
    assert torch.equal(bits(problem.caches["key_pages"]), bits(GeneralProblem(STEP).caches["key_pages"]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stride": 8}, "k_cmp_pages: found 4 entries a page, expected 2, one for each stride of 8"),
        ({"stride": 3}, "stride: found 3, expected a divisor of entry_length 8"),
        ({"entry_length": 32}, "entry_length: found 32, expected at most block_size"),
        ({"block_size": 12}, "key_pages: found page size 16, expected a multiple of block_size 12"),
        ({"window_size": 0}, "window_size: found 0"),
    ],
)
def test_sizes_that_disagree_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        nsa.paged_general_nsa(**GeneralProblem(STEP).attention_arguments() | changes)


def test_a_cache_refuses_entries_that_do_not_nest():
    with pytest.raises(ValueError, match="stride: found 24, expected a divisor of entry_length 48 and block_size 64"):
        nsa.GeneralPagedCache(1, 64, 1, 8, entry_length=48, stride=24)
