"""Each form of `tile.mma`, against NumPy. Most operands are small whole numbers, so that results are exact."""

import numpy as np
import pytest

from test.backends import EMULATORS, GPUS, Backend, on
from test.lowering.small_kernels import check, integers, on_every_target, on_hopper, run, warp_multiplier
from trilith.dialect.mlir import ir
from trilith.dialect.targets import TARGETS
from trilith.language.arithmetic import Variable, loop
from trilith.language.tiles import Multiplier, Shared, full, repeat_rows, transpose

CDNA = Backend("emulator", "gfx950")


def registers(tile):
    return tile


def shared(tile):
    held = Shared.allocate(tile.shape, tile.element)
    held.store(tile)
    return held


def transposed(tile):
    return shared(transpose(tile)).T


every_form = pytest.mark.parametrize(
    ("place_a", "place_b"),
    [(registers, registers), (registers, transposed), (shared, shared), (transposed, transposed)],
)


def check_product(backend, multiply, m, n, k, place_a=shared, place_b=shared, dtype=np.float16, **options):
    a, b, c = integers(m, k, dtype=dtype), integers(k, n, dtype=dtype, seed=1), integers(m, n, seed=2)
    expected = a.astype(np.float32) @ b.astype(np.float32) + c
    return check(backend, lambda a, b, c: multiply(place_a(a), place_b(b), c).wait(), expected, a, b, c, **options)


@on_every_target
@every_form
def test_warp_products(backend, place_a, place_b):
    check_product(backend, warp_multiplier(backend), 64, 32, 64, place_a, place_b)


@on_every_target
@pytest.mark.parametrize("place_b", [registers, shared])
def test_each_warp_keeps_to_its_block_on_the_diagonal(backend, place_b):
    multiply = warp_multiplier(backend)
    a, b, factors = (integers(*shape, dtype=np.float16, seed=shape[0]) for shape in ((64, 32), (32, 128), (4, 32)))
    blocks = (a * factors.repeat(16, 0)).astype(np.float32).reshape(4, 16, 32) @ np.hsplit(b.astype(np.float32), 4)

    def diagonal(a, b, factors):
        return multiply.diagonal_blocks(a * repeat_rows(factors, 16), place_b(b))

    check(backend, diagonal, blocks.reshape(64, 32), a, b, factors)
    stacked = a.astype(np.float32).reshape(4, 16, 32) @ b.T.astype(np.float32).reshape(4, 32, 32)
    check(backend, lambda a, b: multiply.blockwise(a, place_b(b)), stacked.reshape(64, 32), a, b.T.copy())


def f32_multiplier(backend, column_warps=1):
    return Multiplier("mma_f32" if TARGETS[backend.target].f32_mma else "fma", column_warps)


@on_every_target
@every_form
def test_f32_products(backend, place_a, place_b):
    for multiply in {f32_multiplier(backend), Multiplier("fma")}:
        check_product(backend, multiply, 32, 16, 32, place_a, place_b, np.float32, warps=2)


@on_hopper
@every_form
@pytest.mark.parametrize("k", [16, 32, 128])
def test_warpgroup_products(backend, place_a, place_b, k):
    """The length of a row in shared memory decides its swizzle, and how many panels it has."""
    check_product(backend, Multiplier("wgmma"), 64, k, k, place_a, place_b)


@on_every_target
@pytest.mark.parametrize(("warps", "column_warps", "m", "n"), [(1, 1, 32, 16), (4, 2, 64, 64), (4, 4, 16, 64)])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_splits_among_warps(backend, warps, column_warps, m, n, dtype):
    multiply = (warp_multiplier if dtype == np.float16 else f32_multiplier)(backend, column_warps)
    check_product(backend, multiply, m, n, 32, registers, shared, dtype, warps=warps)


