"""One instruction at a time, against results that the emulator and a GPU must both match bit for bit.

The products are of small integers, so their sums are exact in any order.
"""

import itertools

import pytest
import torch

from test.emulator.emulating import barrier, get, read, start_mbarriers, thread_id, write
from test.lowering.simt_writing import (
    BUFFER,
    TENSOR_MAP,
    branch,
    build,
    constant,
    emit,
    join,
    scalar,
    vector,
    write_kernel,
)
from test.lowering.warpgroup_kernels import fence, wait
from trilith._runtime import program_from_ir
from trilith.dialect import simt

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])

DTYPES = {"f16": torch.half, "bf16": torch.bfloat16, "f32": torch.float32, "i32": torch.int32}
SHARED_BYTES, MBARRIER = 17408, 16384


def integers(element, *shape, limit=8):
    generator = torch.Generator().manual_seed(sum(shape) + limit)
    return torch.randint(-limit, limit, shape, generator=generator).to(DTYPES[element])


def memref(tensor):
    element = next(name for name, dtype in DTYPES.items() if dtype == tensor.dtype)
    return f"memref<{'x'.join(map(str, tensor.shape))}x{element}>"


def encoding(name, tensor, sizes, strides, box, swizzle):
    numbers = [*sizes, *strides]
    constants = "".join(f"%{name}_{index} = arith.constant {each} : index\n" for index, each in enumerate(numbers))
    operands = ", ".join(f"%{name}_{index}" for index in range(len(numbers)))
    return f"""{constants} %{name}_map = "plan.encode_tensor_map"(%{name}, {operands})
      {{box = array<i64: {", ".join(map(str, box))}>, swizzle = {swizzle} : i64,
        operandSegmentSizes = array<i32: 1, {len(sizes)}, {len(strides)}>}}
      : ({memref(tensor)}{", index" * len(numbers)}) -> !plan.tensor_map\n"""


def check(body, device, target, threads, expected, maps=None, **inputs):
    """`body` takes the inputs, as tensor maps if `maps` describes them, and then the result."""
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU, which runs the code of every NVIDIA target")
    maps, result = maps or {}, memref(expected)
    passed = "".join(f"%{name}_map, " if name in maps else f"%{name}, " for name in inputs)
    types = "".join("!plan.tensor_map, " if name in maps else f"{memref(each)}, " for name, each in inputs.items())
    arguments = ", ".join(f'%{name}: {memref(each)} {{trilith.name = "{name}"}}' for name, each in inputs.items())
    plan = f"""func.func @main({arguments}) -> {result} {{
      %one = arith.constant 1 : index
      %result = memref.alloc() : {result}
      {"".join(encoding(name, inputs[name], *fields) for name, fields in maps.items())}
      "plan.launch"(%one, {passed}%result) {{kernel = @body, threads = {threads} : i64,
        shared_bytes = {SHARED_BYTES} : i64, operandSegmentSizes = array<i32: 1, {len(inputs) + 1}>}}
        : (index, {types}{result}) -> ()
      return %result : {result}
    }}"""
    kinds = [*(TENSOR_MAP if name in maps else BUFFER for name in inputs), BUFFER]
    source = write_kernel(body, target, kinds, threads=threads, shared_bytes=SHARED_BYTES, plan=plan)
    found = program_from_ir(source)(*(each.contiguous().to(device) for each in inputs.values())).cpu()
    bits = torch.int16 if expected.element_size() == 2 else torch.int32
    torch.testing.assert_close(found.view(bits), expected.contiguous().view(bits), rtol=0, atol=0)


