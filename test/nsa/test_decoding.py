"""Decoding over a paged cache gives the rows of a prefill, whatever the shapes and however the tokens arrive."""

import random

import pytest
import torch

import trilith
from test.backends import (
    EMULATORS,
    GPUS,
    REFERENCE,
    assert_close,
    bits,
    everywhere,
    in_float64,
    on,
    on_kernels,
    over,
    parameter,
)
from test.nsa.paged_cases import Case, Problem
from trilith import nsa

_MODEL = {"heads": (64, 4), "widths": (128, 128), "block_size": 64, "slots": 16, "window": 512}

CASES = [
    Case("step", (150, 96, 1, 15), tier="quick"),
    Case("drafts", (130, 17, 3, 0), new=4, tier="small"),
    Case("packed-chunks", (100, 40, 33, 64), new=(20, 0, 33, 1), page_blocks=2, index_dtype=torch.int64),
    Case("split", (3000,), heads=(16, 1), window=200, slots=8, tier="small"),
    Case("many-blocks", (4500,), heads=(2, 1), block_size=2, page_blocks=3, slots=40, window=0),
    Case("one-head-a-group", (90,), new=2, heads=(3, 3), widths=(20, 7), slots=4, scale=-0.3),
    Case("ragged-group", (140,), heads=(40, 2), dtype=torch.bfloat16),
    Case("only-forced", (100, 20), slots=2, window=1),
    Case("long-blocks", (800, 480), new=3, heads=(2, 1), block_size=160, slots=4, window=2**31 - 1),
    Case("paper-widths", (200,), heads=(16, 1), widths=(192, 128), block_size=32, dtype=torch.bfloat16),
    Case("float32", (130, 64), new=2, dtype=torch.float32),
    Case("model-step", (65536,), **_MODEL, dtype=torch.bfloat16, tier="full"),
    Case("model-batch", tuple(range(1, 20000, 613)), new=2, **_MODEL, tier="full"),
    Case("model-chunk", (9000,), new=700, **_MODEL, tier="full"),
]


@over(CASES)
def test_a_step_matches_the_prefill(backend, case):
    problem = Problem(case, backend.device)
    with backend.selected():
        problem.append()
        results = problem.attend()
    problem.check_caches()
    problem.check_attention(*results)


@pytest.mark.parametrize(
    ("backend", "seed"), [parameter(each, seed) for seed, each in enumerate([*[REFERENCE] * 4, *EMULATORS[::2], *GPUS])]
)
def test_any_history_of_appends_and_rollbacks_matches_the_prefill(backend, seed):
    """In float32, where no rounding is coarse enough to change a list."""
    choose, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    length = 36 if backend.kind == "emulator" else 56
    shapes = [(2, 8), (1, 8), (1, 8), (2,), (2,), (2,)]
    sequence = [torch.randn(1, length, *shape, generator=generator) for shape in shapes]
    options = {"block_counts": 5, "window_size": 9}
    expected = nsa.parallel_nsa(*in_float64(sequence), block_size=4, **options)
    cache, done = nsa.PagedCache(1, length + 8, 1, 8, block_size=4, device=backend.device), 0
    while done < length:
        accepted, rejected = min(choose.choice([1, 1, 3, 13]), length - done), choose.choice([0, 0, 2, 7])
        drafts = [torch.randn(1, rejected, *shape, generator=generator) for shape in shapes]
        pairs = zip(sequence, drafts, strict=True)
        q, k, v, *gates = backend.place([torch.cat([x[:, done : done + accepted], junk], 1) for x, junk in pairs])
        with backend.selected():
            cache.append(k, v)
            output = cache.attend(q, *gates, **options)
        assert_close(output[:, :accepted], expected[:, done : done + accepted])
        cache.lengths -= rejected
        done += accepted


@everywhere
def test_equal_scores_choose_the_lower_blocks(backend):
    problem = Problem(Case("ties", (16 * 1100,), heads=(2, 1), slots=6), backend.device)
    problem.keys[0].zero_()[:, 16 * 1050 : 16 * 1051] = problem.queries[0][0, 0].sum(0)
    problem.caches = problem.filled(problem.case.lengths)
    with backend.selected():
        _, lists = problem.attend()
    assert lists.flatten().tolist() == [0, 1, 2, 1050, 1098, 1099]


