"""Reductions, scans and changes of shape and layout, against NumPy.

An op meets two kinds of layout: that of a wide load, and that of a product's result.
"""

import re

import numpy as np
import pytest

from test.lowering.small_kernels import as_accumulator, check, integers, on_every_target, warp_multiplier
from trilith.dialect.mlir import ir
from trilith.language.arithmetic import Variable, loop, when, where
from trilith.language.tiles import (
    Shared,
    concat,
    convert,
    fold,
    full,
    iota,
    part,
    pick,
    reduce,
    running_sum,
    transpose,
)

both_axes = pytest.mark.parametrize("axis", [0, 1])
both_layouts = pytest.mark.parametrize("lay_out", [lambda _, tile: tile, as_accumulator], ids=["loaded", "product"])
# Tiles with fewer elements than threads are replicated, and those of 16 bits share registers.
odd_tiles = pytest.mark.parametrize(
    ("shape", "dtype", "warps"),
    [((4, 8), np.int32, 4), ((2, 128), np.float16, 1), ((128, 2), np.int64, 2)],
    ids=["replicated", "halves", "i64"],
)


@on_every_target
@both_axes
@both_layouts
def test_reduce(backend, axis, lay_out):
    def formula(tile):
        tile = lay_out(backend, tile)
        return reduce(tile, "sum", axis) + reduce(tile, "max", axis) * 256 - reduce(tile, "min", axis) * 16

    x = integers(64, 32, limit=1000)
    expected = x.sum(axis, keepdims=True) + x.max(axis, keepdims=True) * 256 - x.min(axis, keepdims=True) * 16
    check(backend, formula, expected, x)


@on_every_target
@both_axes
@both_layouts
def test_scan(backend, axis, lay_out):
    x = integers(64, 32)
    check(backend, lambda tile: running_sum(lay_out(backend, tile), axis), x.cumsum(axis), x)


@on_every_target
@both_axes
@odd_tiles
def test_reduce_and_scan_of_odd_tiles(backend, axis, shape, dtype, warps):
    def formula(tile):
        return running_sum(tile, axis) - reduce(tile, "sum", axis) + reduce(tile, "min", axis)

    x = integers(*shape, dtype=dtype)
    expected = x.cumsum(axis) - x.sum(axis, keepdims=True) + x.min(axis, keepdims=True)
    check(backend, formula, expected.astype(dtype), x, warps=warps)


@on_every_target
@both_layouts
def test_broadcasts_of_both_reductions_meet_their_source(backend, lay_out):
    def formula(tile):
        tile = lay_out(backend, tile)
        return tile - reduce(tile, "max", 0) + reduce(tile, "sum", 1) * reduce(reduce(tile, "sum", 0), "max", 1)

    x = integers(64, 32)
    check(backend, formula, x - x.max(0) + x.sum(1, keepdims=True) * x.sum(0).max(), x)


@on_every_target
@both_layouts
@pytest.mark.parametrize(("offsets", "shape"), [((0, 16), (64, 16)), ((48, 0), (16, 32)), ((6, 21), (2, 1))], ids=str)
def test_slice(backend, lay_out, offsets, shape):
    x, ((top, left), (rows, columns)) = integers(64, 32, limit=1000), (offsets, shape)
    expected = x[top : top + rows, left : left + columns]
    check(backend, lambda tile: part(lay_out(backend, tile), offsets, shape), expected, x)


@on_every_target
@both_axes
@both_layouts
def test_concat(backend, axis, lay_out):
    def formula(first, second):
        return concat([lay_out(backend, first), second, full((64, 16), 3.0), first], axis)

    x, y = integers(64, 16), integers(64, 16, seed=1)
    check(backend, formula, np.concatenate([x, y, np.full_like(x, 3), x], axis), x, y)


@on_every_target
@both_axes
def test_concat_of_replicated_parts_is_laid_out_by_its_user(backend, axis):
    def formula(whole, *parts):
        return concat(parts, axis) + as_accumulator(backend, whole)

    whole = integers(64, 16)
    parts = np.split(integers(64, 16, seed=1), 4, axis)
    check(backend, formula, whole + np.concatenate(parts, axis), whole, *parts)


@on_every_target
@both_layouts
def test_a_tile_meets_its_transpose(backend, lay_out):
    def formula(tile):
        tile = lay_out(backend, tile)
        return tile * 2 + transpose(tile)

    x = integers(64, 64, limit=1000)
    check(backend, formula, x * 2 + x.T, x)


@on_every_target
@odd_tiles
def test_transpose_of_odd_tiles(backend, shape, dtype, warps):
    x = integers(*shape, dtype=dtype, limit=1000)
    check(backend, transpose, x.T, x, warps=warps)


@on_every_target
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("shape", [(64, 32), (8, 128), (16, 4)], ids=str)
def test_transposed_views_of_shared_memory(backend, dtype, shape):
    def formula(tile):
        written, read = Shared.allocate(shape[::-1], tile.element), Shared.allocate(shape, tile.element)
        written.T.store(tile)
        read.store(tile)
        return written.load() * 2 + read.T.load()

    x = integers(*shape, dtype=dtype, limit=500)
    check(backend, formula, 3 * x.T, x)


