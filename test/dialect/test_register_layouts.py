"""Register layouts and conversions, judged by which thread holds which element."""

from dataclasses import replace

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

from test.dialect.layout_strategies import (
    LANE_BITS,
    WIDTHS,
    covers,
    for_all,
    held,
    per_thread,
    powers_of_two,
    register_layouts,
    shapes,
)
from trilith.dialect.layout import Conversion, RegisterLayout, classify

LAYOUTS = register_layouts()


def is_sound(layout):
    return layout.is_canonical and covers(layout)


@for_all(LAYOUTS)
def test_a_canonical_layout_covers_its_tile_and_no_thread_holds_an_element_twice(layout):
    assert is_sound(layout)
    assert {len(thread) for thread in per_thread(held(layout))} == {layout.count}
    assert layout.indices() == held(layout)[0, 0].tolist()
    assert layout.threads.image() == held(layout)[..., 0].ravel().tolist()


@for_all(LAYOUTS, st.integers(0, 4), st.integers(-1, 8192))
def test_a_layout_with_any_other_lane_basis_is_not_canonical(layout, lane_bit, basis):
    changed = replace(layout, lanes=(*layout.lanes[:lane_bit], basis, *layout.lanes[lane_bit + 1 :]))
    assert changed.is_canonical == (changed == layout)


@for_all(LAYOUTS, st.data())
def test_renaming_registers_keeps_the_canonical_form(layout, data):
    renamed = replace(layout, registers=tuple(data.draw(st.permutations(layout.registers))))
    assert renamed.canonical() == layout
    assert renamed.is_canonical == (renamed == layout)


@for_all(shapes(most=7), WIDTHS, LANE_BITS, powers_of_two(0, 3))
def test_a_coalesced_warp_reads_one_stretch_at_a_time(shape, width, lane_bits, warps):
    layout, size = RegisterLayout.coalesced(shape, width, 1 << lane_bits, warps), shape[0] * shape[1]
    assert is_sound(layout)
    assert layout.count == max(1, size // (warps << lane_bits))
    run = min(16 // width, shape[1], layout.count)
    assert layout.run_length() >= run
    assert held(layout)[0, :, :run].ravel().tolist() == [index % size for index in range(run << lane_bits)]


@for_all(LAYOUTS)
def test_run_length(layout):
    run, columns = layout.run_length(), layout.shape[1]
    assert (np.diff(held(layout).reshape(-1, run)) == 1).all()
    assert run in (columns, layout.count) or layout.indices()[run] != run
    assert run <= columns


@for_all(LAYOUTS)
def test_transposing_moves_nothing(layout):
    row, column = np.divmod(held(layout), layout.shape[1])
    assert per_thread(held(layout.transposed())) == per_thread(column * layout.shape[0] + row)
    assert layout.transposed().transposed() == layout


@for_all(LAYOUTS, shapes())
def test_shrinking_leaves_each_thread_what_a_broadcast_needs(layout, shape):
    rows, columns = shape = tuple(map(min, shape, layout.shape))
    row, column = np.divmod(held(layout), layout.shape[1])
    assert is_sound(layout.resized(shape))
    assert per_thread(held(layout.resized(shape))) == per_thread(row % rows * columns + column % columns)


@for_all(LAYOUTS, shapes())
def test_shrinking_undoes_both_ways_of_growing(layout, shape):
    shape = tuple(map(max, shape, layout.shape))
    grown, spread = layout.resized(shape), layout.spread(shape)
    assert is_sound(grown)
    assert is_sound(spread)
    assert grown.resized(layout.shape) == spread.resized(layout.shape) == layout
    assert all(spread.lanes) or spread.count == layout.count


@for_all(LAYOUTS, st.integers(0, 4095))
def test_elements_are_brought_together(layout, mask):
    mask &= layout.shape[0] * layout.shape[1] - 1
    by_warp, by_thread = layout.within_warps(mask), layout.within_threads(mask)
    assert is_sound(by_warp)
    assert is_sound(by_thread)
    assert all({index ^ mask for index in warp} == warp for warp in (set(each.ravel()) for each in held(by_warp)))
    assert all({index ^ mask for index in thread} == thread for thread in per_thread(held(by_thread)))
    assert (by_warp.within_warps(mask), by_thread.within_threads(mask)) == (by_warp, by_thread)


@for_all(LAYOUTS, WIDTHS)
def test_widening_needs_only_shuffles_and_never_shortens_a_run(layout, width):
    widened, wanted = layout.widened(width), 16 // width
    assert is_sound(widened)
    assert classify(layout, widened) != Conversion.SHARED
    assert min(widened.run_length(), wanted) >= min(layout.run_length(), wanted)
    columns_in_thread = 1 << sum(basis < layout.shape[1] for basis in layout.registers)
    if columns_in_thread >= wanted and not any(0 < basis < wanted for basis in layout.warps):
        assert widened.run_length() >= wanted


@for_all(LAYOUTS, powers_of_two(0, 4))
def test_a_warp_holds_the_sums_of_its_own_rows(layout, group):
    assume(group <= layout.shape[0])
    columns = layout.shape[1]
    source = layout.within_warps((group - 1) * columns)
    row, column = np.divmod(held(source), columns)
    folded = source.folded(group)
    assert is_sound(folded)
    for found, expected in zip(held(folded), row // group * columns + column, strict=True):
        assert set(found.ravel()) == set(expected.ravel())


def test_rows_that_share_a_warp_get_lanes_of_their_own():
    accumulator = RegisterLayout.of((16, 64), lanes=(2, 4, 64, 128, 256), warps=())
    assert accumulator.folded(4).lanes == (2, 4, 128, 32, 64)
    assert accumulator.folded(8).lanes == (2, 4, 32, 16, 8)


@st.composite
def pairs(draw):
    """Two layouts of one tile. Unrelated ones seldom share their warps, so half of them are a few swaps apart."""
    source = result = draw(LAYOUTS)
    if draw(st.booleans()):
        return source, draw(register_layouts(source.shape, len(source.lanes), len(source.warps)))
    for basis in source.registers[: draw(st.integers(0, 3))]:
        lanes = list(result.lanes)
        lanes[draw(st.integers(0, 4))] = basis
        result = RegisterLayout.of(source.shape, lanes, source.warps)
    return source, result


@for_all(pairs())
def test_a_conversion_is_classed_by_how_far_its_data_travels(pair):
    source, result = pair
    way = classify(source, result)
    assert way == classify(result, source)
    assert (way == Conversion.RENAME) == (per_thread(held(source)) == per_thread(held(result)))
    if way == Conversion.SHUFFLE:
        assert source.count == result.count
        assert all(set(old.ravel()) == set(new.ravel()) for old, new in zip(held(source), held(result), strict=True))
