"""The rules that all targets share compute the right values.

A gfx950 kernel with no instruction of AMD's own is plain LLVM IR, which runs here as one thread on the host.
"""

import ctypes
import platform

import llvmlite.binding as llvm
import numpy as np
import pytest

from test.lowering.arithmetic_kernels import LENGTH, SLOT_BYTES, arithmetic_kernel, bits, load, samples, store
from test.lowering.simt_writing import BUFFER, branch, build, constant, emit, join, loop, vector, write_kernel
from trilith.dialect import simt
from trilith.dialect.context import mlir_context
from trilith.dialect.mlir import ir
from trilith.dialect.parsing import parse_module
from trilith.dialect.structure import name_of, walk
from trilith.dialect.targets import ALL_TARGETS
from trilith.lowering.llvm.export import export
from trilith.lowering.simt_to_llvm import SimtToLlvm, backend_of
from trilith.passes.base import run_passes

DTYPES = {"i1": np.bool_, "i8": np.int8, "i16": np.int16, "i32": np.int32, "i64": np.int64}
DTYPES |= {"f16": np.float16, "f32": np.float32}


def run_on_host(source, *buffers, target="gfx950"):
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    if platform.machine() == "x86_64" and not (features["f16c"] and features["fma"]):
        pytest.skip("needs a processor that converts f16 and has a fused multiply-add")
    with mlir_context():
        module, target = parse_module(source), ALL_TARGETS[target]
        run_passes(module, [SimtToLlvm()])
        (function,) = (op for op in walk(module) if name_of(op) == "llvm.func")
        name, text = function.attributes["sym_name"].value, export(function, target, backend_of(target))
    machine = llvm.Target.from_default_triple().create_target_machine(features=features.flatten())
    with llvm.create_mcjit_compiler(llvm.parse_assembly(text.replace("amdgpu_kernel ", "")), machine) as engine:
        engine.finalize_object()
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(buffers))
        signature(engine.get_function_address(name))(*(buffer.ctypes.data for buffer in buffers))


def slots(count):
    """Zeroed memory whose rows are aligned for any access."""
    memory = np.zeros((count + 1) * SLOT_BYTES, np.uint8)
    start = -memory.ctypes.data % SLOT_BYTES
    return memory[start : start + count * SLOT_BYTES].reshape(count, SLOT_BYTES)


def view(slot, element):
    return slot.view(DTYPES[element])[:LENGTH]


def unsigned(value):
    return value if value.dtype == np.bool_ else value.view(f"u{value.itemsize}")


def compare_floats(predicate, a, b):
    """Predicates 0 to 7 are false, the ordered six and `ord`; 8 to 15 the unordered six, `uno` and true."""
    unordered = np.isnan(a) | np.isnan(b)
    relations = [a == b, a > b, a >= b, a < b, a <= b, (a < b) | (a > b)]
    never = np.zeros_like(unordered)
    return [never, *relations, ~unordered, *(each | unordered for each in relations), unordered, ~never][predicate]


def compare_integers(predicate, a, b):
    orders = [each for x, y in ((a, b), (unsigned(a), unsigned(b))) for each in (x < y, x <= y, x > y, x >= y)]
    return [a == b, a != b, *orders][predicate]


def on_unsigned(function):
    return lambda *operands: function(*map(unsigned, operands))


MEANINGS = {
    **dict.fromkeys(["addi", "addf"], np.add),
    **dict.fromkeys(["subi", "subf"], np.subtract),
    **dict.fromkeys(["muli", "mulf"], np.multiply),
    **dict.fromkeys(["trunci", "sitofp", "fptosi", "extf", "truncf", "bitcast"], lambda a: a),
    **dict.fromkeys(["extui", "uitofp"], unsigned),
    "extsi": lambda a: -a.astype(np.int8) if a.dtype == np.bool_ else a,
    "divsi": lambda a, b: (a - np.fmod(a, b)) // b,
    "remsi": np.fmod,
    "divui": on_unsigned(np.floor_divide),
    "remui": on_unsigned(np.remainder),
    "andi": np.bitwise_and,
    "ori": np.bitwise_or,
    "xori": np.bitwise_xor,
    "shli": np.left_shift,
    "shrsi": np.right_shift,
    "shrui": on_unsigned(np.right_shift),
    "minsi": np.minimum,
    "maxsi": np.maximum,
    "minui": on_unsigned(np.minimum),
    "maxui": on_unsigned(np.maximum),
    "divf": np.divide,
    "negf": np.negative,
    "absf": np.abs,
    "maxnumf": np.fmax,
    "minnumf": np.fmin,
    "maximumf": np.maximum,
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,
    "select": np.where,
    "cmpi": compare_integers,
    "cmpf": compare_floats,
}


