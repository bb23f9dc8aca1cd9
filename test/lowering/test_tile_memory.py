"""Boxes, gathers and scattered writes, against NumPy. Positions come from a buffer, so that none is folded."""

import numpy as np
import pytest

import trilith
from test.lowering.small_kernels import integers, on_every_target, on_hopper, run, write
from trilith.language.arithmetic import maximum, where
from trilith.language.tiles import Ring, Shared, iota, program_count, unsigned
from trilith.lowering.host import Workgroup

LARGEST = 2**31 - 1
# (row, column / 8, limit on rows), for a 32 x 64 box of a 50 x 72 matrix
PLACES = [
    (0, 0, 50),
    (7, 1, 20),
    (30, 3, LARGEST),
    (49, 8, 50),
    (50, 0, 99),
    (0, 9, 50),
    (10, 0, 10),
    (10, 0, 3),
    (10, 0, -LARGEST),
    (-1, 0, 50),
    (0, -1, 50),
    (-5, -3, 9),
    (-31, -7, LARGEST),
    (-32, 0, 50),
    (-3, 0, 0),
    (-LARGEST - 1, 0, 50),
    (LARGEST, 2**27, LARGEST),
]


def valid_part(array, origins, extents, limits):
    """The indices of an array that a box reaches, and of the box that they fill."""
    stops = [min(size, limits.get(axis, size)) for axis, size in enumerate(array.shape)]
    reached, filled = [], []
    for origin, stop, extent in zip(map(int, origins), stops, extents, strict=True):
        steps = np.array([step for step in range(extent) if 0 <= origin + step < stop], int)
        reached.append(origin + steps)
        filled.append(steps)
    return np.ix_(*reached), np.ix_(*filled)


def box_of(array, origins, extents, limits):
    box, (reached, filled) = np.zeros(extents, array.dtype), valid_part(array, origins, extents, limits)
    box[filled] = array[reached]
    return box


def directly(box, shape, element):
    return box.load(shape)


def by_copy(box, shape, element):
    shared = Shared.allocate(shape, element)
    shared.store(box)
    return shared.load()


def by_ring(box, shape, element):
    ring = Ring(2, shape, element)
    ring.fill(box)
    return ring.take()


every_way = pytest.mark.parametrize("read", [directly, by_copy, by_ring])


def check_boxes(backend, read, x, limited, signed=True, **options):
    def body(item, result, matrix, places):
        limits = {0: places.read(item, 2)} if limited else {}
        row = places.read(item, 0) if signed else unsigned(places.read(item, 0))
        box = matrix.box([row, places.read(item, 1) * 8], [32, 64], limits)
        result.box([item, 0, 0], [1, 32, 64]).store(read(box, (32, 64), matrix.element))

    limits = [{0: limit} if limited else {} for _, _, limit in PLACES]
    expected = np.stack([box_of(x, (p[0], p[1] * 8), (32, 64), each) for p, each in zip(PLACES, limits, strict=True)])
    expected[[row < 0 and not signed for row, _, _ in PLACES]] = 0
    arrays = np.full_like(expected, 77), x, np.array(PLACES, np.int32)
    np.testing.assert_array_equal(run(backend, body, *arrays, items=len(PLACES), **options)[0], expected)


@on_every_target
@every_way
@pytest.mark.parametrize("limited", [False, True], ids=["whole", "limited"])
def test_a_box_reads_zeros_where_it_is_not_valid(backend, read, limited):
    check_boxes(backend, read, 9 + integers(50, 72, dtype=np.float16), limited)


@on_every_target
def test_a_box_whose_unsigned_origin_is_negative_is_empty(backend):
    check_boxes(backend, by_ring, 9 + integers(50, 72, dtype=np.float16), limited=True, signed=False)


