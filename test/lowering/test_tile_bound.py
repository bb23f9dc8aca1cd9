"""Branches and loops that each warp takes only as far as its own rows need, against NumPy."""

import numpy as np
import pytest

from test.backends import EMULATORS, on
from test.lowering.small_kernels import as_accumulator, check, integers, on_every_target, warp_multiplier
from trilith.language.arithmetic import Variable, loop, when, where
from trilith.language.tiles import Shared, bound, convert, full, reduce


def column(values):
    """One for each of 64 rows, and 0 where none is given."""
    return np.array([[values.get(row, 0)] for row in range(64)], dtype=np.int32)


@on_every_target
@pytest.mark.parametrize("lay_out", [lambda _, tile: tile, as_accumulator], ids=["loaded", "product"])
def test_a_loop_runs_as_long_as_any_row_needs(backend, lay_out):
    """Each row finds its own count, so the largest lies in another lane or register in each warp."""

    def formula(tile):
        total = Variable(lay_out(backend, tile))
        counts = reduce(where(total > 90, 1, 0), "sum") - 1
        with loop(0, bound(counts), carry=[total]) as step:
            total.set(where(step < counts, total * 2, total))
        return total.snapshot()

    x = integers(64, 32)
    for row, count in {0: 3, 15: 9, 22: 2, 63: 6}.items():  # Rows 32 to 47 all have a count of -1.
        x[row, :count] = 100
    check(backend, formula, x * 2 ** np.maximum((x > 90).sum(1, keepdims=True) - 1, 0).astype(np.float32), x)


def product_where_wanted(backend, wanted):
    def formula(a, b, wanted):
        right, left = Shared.allocate(b.shape, b.element), convert(a)
        right.store(b)
        total = Variable(full((64, 32), 0.0))
        with when(bound(wanted != 0), carry=[total]):
            total.set(where(wanted != 0, warp_multiplier(backend)(left, right).wait(), total))
        return total.snapshot()

    a, b = integers(64, 32, dtype=np.float16), integers(32, 32, dtype=np.float16)
    return check(backend, formula, np.where(wanted, a.astype(np.float32) @ b.astype(np.float32), 0), a, b, wanted)


@on_every_target
def test_a_branch_is_taken_for_any_one_row(backend):
    product_where_wanted(backend, column({0: 1, 31: 1, 42: 1}))


@on(*EMULATORS, quick=True)
def test_a_warp_whose_rows_want_nothing_skips_the_branch(backend):
    def products(rows):
        counts = product_where_wanted(backend, column(dict.fromkeys(rows, 1))).instructions
        return sum(count for name, count in counts.items() if "mma" in name or "mfma" in name)

    assert products([]) == 0 < 4 * products([21]) == products(range(64))