def operands_for(sample, random):
    name = sample.name.partition(".")[2]
    operands = []
    for element in sample.operands:
        if element == "i1":
            operands.append(random.permutation([True, False, True, False, True]))
        elif element.startswith("i"):
            most = 2 ** (bits(element) - 1) - 1
            operands.append((random.integers(-most, most, LENGTH) | 2).astype(DTYPES[element]))
        else:
            operands.append((random.integers(1, 400, LENGTH) * np.array([1, -1, -1, 1, 1]) / 7).astype(DTYPES[element]))
    if name.startswith("sh"):
        operands[1] %= bits(sample.result)
    if name.startswith("cmp"):
        operands[1][0] = operands[0][0]
    if name in ("cmpf", "maxnumf", "minnumf", "maximumf"):
        operands[1][3] = np.nan
    return operands


def expected_of(sample, operands):
    name = sample.name.partition(".")[2]
    with np.errstate(over="ignore"):
        value = MEANINGS[name](*sample.attributes.values(), *operands)
        if name == "bitcast":
            return value.view(DTYPES[sample.result])
        return (value & 1 if name == "trunci" and sample.result == "i1" else value).astype(DTYPES[sample.result])


def test_arithmetic_matches_numpy():
    # The special functions are each vendor's own, and the host has no fused multiply-add of f16.
    chosen = [each for each in samples(["f16"]) if each.name.startswith("arith.") or each.operands == ("f32",) * 3]
    random, source, result = np.random.default_rng(0), slots(3 * len(chosen)), slots(len(chosen))
    inputs = [operands_for(sample, random) for sample in chosen]
    for number, (sample, operands) in enumerate(zip(chosen, inputs, strict=True)):
        for index, element in enumerate(sample.operands):
            view(source[3 * number + index], element)[:] = operands[index]
    run_on_host(arithmetic_kernel("gfx950", chosen), source, result)
    for sample, operands, slot in zip(chosen, inputs, result, strict=True):
        np.testing.assert_array_equal(view(slot, sample.result), expected_of(sample, operands), str(sample))


def evaluate(function, element, values, result_element=None):
    """What `function` makes of a vector loaded from memory."""

    def kernel(source, result):
        store(function(load(source, 0, element)), result, 0)

    source, result = slots(1), slots(1)
    view(source[0], element)[:] = values
    run_on_host(write_kernel(kernel, "gfx950", [BUFFER] * 2, threads=64, shared_bytes=0), source, result)
    return view(result[0], result_element or element).tolist()


@pytest.mark.parametrize("element", ["i8", "i16", "f16", "f32", "i64"])
def test_a_shuffle_splits_and_joins_pairs(element):
    assert evaluate(lambda x: x[[1, 2, 4, 4, 0]], element, [1, -2, 3, -4, 5]) == [-2, 3, 5, 5, 1]


def test_rounded_elements_are_paired_anew():
    values = [0.1, 0.2, 0.3, 0.4, 0.5]
    found = evaluate(lambda x: x.cast("truncf", "f16")[[3, 0, 1, 4, 2]], "f32", values, "f16")
    assert found == np.array(values, np.float16)[[3, 0, 1, 4, 2]].tolist()


def test_bf16_widens_from_either_half():
    values = np.array([1.5, -2.25, 3e38, -1e-30, np.inf], np.float32).view(np.int32) >> 16
    found = evaluate(lambda x: x.cast("bitcast", "bf16").cast("extf", "f32"), "i16", values, "f32")
    assert found == (values << 16).view(np.float32).tolist()


