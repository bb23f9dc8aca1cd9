"""Copies, mbarriers, proxy fences and wgmma: each hazard beside the kernel that avoids it."""

import numpy as np
import pytest

from test.emulator.emulating import barrier, bytes_of, elected, get, omissions, put, start_mbarriers, thread_id, verdict
from test.lowering.simt_writing import branch, constant, emit, join, loop, vector
from test.lowering.warpgroup_kernels import descriptor, fence, wait, wgmma
from trilith._emulator import TensorMap
from trilith.dialect import simt

SOURCE = np.arange(2048, dtype=np.int32)
TILE_BYTES = SOURCE.nbytes
TILE = TensorMap(bytes_of(SOURCE), 2, (64, 64), (128,), (64, 64), 128)
FULL, EMPTY = TILE_BYTES, TILE_BYTES + 8


def fill_tile():
    for part in range(4):
        put(0, thread_id() * 16 + part * 2048, words=4)


def ready_tile():
    fill_tile()
    emit(simt.ProxyFence)
    barrier()


def copy_tile(tensor_map, expected=TILE_BYTES, address=0, column=0):
    emit(simt.MbarrierExpect, FULL, bytes=expected)
    emit(simt.TensorCopy, address, tensor_map, FULL, [column, 0])


def zeros(count=4):
    return constant(0.0, vector(count, "f32"))


def multiply(total, **options):
    return wgmma(descriptor(0), descriptor(0), total, **options)


def commit():
    emit(simt.WarpgroupCommit)


@pytest.mark.parametrize("target", ["sm_80", "gfx950"])
@omissions(first_wait="in-flight", first_barrier="race", last_wait="in-flight", before_reuse="race")
def test_counted_copies(target, omitted, kind):
    def body(source):
        thread = thread_id()

        def copy(slot):
            if target == "gfx950":
                emit(simt.LoadToShared, thread // 64 * 1024 + slot * 2048, source, constant(0, "i64"), thread * 16)
            else:
                emit(simt.AsyncCopy, thread * 16 + slot * 2048, source, (thread * 16).wide(), True)
                emit(simt.AsyncCommit)

        waiting = simt.LoadWait if target == "gfx950" else simt.AsyncWait
        copy(0)
        copy(1)
        emit(waiting, pending=2 if omitted == "first_wait" else 1)
        if omitted != "first_barrier":
            barrier()
        get((thread ^ 64) * 16)
        if omitted != "before_reuse":
            barrier()
        copy(0)
        emit(waiting, pending=1 if omitted == "last_wait" else 0)

    assert verdict(body, SOURCE, target=target) == kind


@omissions(commit="in-flight", wait="in-flight", others_wait="in-flight")
def test_a_wait_covers_only_the_threads_own_committed_copies(omitted, kind):
    def body(source):
        emit(simt.AsyncCopy, thread_id() * 16, source, constant(0, "i64"), True)
        if omitted != "commit":
            emit(simt.AsyncCommit)
        branch(thread_id() < 40, lambda: emit(simt.AsyncWait, pending=int(omitted == "wait")))
        if omitted != "others_wait":
            emit(simt.AsyncWait, pending=int(omitted == "wait"))
        get(thread_id() * 16)

    assert verdict(body, SOURCE) == kind


@omissions(
    init_fence="missing-fence",
    init_barrier="race",
    full_wait="in-flight",
    proxy_fence="missing-fence",
    warp_barrier="race",
    arrival="deadlock",
    empty_wait="in-flight",
)
def test_a_ring_read_by_ordinary_loads(omitted, kind):
    def body(tensor_map):
        def produce(turn):
            if omitted != "empty_wait":
                emit(simt.MbarrierWait, EMPTY, turn % 2 ^ 1)
            elected(lambda: copy_tile(tensor_map))

        def consume(turn):
            if omitted != "full_wait":
                emit(simt.MbarrierWait, FULL, turn % 2)
            get(thread_id() * 16)
            if omitted != "proxy_fence":
                emit(simt.ProxyFence)
            if omitted != "warp_barrier":
                emit(simt.WarpBarrier)
            if omitted != "arrival":
                elected(lambda: emit(simt.MbarrierArrive, EMPTY))

        def consumers():
            branch(constant(127) < thread_id(), lambda: loop(0, 3, consume))

        start_mbarriers({FULL: 1, EMPTY: 4}, 256, omitted != "init_fence", omitted != "init_barrier")
        branch(thread_id() < 32, lambda: loop(0, 3, produce), consumers)

    assert verdict(body, TILE, threads=256) == kind


@omissions(product_wait="race", warp_barrier="race")
def test_a_ring_read_by_wgmma(omitted, kind):
    def body(tensor_map):
        def produce(turn):
            emit(simt.MbarrierWait, EMPTY, turn % 2 ^ 1)
            copy_tile(tensor_map)

        def consume(turn):
            emit(simt.MbarrierWait, FULL, turn % 2)
            multiply(*fence(zeros()))
            commit()
            wait(int(omitted == "product_wait"))
            if omitted != "warp_barrier":
                emit(simt.WarpBarrier)
            elected(lambda: emit(simt.MbarrierArrive, EMPTY))

        start_mbarriers({FULL: 1, EMPTY: 4}, 256)
        branch(
            thread_id() < 128,
            lambda: loop(0, 3, consume),
            lambda: branch(thread_id() < 129, lambda: loop(0, 3, produce)),
        )

    assert verdict(body, TILE, threads=256) == kind


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({}, None),
        ({"expected": TILE_BYTES + 16}, "deadlock"),
        ({"expected": TILE_BYTES - 16}, "deadlock"),
        ({"address": 64}, "misaligned"),
        ({"column": 4}, "misaligned"),
        ({"address": 8320}, "out-of-bounds"),
        ({"address": 128}, "barrier"),
    ],
)
def test_a_tensor_copy(options, kind):
    def body(tensor_map):
        start_mbarriers({FULL: 1}, 128)
        branch(thread_id() < 1, lambda: copy_tile(tensor_map, **options))
        emit(simt.MbarrierWait, FULL, 0)

    assert verdict(body, TILE) == kind


