"""Swizzles, access plans and bank conflicts, against the instruction sets' own definitions."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import strategies as st

from test.dialect.layout_strategies import (
    WIDTHS,
    for_all,
    held,
    powers_of_two,
    register_layouts,
    row_major,
    shapes,
    xor_table,
)
from trilith._emulator.banks import count_conflicts
from trilith.dialect.instructions import INSTRUCTIONS
from trilith.dialect.layout import LinearMap, RegisterLayout, SharedAccess, SharedLayout, plan_access
from trilith.dialect.layout.fragments import Product
from trilith.dialect.layout.swizzle_search import search_swizzle
from trilith.dialect.targets import TARGETS


@for_all(shapes(most=8), WIDTHS)
def test_the_swizzle_is_that_of_tma(shape, width):
    """Within a panel, bits 7 to 9 of an address flip bits 4 to 6, as far as a row of the panel reaches."""
    layout, (rows, columns) = SharedLayout.swizzled(shape, width), shape
    span = min(columns * width, 128)
    row, column = np.divmod(np.arange(rows * columns), columns)
    panel, within = np.divmod(column * width, span)
    plain = (panel * rows + row) * span + within
    expected = plain ^ (plain >> 3 & (span - 1) & 0x70)
    assert layout.is_valid
    assert np.array_equal(xor_table(layout.offset_of.bases) * width, expected)


@for_all(shapes(), WIDTHS)
def test_a_transposed_view_keeps_every_offset(shape, width):
    layout = SharedLayout.swizzled(shape, width)
    offsets, transposed = (xor_table(each.offset_of.bases) for each in (layout, layout.transposed()))
    assert np.array_equal(transposed.reshape(shape[::-1]), offsets.reshape(shape).T)


@for_all(st.lists(st.integers(0, 9), min_size=2, max_size=4))
def test_a_valid_layout_gives_each_element_one_offset(bases):
    assert SharedLayout((2, 4), tuple(bases)).is_valid == (sorted(xor_table(bases)) == list(range(8)))


def received(access, lanes):
    """The offsets that one instruction hands to each [warp, lane], in the order of its elements."""
    starts, lane = xor_table(access.addresses.bases).reshape(-1, lanes), np.arange(lanes)[:, None]
    element = np.arange(1 << len(access.group))
    if access.instruction is None:
        supplier, step = lane, element
    elif access.instruction == "ds_read_b64_tr_b16":  # Each 16 lanes read 4 rows of 16 and receive a column each.
        supplier, step = lane // 16 * 16 + element * 4 + lane % 16 // 4, lane % 4
    elif access.instruction.endswith(".trans"):
        supplier, step = element // 2 * 8 + lane % 4 * 2 + element % 2, lane // 4
    else:
        supplier, step = element // 2 * 8 + lane // 4, lane % 4 * 2 + element % 2
    return starts[:, supplier] + step


def check_plan(layout, shared, width, offered):
    access = plan_access(layout, shared, width, offered)
    assert set(access.group) <= set(layout.registers)
    offsets = received(access, 1 << len(layout.lanes))
    for corner in xor_table([basis for basis in layout.registers if basis not in access.group]).tolist():
        elements = xor_table(shared.offsets)[offsets ^ shared.offset_of(corner)]
        assert np.array_equal(elements, held(replace(layout, registers=access.group)) ^ corner)
        assert shared.offset_of(corner) * width % access.lane_bytes == 0
    assert not (xor_table(access.addresses.bases) * width % access.lane_bytes).any()
    assert access.lane_bytes <= 16
    return access


def stored(shape, width, transposed):
    return SharedLayout.swizzled(shape[::-1], width).transposed() if transposed else SharedLayout.swizzled(shape, width)


@for_all(register_layouts(), WIDTHS, st.booleans())
def test_any_plan_moves_the_right_elements_from_aligned_addresses(layout, width, transposed):
    offered = TARGETS["sm_80" if len(layout.lanes) == 5 else "gfx950"].matrix_loads
    check_plan(layout, stored(layout.shape, width, transposed), width, offered)


@for_all(st.sampled_from(list(TARGETS.values())), shapes(5, 7), st.sampled_from("ab"), st.booleans())
def test_operands_load_by_wide_instructions(target, shape, operand, transposed):
    (rows, columns), instruction = shape, INSTRUCTIONS[target.warp_mma]
    product = Product(instruction, rows, columns, columns if operand == "a" else rows, warps=2)
    access = check_plan(getattr(product, operand)(), stored(shape, 2, transposed), 2, target.matrix_loads)
    if target.vendor == "nvidia":
        assert access.instruction.startswith("ldmatrix.x4")
        assert access.bank_conflicts(2, target.lanes) == 0
    else:
        k_is_contiguous = (operand == "a") != transposed
        assert (access.instruction, access.lane_bytes) == ((None, 16) if k_is_contiguous else ("ds_read_b64_tr_b16", 8))


@pytest.mark.parametrize("suffix", ["", ".trans"])
@pytest.mark.parametrize(("count", "shape"), [(1, (8, 8)), (2, (16, 8)), (4, (16, 16))])
def test_each_matrix_store(count, shape, suffix):
    layout = RegisterLayout.of(shape, (2, 4, shape[1], 2 * shape[1], 4 * shape[1]), ())
    access = check_plan(layout, stored(shape, 2, bool(suffix)), 2, TARGETS["sm_90a"].matrix_stores)
    # One matrix that is not transposed is no wider than a plain store.
    assert access.instruction == (f"stmatrix.x{count}{suffix}" if count > 1 or suffix else None)


@for_all(shapes(5, 7), WIDTHS, powers_of_two(0, 2))
def test_coalesced_tiles_move_as_whole_vectors_without_conflicts(shape, width, warps):
    access = check_plan(
        RegisterLayout.coalesced(shape, width, 32, warps), SharedLayout.swizzled(shape, width), width, ()
    )
    assert (access.lane_bytes, access.bank_conflicts(width, 32)) == (16, 0)


@for_all(powers_of_two(0, 7))
def test_a_stride_conflicts_by_what_it_shares_with_the_banks(stride):
    access = SharedAccess(None, (), LinearMap.of(stride << bit for bit in range(5)), lane_bytes=4)
    assert access.bank_conflicts(4, lanes=32) == min(stride, 32) - 1


def test_lanes_that_read_one_word_do_not_conflict():
    assert SharedAccess(None, (), LinearMap((1, 0, 0, 0, 0)), lane_bytes=2).bank_conflicts(2, lanes=32) == 0


def test_without_a_swizzle_each_matrix_takes_eight_passes():
    layout = Product(INSTRUCTIONS["m16n8k16"], 16, 8, 64, warps=1).a()
    assert check_plan(layout, row_major((16, 64)), 2, ("ldmatrix.x4",)).bank_conflicts(2, lanes=32) == 4 * 7


def emulated_conflicts(access, width, lanes, writes):
    addresses = xor_table(access.addresses.bases)[:lanes] * width
    return count_conflicts(np.arange(lanes), addresses, access.lane_bytes, lanes, writes)


@for_all(register_layouts(), WIDTHS, st.booleans(), st.booleans())
def test_the_algebra_and_the_emulator_count_the_same_conflicts(layout, width, transposed, writes):
    access, lanes = plan_access(layout, stored(layout.shape, width, transposed), width), 1 << len(layout.lanes)
    assert access.bank_conflicts(width, lanes, writes) == emulated_conflicts(access, width, lanes, writes)


@for_all(register_layouts(), WIDTHS, st.booleans())
def test_a_swizzle_frees_any_one_access_of_conflicts_and_keeps_its_vectors(layout, width, writes):
    plain, lanes = row_major(layout.shape), 1 << len(layout.lanes)
    before = plan_access(layout, plain, width)
    piece_bytes = max(before.lane_bytes, 4)
    swizzled = search_swizzle(plain, width, piece_bytes, {before.contenders(width, lanes, writes): 1})
    after = plan_access(layout, swizzled, width, vector_bytes=before.lane_bytes)
    assert swizzled.is_valid and swizzled.keeps_runs(min(piece_bytes // width, layout.shape[0] * layout.shape[1]))
    assert after.lane_bytes == before.lane_bytes
    assert emulated_conflicts(after, width, lanes, writes) == 0
