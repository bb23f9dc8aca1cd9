"""Arithmetic, control flow, gfx950's own instructions, counting and bad input."""

import math
import operator
import subprocess
import sys

import numpy as np
import pytest

from test.emulator.emulating import barrier, bytes_of, get, put, read, run, run_ir, splat, thread_id, write
from test.lowering.simt_writing import (
    BUFFER,
    TENSOR_MAP,
    branch,
    build,
    constant,
    emit,
    loop,
    scalar,
    vector,
    write_kernel,
)
from trilith._emulator import TensorMap
from trilith._emulator.ops import RULES
from trilith._emulator.ops.renaming import RENAMINGS
from trilith.dialect import simt
from trilith.dialect.definition import Op
from trilith.dialect.errors import CompileError
from trilith.dialect.mlir import ir


def test_every_op_has_a_rule():
    ops = [each for each in vars(simt).values() if isinstance(each, type) and issubclass(each, Op)]
    structure = {"simt.kernel", "arith.constant", "scf.for", "scf.if", "scf.yield"}
    assert {*RULES, *RENAMINGS, *structure} == {op.OPERATION_NAME for op in ops} | simt.UPSTREAM_OPS


def test_the_layout_code_is_not_imported():
    """Parsing loads every dialect, so the reader is left out. It only copies ops into plain data."""
    probe = "import sys, trilith._emulator; print([m for m in sys.modules if 'dialect.layout' in m or 'mlir' in m])"
    assert subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True, check=True).stdout == "[]\n"


def each_thread(function, *columns, dtype=np.int32):
    """`function` of each row of 32 values."""
    result = np.zeros(32, dtype)

    def body(result, *buffers):
        elements = [f"{column.dtype.kind}32" for column in columns]
        operands = [read(buffer, thread_id() * 4, 1, each)[0] for buffer, each in zip(buffers, elements, strict=True)]
        write(splat(function(*operands)), result, thread_id() * result_size)

    result_size = result.itemsize
    run(body, result, *columns, threads=32)
    return result


def signed(value):
    return (int(value) + 2**31) % 2**32 - 2**31


def unsigned(function):
    return lambda left, right: function(left % 2**32, right % 2**32)


LEFT = np.repeat(np.array([-(2**31), -7, -1, 0, 3, 7, 12345678, 2**31 - 1], np.int32), 4)
RIGHT, SHIFTS = (np.tile(np.array(values, np.int32), 8) for values in ([-7, -2, 3, 2**31 - 1], [0, 1, 9, 31]))
INTEGER_OPS = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "divsi": operator.truediv,
    "divui": unsigned(operator.floordiv),
    "remsi": math.fmod,
    "remui": unsigned(operator.mod),
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "shli": operator.lshift,
    "shrsi": operator.rshift,
    "shrui": unsigned(operator.rshift),
    "minsi": min,
    "maxsi": max,
    "minui": unsigned(min),
    "maxui": unsigned(max),
}


@pytest.mark.parametrize("name", INTEGER_OPS)
def test_integer_ops(name):
    right = SHIFTS if name.startswith("sh") else RIGHT
    found = each_thread(lambda *pair: build(f"arith.{name}", scalar("i32"), *pair), LEFT, right)
    assert found.tolist() == list(map(signed, map(INTEGER_OPS[name], LEFT.tolist(), right.tolist())))


def compare(name, predicate, left, right):
    def function(*pair):
        return build(name, scalar("i1"), *pair, predicate=ir.Attribute.parse(f"{predicate} : i64")).cast("extui", "i32")

    return each_thread(function, left, right).tolist()


@pytest.mark.parametrize(("predicate", "name"), list(enumerate(["eq", "ne", *["lt", "le", "gt", "ge"] * 2])))
def test_integer_comparisons(predicate, name):
    function = unsigned(getattr(operator, name)) if predicate >= 6 else getattr(operator, name)
    assert compare("arith.cmpi", predicate, LEFT, RIGHT) == list(map(function, LEFT.tolist(), RIGHT.tolist()))


