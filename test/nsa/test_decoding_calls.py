"""The paged ops as their callers meet them: refusals, the update in place, tracing and graph capture."""

import pytest
import torch

import trilith
from test.backends import EMULATORS, GPUS, REFERENCE, assert_close, in_float64, misaligned, on, strided
from test.nsa.paged_cases import Case, Problem
from trilith import nsa

CASE = Case("calls", (150, 96))


def step(k, v, q, g_cmp, g_slc, g_swa, *cache):
    nsa.append_to_pages(k, v, *cache, CASE.block_size)
    return nsa.paged_nsa(q, *cache, g_cmp, g_slc, g_swa, **CASE.options, return_block_indices=True)


def step_arguments(problem):
    k, v, *cache = problem.append_arguments()
    return k, v, problem.joined(problem.queries), *map(problem.joined, problem.gates), *cache


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        (0, lambda k: k[:1], "v: found batch 2"),
        (2, lambda pages: pages.float(), "key_pages: found torch.float32, expected torch.float16 like k"),
        (3, lambda pages: pages[1:], "value_pages: found page count 21"),
        (6, lambda table: table.float(), "page_table: found torch.float32"),
        (7, lambda lengths: lengths[:1], "lengths: found request count 1"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(place, change, message):
    arguments = Problem(CASE).append_arguments()
    arguments[place] = change(arguments[place])
    with pytest.raises((TypeError, ValueError), match=message):
        nsa.append_to_pages(*arguments, 16)


@pytest.mark.parametrize(
    ("rows", "keywords", "message"),
    [
        ((2, 1, 4), {"block_size": 5}, "key_pages: found page size 16, expected a multiple of block_size 5"),
        ((2, 1, 4), {"block_size": 8}, "pooled_keys: found 1 entries a page, expected 2"),
        ((3, 1, 4), {}, "q: found batch 3, expected 2, one for each of lengths"),
        ((2, 1, 3), {}, "q: found 3 heads, expected a multiple of the 2"),
        ((2, 1, 4), {"window_size": 8}, "g_swa: found None"),
        ((2, 1, 4), {"block_counts": 0}, "block_counts: found 0"),
        ((2, 1, 4), {"cu_seqlens": torch.arange(3)}, "q: found batch 2, expected 1"),
        ((1, 2, 4), {"cu_seqlens": torch.arange(2)}, "cu_seqlens: found 2 boundaries, expected 3"),
    ],
)
def test_sizes_that_disagree_are_named(rows, keywords, message):
    _, _, *cache = Problem(CASE).append_arguments()
    with pytest.raises(ValueError, match=message):
        nsa.paged_nsa(torch.ones(*rows, 16).half(), *cache, torch.ones(rows), **{"block_size": 16} | keywords)


@pytest.mark.parametrize("call", [Problem.append, Problem.attend])
@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("table", (1, 2), 9, r"page_table: found page 9 at \[1, 2\], expected one of the cache's 8 pages"),
        ("table", (0, 0), -1, r"page_table: found page -1 at \[0, 0\]"),
        ("lengths", 1, 65, "lengths: found 65 for request 1, expected 0, or from its 3 new tokens to the 64"),
        ("lengths", 0, 1, "lengths: found 1 for request 0"),
        ("cu_seqlens", 1, 6, r"cu_seqlens: found \[0, 6, 5\]"),
    ],
)
def test_the_checking_mode_names_bad_values(monkeypatch, call, name, place, value, message):
    monkeypatch.setenv("TRILITH_CHECK_INPUTS", "1")
    problem = Problem(Case("checked", (20, 40), new=(2, 3)))
    problem.table[0, 2:] = -1  # Past a request's last page, anything goes.
    call(problem)
    getattr(problem, name)[place] = value
    with pytest.raises(ValueError, match=message):
        call(problem)


@on(REFERENCE, EMULATORS[0])
@pytest.mark.parametrize("call", [Problem.append, Problem.attend])
@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("table", (1, 2), -1, r"page_table: found page -1 at \[1, 2\], expected one of the cache's 22 pages"),
        ("lengths", 1, 177, "lengths: found 177 for request 1, expected from 0 to the 176 tokens"),
        ("lengths", 0, -1, "lengths: found -1 for request 0"),
    ],
)
def test_cpu_tensors_show_a_request_outside_the_cache(backend, call, name, place, value, message):
    problem = Problem(CASE)
    getattr(problem, name)[place] = value
    with backend.selected(), pytest.raises(ValueError, match=message):
        call(problem)