@pytest.mark.parametrize(
    ("element", "literal", "expected"),
    [
        ("f32", "[0xFF800000, 1.44269502, -0.0, 1.0e-40, 2.0]", [-np.inf, 1.44269502, 0, 1e-40, 2]),
        ("f16", "[0xFC00, 0.1, -3.0, 6.0e-8, 65504.0]", [-np.inf, 0.1, -3, 6e-8, 65504]),
        ("i64", "[-1, 4611686018427387904, 2, 3, -9223372036854775808]", [-1, 2**62, 2, 3, -(2**63)]),
        ("i8", "[-128, 127, 255, 0, 1]", [-128, 127, -1, 0, 1]),
        ("i1", "[true, false, false, true, true]", [1, 0, 0, 1, 1]),
        ("i1", "true", [1] * 5),
    ],
)
def test_constants_keep_their_values(element, literal, expected):
    def listed(_):
        value = ir.Attribute.parse(f"dense<{literal}> : vector<{LENGTH}x{element}>")
        return build("arith.constant", value.type, value=value)

    assert evaluate(listed, element, 0) == np.array(expected, DTYPES[element]).tolist()


def test_a_long_constant_of_halves_keeps_its_values():
    def listed(_):
        value = ir.Attribute.parse(f"dense<{[index - 0.5 for index in range(128)]}> : vector<128xf16>")
        return build("arith.constant", value.type, value=value)[[0, 1, 64, 126, 127]]

    assert evaluate(listed, "f16", 0) == [-0.5, 0.5, 63.5, 125.5, 126.5]


@pytest.mark.parametrize(("start", "stop", "expected"), [(-2, 2, [17, 33, 49, 65, 81]), (3, 3, [1, 2, 3, 4, 5])])
def test_loops_and_branches_carry_vectors(start, stop, expected):
    def step(index, x):
        return branch(index < 1, lambda: [x + x], lambda: [x + x + 1.0], [x.type])

    assert evaluate(lambda x: loop(start, stop, step, [x])[0], "f16", [1, 2, 3, 4, 5]) == expected


def test_constants_anywhere_in_an_address_add_up():
    def gather(source, result):
        index = emit(simt.Load, source, constant(0, "i64"), True, result=vector(1, "i8"))[0].wide()
        offsets = [index + 3, (index + 40) + (index + -38), constant(9, "i64") + 1, (index + 2**31) + -(2**31), index]
        parts = [emit(simt.Load, source, offset, True, result=vector(1, "i8")) for offset in offsets]
        store(join(parts), result, 0)

    source, result = slots(1), slots(1)
    source[0] = np.arange(SLOT_BYTES) + 5
    run_on_host(write_kernel(gather, "gfx950", [BUFFER] * 2, threads=64, shared_bytes=0), source, result)
    assert (view(result[0], "i8") - 5).tolist() == [8, 12, 10, 5, 5]


def test_a_false_mask_touches_no_memory():
    def masked(source, result):
        never = constant(0) < emit(simt.Load, source, constant(0, "i64"), True, result=vector(1, "i32"))[0]
        far = constant(2**46, "i64")
        value = emit(simt.Load, source, far, never, result=vector(4, "i32"))
        emit(simt.Store, value, result, far, never)
        emit(simt.Store, value + 7, result, constant(0, "i64"), True)

    source, result = slots(1), slots(1)
    run_on_host(write_kernel(masked, "gfx950", [BUFFER] * 2, threads=64, shared_bytes=0), source, result)
    assert view(result[0], "i32").tolist() == [7, 7, 7, 7, 0]


@pytest.mark.parametrize("element", ["i8", "i16"])
def test_a_portable_load_takes_its_element_out_of_a_whole_word(element):
    width = np.dtype(DTYPES[element]).itemsize

    def reverse(source, result):
        def step(number):
            value = emit(simt.Load, source, (number * width).wide(), True, result=vector(1, element))
            emit(simt.Store, value, result, ((number ^ 7) * width).wide(), True)

        loop(0, 8, step)

    source, result = slots(1), slots(1)
    source[0, :16] = range(200, 216)
    kernel = write_kernel(reverse, "gfx950-portable", [BUFFER] * 2, threads=64, shared_bytes=0)
    run_on_host(kernel, source, result, target="gfx950-portable")
    assert result[0].view(DTYPES[element])[:8].tolist() == source[0].view(DTYPES[element])[7::-1].tolist()
