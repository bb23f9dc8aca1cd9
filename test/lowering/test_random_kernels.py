"""Random formulas over tiles, whose layouts inference has to reconcile, against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from test.backends import EMULATORS, on
from test.lowering.small_kernels import as_accumulator, check, integers
from trilith.language.arithmetic import maximum, where
from trilith.language.tiles import Shared, concat, convert, fold, iota, part, reduce, running_sum, transpose

WARPS = 2
EXTENTS = st.sampled_from([1, 2, 8, 32, 64])


def through_shared(tile):
    shared = Shared.allocate(tile.shape, tile.element)
    shared.store(tile)
    return shared.load()


def steps(backend, shape, axis, parts):
    """What may follow a tile of `shape`: by name, as the builder writes it and as NumPy does."""
    parts = min(parts, shape[axis])
    piece = tuple(extent // parts if each == axis else extent for each, extent in enumerate(shape))
    last = shape[0] - piece[0], shape[1] - piece[1]
    found = {
        "transpose": (transpose, np.transpose),
        "convert": (convert, np.copy),
        "shared": (through_shared, np.copy),
        "scan": (lambda t: running_sum(t, axis), lambda x: x.cumsum(axis)),
        "sum": (lambda t: reduce(t, "sum", axis), lambda x: x.sum(axis, keepdims=True)),
        "centre": (lambda t: t - reduce(t, "max", axis), lambda x: x - x.max(axis, keepdims=True)),
        "slice": (lambda t: part(t, last, piece), lambda x: x[last[0] :, last[1] :]),
        "mask": (lambda t: where(iota(shape, axis) < parts, t, 1.0), lambda x: masked(x, axis, parts)),
    }
    if axis == 0:
        found["fold"] = lambda t: fold(t, parts), lambda x: x.reshape(-1, parts, shape[1]).sum(1)
    if shape[0] * shape[1] <= 2048:
        found["concat"] = lambda t: concat([t, t + 1], axis), lambda x: np.concatenate([x, x + 1], axis)
    if shape[0] == shape[1] or (1 in shape and max(shape) <= 64):
        found["symmetrise"] = lambda t: maximum(t, transpose(t)), lambda x: np.maximum(x, x.T)
    if shape[0] >= 16 * WARPS and shape[1] >= 16:
        found["product"] = lambda t: as_accumulator(backend, t), np.copy
    return found


def masked(x, axis, bound):
    return np.where(np.indices(x.shape)[axis] < bound, x, np.float32(1))


@pytest.mark.slow
@on(EMULATORS[0], EMULATORS[-1])
@settings(deadline=None, derandomize=True, max_examples=100)
@given(data=st.data())
def test_a_chain_of_ops(backend, data):
    x = expected = integers(data.draw(EXTENTS), data.draw(EXTENTS), limit=2)
    chain = []
    for _ in range(data.draw(st.integers(2, 7))):
        offered = steps(backend, expected.shape, data.draw(st.integers(0, 1)), data.draw(EXTENTS))
        write, evaluate = offered[data.draw(st.sampled_from(sorted(offered)))]
        if np.abs(following := evaluate(expected)).sum() < 2**24:  # f32 stays exact, in any order of summation
            chain.append(write)
            expected = following

    def formula(tile):
        for write in chain:
            tile = write(tile)
        return tile

    check(backend, formula, expected, x, warps=WARPS)