def test_the_checking_mode_lets_requests_share_only_pages_that_are_not_written(monkeypatch):
    monkeypatch.setenv("TRILITH_CHECK_INPUTS", "1")
    problem = Problem(Case("shared", (20, 40)))
    problem.table[1, 0] = problem.table[0, 0]
    problem.append()
    problem.table[1, 1] = problem.table[0, 1]
    with pytest.raises(ValueError, match=r"page_table: found page \d+ at \[\[0, 1\], \[1, 1\]\]"):
        problem.append()


def test_a_refused_append_leaves_the_lengths():
    cache = nsa.PagedCache(2, 64, 1, 8)
    with pytest.raises(ValueError, match="key width"):
        cache.append(torch.ones(2, 3, 1, 4), torch.ones(2, 3, 1, 8))
    assert cache.lengths.tolist() == [0, 0]


@pytest.mark.parametrize("layout", [strided, misaligned])
@on(EMULATORS[0], GPUS[0], quick=True)
def test_a_cache_that_would_have_to_be_copied_is_refused(backend, layout):
    problem = Problem(CASE, backend.device)
    with backend.selected():
        problem.append()
        problem.caches[3] = layout(problem.caches[3])
        with pytest.raises(ValueError, match=r"pooled_values: found strides .* since it is updated in place"):
            problem.append()


@on(REFERENCE, EMULATORS[0], quick=True)
def test_autograd_notices_that_a_saved_cache_has_changed(backend):
    problem = Problem(CASE)
    product = problem.caches[0] * torch.ones((), requires_grad=True)
    with backend.selected():
        problem.append()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@on(REFERENCE, EMULATORS[0], GPUS[0])
def test_torch_compile_keeps_the_update(backend):
    problem = Problem(CASE, backend.device)
    with backend.selected():
        results = torch.compile(step, backend="aot_eager", fullgraph=True)(*step_arguments(problem))
    problem.check_caches()
    problem.check_attention(*results)


@on(EMULATORS[1], GPUS[0])
def test_a_compiled_step_serves_other_batches_and_caches(backend):
    with backend.selected():
        program = trilith.compile(step, *step_arguments(Problem(CASE, backend.device)))
        problem = Problem(Case("other", (32, 200, 77), new=2), backend.device)
        results = program(*step_arguments(problem))
    problem.check_caches()
    problem.check_attention(*results)


@on(EMULATORS[1])
def test_a_compiled_function_updates_a_cache_that_it_holds(backend):
    problem = Problem(CASE)
    arguments = step_arguments(problem)
    with backend.selected():
        results = trilith.compile(lambda *new: step(*new, *arguments[6:]), *arguments[:6])(*arguments[:6])
    problem.check_caches()
    problem.check_attention(*results)


@on(GPUS[0])
def test_one_graph_decodes_a_growing_sequence(backend):
    generator, start, stop = torch.Generator().manual_seed(0), 30, 100
    shapes = [(2, 8), (1, 8), (1, 8), (2,), (2,), (2,)]
    sequence = [torch.randn(2, stop, *shape, generator=generator) for shape in shapes]
    options = {"block_counts": 5, "window_size": 9}
    expected = nsa.parallel_nsa(*in_float64(sequence), block_size=4, **options)
    sequence, graph = backend.place(sequence), torch.cuda.CUDAGraph()
    q, k, v, *gates = inputs = [each[:, :1].clone() for each in sequence]
    cache = nsa.PagedCache(2, stop, 1, 8, block_size=4, device="cuda")
    with backend.selected():
        cache.append(sequence[1][:, :start], sequence[2][:, :start])
        cache.attend(q, *gates, **options)  # Compiling and loading must come before the capture.
        with torch.cuda.graph(graph):
            cache.append(k, v)
            output = cache.attend(q, *gates, **options)
    for position in range(start, stop):
        for fixed, each in zip(inputs, sequence, strict=True):
            fixed.copy_(each[:, position : position + 1])
        graph.replay()
        assert_close(output, expected[:, position : position + 1])
