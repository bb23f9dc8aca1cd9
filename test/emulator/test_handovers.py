"""Global memory between workgroups, in kernels with flags: each hazard beside the kernel that avoids it."""

import numpy as np
import pytest

from test.emulator.emulating import (
    barrier,
    equal,
    get,
    number,
    omissions,
    put,
    read,
    splat,
    start_mbarriers,
    thread_id,
    verdict,
    write,
)
from test.lowering.simt_writing import branch, emit, scalar
from trilith._emulator import TensorMap
from trilith.dialect import simt

MBARRIER = 1024


def words(count):
    return np.zeros(count, np.int32)


def in_turn(first, second):
    branch(equal(emit(simt.BlockId, result=scalar("i32")), 0), first, second)


def by_thread_0(op, buffer, offset=0):
    emit(op, buffer, number(offset).wide(), equal(thread_id(), 0))


def publish(data, flags, meet=True):
    write(splat(7), data, thread_id() * 4)
    if meet:
        barrier()
    by_thread_0(simt.FlagRaise, flags)


@pytest.mark.parametrize("access", ["read", "write"])
@omissions(before_raise="race", wait="race", after_wait="race")
def test_a_flag_orders_what_its_thread_is_ordered_after(access, omitted, kind):
    def body(data, flags):
        def second():
            if omitted != "wait":
                by_thread_0(simt.FlagWait, flags)
            if omitted != "after_wait":
                barrier()
            read(data, thread_id() * 4) if access == "read" else write(splat(8), data, thread_id() * 4)

        in_turn(lambda: publish(data, flags, omitted != "before_raise"), second)

    assert verdict(body, words(128), words(1), blocks=2) == kind


def test_a_flag_does_not_cover_later_stores():
    def body(data, flags):
        def first():
            publish(data, flags)
            write(splat(9), data, thread_id() * 4)

        in_turn(first, lambda: (by_thread_0(simt.FlagWait, flags), barrier(), read(data, thread_id() * 4)))

    assert verdict(body, words(128), words(1), blocks=2) == "race"


def test_a_store_may_not_overtake_an_earlier_workgroups_read():
    def body(data, flags):
        in_turn(lambda: read(data, thread_id() * 4), lambda: publish(data, flags))

    assert verdict(body, words(128), words(1), blocks=2) == "race"


def test_a_wait_for_a_later_workgroup_is_a_deadlock():
    def body(data, flags):
        in_turn(lambda: by_thread_0(simt.FlagWait, flags), lambda: publish(data, flags))

    assert verdict(body, words(128), words(1), blocks=2) == "deadlock"


@omissions(fence="missing-fence", landing="race")
def test_tma_needs_a_fence_after_the_flag_and_lands_before_a_discard(omitted, kind):
    def body(data, flags, tensor_map):
        def fetch():
            by_thread_0(simt.FlagWait, flags)
            if omitted != "fence":
                emit(simt.GlobalProxyFence)
            emit(simt.MbarrierExpect, MBARRIER, bytes=512)
            emit(simt.TensorCopy, 0, tensor_map, MBARRIER, [0, 0])

        def second():
            start_mbarriers({MBARRIER: 1}, 128)
            branch(equal(thread_id(), 0), fetch)
            if omitted != "landing":
                emit(simt.MbarrierWait, MBARRIER, 0)
            by_thread_0(simt.Discard, data)
            emit(simt.MbarrierWait, MBARRIER, 0)

        in_turn(lambda: publish(data, flags), second)

    data = words(128).view(np.uint8)
    assert verdict(body, data, words(1), TensorMap(data, 4, (4, 32), (16,), (4, 32), 0), blocks=2) == kind


@pytest.mark.parametrize(
    ("discarded", "offset", "kind"), [(0, 124, "unwritten"), (0, 128, None), (64, 0, "misaligned")]
)
def test_a_discard_undefines_one_line(discarded, offset, kind):
    def body(data):
        by_thread_0(simt.Discard, data, discarded)
        read(data, offset)

    assert verdict(body, words(128)) == kind


@pytest.mark.parametrize(("first_id", "partner", "kind"), [(1, 32, None), (1, 64, "race"), (0, 32, "barrier")])
def test_each_team_has_a_barrier_of_its_own(first_id, partner, kind):
    def body():
        put(1, thread_id() * 4)
        emit(simt.TeamBarrier, thread_id() // 64 + first_id, threads=64)
        get((thread_id() ^ partner) * 4)

    assert verdict(body) == kind
