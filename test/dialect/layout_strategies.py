"""Random layouts, and what a layout means when it is spelled out one place at a time."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from trilith.dialect.layout import RegisterLayout, SharedLayout, bits_of

WIDTHS = st.sampled_from([2, 4, 8])  # of an element, in bytes
LANE_BITS = st.sampled_from([5, 6])


def for_all(*strategies):
    """The same examples on every run, so that a change is never failed by luck."""
    return lambda test: settings(deadline=None, derandomize=True, max_examples=200)(given(*strategies)(test))


def powers_of_two(least, most):
    return st.integers(least, most).map(lambda bits: 1 << bits)


def shapes(least=0, most=6):
    return st.tuples(powers_of_two(least, most), powers_of_two(least, most))


@st.composite
def register_layouts(draw, shape=None, lane_bits=None, warp_bits=None):
    """Any canonical layout, replicated ones included."""
    shape = shape or draw(shapes())
    lane_bits = lane_bits or draw(LANE_BITS)
    count = lane_bits + (draw(st.integers(0, 3)) if warp_bits is None else warp_bits)
    bits = bits_of(shape[0] * shape[1] - 1)
    bases = draw(st.permutations(bits + (0,) * max(count - len(bits), draw(st.integers(0, 1)))))[:count]
    return RegisterLayout.of(shape, bases[:lane_bits], bases[lane_bits:])


def xor_table(bases):
    """The XOR of each subset of `bases`, without `LinearMap`."""
    chosen = np.arange(1 << len(bases))[:, None] >> np.arange(len(bases)) & 1
    return np.bitwise_xor.reduce(chosen * np.array(bases, np.int64), axis=1)


def held(layout):
    """The index of the element at each [warp, lane, register]."""
    return xor_table(layout.warps)[:, None, None] ^ xor_table(layout.lanes)[:, None] ^ xor_table(layout.registers)


def per_thread(indices):
    return [set(thread) for thread in indices.reshape(-1, indices.shape[-1]).tolist()]


def covers(layout):
    return np.array_equal(np.unique(held(layout)), np.arange(layout.shape[0] * layout.shape[1]))


def row_major(shape):
    return SharedLayout(shape, bits_of(shape[0] * shape[1] - 1))