@pytest.mark.parametrize("predicate", range(16))
def test_float_comparisons(predicate):
    ordered = ["", "=", ">", ">=", "<", "<=", "<>", "<=>"]
    outcomes = [*ordered, "?=", "?>", "?>=", "?<", "?<=", "?<>", "?", "?<=>"][predicate]
    left = np.tile(np.array([0, 1, 2, np.nan], np.float32), 8)
    assert compare("arith.cmpf", predicate, left, np.ones(32, np.float32)) == [each in outcomes for each in "<=>?"] * 8


FLOAT_CASES = {
    "maxnumf drops NaN": (lambda x: x.maximum(math.nan), -3.0, -3.0),
    "minnumf drops NaN": (lambda x: build("arith.minnumf", x.type, constant(math.nan, "f32"), x), 3.0, 3.0),
    "fma rounds once": (lambda x: build("math.fma", x.type, x, x, constant(-1.0, "f32")), 1 + 2**-12, 2**-11 + 2**-24),
    "bf16 rounds each op": (lambda x: (x.cast("truncf", "bf16") + 3.0).cast("extf", "f32"), 256.0, 260.0),
    "f16 rounds each op": (lambda x: (x.cast("truncf", "f16") + 1.0).cast("extf", "f32"), 2048.0, 2048.0),
    "bf16 keeps NaN": (lambda x: x.cast("truncf", "bf16").cast("extf", "f32"), np.int32(-1).view(np.float32), math.nan),
    "fptosi truncates": (lambda x: x.cast("fptosi", "i32").cast("sitofp", "f32"), -2.75, -2.0),
    "uitofp": (lambda x: x.cast("fptosi", "i32").cast("trunci", "i8").cast("uitofp", "f32"), -2.0, 254.0),
    "extsi of true": (
        lambda x: x.cast("fptosi", "i32").cast("trunci", "i1").cast("extsi", "i32").cast("sitofp", "f32"),
        3,
        -1,
    ),
    "bitcast": (lambda x: (x.cast("bitcast", "i32") + 2**23).cast("bitcast", "f32"), 1.5, 3.0),
    "negf and divf": (lambda x: build("arith.negf", x.type, x) / 4.0, 1.0, -0.25),
}


@pytest.mark.parametrize("case", FLOAT_CASES)
def test_float_ops(case):
    function, value, expected = FLOAT_CASES[case]
    np.testing.assert_array_equal(each_thread(function, np.full(32, value, np.float32), dtype=np.float32), expected)


@pytest.mark.parametrize(("element", "count"), [("f32", 4), ("f16", 4), ("bf16", 4), ("bf16", 128), ("i32", 128)])
def test_listed_constants(element, count):
    def function(_):
        numbers = [(int if element == "i32" else float)(-each) for each in range(count)]
        literal = ir.Attribute.parse(f"dense<{numbers}> : vector<{count}x{element}>")
        last = build("arith.constant", vector(count, element), value=literal)[count - 1]
        return last if element == "i32" else last.cast("fptosi", "i32")

    assert (each_thread(function, LEFT) == 1 - count).all()


def test_lanes_take_their_own_branches_and_trip_counts():
    def function(limit):
        def add(index, total):
            return branch(index % 2 < 1, lambda: [total + index], lambda: [total * 2], [total.type])

        return loop(limit % 3, limit, add, [constant(1)])[0]

    def expected(limit):
        total = 1
        for index in range(limit % 3, limit):
            total = total * 2 if index % 2 else total + index
        return total

    assert each_thread(function, np.arange(32, dtype=np.int32)).tolist() == list(map(expected, range(32)))


def test_a_loop_swaps_its_values_at_once():
    found = each_thread(lambda own: loop(0, 3, lambda _, a, b: [b, a], [own, constant(5)])[1], LEFT)
    assert (found == LEFT).all()


def test_the_grid_and_scalar_arguments():
    def body(result, base):
        block, count = (emit(op, result=scalar("i32")) for op in (simt.BlockId, simt.BlockCount))
        write(splat(base + count * 10 + block), result, block * 4)

    result = np.zeros(3, np.int32)
    run(body, result, -100, blocks=3)
    assert result.tolist() == [-70, -69, -68]


