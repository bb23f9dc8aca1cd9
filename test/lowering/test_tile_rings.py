"""Rings keep their sequential meaning, however early and by whichever warps they are filled."""

import numpy as np
import pytest

import trilith
from test.backends import EMULATORS, GPUS, parameter
from test.lowering.small_kernels import integers, on_every_target, on_hopper, run
from test.lowering.small_kernels import write as write_ir
from trilith.language.arithmetic import Variable, lift, loop, when
from trilith.language.tiles import Ring, Shared, concat, full, iota, transpose
from trilith.lowering.host import Workgroup

SHAPE = (32, 32)
TILES = integers(12, *SHAPE, limit=3)
COUNTS = np.array([0, 1, 2, 3, 7], np.int32)  # of trips, one for each workgroup

every_transport = pytest.mark.parametrize(
    ("backend", "producer_registers"),
    [
        parameter(backend, registers, quick=True)
        for backend in (*EMULATORS, *GPUS)
        for registers in ((0, 56) if backend.target == "sm_90a" else (0,))
    ],
)


class Kernel:
    """What a body sees. The order in which it adds tiles shows in the total."""

    def __init__(self, tiles):
        self._tiles, self.total = tiles, Variable(full(SHAPE, 0.0))

    def ring(self, depth):
        return Ring(depth, SHAPE, self._tiles.element)

    def box(self, number, shape=SHAPE):
        return self._tiles.box([number, 0, 0], [1, *shape])

    def add(self, tile):
        self.total.set(tile - self.total * 2)

    def add_through(self, ring, number):
        ring.fill(self.box(number))
        self.add(ring.take())

    def loop(self, *bounds):
        return loop(*bounds, carry=[self.total])


def check(backend, producer_registers, write, added):
    """For each count, `write(kernel, count)` must add the tiles that `added(count)` lists."""

    def body(item, result, tiles, counts):
        kernel = Kernel(tiles)
        write(kernel, counts.read(item))
        result.box([item, 0, 0], [1, *SHAPE]).store(kernel.total)

    expected = np.zeros((len(COUNTS), *SHAPE), np.float32)
    for total, count in zip(expected, COUNTS, strict=True):
        for tile in added(count):
            total[:] = tile - total * 2
    arrays = np.full_like(expected, 77), TILES, COUNTS
    found, *_ = run(backend, body, *arrays, items=len(COUNTS), producer_registers=producer_registers)
    np.testing.assert_array_equal(found, expected)


@every_transport
@pytest.mark.parametrize("depth", [1, 3])
def test_a_loop_of_any_length(backend, producer_registers, depth):
    def write(kernel, count):
        ring = kernel.ring(depth)
        with kernel.loop(1, count + 2, 2) as step:
            kernel.add_through(ring, step)

    check(backend, producer_registers, write, lambda count: TILES[1 : count + 2 : 2])


@every_transport
def test_rings_of_two_depths_that_are_held_together(backend, producer_registers):
    def write(kernel, count):
        first, second = kernel.ring(3), kernel.ring(2)
        with kernel.loop(0, count) as step:
            first.fill(kernel.box(step))
            second.fill(kernel.box(11 - step))
            held = first.consume()
            kernel.add(second.take() * held.T.load())
            first.release()

    check(backend, producer_registers, write, lambda count: [TILES[11 - n] * TILES[n].T for n in range(count)])


@every_transport
def test_one_ring_before_inside_and_after_a_loop(backend, producer_registers):
    def write(kernel, count):
        ring = kernel.ring(2)
        kernel.add_through(ring, 11)
        for _ in range(2):
            with kernel.loop(0, count) as step:
                kernel.add_through(ring, step)
        kernel.add_through(ring, 10)

    check(backend, producer_registers, write, lambda count: TILES[[11, *range(count), *range(count), 10]])


@every_transport
def test_nested_loops(backend, producer_registers):
    def write(kernel, count):
        outer, inner = kernel.ring(2), kernel.ring(2)
        with kernel.loop(0, 3) as row:
            kernel.add_through(outer, row + 9)
            with kernel.loop(row * 2, count) as step:
                kernel.add_through(inner, step)

    def added(count):
        return TILES[[number for row in range(3) for number in (row + 9, *range(row * 2, count))]]

    check(backend, producer_registers, write, added)


@every_transport
def test_uses_that_cannot_be_issued_early(backend, producer_registers):
    """One is in a branch, and the other's box depends on the iteration before."""

    def write(kernel, count):
        sometimes, chased, place = kernel.ring(2), kernel.ring(2), Variable(1)
        with loop(0, count, carry=[kernel.total, place]) as step:
            with when(step % 2 == 0, carry=[kernel.total]):
                kernel.add_through(sometimes, step)
            kernel.add_through(chased, place)
            place.set(place * 2 % 11)

    def added(count):
        return TILES[[number for step in range(count) for number in (step, 2**step % 11)[step % 2 :]]]

    check(backend, producer_registers, write, added)


@every_transport
def test_a_ring_with_one_producer_that_copies_and_one_that_computes(backend, producer_registers):
    def write(kernel, count):
        ring = kernel.ring(2)
        with kernel.loop(0, count) as step:
            with ring.produce() as slot:
                tile = kernel.box(step).load()
                slot.store(tile + transpose(tile))
            kernel.add(ring.take())
            kernel.add_through(ring, step + 1)

    def added(count):
        return [tile for step in range(count) for tile in (TILES[step] + TILES[step].T, TILES[step + 1])]

    check(backend, producer_registers, write, added)