def read_row(buffer, count, element):
    """The thread's row of a matrix with `count` columns."""
    size = DTYPES[element].itemsize
    run = min(count, 16 // size)
    return join([read(buffer, (thread_id() * count + first) * size, run, element) for first in range(0, count, run)])


def write_row(value, buffer):
    count, size = len(value), value.type.element_type.width // 8
    run = min(count, 16 // size)
    for first in range(0, count, run):
        write(value[first : first + run], buffer, (thread_id() * count + first) * size)


def core_matrices(matrix, rows=16):
    """As PTX's figures draw it: a row for each thread, with two neighbours from each 8 x 8 block, downwards first."""
    warps = len(matrix) // rows
    return matrix.reshape(warps, rows // 8, 8, -1, 4, 2).permute(0, 2, 4, 3, 1, 5).reshape(32 * warps, -1)


def product(a, b):
    return a.float() @ b.float() + 0.0  # A sum of zeros is positive on tensor cores.


@pytest.mark.parametrize(("target", "k", "element"), [("sm_75", 8, "f16"), ("sm_80", 16, "f16"), ("sm_80", 16, "bf16")])
def test_mma(device, target, k, element):
    def body(a, b, c, result):
        operands = read_row(a, k // 2, element), read_row(b, k // 4, element), read_row(c, 4, "f32")
        write_row(emit(simt.Mma, *operands, instruction=f"m16n8k{k}", result=vector(4, "f32")), result)

    a, b, c = integers(element, 16, k), integers(element, k, 8), integers("f32", 16, 8, limit=99)
    inputs = {"a": core_matrices(a), "b": core_matrices(b.T, rows=8), "c": core_matrices(c)}
    check(body, device, target, 32, core_matrices(product(a, b) + c), **inputs)


def test_mma_takes_eleven_bits_of_f32(device):
    def body(a, b, c, result):
        operands = read_row(a, 4, "f32"), read_row(b, 2, "f32"), read_row(c, 4, "f32")
        write_row(emit(simt.Mma, *operands, instruction="m16n8k8_tf32", result=vector(4, "f32")), result)

    def by_lane(matrix):
        """A thread has one element of each 8 x 4 block, downwards first."""
        return matrix.reshape(-1, 8, 2, 4).permute(1, 3, 2, 0).reshape(32, -1)

    a, b, c = integers("f32", 16, 8, limit=2047), integers("f32", 8, 8), integers("f32", 16, 8, limit=99)
    noisy = (a.view(torch.int32) | 0x1FFF * (a != 0).int()).view(torch.float32)
    inputs = {"a": by_lane(noisy), "b": by_lane(b.T), "c": core_matrices(c)}
    check(body, device, "sm_80", 32, core_matrices(product(a, b) + c), **inputs)


def held_by_lanes(rows, transposed):
    """Eight-element rows, as the registers of a matrix load."""
    return torch.cat([core_matrices(block.T if transposed else block, rows=8) for block in rows.split(8)], dim=1)


@pytest.mark.parametrize(("count", "suffix"), list(itertools.product([1, 2, 4], ["", ".trans"])))
def test_ldmatrix(device, count, suffix):
    def body(rows, result):
        emit(simt.SharedStore, read_row(rows, 8, "f16"), thread_id() * 16, True)
        barrier(32)
        address, type_ = thread_id() * 5 % 32 * 16, vector(2 * count, "f16")
        write_row(emit(simt.MatrixLoad, address, instruction=f"ldmatrix.x{count}{suffix}", result=type_), result)

    rows = torch.arange(256).reshape(32, 8).half()
    check(body, device, "sm_75", 32, held_by_lanes(rows[torch.arange(8 * count) * 5 % 32], suffix), rows=rows)


@pytest.mark.parametrize(("count", "suffix"), list(itertools.product([1, 2, 4], ["", ".trans"])))
def test_stmatrix(device, count, suffix):
    def body(held, result):
        address = thread_id() * 5 % 32 * 16
        emit(simt.MatrixStore, read_row(held, 2 * count, "f16"), address, instruction=f"stmatrix.x{count}{suffix}")
        barrier(32)
        branch(thread_id() < 8 * count, lambda: write_row(get(address, words=4), result))

    rows = torch.arange(64 * count).reshape(-1, 8).half()
    check(body, device, "sm_90a", 32, rows, held=held_by_lanes(rows, suffix))


@pytest.mark.parametrize("mask", [1, 2, 7, 16])
def test_shuffle(device, mask):
    def body(values, result):
        write_row(emit(simt.ShuffleXor, read_row(values, 4, "f16"), mask=mask, result=vector(4, "f16")), result)

    values = torch.arange(256).reshape(64, 4).half()
    check(body, device, "sm_80", 64, values[torch.arange(64) ^ mask], values=values)


@pytest.mark.parametrize(("kind", "reduce"), [("sum", torch.sum), ("max", torch.amax), ("min", torch.amin)])
def test_warp_reduce(device, kind, reduce):
    def body(values, result):
        write_row(emit(simt.WarpReduce, read_row(values, 2, "i32"), kind=kind, result=vector(2, "i32")), result)

    values = integers("i32", 64, 2, limit=2**31 - 1)
    expected = reduce(values.view(2, 32, 2), 1).int().repeat_interleave(32, 0)
    check(body, device, "sm_80", 64, expected, values=values)


def test_atomic_add_gives_each_lane_its_own_turn(device):
    """Thirty lanes add 1 to the 5 at one address, and each writes its ticket to the place that it names."""

    def body(start, result):
        one, counted = constant(1, vector(1, "i32")), thread_id() < 30
        write(read(start, 0), result, 0)
        barrier(64)
        ticket = emit(simt.AtomicAdd, one, result, constant(0, "i64"), counted, result=one.type)
        write(ticket, result, ticket[0] * 4, counted)
        write(ticket, result, thread_id() % 4 * 4 + 4, constant(59) < thread_id())  # four lanes that were masked

    expected = torch.tensor([35, 0, 0, 0, 0, *range(5, 35)], dtype=torch.int32)
    check(body, device, "sm_75", 64, expected, start=torch.tensor([5], dtype=torch.int32))


def test_async_copy_fills_masked_lanes_with_zeros(device):
    def body(values, result):
        own = thread_id() * 16
        emit(simt.SharedStore, constant(-1, vector(4, "i32")), own, True)
        barrier(32)
        emit(simt.AsyncCopy, own, values, own.wide(), thread_id() < 20)
        emit(simt.AsyncCommit)
        emit(simt.AsyncWait, pending=0)
        write_row(get(own, words=4), result)

    values = integers("i32", 20, 4, limit=1000)
    check(body, device, "sm_80", 32, torch.cat([values, torch.zeros(12, 4, dtype=torch.int32)]), values=values)


@pytest.mark.parametrize(("target", "element"), [("sm_75", "f16"), ("sm_80", "f16"), ("sm_80", "bf16")])
def test_rounding(device, target, element):
    def body(values, result):
        write_row(read_row(values, 8, "f32").cast("truncf", element), result)

    ties = torch.cat([1 + torch.arange(32) / 2**8, -1 - torch.arange(32) / 2**11, torch.arange(24) / 2**25])
    edges = torch.tensor([65519.0, 65520.0, 3.4e38, torch.inf, -torch.inf, -0.0, 1e-40, -1e-30])
    values = torch.cat([ties, edges, integers("f32", 160, limit=2**24) / 777]).reshape(32, 8)
    check(body, device, target, 32, values.to(DTYPES[element]), values=values)


def test_special_functions_flush_subnormals(device):
    def body(values, result):
        own = read_row(values, 2, "f32")
        write_row(
            join([build(name, vector(1, "f32"), own[[i]]) for i, name in enumerate(["math.exp2", "math.log2"])]), result
        )

    values = torch.tensor([[-130, 1e-40], [-torch.inf, 0], [0, torch.inf], [128, -0.0]]).repeat(8, 1)
    expected = torch.tensor([[0, -torch.inf], [0, -torch.inf], [1, torch.inf], [torch.inf, -torch.inf]]).repeat(8, 1)
    check(body, device, "sm_80", 32, expected, values=values)


def copy_and_wait(size, copies):
    def issue():
        emit(simt.MbarrierExpect, MBARRIER, bytes=size)
        for address, tensor_map, coordinates in copies:
            emit(simt.TensorCopy, address, tensor_map, MBARRIER, coordinates)

    start_mbarriers({MBARRIER: 1}, 128)
    branch(thread_id() < 1, issue)
    emit(simt.MbarrierWait, MBARRIER, 0)


def check_box(device, tensor, fields, coordinates, expected, address=0):
    """The box has 2048 bytes, a chunk for each thread."""

    def body(source, result):
        copy_and_wait(2048, [(address, source, coordinates)])
        write_row(get(thread_id() * 16 + address, words=4), result)

    check(body, device, "sm_90a", 128, expected, {"source": fields}, source=tensor)


@pytest.mark.parametrize(("swizzle", "address"), [(0, 0), (32, 0), (64, 0), (128, 0), (128, 384)])
def test_tensor_copy_swizzles_by_address(device, swizzle, address):
    columns = (swizzle or 128) // 2
    tensor = torch.arange(1024).reshape(-1, columns).half()
    lines, period = tensor.reshape(16, 8, 8), max(swizzle // 16, 1)
    expected = torch.stack([line[torch.arange(8) ^ (row + address // 128) % period] for row, line in enumerate(lines)])
    shape = tensor.shape[::-1]
    check_box(device, tensor, (shape, [2 * columns], shape, swizzle), [0, 0], expected, address)


@pytest.mark.parametrize(("column", "row"), [(-8, -3), (16, 9), (0, 40)])
def test_tensor_copy_fills_with_zeros(device, column, row):
    tensor = 1 + torch.arange(20 * 64).reshape(20, 64).half()
    padded = torch.nn.functional.pad(tensor[:, :61], (64, 64, 64, 64))
    expected = padded[64 + row : 80 + row, 64 + column : 128 + column]
    check_box(device, tensor, ((61, 20), [128], (64, 16), 0), [column, row], expected)


@pytest.mark.parametrize(("first", "valid"), [(0, 16), (0, 5), (13, 7), (20, 0)])
def test_tensor_copy_of_a_ragged_box(device, first, valid):
    """Two of the map's dimensions share a stride, and a third takes the address round by 2^64."""
    tensor = 1 + torch.arange(20 * 64).reshape(20, 64).half()
    expected = torch.cat([tensor[first : first + valid], torch.zeros(16 - valid, 64).half()])
    edge, far = 2**30, 2**31 - 2**16
    fields = ((64, edge, far, far), [128, 128, 2**34 - 128], (64, 16, 1, 1), 0)
    check_box(device, tensor, fields, [0, edge - valid, first + valid, edge], expected)


def tile_descriptor(start, k, span, transposed):
    """Of the 16 values of k from `k` on, in a 64 x 64 tile that is stored as panels `span` bytes wide."""
    panel = 64 * span
    start += k * span if transposed else 2 * k // span * panel + 2 * k % span
    leading, stride = (128, panel) if transposed and span == 16 else (panel, 8 * span)
    address = emit(simt.SharedAddress, start, result=scalar("i32"))
    fields = leading // 16 << 16 | stride // 16 << 32 | {16: 0, 128: 1, 64: 2, 32: 3}[span] << 62
    return (address // 16).wide() | fields - (fields >> 63 << 64)


@pytest.mark.parametrize("span", [16, 32, 64, 128])
@pytest.mark.parametrize(
    ("a_form", "b_form", "n", "element"),
    [("k", "k", 64, "bf16"), ("m", "n", 64, "f16"), ("registers", "n", 40, "bf16"), ("registers", "k", 8, "f16")],
)
def test_wgmma(device, span, a_form, b_form, n, element):
    """A form names the contiguous axis. The first product must ignore the accumulator that it is given."""
    in_registers, width = a_form == "registers", span // 2

    def body(a, b, result):
        tiles = {8192: b} if in_registers else {0: a, 8192: b}
        panels = [(start + 128 * at, tile, [at, 0]) for start, tile in tiles.items() for at in range(0, 64, width)]
        copy_and_wait(8192 * len(tiles), panels)
        total, *held = fence(constant(99.0, vector(n // 2, "f32")), *[read_row(a, 32, element)] if in_registers else [])
        fields = {"element": scalar(element), "transpose_a": a_form == "m", "transpose_b": b_form == "n"}
        for k in range(0, 64, 16):
            left = held[0][k // 2 : k // 2 + 8] if held else tile_descriptor(0, k, span, a_form == "m")
            right = tile_descriptor(8192, k, span, b_form == "n")
            total = emit(simt.WarpgroupMma, left, right, total, k > 0, **fields, result=total.type)
        emit(simt.WarpgroupCommit)
        write_row(*wait(0, total), result)

    a, b = integers(element, 64, 64), integers(element, 64, 64, limit=7)
    inputs = {"a": {"k": a, "m": a.T, "registers": core_matrices(a)}[a_form], "b": b if b_form == "n" else b.T}
    maps = dict.fromkeys("b" if in_registers else "ab", ((64, 64), [128], (width, 64), span * (span > 16)))
    check(body, device, "sm_90a", 128, core_matrices(product(a, b[:, :n])), maps, **inputs)
