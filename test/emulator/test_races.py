"""Ordinary accesses and barriers: each hazard beside the kernel that avoids it."""

import re

import numpy as np
import pytest

from test.emulator.emulating import (
    barrier,
    equal,
    get,
    omissions,
    put,
    read,
    run,
    run_ir,
    splat,
    thread_id,
    verdict,
    write,
)
from test.lowering.simt_writing import branch, constant, emit, loop, scalar, vector, write_kernel
from trilith._emulator import HazardError
from trilith.dialect import simt


@pytest.mark.parametrize("target", ["sm_90a", "gfx950"])
@omissions(before_read="race", before_overwrite="race", between_writes="race")
def test_warps_need_a_barrier(target, omitted, kind):
    def body():
        own, other = thread_id() * 4, (thread_id() ^ 64) * 4
        put(1, own)
        if omitted != "before_read":
            barrier()
        get(other)
        if omitted != "before_overwrite":
            barrier()
        put(2, own)
        if omitted != "between_writes":
            barrier()
        put(3, other)

    assert verdict(body, target=target) == kind


@pytest.mark.parametrize(("distance", "met", "kind"), [(0, 0, None), (1, 0, "race"), (1, 1, None), (32, 1, "race")])
@pytest.mark.parametrize("order", ["write, read", "read, write"])
def test_a_warp_barrier_orders_the_lanes_of_one_warp(order, distance, met, kind):
    def body():
        put(0, thread_id() * 4)
        barrier()
        first, second = (lambda address: put(1, address), get)[:: 1 if order == "write, read" else -1]
        first(thread_id() * 4)
        if met:
            emit(simt.WarpBarrier)
        second((thread_id() ^ distance) * 4)

    assert verdict(body) == kind


@pytest.mark.parametrize("together", [True, False])
@omissions(warp_barrier="race")
def test_a_lane_cannot_overwrite_what_it_and_another_have_read(together, omitted, kind):
    def body():
        put(0, 0)
        barrier(32)
        if together:
            get(0)
        else:
            branch(equal(thread_id(), 5), lambda: get(0))
            branch(equal(thread_id(), 31), lambda: get(0))
        if not omitted:
            emit(simt.WarpBarrier)
        branch(equal(thread_id(), 31), lambda: put(1, 0))

    assert verdict(body, threads=32) == kind


def test_neighbouring_bytes_do_not_race():
    def body(result):
        emit(simt.SharedStore, splat(thread_id().cast("trunci", "i8")), thread_id(), True)
        write(emit(simt.SharedLoad, thread_id(), result=vector(1, "i8")), result, thread_id())

    result = np.zeros(128, np.uint8)
    run(body, result)
    assert result.tolist() == list(range(128))


@omissions(warp_barrier="race")
def test_a_matrix_load_reads_for_the_whole_warp(omitted, kind):
    def body():
        put(1, thread_id() * 16, words=4)
        if not omitted:
            emit(simt.WarpBarrier)
        emit(simt.MatrixLoad, thread_id() * 16, instruction="ldmatrix.x4", result=vector(8, "f16"))

    assert verdict(body) == kind


