"""Selection's second body, in which a block stays and gathers the queries that chose it."""

from dataclasses import replace
from inspect import signature

import pytest
import torch

from test.backends import EMULATORS, GPUS, bits, on, over, parameter
from test.lowering.headline import compile_calls
from test.lowering.machine_faults import faults_of, needs_assembler
from test.nsa import test_gradients, test_hard_gradients, test_hard_inputs, test_properties
from test.nsa.cases import (
    BF16,
    FP32,
    GIVEN,
    TRAINING,
    TUNED,
    WHOLE,
    Case,
    gradients,
    run_and_judge,
    train,
    train_and_judge,
    trainable,
)
from trilith import nsa
from trilith._runtime.arguments import allocations, check_arguments
from trilith._runtime.overrides import overriding
from trilith.dialect.targets import TARGETS

SITES = "nsa.for_selection", "nsa.for_selection_gradient"
HOPPER = EMULATORS[0]
LISTED = replace(GIVEN, heads=(4, 1))


def by_keys(**fields):
    settings = {f"partials.{name}": value for name, value in ({"after_queries": 0} | fields).items()}
    return overriding(dict.fromkeys(SITES, settings | {"keys_outermost": True}))


@pytest.fixture(autouse=True)
def small_pieces(request):
    """On the emulator, a few tokens fill a slab, and a few tiles a chunk."""
    with (
        by_keys(slab_bytes=20_000_000)
        if request.node.get_closest_marker("gpu")
        else by_keys(slab_bytes=90_000, chunk_rows=256, span_tokens=16)
    ):
        yield


def select(arguments):
    names = "q", "k", "v", "block_indices"
    return nsa.selected_attention(*(arguments[name] for name in names), block_size=arguments["block_size"])


PACKED = replace(GIVEN, tier="single", keys=(75, 0, 1, 40), queries=(19, 0, 1, 25), counts=True)
CASES = [
    replace(PACKED, name="packed-counts", heads=(16, 2), index_dtype=torch.int64, **BF16),
    Case("own-lists-block-24", "single", keys=190, queries=40, heads=(8, 1), block_size=24, slots=6, window=48),
    replace(PACKED, name="group-3-odd-widths", heads=(6, 2), widths=(20, 12), scale=-0.4),
    replace(GIVEN, name="batch-group-48", tier="single", batch=5, heads=(48, 1), slots=3),
    replace(GIVEN, name="fp32-19-slots", tier="single", keys=120, heads=(2, 2), block_size=5, slots=19, **FP32),
]


def fitting(cases):
    """The large ones whose block of keys and values fits every target's shared memory."""
    large = [case for case in cases if case.tier == "full"]
    return [case for case in large if case.block_size * max(case.widths) * case.dtype.itemsize <= 2**14]


@over([*CASES, *fitting(WHOLE)])
def test_results(backend, case):
    run_and_judge(backend, case.arguments())


@over([replace(PACKED, name="packed", heads=(6, 2), widths=(24, 40), scale=-0.4), *fitting(TRAINING)])
def test_training(backend, case):
    train_and_judge(backend, case.arguments())


@on(*GPUS)
def test_training_repeats_bit_for_bit(backend):
    arguments = replace(TUNED, keys=4096, heads=(8, 2)).arguments()
    (output, _, found), (again, _, found_again) = (train(backend, arguments) for _ in range(2))
    assert torch.equal(bits(output), bits(again))
    assert all(torch.equal(bits(found[name]), bits(found_again[name])) for name in found)


@on(*EMULATORS, *GPUS)
def test_a_block_on_every_list_is_shared_among_workgroups(backend):
    """The lists also hold repeats and padding, and span two slabs."""
    arguments = replace(LISTED, keys=150, queries=None).arguments()
    arguments["block_indices"][..., 1::2] = 0
    test_gradients.judge(backend, select, arguments)


@on(*EMULATORS, *GPUS)
def test_terms_of_dq_beyond_float16_cancel(backend):
    """The keys share a channel, in which the two blocks give 2^17 and -2^17. Every step is exact."""
    q, k, v = torch.zeros(1, 1, 4, 64).half(), torch.zeros(1, 128, 1, 64).half(), torch.ones(1, 128, 1, 64).half()
    k[..., 0], k[:, :64, :, 1], v[:, 64:] = 256, 1, -1
    lists = torch.tensor([[[[0, 1]]]], dtype=torch.int32)
    given = trainable(backend.place({"q": q, "k": k, "v": v, "block_indices": lists, "block_size": 64}))
    output, _ = backend.run(select, given)
    expected = torch.zeros_like(q)
    expected[..., 1] = 512
    assert torch.equal(gradients(given, [output], [torch.full_like(output, 128)])["q"].cpu(), expected)


