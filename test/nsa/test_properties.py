"""What must hold for any shape and packing, on seeded random ones."""

import random
from dataclasses import replace
from itertools import accumulate, pairwise

import pytest
import torch

from test.backends import EMULATORS, GPUS, REFERENCE, assert_close, parameter
from test.nsa.cases import GATES, TINY, TUNED, assert_gradients, train, upstream, whole_op

BY_QUERY, BY_KEY = ("q", *GATES), ("k", "v", "k_swa", "v_swa")


def seeds(emulator):
    runs = [(REFERENCE, range(20)), (emulator, range(1)), *((backend, range(4)) for backend in GPUS)]
    return pytest.mark.parametrize(("backend", "seed"), [parameter(each, seed) for each, some in runs for seed in some])


def draw_case(backend, draw, sequences=None):
    """Kernels keep one static shape and so one program; the reference takes any. Lengths favour blocks' edges."""
    if backend.kind == "reference":
        groups, sizes = draw.randint(1, 3), {"block_size": 2 * draw.randint(1, 4), "slots": draw.randint(1, 6)}
        shape = {"heads": (groups * draw.randint(1, 5), groups), "widths": (draw.randint(2, 9), draw.randint(1, 9))}
        entries = draw.choice([None, (sizes["block_size"], sizes["block_size"] // 2)])
        case = replace(TINY, **sizes, **shape, window=draw.randint(2, 20), entries=entries, dtype=torch.float32)
    else:
        case = replace(TUNED, heads=(32, 2)) if backend.kind == "gpu" else replace(TINY, heads=(2, 1))
    most = {"reference": 12, "emulator": 6, "gpu": 40}[backend.kind]

    def length(fewest):
        return draw.randint(fewest, most) * case.block_size + draw.choice([-1, 0, 1, draw.randrange(case.block_size)])

    if sequences is None:
        return replace(case, keys=length(case.slots + 1))
    lengths = [length(case.slots + 1), *(draw.choice([0, 1, length(1)]) for _ in range(sequences - 1))]
    return replace(case, keys=tuple(draw.sample(lengths, sequences)))


def cut(arguments, names, part):
    return arguments | {name: arguments[name][:, part] for name in names if name in arguments}


def attend(backend, arguments):
    return backend.run(whole_op(arguments), **arguments, return_block_indices=True)


def assert_same_rows(found, expected):
    """Two orders of summation may settle a near-tie differently, and such a row is another function."""
    (output, lists), (exact, exact_lists) = found, expected
    agree = (lists == exact_lists).all(3).all(2)
    assert agree.float().mean() >= 0.99
    assert_close(output[agree], exact[agree])


@seeds(EMULATORS[0])
def test_later_tokens_never_change_an_earlier_row(backend, seed):
    draw = random.Random(seed)
    case = draw_case(backend, draw)
    arguments, first = case.arguments(), draw.randrange(1, case.keys)
    before, lists_before = attend(backend, arguments)
    for name in arguments.keys() & {*BY_QUERY, *BY_KEY}:
        arguments[name][:, first:] *= -3
    if case.entries:
        length, stride = case.entries
        for name in ("k_cmp", "v_cmp"):
            arguments[name][:, max(0, (first - length) // stride + 1) :] *= -3
    after, lists_after = attend(backend, arguments)
    assert torch.equal(after[:, :first], before[:, :first])
    assert torch.equal(lists_after[:, :first], lists_before[:, :first])
    assert not torch.equal(after[:, first], before[:, first])


@seeds(EMULATORS[3])
def test_a_packed_sequence_trains_as_it_would_alone(backend, seed):
    draw = random.Random(seed)
    case = replace(draw_case(backend, draw, sequences=3), entries=None)
    arguments = case.arguments()
    d_output = upstream(arguments["q"][..., :1].expand(-1, -1, -1, case.widths[1]))
    output, lists, gradients = train(backend, arguments, d_output)
    for start, stop in pairwise(accumulate(case.keys, initial=0)):
        if stop - start > 1:  # One key alone has a softmax whose gradient is all rounding.
            alone = cut(arguments, (*BY_QUERY, *BY_KEY), slice(start, stop)) | {"cu_seqlens": None}
            *results, expected = train(backend, alone, d_output[:, start:stop])
            assert_same_rows((output[:, start:stop], lists[:, start:stop]), results)
            assert_gradients(cut(gradients, gradients, slice(start, stop)), expected, case.dtype)


@seeds(EMULATORS[1])
def test_a_chunk_of_queries_gives_the_rows_of_a_prefill(backend, seed):
    draw = random.Random(seed)
    case = draw_case(backend, draw)
    arguments, stop = case.arguments(), draw.randint(case.slots * case.block_size, case.keys)
    prefill = attend(backend, arguments)
    for start in (stop - 1, draw.randrange(stop)):
        chunk = cut(cut(arguments, BY_QUERY, slice(start, stop)), BY_KEY, slice(stop))
        assert_same_rows(attend(backend, chunk), [each[:, start:stop] for each in prefill])