@every_transport
def test_a_ring_beside_tiles_that_share_its_bytes(backend, producer_registers):
    def turn(kernel):
        scratch = Shared.allocate(SHAPE, kernel.total.element)
        scratch.store(kernel.total)
        kernel.add(scratch.T.load() - transpose(kernel.total) + 1)

    def write(kernel, count):
        ring = kernel.ring(2)
        turn(kernel)
        with kernel.loop(0, count) as step:
            kernel.add_through(ring, step)
        turn(kernel)

    check(backend, producer_registers, write, lambda count: [1, *TILES[:count], 1])


@every_transport
def test_slots_smaller_than_their_ring(backend, producer_registers):
    def write(kernel, count):
        ring = kernel.ring(2)
        for axis, half in enumerate([(16, 32), (32, 16)]):
            with kernel.loop(0, count) as step:
                ring.fill(kernel.box(step, half), half)
                kernel.add(concat([ring.take()] * 2, axis))
            kernel.add_through(ring, 11)

    def added(count):
        return [*np.tile(TILES[:count, :16], (2, 1)), TILES[11], *np.tile(TILES[:count, :, :16], (1, 2)), TILES[11]]

    check(backend, producer_registers, write, added)


@every_transport
def test_each_side_may_write_a_slot_that_it_has_read(backend, producer_registers):
    def write(kernel, count):
        ring = kernel.ring(2)
        with kernel.loop(0, count) as step:
            with ring.produce() as slot:
                slot.store(kernel.box(step))
                slot.store(slot.T.load())
            slot = ring.consume()
            slot.store(slot.T.load() + 1)
            kernel.add(slot.T.load())
            ring.release()

    check(backend, producer_registers, write, lambda count: TILES[:count].mT + 1)


@every_transport
def test_a_slot_need_not_be_read(backend, producer_registers):
    def write(kernel, count):
        ring = kernel.ring(1)
        with kernel.loop(0, count) as step:
            ring.fill(kernel.box(step))
            ring.consume()
            ring.release()
        kernel.add_through(ring, 11)

    check(backend, producer_registers, write, lambda count: TILES[11:])


@every_transport
def test_no_box_is_worked_out_for_a_step_past_the_end(backend, producer_registers):
    """In the first loop that step would divide by zero, and in the second its counter would wrap."""

    def write(kernel, count):
        ring = kernel.ring(3)
        with kernel.loop(0, count + 1) as step:
            kernel.add_through(ring, lift(11) // (count + 1 - step))
        with kernel.loop(0, count, 2**30) as step:
            kernel.add_through(ring, step)

    def added(count):
        return TILES[[*(11 // (count + 1 - step) for step in range(count + 1)), *range(0, count, 2**30)]]

    check(backend, producer_registers, write, added)


@on_every_target
def test_a_producer_that_copies_keeps_its_other_effects(backend):
    def body(item, counts, tiles):
        kernel = Kernel(tiles)
        ring = kernel.ring(2)
        with ring.produce() as slot:
            slot.store(kernel.box(0))
            counts.atomic_add(iota(SHAPE, 1), 1)
        ring.take()

    assert run(backend, body, np.zeros(32, np.int32), TILES)[0].tolist() == [32] * 32


@on_hopper
def test_a_producer_role_with_no_ring_does_not_run_the_body_too(backend):
    def body(item, counts):
        counts.atomic_add(iota(SHAPE, 1), 1)

    assert run(backend, body, np.zeros(32, np.int32), producer_registers=56)[0].tolist() == [32] * 32


@on_every_target
@pytest.mark.parametrize("settled", [True, False])
def test_rows_from_a_shared_list(backend, settled):
    """The first tile starts before the list, and the last runs off it. A list that changes stops the prefetch."""
    source, numbers = TILES.reshape(-1, SHAPE[1]), integers(128, 1, dtype=np.int32, limit=450)

    def body(item, result, source, numbers):
        kernel, rows = Kernel(source), Shared.allocate((128, 1), numbers.element)
        ring, listed = kernel.ring(2), numbers.box([0, 0], [128, 1]).load()
        rows.store(listed)
        with kernel.loop(0, 4) as step:
            if not settled:
                rows.store(listed + step)
            ring.fill(source.listed_box(rows, [step * 36 - 5, 0], SHAPE))
            kernel.add(ring.take())
        result.box([0, 0], SHAPE).store(kernel.total)

    expected = np.zeros(SHAPE, np.float32)
    for step in range(4):
        expected *= -2
        for place in range(32):
            entry = step * 36 - 5 + place
            row = numbers[entry, 0] + (0 if settled else step) if 0 <= entry < len(numbers) else -1
            expected[place] += source[row] if 0 <= row < len(source) else 0
    arrays = np.full_like(expected, 77), source, numbers
    np.testing.assert_array_equal(run(backend, body, *arrays)[0], expected)
    scheduled = trilith.compile(write_ir(body, backend.target, arrays, Workgroup(4), 1)).ir("scheduled")
    assert scheduled.count('"tile.async_copy"') == (0 if backend.target == "sm_75" else 3 if settled else 1)