@pytest.mark.parametrize(
    ("origin", "by_tma"),
    [
        (lambda item, loaded: item * 32 + item // 3, True),
        (lambda item, loaded: maximum(loaded, 0) + (loaded & 7), True),
        (lambda item, loaded: unsigned(loaded) + 32, True),
        (lambda item, loaded: item * 32 - 1, False),
        (lambda item, loaded: item * 32 + -1, False),
        (lambda item, loaded: maximum(loaded, -1), False),
        (lambda item, loaded: where(item > 0, item, loaded), False),
    ],
)
def test_tma_takes_a_limit_only_if_the_origin_cannot_be_negative(origin, by_tma):
    def body(item, result, source, places):
        box = source.box([origin(item, places.read(item)), 0], [32, 64], {0: places.read(0)})
        result.box([0, 0], [32, 64]).store(by_ring(box, (32, 64), source.element))

    arrays = *np.empty((2, 0, 64), np.float16), np.empty(0, np.int32)
    scheduled = trilith.compile(write(body, "sm_90a", arrays, Workgroup(4), 2)).ir("scheduled")
    assert ("tile.tensor_copy" in scheduled) == by_tma


@on_every_target
@pytest.mark.parametrize(("dtype", "columns"), [(np.float16, 71), (np.float32, 72), (np.int64, 72)])
def test_a_ring_takes_any_element_and_any_row_length(backend, dtype, columns):
    check_boxes(backend, by_ring, 9 + integers(50, columns, dtype=dtype), limited=True)


@on_hopper
@pytest.mark.parametrize(("columns", "limited", "signed"), [(71, True, True), (72, False, True), (72, True, False)])
def test_a_producer_role_reads_zeros_where_a_box_is_not_valid(backend, columns, limited, signed):
    check_boxes(backend, by_ring, 9 + integers(50, columns, dtype=np.float16), limited, signed, producer_registers=56)


@on_every_target
@every_way
@pytest.mark.parametrize("limited", [(0,), (1,), (2,), (0, 1, 2)], ids=str)
def test_a_box_of_three_axes_with_limits_on_any(backend, read, limited):
    places = [
        (0, 0, 0, 9, 9, 9),
        (1, 3, 1, 3, 10, 3),
        (4, 15, 0, 5, 17, 1),
        (2, -1, 0, 5, 20, 5),
        (-2, -9, -1, 1, 4, 2),
    ]
    places = np.array(places, np.int32)
    x, extents, steps = 9 + integers(5, 20, 40, dtype=np.float16), (4, 16, 32), (1, 1, 8)

    def place(number):
        return [number(axis) * steps[axis] for axis in range(3)], {a: number(3 + a) * steps[a] for a in limited}

    def body(item, result, source, table):
        origins, limits = place(lambda field: table.read(item, field))
        tile = read(source.box(origins, extents, limits), (64, 32), source.element)
        result.box([item, 0, 0, 0], [1, *extents]).store(tile)

    expected = np.stack([box_of(x, origins, extents, limits) for origins, limits in (place(p.item) for p in places)])
    found, *_ = run(backend, body, np.full_like(expected, 77), x, places, items=len(places))
    np.testing.assert_array_equal(found, expected)


@on_every_target
@pytest.mark.parametrize("step", [8, 3], ids=["aligned", "unaligned"])
def test_a_store_writes_only_what_is_valid(backend, step):
    def body(item, result, values, places):
        origins = [item, places.read(item, 0), places.read(item, 1) * step]
        result.box(origins, [1, 32, 64], {1: places.read(item, 2)}).store(values.box([0, 0], [32, 64]).load())

    x, before = integers(32, 64, dtype=np.float16), np.full((len(PLACES), 50, 72), 77, np.float16)
    expected = before.copy()
    for matrix, (row, column, limit) in zip(expected, PLACES, strict=True):
        reached, filled = valid_part(matrix, (row, column * step), x.shape, {0: limit})
        matrix[reached] = x[filled]
    found, *_ = run(backend, body, before, x, np.array(PLACES, np.int32), items=len(PLACES))
    np.testing.assert_array_equal(found, expected)


@on_every_target
def test_a_strided_store_writes_only_the_rows_from_the_first_on(backend):
    def body(item, result, values):
        result.box([item - 5, 0], [64, 32]).store_strided(values.box([0, 0], [16, 32]).load(), 2)

    x, expected = integers(16, 32), np.full((56, 32), 77, np.float32)
    found, _ = run(backend, body, expected, x)
    expected[1::4] = x[1:15]
    np.testing.assert_array_equal(found, expected)


@on_every_target
def test_a_box_before_an_empty_buffer_reads_nothing(backend):
    def body(item, result, source):
        result.box([0, 0], [32, 64]).store(by_ring(source.box([item - 1, 0], [32, 64]), (32, 64), source.element))

    found, _ = run(backend, body, np.full((32, 64), 77, np.float16), np.empty((0, 64), np.float16))
    assert not found.any()


@on_every_target
def test_scalars_sizes_and_the_grid(backend):
    def body(item, result, values):
        total = values.read(item - 1) + values.size(0) * 100 + program_count() * 1000
        result.box([item], [1]).store(total.broadcast((1, 1)))

    found, _ = run(backend, body, np.zeros(5, np.int32), np.array([7, 8, 9], np.int32), items=5)
    assert found.tolist() == [5300, 5307, 5308, 5309, 5300]


@on_every_target
@pytest.mark.parametrize(("step", "dtype"), [(8, np.int32), (3, np.int64)], ids=["aligned", "unaligned"])
def test_gather_reads_zeros_outside_its_matrix(backend, step, dtype):
    def body(item, result, matrix, rows):
        gathered = matrix.gather(rows.box([0], [32]).load((32, 1)), (item - 1) * step, 32)
        result.box([item, 0, 0], [1, 32, 32]).store(gathered)

    x, rows = 9 + integers(20, 40, dtype=np.float16), integers(32, dtype=dtype, limit=14) + 10
    rows[:3] = np.iinfo(dtype).min, np.iinfo(dtype).max, 2**32 + 1 if dtype == np.int64 else -1
    padded = np.pad(x, ((0, 1), (step, 64)))[np.where((rows >= 0) & (rows < 20), rows, 20)]
    expected = np.stack([padded[:, item * step :][:, :32] for item in range(5)])
    np.testing.assert_array_equal(run(backend, body, np.full_like(expected, 77), x, rows, items=5)[0], expected)


@on_every_target
@pytest.mark.parametrize("shape", [(2, 8), (16, 32)], ids=["replicated", "whole"])
def test_scatter_skips_places_outside_its_buffer(backend, shape):
    def body(item, result, places, values):
        result.scatter(places.box([0, 0], shape).load(), values.box([0, 0], shape).load())

    x = integers(*shape, dtype=np.float16)
    places = np.random.default_rng(0).permutation(x.size).astype(np.int32).reshape(shape) * 2 - 5
    before, inside = np.full(x.size, 77, np.float16), (places >= 0) & (places < x.size)
    expected = before.copy()
    expected[places[inside]] = x[inside]
    np.testing.assert_array_equal(run(backend, body, before, places, x)[0], expected)


@on_every_target
def test_atomic_add_hands_out_each_number_once(backend):
    def body(item, counts, tickets):
        tickets.box([item, 0, 0], [1, 16, 32]).store(counts.atomic_add(iota((16, 32), 1) - 1, 1))

    counts, tickets = run(backend, body, np.zeros(30, np.int32), np.full((3, 16, 32), 77, np.int32), items=3)
    assert counts.tolist() == [48] * 30
    assert np.sort(tickets.reshape(48, 32), 0).T.tolist() == [[0] * 48, *[list(range(48))] * 30, [0] * 48]


@on_every_target
def test_a_shared_column_is_written_and_read_at_computed_places(backend):
    """A write outside the column is skipped, and a read wraps around."""
    places = np.random.default_rng(0).permutation(np.arange(-32, 96, dtype=np.int32)).reshape(32, 4)
    values = integers(32, 4, dtype=np.int64, limit=2**40)

    def body(item, result, places, values):
        column, where_to = Shared.allocate((64, 1), values.element), places.box([0, 0], [32, 4]).load()
        column.scatter(where_to, values.box([0, 0], [32, 4]).load())
        result.box([0, 0], [32, 4]).store(column.lookup(where_to + 1) - column.lookup(places.read(3, 1)))

    column, inside = np.zeros(64, np.int64), (places >= 0) & (places < 64)
    column[places[inside]] = values[inside]
    found, *_ = run(backend, body, np.zeros_like(values), places, values)
    np.testing.assert_array_equal(found, column[(places + 1) % 64] - column[places[3, 1] % 64])


LIST = np.array([5, 0, 19, -1, 20, 5, LARGEST, 7, 3, -LARGEST, 11], np.int32)  # of the rows of a buffer that has 20
STRETCHES = np.array([(0, 99), (2, 7), (8, 99), (11, 99), (4, 4), (-1, 99), (-5, 2)], np.int32)  # origin and limit


def check_listed_boxes(backend, read, heads, columns, **options):
    def body(item, result, source, rows, stretches):
        origins, limits = [stretches.read(item, 0), 1, 0], {0: stretches.read(item, 1)}
        box = source.listed_box(rows, origins, [8, heads, columns], limits)
        result.box([item, 0, 0, 0], [1, 8, heads, columns]).store(read(box, (8 * heads, columns), source.element))

    x = 9 + integers(20, 6, columns, dtype=np.float16)
    listed = np.stack([x[row] if 0 <= row < 20 else np.zeros_like(x[0]) for row in LIST])
    expected = np.stack([box_of(listed, (at, 1, 0), (8, heads, columns), {0: stop}) for at, stop in STRETCHES])
    found, *_ = run(backend, body, np.full_like(expected, 77), x, LIST, STRETCHES, items=len(STRETCHES), **options)
    np.testing.assert_array_equal(found, expected)


@on_every_target
@pytest.mark.parametrize("read", [directly, by_ring])
@pytest.mark.parametrize(("heads", "columns"), [(8, 128), (1, 64), (4, 16)])
def test_a_listed_box_reads_zeros_for_rows_outside_its_list_or_buffer(backend, read, heads, columns):
    check_listed_boxes(backend, read, heads, columns)


@on_hopper
@pytest.mark.parametrize(("heads", "columns"), [(2, 128), (2, 8)])
def test_a_producer_role_reads_listed_boxes(backend, heads, columns):
    check_listed_boxes(backend, by_ring, heads, columns, producer_registers=56)


@on_every_target
def test_a_listed_box_is_stored_to_its_valid_rows(backend):
    def body(item, result, rows, values):
        result.listed_box(rows, [1, 0], [16, 32], {0: 10}).store(values.box([0, 0], [16, 32]).load())

    x, expected = integers(16, 32), np.full((20, 32), 77, np.float32)
    found, *_ = run(backend, body, expected, LIST, x)
    for row, values in zip(LIST[1:10], x, strict=False):
        if 0 <= row < 20:
            expected[row] = values
    np.testing.assert_array_equal(found, expected)


@on_every_target
def test_a_ring_takes_a_box_as_a_column(backend):
    def body(item, result, source):
        result.box([0, 0], [64, 16]).store(by_ring(source.box([3, 16], [64, 16]), (1024, 1), source.element))

    x = 9 + integers(50, 32)
    found, _ = run(backend, body, np.full((64, 16), 77, np.float32), x)
    np.testing.assert_array_equal(found, box_of(x, (3, 16), (64, 16), {}))


@pytest.mark.parametrize(("width", "through_resources"), [(2**20, True), (2**26, False)])
def test_a_buffer_resource_serves_only_a_box_that_it_can_reach(width, through_resources):
    def body(item, result, source):
        ring = Ring(1, (16, 64), source.element)
        ring.fill(source.box([0, 0], [16, 64]))
        result.box([0, 0], [16, 64]).store(ring.take() + source.box([0, 64], [16, 64]).load())

    arrays = [np.empty((0, width), np.float32)] * 2
    simt = trilith.compile(write(body, "gfx950", arrays, Workgroup(1), 1)).ir("simt")
    assert [name in simt for name in ("load_to_shared", "buffer_load", "buffer_store")] == [through_resources] * 3
