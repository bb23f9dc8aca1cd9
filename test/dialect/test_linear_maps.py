"""Linear maps over F2."""

import pytest
from hypothesis import strategies as st

from test.dialect.layout_strategies import for_all, shapes, xor_table
from trilith.dialect.layout import LinearMap, bits_of, is_power_of_two, log2, next_power_of_two
from trilith.dialect.layout.linear import axis_mask, transpose_index

BYTES = st.integers(0, 255)
MAPS = st.lists(st.integers(0, 31), max_size=8).map(LinearMap.of)


@for_all(MAPS, BYTES, BYTES)
def test_a_map_is_linear(linear, x, y):
    assert linear(x ^ y) == linear(x) ^ linear(y)


@for_all(MAPS)
def test_image_rank_and_support_agree_with_enumeration(linear):
    results = xor_table(linear.bases).tolist()
    assert linear.image() == results == [linear(x) for x in range(len(results))]
    assert 1 << linear.rank == len(set(results))
    assert set(bits_of(linear.support)) == {bit for result in results for bit in bits_of(result)}


@for_all(MAPS, MAPS, BYTES)
def test_composition(outer, inner, x):
    assert outer.after(inner)(x) == outer(inner(x))


@for_all(MAPS)
def test_a_map_has_a_right_inverse_just_if_it_reaches_every_string(linear):
    results = sorted(set(linear.image()))
    if results != list(range(len(results))):
        with pytest.raises(ValueError, match="does not reach every bit string"):
            linear.inverse()
        return
    inverse = linear.inverse()
    assert linear.after(inverse).image() == results
    redundant = (bit for bit, basis in enumerate(linear.bases) if basis in xor_table(linear.bases[:bit]))
    assert not any(inverse.support >> bit & 1 for bit in redundant)


@for_all(st.integers(1, 2**40) | st.integers(1, 70))
def test_powers_of_two(number):
    assert is_power_of_two(number) == (number.bit_count() == 1)
    assert 2 ** log2(number) <= number < 2 ** (log2(number) + 1)
    assert is_power_of_two(above := next_power_of_two(number))
    assert number <= above < 2 * number
    assert sum(bits_of(number)) == number
    assert all(map(is_power_of_two, bits_of(number)))


@for_all(shapes(), st.integers(0, 63), st.integers(0, 63))
def test_an_index_is_a_row_then_a_column(shape, row, column):
    (rows, columns), row, column = shape, row % shape[0], column % shape[1]
    index = row * columns + column
    assert (index & axis_mask(shape, 0), index & axis_mask(shape, 1)) == (row * columns, column)
    assert transpose_index(index, shape) == column * rows + row
