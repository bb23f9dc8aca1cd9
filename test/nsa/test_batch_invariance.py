"""With `batch_invariant`, a token has the same bits in any call. Each test shows that it would not by default."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from torch.nn.functional import pad

from test.backends import EMULATORS, GPUS, REFERENCE, bits, on
from test.nsa.paged_cases import Case, Problem
from trilith import nsa
from trilith._runtime import program
from trilith._runtime.overrides import overriding

# The first request has 6 tiles of entries, 5 of selected keys and 5 in its window.
CASE = Case("invariant", (700, 9), new=2, heads=(2, 1), block_size=2, page_blocks=4, window=270, dtype=torch.float32)


def same(first, second):
    return all(torch.equal(bits(a), bits(b)) for a, b in zip(first, second, strict=True))


def filled(case, device):
    problem = Problem(case, device)
    problem.caches = problem.filled(case.lengths)
    return problem


def attend(problem, invariant, requests=1, rows=slice(0, 1), spare_pages=0):
    """The results for the first request's first new token, from a call that may have more."""
    q, *caches, table, lengths, g_cmp, g_slc, g_swa = problem.attention_arguments()
    q, *gates = (each[:requests, rows] for each in (q, g_cmp, g_slc, g_swa))
    cache = *caches, pad(table[:requests], (0, spare_pages), value=-1), lengths[:requests] - (CASE.new - rows.stop)
    results = nsa.paged_nsa(q, *cache, *gates, **CASE.options, return_block_indices=True, batch_invariant=invariant)
    return [each[0, 0] for each in results]


@on(EMULATORS[1], *GPUS)
def test_a_token_ignores_its_batch_and_its_gpu(backend, monkeypatch):
    """A GPU's count of multiprocessors is fixed, so there the batch must be large enough to fill it."""
    lengths = CASE.lengths + (9,) * (300 if backend.kind == "gpu" else 0)
    problem = filled(replace(CASE, lengths=lengths), backend.device)
    with backend.selected():
        for invariant in (False, True):
            monkeypatch.setattr(program, "EMULATED_MULTIPROCESSORS", 3)
            alone = attend(problem, invariant)
            assert same(attend(problem, invariant, len(lengths), slice(0, 2)), alone) == invariant
            if backend.kind == "emulator":
                assert same(attend(problem, invariant, rows=slice(0, 2)), alone) == invariant
                monkeypatch.setattr(program, "EMULATED_MULTIPROCESSORS", 1)
                assert same(attend(problem, invariant), alone) == invariant


@on(EMULATORS[1], *GPUS)
def test_a_token_ignores_the_width_of_its_table(backend, monkeypatch):
    """By default, the window of a wider table takes one of the selection branch's workgroups, if those are few."""
    monkeypatch.setattr(program, "EMULATED_MULTIPROCESSORS", 6)
    problem = filled(replace(CASE, lengths=(150,)), backend.device)
    with backend.selected():
        assert same(attend(problem, True, spare_pages=100), attend(problem, True))
        assert backend.kind == "gpu" or not same(attend(problem, False, spare_pages=100), attend(problem, False))


@on(REFERENCE, EMULATORS[1], *GPUS)
def test_a_token_ignores_packing_and_tuning(backend):
    plain, packed = (filled(replace(CASE, new=new), backend.device) for new in (2, (2, 2)))
    options = CASE.options | {"cu_seqlens": packed.cu_seqlens, "return_block_indices": True, "batch_invariant": True}
    with backend.selected():
        alone = attend(plain, True)
        with overriding({"nsa.decoding.fit": {"tuning.keys": 32}}):
            results = nsa.paged_nsa(*packed.attention_arguments(), **options)
    assert same([each[0, 0] for each in results], alone)
    packed.check_attention(*results)


@pytest.mark.parametrize("block_size", [12, 80])
@on(REFERENCE, EMULATORS[3], *GPUS)
def test_a_cache_ignores_how_its_tokens_arrived(backend, block_size):
    length, generator = 2 * block_size, torch.Generator().manual_seed(0)
    x = torch.randn(2, length, 1, 16, generator=generator).to(backend.device)

    def means(cuts, invariant):
        cache = nsa.PagedCache(2, length, 1, 16, block_size=block_size, device=backend.device)
        for start, stop in pairwise([0, *cuts, length]):
            cache.append(x[:, start:stop], -x[:, start:stop], batch_invariant=invariant)
        return cache.pooled_keys, cache.pooled_values

    cuts = [5, block_size + 3, length - 1]
    with backend.selected():
        whole = means([], True)
        assert same(means(cuts, True), whole)
        assert backend is REFERENCE or not same(means(cuts, False), means([], False))
    torch.testing.assert_close(whole[0][:, 0], x.view(4, block_size, 1, 16).mean(1))


@on(EMULATORS[1], GPUS[0])
def test_a_paged_cache_gives_the_same_bits_from_smaller_pages(backend):
    problem, cache = filled(CASE, backend.device), nsa.PagedCache(1, 700, 1, 16, block_size=2, device=backend.device)
    q, *gates = (each[0] for each in (problem.queries, *problem.gates))
    with backend.selected():
        expected, _ = attend(problem, True)
        cache.append(problem.keys[0], problem.values[0], batch_invariant=True)
        found = cache.attend(q, *gates, block_counts=CASE.slots, window_size=CASE.window, batch_invariant=True)
    assert same([found[0, 0]], [expected])
