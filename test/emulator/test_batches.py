"""Small workgroups run several at a time, which must not show."""

import numpy as np
import pytest

from test.emulator.emulating import barrier, bytes_of, equal, get, put, read, run, start_mbarriers, thread_id, write
from test.lowering.simt_writing import branch, emit, loop, scalar
from trilith._emulator import HazardError, Kernel, TensorMap
from trilith.dialect import simt


def block_id():
    return emit(simt.BlockId, result=scalar("i32"))


@pytest.fixture
def only_together(monkeypatch):
    """A batch that goes wrong is run again one workgroup at a time, which would hide its faults."""
    monkeypatch.delattr(Kernel, "_run_alone")


@pytest.mark.usefixtures("only_together")
def test_each_workgroup_has_its_own_memory_barriers_and_trip_count():
    def body(result):
        def exchange(_, value):
            emit(simt.SharedStore, value + 1, thread_id() * 4, True)
            barrier(64)
            value = get((thread_id() + 1) % 64 * 4)
            barrier(64)
            return [value]

        own = (block_id() * 64 + thread_id()) * 4
        write(*loop(0, block_id(), exchange, [read(result, own)]), result, own)

    result = np.arange(7 * 64, dtype=np.int32).reshape(7, 64)
    expected = [np.roll(row, -block) + block for block, row in enumerate(result)]
    counts = run(body, result, threads=64, shared_bytes=256, blocks=7)
    np.testing.assert_array_equal(result, expected)
    assert counts.instructions["bar.sync"] == 2 * 2 * sum(range(7))


@pytest.mark.usefixtures("only_together")
def test_each_workgroup_has_its_own_mbarriers_and_copies():
    def body(tensor_map, source, result):
        def copy():
            emit(simt.MbarrierExpect, 640, bytes=128)
            emit(simt.TensorCopy, 512, tensor_map, 640, [0, block_id()])

        own = (block_id() * 32 + thread_id()) * 4
        start_mbarriers({640: 1}, 32)
        branch(thread_id() < 1, copy)
        emit(simt.AsyncCopy, thread_id() * 16, source, (block_id() * 128).wide(), True)
        emit(simt.AsyncCommit)
        branch(thread_id() < block_id(), lambda: emit(simt.AsyncWait, pending=0))
        emit(simt.AsyncWait, pending=0)
        emit(simt.MbarrierWait, 640, 0)
        write(get(thread_id() * 4 + 512) + get(thread_id() * 16), result, own)

    source, result = np.arange(160, dtype=np.int32).reshape(5, 32), np.zeros((5, 32), np.int32)
    rows = TensorMap(bytes_of(source), 4, (32, 5), (128,), (32, 1), 0)
    run(body, rows, source, result, threads=32, shared_bytes=648, blocks=5)
    np.testing.assert_array_equal(result, source + source[:, :1])


@pytest.mark.parametrize(("address", "kind"), [(0, "race"), (512, "unwritten"), (1024, "out-of-bounds")])
def test_a_hazard_is_laid_to_its_own_workgroup(address, kind):
    def body(counts):
        write(read(counts, block_id() * 4) + 1, counts, block_id() * 4)
        put(1, thread_id() * 4)
        branch(equal(block_id(), 2), lambda: get(address))

    counts = np.zeros(5, np.int32)
    with pytest.raises(HazardError, match=f"{kind}.*workgroup 2 of body"):
        run(body, counts, threads=32, shared_bytes=1024, blocks=5)
    assert counts.tolist() == [1, 1, 1, 0, 0]


@pytest.mark.parametrize("most_unlogged", [1, 4096])
def test_only_its_own_barrier_puts_a_workgroups_reads_behind_it(monkeypatch, most_unlogged):
    def body(shift):
        put(1, thread_id() * 4)
        barrier(64)
        get((thread_id() + 32) % 64 * 4)
        get(thread_id() * 4)
        branch((block_id() + shift) % 4 < 3, lambda: barrier(64))
        put(2, thread_id() * 4)

    monkeypatch.setattr("trilith._emulator.shared._MOST_UNLOGGED", most_unlogged)
    run(body, 0, threads=64, shared_bytes=256, blocks=3)
    for block in range(3):
        with pytest.raises(HazardError, match=f"race.*after the read.*workgroup {block} of body"):
            run(body, 3 - block, threads=64, shared_bytes=256, blocks=3)