@everywhere
def test_absent_gates_are_those_of_the_prefill(backend):
    problem = Problem(Case("gates", (70,)), backend.device)
    *arguments, _, _ = problem.attention_arguments()
    with backend.selected():
        problem.append()
        output = nsa.paged_nsa(*arguments, block_size=16)
    dense = in_float64([arguments[0], problem.keys[0], problem.values[0], arguments[-1]])
    assert_close(output, nsa.parallel_nsa(*(each.cpu() for each in dense), block_size=16))


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
@on_kernels
def test_wild_pages_and_lengths_give_nan_and_spoil_no_other_request(backend, index_dtype):
    """The emulator reports any access out of bounds. Some of the numbers would wrap to valid ones in 32 bits."""
    case = Case("wild", (64, 64, 64, 64, 130, 33, 64, 64), new=2, window=0, slots=3, index_dtype=index_dtype)
    problem, sound = Problem(case, backend.device), Problem(case, backend.device)
    huge = torch.iinfo(index_dtype).max // 2 + 1
    problem.table[0, :4] = torch.tensor([-1, huge, problem.table.numel(), 2**28])
    problem.table[4, 3] = -huge  # Only the compressed branch reads it.
    problem.table[5, 2] = -1  # It has the last token alone.
    problem.table[6], problem.table[7, 4:] = -1, -1
    problem.lengths[[1, 2, 3, 6]] = problem.lengths.new_tensor([-5, 200, huge + 64, 0])

    def step(k, v, q, *rest):
        nsa.append_to_pages(k, v, *rest[:6], case.block_size)
        return nsa.paged_nsa(q, *rest, **case.options)

    with backend.selected():  # A compiled program reads nothing on the host, even from CPU tensors.
        given = [[*each.append_arguments()[:2], *each.attention_arguments()] for each in (problem, sound)]
        program = trilith.compile(step, *given[0])
        output, expected = (program(*each) for each in given)
    assert output[:5].isnan().all() and output[5, 1].isnan().all()
    assert torch.equal(output[5, 0], expected[5, 0]) and torch.equal(output[7], expected[7])
    assert not output[6].any()
    untouched = sound.table[[0, 1, 2, 3, 6]].flatten()
    for found, before in zip(problem.caches, Problem(case, backend.device).caches, strict=True):
        assert torch.equal(bits(found[untouched]), bits(before[untouched]))


@pytest.mark.parametrize("bounds", [(5, 2, 900, 6), (-7, 2**31 - 1, -(2**31), 3)])
@on_kernels
def test_wild_boundaries_write_only_to_listed_pages(backend, bounds):
    problem = Problem(Case("wild", (40, 30, 20), new=(2, 3, 1)), backend.device)
    problem.cu_seqlens.copy_(torch.tensor(bounds))
    with backend.selected():
        problem.append()
        problem.attend()
    assert all(cache[problem.table[:, -1]].isnan().all() for cache in problem.caches)


@everywhere
def test_rows_past_the_last_boundary_are_padding(backend):
    problem = Problem(Case("spare", (40, 30), new=(2, 3)), backend.device)
    problem.caches = problem.filled(problem.case.lengths)
    problem.cu_seqlens[2] = 2
    with backend.selected():
        output, lists = problem.attend()
    assert output[:, :2].any()
    assert (output[:, 2:] == 0).all()
    assert (lists[:, 2:] == -1).all()


@on(REFERENCE, EMULATORS[0], GPUS[0])
def test_padding_gives_zeros_whatever_it_holds(backend):
    cache = nsa.PagedCache(2, 16, 1, 16, block_size=16, device=backend.device)
    x = torch.ones(2, 1, 1, 16, device=backend.device)
    with backend.selected():
        cache.append(x, x)
        cache.lengths[1], x[1] = 0, torch.nan
        output = cache.attend(x, x[..., 0], None, x[..., 0], window_size=4)
    assert output.flatten(1).tolist() == [[2.0] * 16, [0.0] * 16]  # the selection and the window each give 1


@pytest.mark.parametrize(("batch", "new", "capacity"), [(0, 1, 16), (2, 0, 16), (2, 0, 0)])
@on(REFERENCE, EMULATORS[0], GPUS[0])
def test_empty_tensors(backend, batch, new, capacity):
    cache = nsa.PagedCache(batch, capacity, 1, 16, block_size=16, device=backend.device)
    x = torch.ones(batch, new, 1, 16, device=backend.device)
    with backend.selected():
        cache.append(x, x)
        output = cache.attend(x, x[..., 0], None, x[..., 0], window_size=4)
    assert torch.equal(output, torch.zeros_like(x))


@pytest.mark.parametrize("target", ["sm_90a", "sm_80", "sm_75"])
@pytest.mark.slow
def test_a_step_takes_four_launches_and_does_not_spill(target):
    cache = nsa.PagedCache(1, 4096, 4, 128, dtype=torch.float16, device="meta")
    q, k = (torch.empty(1, 1, heads, 128, dtype=torch.float16, device="meta") for heads in (64, 4))

    def step(q, k, gate, *tensors):
        nsa.append_to_pages(k, k, *tensors)
        return nsa.paged_nsa(q, *tensors, gate, gate, gate, window_size=512)

    program = trilith.compile(step, q, k, q[..., 0], *cache.tensors, target=target)
    assert [kernel.spill_bytes for kernel in program.kernels] == [0, 0, 0, 0]
