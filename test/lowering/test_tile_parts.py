"""Parts of shared tiles, members of groups and hints to the back ends, against NumPy."""

import numpy as np
import pytest

from test.lowering.small_kernels import as_accumulator, check, integers, on_every_target, warp_multiplier
from trilith.language.tiles import Shared, full, iota, pick, rematerialize, schedule_barrier


def in_shared(tile):
    shared = Shared.allocate(tile.shape, tile.element)
    shared.store(tile)
    return shared


@on_every_target
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("lay_out", [lambda _, tile: tile, as_accumulator], ids=["loaded", "product"])
def test_pick(backend, axis, lay_out):
    choices = [(1, 0), (2, 1), (8, 3), (16, 0), (32, 21)]

    def formula(tile):
        tile = lay_out(backend, tile)
        return sum(pick(tile, group, member, axis) * 8**n for n, (group, member) in enumerate(choices))

    x = integers(64, 32)
    places = np.arange(x.shape[axis])
    expected = sum(x.take(places // group * group + member, axis) * 8**n for n, (group, member) in enumerate(choices))
    check(backend, formula, expected, x)


@on_every_target
def test_part_of_a_shared_tile(backend):
    x = integers(64, 64)
    check(backend, lambda tile: in_shared(tile).part((48, 8), (16, 8)), x[48:, 8:16], x)


@on_every_target
def test_strided_rows_change_places_within_their_runs(backend):
    def formula(tile):
        source, result = in_shared(tile), Shared.allocate(tile.shape, tile.element)
        for member in range(4):
            result.store_strided(source.load_strided(4, member) + member, (member + 1) % 4)
        return result.load()

    x = integers(64, 64)
    runs = x.reshape(16, 4, 64) + np.arange(4, dtype=x.dtype)[:, None]
    check(backend, formula, np.roll(runs, 1, axis=1).reshape(64, 64), x)


@on_every_target
def test_parts_as_operands(backend):
    def formula(a, b):
        left, right = in_shared(a).T.part((0, 32), (64, 32)), in_shared(b).part((32, 48), (32, 16))
        return warp_multiplier(backend)(left, right).wait()

    a, b = integers(128, 64, dtype=np.float16), integers(64, 64, dtype=np.float16)
    check(backend, formula, a.T[:, 32:64].astype(np.float32) @ b[32:, 48:].astype(np.float32), a, b)


@on_every_target
def test_hints_change_no_result(backend):
    def formula(tile):
        shared = in_shared(tile)
        schedule_barrier(tile, full((8, 8), 1.0))
        rematerialize()
        return shared.T.load() + iota((32, 32), 1).to(tile.element)

    x = integers(32, 32)
    check(backend, formula, x.T + np.arange(32, dtype=np.float32), x)
