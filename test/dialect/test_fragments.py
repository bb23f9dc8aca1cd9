"""Fragments against the instruction sets' formulas, and the layouts of whole products."""

import numpy as np
import pytest
from hypothesis import strategies as st

from test.dialect.layout_strategies import covers, for_all, held, powers_of_two, register_layouts
from trilith.dialect.instructions import INSTRUCTIONS
from trilith.dialect.layout import bits_of
from trilith.dialect.layout.fragments import Product

# The row and column of element i in a lane, as the PTX and CDNA4 manuals give them. MFMA is issued transposed.
MANUALS = {
    "m16n8k8": {
        "a": lambda lane, i: (lane // 4 + i // 2 * 8, lane % 4 * 2 + i % 2),
        "b": lambda lane, i: (lane % 4 * 2 + i, lane // 4),
        "c": lambda lane, i: (lane // 4 + i // 2 * 8, lane % 4 * 2 + i % 2),
    },
    "m16n8k16": {
        "a": lambda lane, i: (lane // 4 + i // 2 % 2 * 8, lane % 4 * 2 + i % 2 + i // 4 * 8),
        "b": lambda lane, i: (lane % 4 * 2 + i % 2 + i // 2 * 8, lane // 4),
        "c": lambda lane, i: (lane // 4 + i // 2 * 8, lane % 4 * 2 + i % 2),
    },
    "m16n8k8_tf32": {
        "a": lambda lane, i: (lane // 4 + i % 2 * 8, lane % 4 + i // 2 * 4),
        "b": lambda lane, i: (lane % 4 + i * 4, lane // 4),
        "c": lambda lane, i: (lane // 4 + i // 2 * 8, lane % 4 * 2 + i % 2),
    },
    "mfma_16x16x4": {
        "a": lambda lane, i: (lane % 16, lane // 16),
        "b": lambda lane, i: (lane // 16, lane % 16),
        "c": lambda lane, i: (lane % 16, lane // 16 * 4 + i),
    },
    "mfma_16x16x32": {
        "a": lambda lane, i: (lane % 16, lane // 16 * 8 + i),
        "b": lambda lane, i: (lane // 16 * 8 + i, lane % 16),
        "c": lambda lane, i: (lane % 16, lane // 16 * 4 + i),
    },
    "mfma_32x32x16": {
        "a": lambda lane, i: (lane % 32, lane // 32 * 8 + i),
        "b": lambda lane, i: (lane // 32 * 8 + i, lane % 32),
        "c": lambda lane, i: (lane % 32, i // 4 * 8 + lane // 32 * 4 + i % 4),
    },
}


@pytest.mark.parametrize("operand", "abc")
@pytest.mark.parametrize("name", MANUALS)
def test_one_instruction(name, operand):
    instruction = INSTRUCTIONS[name]
    layout = getattr(Product(instruction, instruction.m, instruction.n, instruction.k, warps=1), operand)()
    row, column = MANUALS[name][operand](*np.indices(held(layout)[0].shape))
    assert np.array_equal(held(layout)[0], row * layout.shape[1] + column)


@st.composite
def products(draw, column_warps=None):
    instruction = INSTRUCTIONS[draw(st.sampled_from(list(INSTRUCTIONS)))]
    row_warps, column_warps = draw(powers_of_two(0, 2)), column_warps or draw(powers_of_two(0, 1))
    least = instruction.m * row_warps, instruction.n * column_warps, instruction.k
    m, n, k = (extent * draw(powers_of_two(0, 2)) for extent in least)
    product = Product(instruction, m, n, k, row_warps * column_warps, column_warps)
    assert product.least_shape == least
    return product


@for_all(products(), st.data())
def test_each_warp_holds_just_the_rows_and_columns_that_its_results_need(product, data):
    order = tuple(data.draw(st.permutations(bits_of(product.k - 1))))
    a, b, c = product.a(order), product.b(order), product.c()
    assert all(covers(layout) and layout.canonical().is_canonical for layout in (a, b, c))
    assert held(c).size == product.m * product.n
    for left, right, results in zip(held(a), held(b), held(c), strict=True):
        rows, columns = (np.unique(each) for each in np.divmod(results, product.n))
        assert np.array_equal(np.unique(left), (rows[:, None] * product.k + np.arange(product.k)).ravel())
        assert np.array_equal(np.unique(right), (np.arange(product.k)[:, None] * product.n + columns).ravel())


@for_all(products(), st.data())
def test_a_and_b_take_any_order_of_k_alike(product, data):
    order = tuple(data.draw(st.permutations(bits_of(product.k - 1))))
    a_bits, b_bits = (len(each.registers.split()) for each in (product.instruction.a, product.instruction.b))
    natural_a, a = (held(product.a(each))[..., : 1 << a_bits] % product.k for each in (None, order))
    natural_b, b = (held(product.b(each))[..., : 1 << b_bits] // product.n for each in (None, order))
    assert set(zip(natural_a.flat, a.flat, strict=True)) == set(zip(natural_b.flat, b.flat, strict=True))
    found = product.k_order_of(product.a(order).canonical())
    assert product.a(found).canonical() == product.a(order).canonical()


@for_all(products(column_warps=1), powers_of_two(5, 7))
def test_a_result_can_be_the_next_a_as_it_lies(second, k):
    second = Product(second.instruction, second.m, second.n, k, second.warps)
    result = Product(second.instruction, second.m, k, 32, second.warps).c().canonical()
    order = second.k_order_of(result)
    assert sorted(order) == list(bits_of(k - 1))
    assert second.a(order).canonical() == result


@for_all(products(), st.data())
def test_no_order_is_offered_for_a_layout_that_it_would_not_give(product, data):
    natural = product.a()
    layout = data.draw(register_layouts(natural.shape, len(natural.lanes), len(natural.warps)))
    order = product.k_order_of(layout)
    assert order is None or product.a(order).canonical() == layout