@on_hopper
@pytest.mark.parametrize(("warps", "column_warps", "m", "n"), [(4, 1, 128, 16), (8, 1, 128, 256), (8, 2, 64, 64)])
@pytest.mark.parametrize(("place_a", "place_b"), [(registers, shared), (shared, transposed), (transposed, shared)])
def test_splits_among_warpgroups(backend, warps, column_warps, m, n, place_a, place_b):
    check_product(backend, Multiplier("wgmma", column_warps), m, n, 32, place_a, place_b, warps=warps)


@every_form
@pytest.mark.parametrize(("warps", "column_warps", "m", "n"), [(1, 1, 64, 32), (4, 2, 64, 128)])
def test_wide_products(place_a, place_b, warps, column_warps, m, n):
    check_product(CDNA, Multiplier("mfma_32x32x16", column_warps), m, n, 32, place_a, place_b, warps=warps)


@pytest.mark.parametrize("instruction", TARGETS["gfx950"].warp_mmas)
@pytest.mark.parametrize("place_b", [shared, transposed])
def test_chained_products_read_b_in_the_order_of_a_with_no_conflict(instruction, place_b):
    """The second B is worked on in registers, and so has a layout of its own."""

    def formula(a, b, c):
        multiply = Multiplier(instruction)
        return multiply(multiply(a, b).wait().to(a.element), place_b(c).load() * 2.0).wait()

    a, b, c = (integers(64, 64, dtype=np.float16, limit=3, seed=seed) for seed in range(3))
    counts = check(CDNA, formula, a.astype(np.float32) @ b @ c * 2, a, b, c, warps=2)
    assert counts.instructions["s_barrier"] == 2  # One for each warp: c alone goes through shared memory, once.
    assert not any("permlane" in name or "dpp" in name for name in counts.instructions)
    assert ("ds_read_b64_tr_b16" in counts.instructions) == (place_b is shared)
    assert counts.bank_conflicts == 0


def best_multiplier(backend):
    return Multiplier("wgmma") if backend.target == "sm_90a" else warp_multiplier(backend)


@on_every_target
@pytest.mark.parametrize("place_b", [registers, shared, transposed])
def test_a_result_feeds_the_next_product(backend, place_b):
    def formula(a, b, c):
        multiply = best_multiplier(backend)
        return multiply(multiply(a, place_b(b)).wait().to(a.element), place_b(c)).wait()

    a, b, c = (integers(64, 64, dtype=np.float16, limit=3, seed=seed) for seed in range(3))
    check(backend, formula, a.astype(np.float32) @ b.astype(np.float32) @ c.astype(np.float32), a, b, c)


@on_every_target
def test_products_in_flight_are_chained_and_waited_for_in_any_order(backend):
    def formula(a, b):
        multiply, left, right = best_multiplier(backend), shared(a), shared(b)
        first, second = multiply(left, right), multiply(right, left)
        third, fourth = multiply(left, left.T, first), multiply(right.T, right)
        return third.wait() + fourth.wait() * 2 - second.wait()

    a, b = integers(64, 64), integers(64, 64, seed=1)
    check(backend, formula, a @ b + a @ a.T + b.T @ b * 2 - b @ a, a.astype(np.float16), b.astype(np.float16))


@on_every_target
def test_a_loop_accumulates_with_an_a_that_it_does_not_change(backend):
    def formula(a, b):
        total = Variable(full((64, 32), 0.0))
        with loop(0, 3, carry=[total]) as step:
            total.set(best_multiplier(backend)(a, b + step.to(b.element), total).wait())
        return total

    a, b = integers(64, 32), integers(32, 32, seed=1)
    check(backend, formula, a @ (3 * b + 3), a.astype(np.float16), b.astype(np.float16))


@on_every_target
def test_bf16_products(backend):
    if backend.target == "sm_75":
        pytest.skip("sm_75 has no bf16 products")

    def formula(a, b):
        return best_multiplier(backend)(a.to(ir.BF16Type.get()), shared(b.to(ir.BF16Type.get()))).wait()

    a, b = integers(64, 32) * 2**20, integers(32, 32, seed=1)
    check(backend, formula, a @ b, a, b)