@omissions(proxy_fence="missing-fence", wait="in-flight", buffer="out-of-bounds")
def test_a_tensor_copy_over_ordinary_writes(omitted, kind):
    def body(tensor_map):
        fill_tile()
        if omitted != "proxy_fence":
            emit(simt.ProxyFence)
        start_mbarriers({FULL: 1}, 128)
        branch(thread_id() < 1, lambda: copy_tile(tensor_map))
        if omitted != "wait":
            emit(simt.MbarrierWait, FULL, 0)

    short = TensorMap(TILE.buffer[:-16], 2, (64, 64), (128,), (64, 64), 128)
    assert verdict(body, short if omitted == "buffer" else TILE) == kind


@omissions(warp_barrier="in-flight")
def test_one_lanes_wait_tells_the_others_nothing(omitted, kind):
    def body(tensor_map):
        start_mbarriers({FULL: 1}, 32)
        elected(lambda: (copy_tile(tensor_map), emit(simt.MbarrierWait, FULL, 0)))
        if not omitted:
            emit(simt.WarpBarrier)
        get(thread_id() * 4)

    assert verdict(body, TILE, threads=32) == kind


@omissions(barrier="barrier")
def test_a_phase_must_not_end_before_the_last_has_been_seen(omitted, kind):
    def body():
        def turn(number):
            branch(thread_id() < 1, lambda: emit(simt.MbarrierArrive, FULL))
            emit(simt.MbarrierWait, FULL, number % 2)
            if not omitted:
                barrier()

        start_mbarriers({FULL: 1}, 128)
        loop(0, 2, turn)

    assert verdict(body) == kind