@pytest.mark.parametrize(("same", "kind"), [(True, None), (False, "race")])
@pytest.mark.parametrize("apart", [True, False])
def test_threads_may_store_one_value_to_one_address(apart, same, kind):
    def body():
        def store_and_read_back():
            put(7 if same else thread_id() // 32, thread_id() % 32 * 4)
            get(thread_id() % 32 * 4)

        if apart:
            branch(thread_id() < 32, store_and_read_back, store_and_read_back)
        else:
            store_and_read_back()

    assert verdict(body, threads=64) == kind


@pytest.mark.parametrize("overwriter", [0, 32])
@omissions(barrier="race")
def test_an_overwrite_must_follow_every_store_of_the_old_value(overwriter, omitted, kind):
    def body():
        branch(thread_id() % 32 < 1, lambda: put(7, 0))
        if not omitted:
            barrier(64)
        branch(equal(thread_id(), overwriter), lambda: put(8, 0))

    assert verdict(body, threads=64) == kind


@pytest.mark.parametrize(("written", "kind"), [(128, None), (127, "unwritten")])
def test_unwritten_shared_memory(written, kind):
    def body():
        emit(simt.SharedStore, splat(1), thread_id() * 4, thread_id() < written)
        get(thread_id() * 4)

    assert verdict(body) == kind


def test_a_workgroup_does_not_inherit_shared_memory():
    def body():
        branch(emit(simt.BlockId, result=scalar("i32")) < 1, lambda: put(1, thread_id() * 4))
        get(thread_id() * 4)

    with pytest.raises(HazardError, match=r"unwritten.*workgroup 1 of body"):
        run(body, blocks=2)


@pytest.mark.parametrize("access", ["load", "store", "shared"])
@pytest.mark.parametrize(
    ("offset", "kind"), [(48, None), (40, "misaligned"), (64, "out-of-bounds"), (-16, "out-of-bounds")]
)
def test_addresses(access, offset, kind):
    def body(buffer):
        if access == "load":
            read(buffer, offset, 4)
        elif access == "store":
            write(splat(1, 4), buffer, offset)
        else:
            put(1, offset, words=4)

    assert verdict(body, np.zeros(64, np.uint8), shared_bytes=64) == kind


def test_masked_lanes_touch_nothing():
    def body(source, result):
        write(read(source, thread_id() * 4, mask=thread_id() < 2), result, thread_id() * 4, mask=thread_id() < 4)

    result = np.full(4, -1, np.int32)
    run(body, np.array([5, 6], np.int32), result)
    assert result.tolist() == [5, 6, 0, 0]


@pytest.mark.parametrize(("same", "kind"), [(True, None), (False, "race")])
def test_one_global_store_to_one_address(same, kind):
    assert verdict(lambda result: write(splat(7 if same else thread_id()), result, 0), np.zeros(1, np.int32)) == kind


@pytest.mark.parametrize(("distance", "kind"), [(32, None), (64, "race")])
def test_a_named_barrier_orders_only_its_own_threads(distance, kind):
    def body():
        def role(id):
            barrier(64, id)
            get((thread_id() ^ distance) * 4)

        put(1, thread_id() * 4)
        branch(thread_id() < 64, lambda: role(1), lambda: role(2))

    assert verdict(body) == kind


@pytest.mark.parametrize(("second", "kind"), [(2, None), (1, "barrier")])
def test_roles_cannot_share_a_barrier(second, kind):
    assert verdict(lambda: branch(thread_id() < 64, lambda: barrier(64, 1), lambda: barrier(64, second))) == kind


@pytest.mark.parametrize(("arriving", "kind"), [(64, None), (32, "deadlock"), (96, "barrier"), (63, "divergence")])
def test_a_barrier_needs_its_threads(arriving, kind):
    assert verdict(lambda: branch(thread_id() < arriving, lambda: barrier(64, 1))) == kind


def test_the_workgroup_barrier_excuses_warps_that_have_exited():
    assert verdict(lambda: branch(thread_id() < 64, barrier)) is None


def test_a_warp_may_wait_in_a_branch_for_one_that_has_gone_past_it():
    def body(counts):
        write(read(counts, thread_id() * 4) + 1, counts, thread_id() * 4)
        branch(thread_id() < 32, lambda: barrier(64, 1))
        branch(constant(31) < thread_id(), lambda: barrier(64, 1))

    counts = np.zeros(64, np.int32)
    statistics = run(body, counts, threads=64)
    assert (counts == 1).all()
    assert statistics.instructions["bar.sync"] == 2


def test_a_barrier_in_a_loop_that_one_warp_leaves_early():
    assert verdict(lambda: loop(0, thread_id() // 32, lambda _: barrier(64, 1)), threads=96) == "deadlock"


@pytest.mark.parametrize(("count", "kind"), [(232, None), (240, "deadlock")])
def test_registers_must_be_given_up_before_they_are_taken(count, kind):
    def body():
        branch(
            thread_id() < 256,
            lambda: emit(simt.SetRegisters, count=count, increase=True),
            lambda: emit(simt.SetRegisters, count=40, increase=False),
        )

    assert verdict(body, threads=384) == kind


@pytest.mark.parametrize(("active", "kind"), [(32, None), (16, "divergence")])
def test_a_shuffle_needs_its_whole_warp(active, kind):
    def body():
        branch(thread_id() < active, lambda: emit(simt.ShuffleXor, splat(1), mask=1, result=vector(1, "i32")))

    assert verdict(body) == kind


@pytest.mark.parametrize(("divisor", "kind"), [(32, None), (16, "divergence"), (0, "undefined")])
def test_uniform_values(divisor, kind):
    assert verdict(lambda: emit(simt.Uniform, thread_id() // divisor, result=scalar("i32"))) == kind


def test_a_report_names_both_source_lines():
    def body():
        put(1, thread_id() * 4)
        get((thread_id() ^ 32) * 4)

    source = write_kernel(body, "sm_80", [], threads=64, shared_bytes=256)
    for op, line in [("shared_store", 12), ("shared_load", 34)]:
        source = re.sub(f"simt.{op}.*", rf'\g<0> loc("kernel.py":{line}:0)', source)
    with pytest.raises(HazardError) as caught:
        run_ir(source)
    assert str(caught.value) == (
        "kernel.py:34: race: 'simt.shared_load' reads shared offset 128 in thread 0 without being ordered after "
        "the write of thread 32 by 'simt.shared_store' at kernel.py:12 (workgroup 0 of body)"
    )
