"""A call reads every block that it was asked for, and each once."""

from dataclasses import replace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import trilith
from test.backends import EMULATORS, GPUS, REFERENCE, assert_close, in_float64, on
from test.nsa.cases import GIVEN, Case, assert_gradients, exact_output, gradients, train, trainable, upstream
from trilith import nsa
from trilith._torch.recording import CallRecorder
from trilith.nsa._reference import forward as reference

# The query sees 40 blocks, which is more than any default.
LONG = Case(keys=80, queries=1, heads=(4, 1), widths=(16, 16), block_size=2, slots=24, window=0, dtype=torch.float32)
UNREADABLE = "max_block_count: found None, expected a bound on the block_counts tensor"


@on(REFERENCE, EMULATORS[1], GPUS[0])
def test_given_lists_are_read_whole(backend):
    arguments = replace(LONG, given_lists=True, gates=()).arguments()
    del arguments["block_counts"]
    assert_close(
        backend.run(nsa.parallel_nsa, **arguments),
        exact_output(arguments | {"block_counts": 24}, arguments["block_indices"]),
    )


def _primitives(q, k, v, block_counts, block_size, **_):
    keys = nsa.compress(k, block_size)
    _, lse = nsa.compressed_attention(q, keys, keys, k.shape[1], block_size)
    return lse, nsa.select_blocks(q, keys, lse, k.shape[1], block_counts, block_size)


@pytest.mark.parametrize(
    ("op", "case"),
    [(nsa.parallel_nsa, LONG), (nsa.general_nsa, replace(LONG, entries=(2, 1), window=3)), (_primitives, LONG)],
)
@pytest.mark.parametrize(("count", "chosen"), [(17, 17), (24, 24), (2**40, 40)])
def test_a_count_tensor_chooses_what_the_integer_does(op, case, count, chosen):
    arguments = case.arguments() | {"return_block_indices": True}
    found = op(**arguments | {"block_counts": torch.full((1, 1, 1), count)})
    torch.testing.assert_close(found, op(**arguments | {"block_counts": chosen}), rtol=0, atol=0)


@on(EMULATORS[1], GPUS[0])
def test_the_kernels_take_a_count_tensor_with_no_bound(backend):
    arguments = LONG.arguments() | {"return_block_indices": True}
    output, lists = backend.run(nsa.parallel_nsa, **arguments | {"block_counts": torch.full((1, 1, 1), 24)})
    expected, best = nsa.parallel_nsa(**in_float64(arguments))
    assert torch.equal(lists.cpu(), best)
    assert_close(output, expected)


def test_few_programs_serve_every_largest_count():
    with CallRecorder() as recorder:
        for count in range(41):
            nsa.parallel_nsa(**LONG.arguments() | {"block_counts": torch.full((1, 1, 1), count)})
    assert {fields["slots"] for _, fields in recorder.calls} == {16, 32, 64}


class Attend(torch.nn.Module):
    def forward(self, q, k, gate, counts):
        return nsa.parallel_nsa(q, k, k, gate, block_counts=counts, block_size=2)


def _inputs(device="cpu"):
    arguments = LONG.arguments()
    return [each.to(device) for each in (arguments["q"], arguments["k"], arguments["g_cmp"], torch.full((1, 1, 1), 24))]


def _faked(function, *inputs):
    with FakeTensorMode() as mode:
        return function(*map(mode.from_tensor, inputs))


@pytest.mark.parametrize(
    "route",
    [
        lambda *x: Attend()(*(each.to("meta") for each in x)),
        lambda *x: _faked(Attend(), *x),
        lambda *x: make_fx(Attend())(*x),
        lambda *x: torch.vmap(Attend())(*(each[None] for each in x)),
        lambda *x: torch.export.export(Attend(), x),
        lambda *x: trilith.compile(Attend(), *x, target="sm_80"),
        lambda *x: trilith.compile(lambda q, k, gate: Attend()(q, k, gate, x[3]), *x[:3], target="sm_80"),
    ],
    ids=["meta", "fake", "make_fx", "vmap", "export", "trilith.compile", "held-by-trilith.compile"],
)
def test_counts_that_cannot_be_read_need_a_bound(route):
    with pytest.raises(ValueError, match=UNREADABLE):
        route(*_inputs())


def test_torch_compile_names_the_bound_or_breaks_its_graph_to_read_the_counts():
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match=UNREADABLE):
        torch.compile(Attend(), backend="eager", fullgraph=True)(*_inputs())
    torch.compiler.reset()
    assert torch.equal(torch.compile(Attend(), backend="eager")(*_inputs()), Attend()(*_inputs()))


@on(GPUS[0])
def test_a_cuda_graph_needs_a_bound_on_the_counts(backend):
    inputs = _inputs("cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        inputs[3].add_(0)
        with pytest.raises(ValueError, match=UNREADABLE):
            Attend()(*inputs)


def _with_repeats(arguments, most):
    """Lists that repeat their blocks many times over, and the same lists with -1 for each repeat."""
    given = arguments["block_indices"]
    repeated = torch.randint(-1, most, given.shape, generator=torch.Generator().manual_seed(0), dtype=given.dtype)
    earlier = (repeated[..., None] == repeated[..., None, :]).tril(-1).any(-1)
    return arguments | {"block_indices": repeated}, repeated.masked_fill(earlier, -1)


# Each token's own block is among the repeats, and on sm_90a the 16 heads walk unions.
@on(REFERENCE, EMULATORS[0], EMULATORS[3], *GPUS)
def test_a_repeated_block_counts_once_in_both_passes(backend):
    arguments, distinct = _with_repeats(replace(GIVEN, keys=32, queries=16, gates=(), window=0).arguments(), 2)
    output, _, found = train(backend, arguments)
    exact = trainable(backend.place(arguments))
    expected = exact_output(exact, distinct.to(backend.device))
    assert_close(output, expected)
    assert_gradients(found, gradients(exact, expected, upstream(output)), GIVEN.dtype)


@on(REFERENCE, EMULATORS[2], *GPUS)
def test_long_lists_with_counts_lose_only_their_repeats(backend):
    case = replace(LONG, queries=3, heads=(2, 2), slots=37, given_lists=True, counts=True, index_dtype=torch.int64)
    arguments, distinct = _with_repeats(case.arguments(), 40)
    q, k, v, lists = (arguments[name] for name in ("q", "k", "v", "block_indices"))
    counts = torch.tensor([37, 37, 36, 33, 9, 0]).view(1, 3, 2)
    output, _ = backend.run(nsa.selected_attention, q, k, v, lists, counts, 2)
    assert_close(output, reference.selected_attention(*in_float64([q, k, v]), distinct, 2, block_counts=counts)[0])


def test_the_estimator_pulls_once_on_a_repeated_block():
    arguments = replace(LONG, slots=9, given_lists=True, straight_through=True, dtype=torch.float64).arguments()
    arguments, distinct = _with_repeats(trainable(arguments), 6)
    found, expected = (exact_output(arguments, lists) for lists in (arguments["block_indices"], distinct))
    torch.testing.assert_close(*(gradients(arguments, each, upstream(found)) for each in (found, expected)))
