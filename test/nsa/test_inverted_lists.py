"""The inverted lists, read back through a stand-in for the kernel that uses them, and compared with a plain sort."""

from collections import defaultdict
from itertools import pairwise

import pytest
import torch

from test.backends import on_kernels
from test.composite_programs import run_op
from trilith.dialect import nsa
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import integer
from trilith.language.arithmetic import lift
from trilith.language.tiles import full, iota
from trilith.lowering import rules
from trilith.lowering.host import Workgroup, allocate
from trilith.lowering.nsa.inverted import InvertedLists

GROUPS, WIDTH, BLOCK, CHUNK = 2, 6, 12, 7


def report_lists(op, host):
    """Gives the rows, each chunk's fields, and two sums of partials that hold chunk % 97 * 100 + key."""
    lists, dynamic, f32 = InvertedLists(host, op, CHUNK), ir.ShapedType.get_dynamic_size(), ir.F32Type.get()
    table = allocate(ir.MemRefType.get([dynamic, 6], integer(32)), [lists.count])
    partials = allocate(ir.MemRefType.get([dynamic, BLOCK, WIDTH], f32), [lists.count])
    with host.kernel("report", Workgroup(warps=1), lists.count) as kernel:
        chunk = lists.chunk(kernel, kernel.item)
        for column, field in enumerate(vars(chunk).values()):
            kernel.buffer(table).box([kernel.item, column], [1, 1]).store(full((1, 1), lift(field)))
        own = kernel.buffer(partials).box([kernel.item, 0, 0], [1, 16, 8], {1: chunk.stop_key - chunk.first_key})
        own.store((iota((16, 8), 0) + kernel.item % 97 * 100).to(f32))
    return lists.rows, table, lists.sum_chunks(partials, op.v, op.k), lists.sum_chunks(partials, None, op.k)


@pytest.fixture
def invert(backend, monkeypatch):
    rules.import_rules("nsa")
    monkeypatch.setitem(rules.RULES, nsa.SelectedBackward, report_lists)

    def run(keys, indices, slots, counts=None, cu_q=None, cu_k=None):
        q = torch.zeros(*indices.shape[:3], WIDTH)
        k = torch.full((len(q), keys, GROUPS, WIDTH), 0.5)
        tensors = {"q": q, "k": k, "v": k, "attention": q, "lse": q[..., 0], "d_output": q, "block_indices": indices}
        tensors |= {"block_counts": counts, "cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k}
        results = {"dq": "q", "dk": "k", "dv": "v", "d_gate": "lse"}
        fields = {"block_size": BLOCK, "slots": slots, "scale": 1.0}
        return run_op(backend, nsa.SelectedBackward, tensors, results, name="report_lists", **fields)

    return run


def random_lists(batch, queries, length, dtype=torch.int32):
    """With repeats, padding, and blocks that lie in the future."""
    generator = torch.Generator().manual_seed(queries)
    return torch.randint(-1, 5, (batch, queries, GROUPS, length), generator=generator).to(dtype)


def expected_chunks(sequences, indices, slots, counts):
    """`sequences` pairs each one's query rows with its key rows."""
    lists, indices = defaultdict(list), indices.flatten(0, 1).tolist()
    counts = [[slots] * GROUPS] * len(indices) if counts is None else counts.flatten(0, 1).clamp(0, slots).tolist()
    for (first, stop), (first_key, stop_key) in sequences:
        for row in range(first, stop):
            position = stop_key - first_key - (stop - row)
            for group in range(GROUPS):
                for block in indices[row][group][: counts[row][group]]:
                    if 0 <= block * BLOCK <= position:
                        key = first_key + block * BLOCK
                        lists[group, key, min(key + BLOCK, stop_key), block * BLOCK].append(row)
    return [(*key, rows[at : at + CHUNK]) for key, rows in sorted(lists.items()) for at in range(0, len(rows), CHUNK)]


def check(found, sequences, indices, slots, counts=None):
    rows, table, with_addend, alone = found
    expected, table = expected_chunks(sequences, indices, slots, counts), table.tolist()
    assert [(*fields, rows[first:stop].tolist()) for *fields, first, stop in table[: len(expected)]] == expected
    assert all(
        first == stop and first_key == stop_key for _, first_key, stop_key, _, first, stop in table[len(expected) :]
    )
    sums = torch.zeros_like(alone).flatten(0, 1)
    for number, (group, first_key, stop_key, *_) in enumerate(expected):
        sums[first_key:stop_key, group] += number % 97 * 100 + torch.arange(stop_key - first_key)[:, None]
    assert torch.equal(alone.flatten(0, 1), sums)
    assert torch.equal(with_addend.flatten(0, 1), sums + 0.5)


def batch_of(batch, queries, keys):
    return [((each * queries, (each + 1) * queries), (each * keys, (each + 1) * keys)) for each in range(batch)]


@on_kernels
def test_batches(invert, backend):
    shapes = [(2, 40, 40), (3, 5, 50), (1, 1, 1), (2, 0, 13), (0, 4, 4)]
    if backend.kind == "gpu":  # long enough for every scan to take several steps, and for the runs to grow
        shapes.append((3, 3000, 3001))
    for batch, queries, keys in shapes:
        indices = random_lists(batch, queries, 4)
        check(invert(keys, indices, 3), batch_of(batch, queries, keys), indices, 3)


@on_kernels
def test_counts_and_more_slots_than_lanes(invert):
    indices = random_lists(1, 6, 70, torch.int64)
    indices[..., 1], indices[..., 2] = 2**32, -(2**40)
    counts = torch.tensor([0, 1, 69, -5, 33, 2**35, 64, 65, 70, 2, 32, 3]).view(1, 6, GROUPS)
    check(invert(40, indices, 69, counts), batch_of(1, 6, 40), indices, 69, counts)


@on_kernels
def test_packed_sequences(invert):
    indices = random_lists(1, 50, 3)
    for cu_q, cu_k in [
        ([0, 13, 13, 14, 50], [0, 13, 13, 14, 70]),
        ([3, 3, 20, 30, 45], [14, 19, 45, 49, 56]),  # Rows outside every sequence, and queries that have no keys.
        ([0], [0]),
    ]:
        found = invert(70, indices, 3, cu_q=torch.tensor(cu_q), cu_k=torch.tensor(cu_k))
        check(found, list(zip(pairwise(cu_q), pairwise(cu_k), strict=True)), indices, 3)


@on_kernels
def test_wild_boundaries_give_chunks_that_stay_inside(invert):
    indices = random_lists(1, 50, 3)
    for cu_q, cu_k in [([0, 40, 10, 50], [60, 0, 70, 5]), ([-7, 2**40, 3, 20], [2**33, -1, 2**62, 30])]:
        rows, table, *_ = invert(70, indices, 3, cu_q=torch.tensor(cu_q), cu_k=torch.tensor(cu_k))
        for group, first_key, stop_key, _, first, stop in table.tolist():
            assert 0 <= first <= stop <= len(rows)
            assert group in range(GROUPS)
            assert first_key == stop_key or 0 <= first_key < stop_key <= 70
            assert all(row in range(50) for row in rows[first:stop].tolist())