@pytest.mark.parametrize(("k", "element", "dtype"), [(32, "f16", np.float16), (4, "f32", np.float32)])
def test_mfma(k, element, dtype):
    def body(a, b, result):
        operands = [
            read(buffer, thread_id() * (k // 4 * np.dtype(dtype).itemsize), k // 4, element) for buffer in (a, b)
        ]
        c = constant(1.0, vector(4, "f32"))
        write(emit(simt.Mma, *operands, c, instruction=f"mfma_16x16x{k}", result=c.type), result, thread_id() * 16)

    def by_lane(matrix):
        """Each run of 16 lanes holds the next quarter of every row."""
        return np.concatenate(np.split(matrix, 4, axis=1))

    a, b = np.random.default_rng(0).integers(-4, 4, (2, 16, k)).astype(dtype)
    result = np.zeros((64, 4), np.float32)
    run(body, by_lane(a), by_lane(b), result, target="gfx950", threads=64)
    np.testing.assert_array_equal(result, by_lane((a @ b.T).T + 1))


def test_the_wide_mfma():
    def body(a, b, result):
        operands = [read(buffer, thread_id() * 16, 8, "f16") for buffer in (a, b)]
        c = constant(1.0, vector(16, "f32"))
        sums = emit(simt.Mma, *operands, c, instruction="mfma_32x32x16", result=c.type)
        for quarter in range(4):
            write(sums[4 * quarter : 4 * quarter + 4], result, thread_id() * 16 + 1024 * quarter)

    a, b = np.random.default_rng(0).integers(-4, 4, (2, 32, 16)).astype(np.float16)
    result = np.zeros((8, 32, 4), np.float32)  # The halves of the wave take turns, each with four rows of a column.
    run(body, *(np.concatenate(np.split(each, 2, axis=1)) for each in (a, b)), result, target="gfx950", threads=64)
    np.testing.assert_array_equal(result.transpose(0, 2, 1).reshape(32, 32), a @ b.T + 1)


def test_a_resource_drops_the_lanes_whose_offset_is_negative():
    def body(source, result):
        lane, base = thread_id(), constant(8, "i64")
        loaded, stored = (build("arith.select", lane.type, lane < lanes, lane * 4, -4) for lanes in (2, 3))
        value = emit(simt.BufferLoad, source, base, loaded, result=vector(1, "i32"))
        emit(simt.BufferStore, value, result, base, stored)

    result = np.full(6, -1, np.int32)
    run(body, np.arange(4, dtype=np.int32), result, target="gfx950", threads=64)
    assert result.tolist() == [-1, -1, 2, 3, 0, -1]


def test_a_direct_load_and_a_transposed_read():
    def body(source, result):
        lane = thread_id()
        offset = build("arith.select", lane.type, lane < 24, lane * 16, -1)
        emit(simt.LoadToShared, 1024, source, constant(16, "i64"), offset)
        emit(simt.LoadWait, pending=0)
        barrier(64)
        column = emit(simt.MatrixLoad, lane * 8 + 1024, instruction="ds_read_b64_tr_b16", result=vector(4, "f16"))
        write(column, result, lane * 8)

    source, result = np.arange(200, dtype=np.float16), np.zeros((4, 16, 4), np.float16)
    run(body, source, result, target="gfx950", threads=64)
    np.testing.assert_array_equal(result, np.pad(source[8:], (0, 64)).reshape(4, 4, 16).transpose(0, 2, 1))


def test_a_direct_load_adds_its_immediate_to_both_sides_and_stops_at_its_size():
    def body(source, result):
        lane = thread_id()
        emit(simt.SizedLoadToShared, 0, source, constant(16, "i64"), lane * 16, 96, immediate=32)
        emit(simt.LoadWait, pending=0)
        barrier(64)
        write(emit(simt.SharedLoad, lane * 16 + 32, result=vector(4, "i32")), result, lane * 16)

    source, result = np.arange(1, 301, dtype=np.int32), np.full(256, -1, np.int32)
    run(body, source, result, target="gfx950", threads=64)
    np.testing.assert_array_equal(result, np.pad(source[12:28], (0, 240)))


def test_a_vote_is_of_one_wave():
    def body(result):
        lane = thread_id()
        write(emit(simt.Vote, (lane ^ 70) < 1, result=scalar("i1")).cast("extui", "i32"), result, lane * 4)

    run(body, result := np.full(128, -1, np.int32), target="gfx950", threads=128)
    assert result.tolist() == [0] * 64 + [1] * 64


def test_instructions_count_once_a_warp_and_bytes_once_a_lane():
    def body(buffer):
        def move(_):
            write(read(buffer, thread_id() * 8, 2, mask=thread_id() < 50), buffer, thread_id() * 8)

        branch(thread_id() < 64, lambda: loop(0, 3, move))
        emit(simt.ShuffleXor, splat(1, 3), mask=1, result=vector(3, "i32"))

    counts = run(body, np.zeros(128, np.int32), blocks=2)
    assert counts.instructions == {"ld.global.v2.b32": 12, "st.global.v2.b32": 12, "shfl.sync.bfly.b32": 24}
    assert (counts.bytes_loaded, counts.bytes_stored) == (6 * 50 * 8, 6 * 64 * 8)


@pytest.mark.parametrize(
    ("target", "words", "stride", "stores", "loads"),
    [
        ("sm_80", 1, 4, 0, 0),
        ("sm_80", 1, 0, 0, 0),
        ("sm_80", 1, 8, 2, 2),
        ("sm_80", 1, 128, 62, 62),
        ("sm_80", 1, 132, 0, 0),
        ("sm_80", 4, 16, 0, 0),
        ("sm_80", 4, 128, 56, 56),
        ("gfx950", 4, 16, 0, 0),
        ("gfx950", 4, 128, 56, 28),
        ("gfx950", 2, 16, 4, 2),
    ],
)
def test_bank_conflicts(target, words, stride, stores, loads):
    def body(reads):
        put(1, thread_id() * stride, words)
        barrier(64)
        loop(0, reads, lambda _: get(thread_id() * stride, words) and None)

    found = [run(body, reads, target=target, threads=64).bank_conflicts for reads in (0, 1)]
    assert found == [stores, stores + loads]


BYTES = bytes_of(np.zeros(64, np.int32))


@pytest.mark.parametrize(
    ("type_", "arguments", "error", "message"),
    [
        (BUFFER, [], TypeError, "found 0 arguments, expected 1"),
        (BUFFER, [3], TypeError, "argument 0 of body: found 3, expected a contiguous 1-D array of uint8"),
        ("i32", [2**31], TypeError, "expected a 32-bit integer"),
        (TENSOR_MAP, [BYTES], TypeError, "expected a TensorMap"),
        (TENSOR_MAP, [TensorMap(BYTES, 2, (8, 2), (24,), (8, 2), 0)], ValueError, "expected multiples of 16"),
        (TENSOR_MAP, [TensorMap(BYTES, 2, (8, 2), (-16,), (8, 2), 0)], ValueError, "expected 0 to 2"),
        (TENSOR_MAP, [TensorMap(BYTES, 2, (8, 0), (16,), (8, 2), 0)], ValueError, "expected 1 to 2"),
        (TENSOR_MAP, [TensorMap(BYTES, 2, (8, 2), (16,), (8, 2), 64)], ValueError, "row of 16 bytes, expected 64"),
    ],
)
def test_bad_arguments(type_, arguments, error, message):
    def body(_):
        pass

    with pytest.raises(error, match=message):
        run_ir(write_kernel(body, "sm_90a", [type_], threads=32, shared_bytes=0), *arguments)


def test_an_op_outside_the_allowed_list_is_refused():
    def body():
        build("math.exp2", scalar("f32"), constant(1.0, "f32"))

    with pytest.raises(CompileError, match=r"math\.tanh"):
        run_ir(write_kernel(body, "sm_80", [], threads=32, shared_bytes=0).replace("math.exp2", "math.tanh"))