@on_every_target
def test_convert_by_shuffles(backend):
    def formula(tile):
        product = as_accumulator(backend, convert(tile.to(ir.F32Type.get())))
        return convert(product.to(tile.element))

    x = integers(64, 64, dtype=np.float16, limit=1000)
    assert ways_of(check(backend, formula, x, x)) in ({"shuffle"}, None)


@on_every_target
def test_convert_by_renaming(backend):
    x = integers(64, 64, limit=1000)
    assert ways_of(check(backend, convert, x, x)) in (set(), None)


@on_every_target
@pytest.mark.parametrize("kind", ["f32", "f16", "i1"])
def test_convert_through_shared_memory(backend, kind):
    """From a product whose warps split the rows to one whose warps split the columns."""

    def formula(tile):
        f16, f32 = ir.F16Type.get(), ir.F32Type.get()
        by_rows = as_accumulator(backend, tile)
        moved = convert({"f32": by_rows, "f16": by_rows.to(f16), "i1": by_rows > 0}[kind]).to(f32)
        return warp_multiplier(backend, 4)(full((64, 32), 0.0).to(f16), full((32, 64), 0.0).to(f16), moved).wait()

    x = integers(64, 64, limit=1000)
    assert ways_of(check(backend, formula, (x > 0).astype(x.dtype) if kind == "i1" else x, x)) in ({"shared"}, None)


def ways_of(statistics):
    """How the emulator saw data move between lanes. A GPU does not say."""
    if statistics is None:
        return None
    ways = {"shuffle": "bfly|permlane|dpp|swizzle", "shared": r"st\.shared|stmatrix|ds_write"}
    return {way for way, pattern in ways.items() if re.search(pattern, " ".join(statistics.instructions))}


@on_every_target
@both_layouts
def test_masks_compare_coordinates_with_any_bound(backend, lay_out):
    def formula(tile, bounds):
        columns = iota(tile.shape, 1)
        tests = columns < bounds, columns <= bounds, columns > bounds, columns >= bounds, columns == bounds
        tile = lay_out(backend, tile)
        for test in (*tests, columns != bounds, iota(tile.shape, 0) < columns):
            tile = where(test, tile * 2 + 1, tile * 2)
        return tile

    x, columns = integers(64, 32), np.arange(32)
    bounds = np.array([-(2**31), 2**31 - 1, *range(-10, 52)], np.int32)[:, None]
    tests = columns < bounds, columns <= bounds, columns > bounds, columns >= bounds, columns == bounds
    expected = x
    for test in (*tests, columns != bounds, np.arange(64)[:, None] < columns):
        expected = expected * 2 + test
    check(backend, formula, expected, x, bounds)


@on_every_target
def test_loops_and_branches_carry_tiles_whose_layouts_differ(backend):
    def formula(tile):
        carried = Variable(tile)
        with loop(0, 3, carry=[carried]) as step:
            carried.set(transpose(as_accumulator(backend, carried)) + tile)
            with when(step == 1, carry=[carried]):
                carried.set(running_sum(carried, 0))
        return carried

    x = expected = integers(64, 64)
    for step in range(3):
        expected = (expected.T + x).cumsum(0) if step == 1 else expected.T + x
    check(backend, formula, expected, x)


@on_every_target
@both_layouts
@pytest.mark.parametrize(("group", "columns"), [(4, 64), (16, 64), (8, 16), (64, 16)])
def test_fold(backend, lay_out, group, columns):
    x = integers(64, columns, limit=1000)
    check(backend, lambda tile: fold(lay_out(backend, tile), group), x.reshape(-1, group, columns).sum(1), x)


@on_every_target
@pytest.mark.parametrize("shape", [(1, 256), (1, 8), (8, 64)], ids=str)
def test_reductions_of_integers_across_a_whole_warp(backend, shape):
    def formula(tile):
        return concat([reduce(tile, kind) for kind in ("sum", "max", "min", "sum")])

    x = integers(*shape, dtype=np.int32, limit=1000)
    check(backend, formula, np.stack([x.sum(1), x.max(1), x.min(1), x.sum(1)], 1).astype(np.int32), x, warps=1)


@on_every_target
@both_axes
@both_layouts
@pytest.mark.parametrize(("group", "member"), [(16, 11), (32, 0)])
def test_pick(backend, axis, lay_out, group, member):
    x = integers(64, 32, limit=1000)
    expected = x.take(np.arange(x.shape[axis]) // group * group + member, axis)
    check(backend, lambda tile: pick(lay_out(backend, tile), group, member, axis), expected, x)


@on_every_target
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(("offsets", "shape"), [((64, 32), (64, 32)), ((5, 0), (1, 128)), ((0, 77), (128, 1))], ids=str)
def test_parts_of_a_shared_tile_and_of_its_transpose(backend, dtype, offsets, shape):
    def formula(tile):
        shared = Shared.allocate(tile.shape, tile.element)
        shared.store(tile)
        return shared.part(offsets, shape) * 2 + shared.T.part(offsets, shape)

    x, ((top, left), (rows, columns)) = integers(128, 128, dtype=dtype, limit=500), (offsets, shape)
    check(backend, formula, (x * 2 + x.T)[top : top + rows, left : left + columns], x)