@omissions(first_wait="barrier")
def test_a_wait_must_not_skip_a_phase(omitted, kind):
    def body():
        start_mbarriers({FULL: 1}, 128)
        branch(thread_id() < 1, lambda: emit(simt.MbarrierArrive, FULL))
        if not omitted:
            emit(simt.MbarrierWait, FULL, 0)
        barrier()
        branch(thread_id() < 1, lambda: emit(simt.MbarrierArrive, FULL))
        emit(simt.MbarrierWait, FULL, 1)

    assert verdict(body) == kind


@omissions(wait="barrier", init="unwritten", count="barrier")
def test_arrivals_must_fall_in_their_own_phase(omitted, kind):
    def body():
        start_mbarriers({EMPTY if omitted == "init" else FULL: 3 if omitted == "count" else 4}, 128)
        elected(lambda: emit(simt.MbarrierArrive, FULL))
        if omitted != "wait":
            emit(simt.MbarrierWait, FULL, 0)
        elected(lambda: emit(simt.MbarrierArrive, FULL))

    assert verdict(body) == kind


@omissions(
    proxy_fence="missing-fence",
    barrier="race",
    product_fence="missing-fence",
    commit="registers",
    wait="registers",
    handing_back="registers",
    last_barrier="race",
)
def test_a_product_of_ordinary_writes(omitted, kind):
    def body():
        fill_tile()
        if omitted != "proxy_fence":
            emit(simt.ProxyFence)
        if omitted != "barrier":
            barrier()
        total = zeros() if omitted == "product_fence" else fence(zeros())[0]
        running = multiply(multiply(total))
        if omitted != "commit":
            commit()
        (total,) = wait(int(omitted == "wait"), running)
        (running if omitted == "handing_back" else total) + 1.0
        if omitted != "last_barrier":
            barrier()
        fill_tile()

    assert verdict(body) == kind


@omissions(fence_of_a="missing-fence", fence_before_a_fresh_product="missing-fence", wait="in-flight")
def test_products_that_start_afresh(omitted, kind):
    def body():
        ready_tile()
        a = constant(1.0, vector(8, "bf16"))
        (fenced,) = fence(a)
        wgmma(a if omitted == "fence_of_a" else fenced, descriptor(0), zeros(), accumulate=False)
        commit()
        if omitted != "fence_before_a_fresh_product":
            fence()
        multiply(zeros(), accumulate=False)
        commit()
        wait(int(omitted == "wait"))

    assert verdict(body) == kind


@pytest.mark.parametrize(("used", "kind"), [(slice(0, 4), None), (slice(3, 5), "registers")])
def test_renaming_follows_each_register_through_loops_and_branches(used, kind):
    def body():
        ready_tile()
        first = multiply(*fence(zeros()))
        commit()
        second = multiply(*fence(zeros()))
        commit()
        (both,) = loop(0, 2, lambda _, both: [both], [join([first, second])])
        (both,) = branch(thread_id() < 64, lambda: [both], lambda: [both[:]], [both.type])
        (both,) = wait(1, both)
        both[used] + 1.0
        wait(0)

    assert verdict(body) == kind


@pytest.mark.parametrize(("width", "kind"), [(8, None), (4, "registers")])
def test_only_a_product_of_the_same_shape_may_follow_without_a_wait(width, kind):
    def body():
        ready_tile()
        multiply(multiply(*fence(zeros(8)))[:width])
        commit()
        wait(0)

    assert verdict(body) == kind


@pytest.mark.parametrize(("threads", "kind"), [(128, None), (96, "divergence")])
def test_wgmma_needs_its_whole_warpgroup(threads, kind):
    assert verdict(lambda: branch(thread_id() < threads, commit), threads=256) == kind


@pytest.mark.parametrize(("bits", "kind"), [(0, None), (1 << 49, "undefined"), (64, "out-of-bounds")])
def test_descriptors(bits, kind):
    """Bit 6 is the start of shared memory, so a descriptor without it is one that forgot `shared_address`."""

    def body():
        ready_tile()
        wgmma(descriptor(0) ^ bits, descriptor(0), *fence(zeros()))
        commit()
        wait(0)

    assert verdict(body) == kind