@on(HOPPER, *GPUS)
def test_a_token_has_the_same_bits_in_any_slab_and_place(backend):
    arguments = replace(LISTED, keys=3000 if backend in GPUS else 100, queries=None).arguments()
    whole, _ = backend.run(select, arguments)
    for start in (0, 37):
        later, _ = backend.run(
            select, arguments | {name: arguments[name][:, start:] for name in ("q", "block_indices")}
        )
        assert torch.equal(bits(later), bits(whole[:, start:]))


def both_bodies():
    """On Hopper a span has 32 tokens, and goes by keys after a union of more than 4 blocks."""
    return by_keys(after_queries=32, after_position=96, union_blocks=1, slab_bytes=90_000)


@on(HOPPER, GPUS[0])
def test_a_span_goes_by_keys_after_a_long_union(backend):
    arguments = replace(LISTED, keys=(200, 140), queries=(168, 40)).arguments()
    arguments["block_indices"][:, 64:96] = torch.arange(4)
    arguments = backend.place(arguments)

    def attend(arguments):
        return backend.run(nsa.parallel_nsa, **arguments)[0]

    with overriding({"nsa.for_selection": {"keys_outermost": False}}):
        by_queries = attend(arguments)
    with both_bodies():
        found = run_and_judge(backend, arguments)[0][0]
        arguments["block_indices"][:, 80:168] = 0
        with_other_lists = attend(arguments)
    spans = (found != by_queries).split([32, 32, 32, 32, 32, 8, 32, 8])
    assert [bool(each.any()) for each in spans] == [False, False, True, False, True, True, False, True]
    assert all(torch.equal(with_other_lists[rows], found[rows]) for rows in (slice(80), slice(168, None)))


@on(HOPPER, *GPUS)
@pytest.mark.parametrize("heads", [(8, 1), (3, 1)], ids=["unions", "lists"])
def test_training_with_both_bodies(backend, heads):
    with both_bodies():
        test_gradients.judge(backend, select, replace(LISTED, heads=heads, batch=2, keys=131, queries=67).arguments())


@on(HOPPER, *GPUS)
@pytest.mark.parametrize(("batch", "queries"), [(0, 3), (2, 0)])
def test_no_queries(backend, batch, queries):
    output, _ = backend.run(select, replace(LISTED, batch=batch, queries=queries).arguments())
    assert output.shape == (batch, queries, 4, 32)


def taking(module, *parameters):
    tests = [each for name, each in vars(module).items() if name.startswith("test_")]
    return [each for each in tests if tuple(signature(each).parameters) == parameters]


HARD = taking(test_hard_inputs, "backend")
EMULATED = [each for each in HARD if any(word in each.__name__ for word in ("future", "batch_element", "padding"))]


@pytest.mark.parametrize(
    ("backend", "check"),
    [parameter(HOPPER, each.__name__) for each in EMULATED]
    + [parameter(gpu, each.__name__) for gpu in GPUS for each in HARD],
)
def test_hard_input(backend, check):
    getattr(test_hard_inputs, check)(backend)


@on(HOPPER, *GPUS)
@pytest.mark.parametrize("sign", [1, -1])
def test_logits_far_from_zero(backend, sign):
    test_hard_inputs.test_logits_far_from_zero(backend, sign)


@on(*GPUS)
@pytest.mark.parametrize("check", taking(test_hard_gradients, "backend"))
def test_hard_gradient(backend, check):
    check(backend)


@on(*GPUS)
@pytest.mark.parametrize("check", taking(test_properties, "backend", "seed"))
def test_property(backend, check):
    check(backend, 0)


def compiled(target, tokens=65536):
    """The program for 32 heads in groups of 4, and its inputs."""
    inputs = []

    def call(empty):
        inputs.extend(
            [*(empty(1, tokens, heads, 128) for heads in (32, 8, 8)), empty(1, tokens, 8, 16, dtype=torch.int32)]
        )
        nsa.selected_attention(*inputs, block_size=64)

    with overriding({site: {"keys_outermost": True} for site in SITES}):
        [program] = compile_calls(call, target)
    return program, inputs


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "most"), [(8192, 0), (16384, 1.5e8), (65536, 5.5e8), (8_000_000, 1e9)])
def test_the_workspace_is_bounded(tokens, most):
    """Beside it stand the results, the lists without repeats, and their unions."""
    program, inputs = compiled("sm_90a", tokens)
    slots = program._evaluate(inputs, check_arguments(program._plan.arguments, inputs))
    rows = tokens, tokens // 32 * 8
    workspace = [each for each in allocations(program._plan, slots, "meta") if not {*each.shape[:2]} & {*rows}]
    assert most / 2 <= sum(each.nbytes for each in workspace) <= most


@pytest.mark.slow
@pytest.mark.parametrize("target", [pytest.param(name, marks=needs_assembler(name)) for name in TARGETS])
def test_the_machine_code_has_no_fault(target):
    assert faults_of(compiled(target)[0], {"nsa_selected", "nsa_selected_partials", "nsa_selected_merge"}) == {}