@on(*(each for each in EMULATORS if TARGETS[each.target].f32_mma), quick=True)
@pytest.mark.parametrize(("place_a", "place_b"), [(shared, shared), (shared, transposed), (transposed, shared)])
def test_f32_products_use_the_matrix_units_with_no_bank_conflict(backend, place_a, place_b):
    counts = check_product(backend, Multiplier("mma_f32"), 32, 32, 64, place_a, place_b, np.float32, warps=2)
    assert any("mma" in name or "mfma" in name for name in counts.instructions)
    assert counts.bank_conflicts == 0


def f32_product(backend, a, b):
    """`a @ b` for 16 x k and k x 16, in tiles of 64 along k."""

    def body(item, result, left, right):
        total = Variable(full((16, 16), 0.0))
        with loop(0, right.size(0), 64, carry=[total]) as start:
            rows, columns = (each.box([start, 0], [64, 16]).load() for each in (left, right))
            total.set(f32_multiplier(backend)(shared(rows).T, columns, total).wait())
        result.box([0, 0], [16, 16]).store(total)

    return run(backend, body, np.zeros((16, 16), np.float32), a.T.astype(np.float32), b.astype(np.float32), warps=1)[0]


def full_width(*shape, seed=0):
    """f32 numbers from 1 to 2, as float64."""
    return np.random.default_rng([seed, *shape]).uniform(1, 2, shape).astype(np.float32).astype(np.float64)


@on_every_target
def test_f32_products_keep_every_piece_and_term(backend):
    """Each sum has one term, so no error hides among others. A product with a low piece is about 2^-12 of it."""
    a, b = full_width(16, 64) * np.eye(64)[1::4], -full_width(64, 16)
    np.testing.assert_allclose(f32_product(backend, a, b), a @ b, rtol=2**-19)


@on_every_target
@pytest.mark.parametrize("along", ["rows and columns", "k", "elements"])
def test_f32_products_keep_the_range_of_f32(backend, along):
    """Along k, B is large just where A is small, so that every term counts and no scale of a row would serve."""
    powers = np.random.default_rng(0).integers
    a_powers, b_powers = {
        "rows and columns": (powers(-55, 55, (16, 1)), powers(-55, 55, (1, 16))),
        "k": (np.linspace(-105, 105, 64).round(), -np.linspace(-105, 105, 64).round()[:, None]),
        "elements": (powers(-60, 60, (16, 64)), powers(-60, 60, (64, 16))),
    }[along]
    a, b = full_width(16, 64) * 2.0**a_powers, full_width(64, 16) * 2.0**b_powers
    np.testing.assert_allclose(f32_product(backend, a, b), a @ b, rtol=2**-19)


@on_every_target
def test_f32_products_at_the_ends_of_f32(backend):
    """The largest number stays finite, a subnormal one counts, and what is not finite spoils only its own row."""
    a, b = np.zeros((16, 64)), np.full((64, 16), 0.5)
    a[:5, 0], b[1] = [np.finfo(np.float32).max, np.finfo(np.float32).min, 0, np.nan, np.inf], 2.0**100
    a[2, 1] = 3 * 2.0**-130
    found, finite = f32_product(backend, a, b), np.isfinite(a).all(axis=1)
    np.testing.assert_allclose(found[finite], a[finite] @ b, rtol=2**-21)
    assert not np.isfinite(found[~finite]).any()


@on(*(each for each in (*EMULATORS, *GPUS) if TARGETS[each.target].f32_mma), quick=True)
def test_a_long_f32_sum_does_not_drift(backend):
    """Matrix units truncate. Were the running sum theirs, a GPU would lose 2^-24 of it or so at each instruction."""
    terms = 2**16 if backend.device == "cuda" else 2**11
    a, b = full_width(16, terms), full_width(terms, 16)
    errors = f32_product(backend, a, b) / (a @ b) - 1
    assert abs(errors.mean()) < 1e-6 and abs(errors).max() < 1e-5
