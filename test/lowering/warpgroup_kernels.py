"""Hand-written sm_90a kernels: a producer warp fills a ring by TMA, and two warpgroups multiply from it by wgmma."""

import math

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
from trilith.dialect import simt

THREADS, CONSUMERS = 384, 256
ROW_BYTES = 128  # of a tile in shared memory: 64 elements, which is one span of the swizzle


class Ring:
    def __init__(self, start, depth, slot_bytes):
        self.start, self.depth, self.slot_bytes = start, depth, slot_bytes
        self.full = start + depth * slot_bytes
        self.empty = self.full + 8 * depth
        self.end = self.empty + 8 * depth

    def initialise(self):
        for slot in range(self.depth):
            emit(simt.MbarrierInit, self.full + 8 * slot, count=1)
            emit(simt.MbarrierInit, self.empty + 8 * slot, count=CONSUMERS)
        emit(simt.MbarrierInitFence)

    def produce(self, turn):
        """The slot's address, and the barrier on which its copies complete."""
        slot = turn % self.depth
        emit(simt.MbarrierWait, slot * 8 + self.empty, turn // self.depth % 2 ^ 1)
        emit(simt.MbarrierExpect, slot * 8 + self.full, bytes=self.slot_bytes)
        return slot * self.slot_bytes + self.start, slot * 8 + self.full

    def consume(self, turn):
        emit(simt.MbarrierWait, turn % self.depth * 8 + self.full, turn // self.depth % 2)
        return turn % self.depth * self.slot_bytes + self.start

    def release(self, turn):
        emit(simt.MbarrierArrive, turn % self.depth * 8 + self.empty)


def descriptor(offset):
    """Of a tile with the 128-byte swizzle, whose groups of eight rows lie 1024 bytes apart."""
    address = emit(simt.SharedAddress, offset, result=scalar("i32"))
    return (address % 2**18 // 16).wide() | (1 << 62 | 1024 // 16 << 32 | 1 << 16)


def wgmma(a, b, c, accumulate=True, transpose_b=False):
    fields = {"element": scalar("bf16"), "transpose_a": False, "transpose_b": transpose_b}
    return emit(simt.WarpgroupMma, a, b, c, accumulate, **fields, result=c.type)


def fence(*values):
    return emit(simt.WarpgroupFence, values, fenced=[value.type for value in values])


def wait(pending, *values):
    return emit(simt.WarpgroupWait, values, pending=pending, ready=[value.type for value in values])


def run_roles(ring, produce, consume):
    thread = emit(simt.ThreadId, result=scalar("i32"))
    branch(thread < 1, ring.initialise)
    emit(simt.Barrier, id=0, threads=THREADS)
    warp = emit(simt.Uniform, thread // 32, result=scalar("i32"))

    def producer():
        emit(simt.SetRegisters, count=40, increase=False)
        branch(warp < 1, lambda: branch(emit(simt.Elect, result=scalar("i1")), produce))

    def consumer():
        emit(simt.SetRegisters, count=232, increase=True)
        consume(warp - 4, thread % 32)

    branch(warp < 4, producer, consumer)


def store_rows(tile, buffer, first_row, lane, width):
    """Rounds a warp's 16 rows of an accumulator, and stores them in a matrix `width` wide."""
    rounded = tile.cast("truncf", "bf16")
    start = ((first_row + lane // 4) * width + lane % 4 * 2).wide() * 2
    for pair in range(len(tile) // 2):
        offset = start + 2 * (pair % 2 * 8 * width + pair // 2 * 8)
        emit(simt.Store, rounded[2 * pair : 2 * pair + 2], buffer, offset, True)


def _tensor_map(name, rows, columns, box_rows):
    return f"""
      %{name}_rows = arith.constant {rows} : index
      %{name}_columns = arith.constant {columns} : index
      %{name}_stride = arith.constant {2 * columns} : index
      %{name}_map = "plan.encode_tensor_map"(%{name}, %{name}_columns, %{name}_rows, %{name}_stride)
        {{box = array<i64: 64, {box_rows}>, swizzle = 128 : i64, operandSegmentSizes = array<i32: 1, 2, 1>}}
        : (memref<{rows}x{columns}xbf16>, index, index, index) -> !plan.tensor_map"""


def _plan(kernel, ring, inputs, rows, columns):
    """`inputs` gives each matrix's rows, columns and box rows. A workgroup computes 128 rows of the result."""
    arguments = ", ".join(
        f'%{name}: memref<{shape[0]}x{shape[1]}xbf16> {{trilith.name = "{name}"}}' for name, shape in inputs.items()
    )
    result = f"memref<{rows}x{columns}xbf16>"
    return f"""func.func @main({arguments}) -> {result} {{
      %blocks = arith.constant {rows // 128} : index
      %result = memref.alloc() : {result}
      {"".join(_tensor_map(name, *shape) for name, shape in inputs.items())}
      "plan.launch"(%blocks, {"".join(f"%{name}_map, " for name in inputs)}%result)
        {{kernel = @{kernel}, threads = {THREADS} : i64, shared_bytes = {ring.end} : i64,
          operandSegmentSizes = array<i32: 1, {len(inputs) + 1}>}}
        : (index, {"!plan.tensor_map, " * len(inputs)}{result}) -> ()
      return %result : {result}
    }}"""


def warpgroup_gemm(rows=256, depth=384):
    """a [rows, depth] times the transpose of b [256, depth], with one product always in flight."""
    ring, steps = Ring(0, 4, (128 + 256) * ROW_BYTES), depth // 64

    def gemm(a_map, b_map, result):
        first_row = emit(simt.BlockId, result=scalar("i32")) * 128

        def produce(step):
            slot, barrier = ring.produce(step)
            emit(simt.TensorCopy, slot, a_map, barrier, [step * 64, first_row])
            emit(simt.TensorCopy, slot + 128 * ROW_BYTES, b_map, barrier, [step * 64, 0])

        def consume(warp, lane):
            def multiply(step, total):
                slot = ring.consume(step)
                a, b = descriptor(slot + warp // 4 * (64 * ROW_BYTES)), descriptor(slot + 128 * ROW_BYTES)
                (total,) = fence(total)
                for k in range(4):
                    total = wgmma(a + 2 * k, b + 2 * k, total)
                emit(simt.WarpgroupCommit)
                wait(1)
                branch(constant(0) < step, lambda: ring.release(step - 1))
                return [total]

            (total,) = wait(0, *loop(0, steps, multiply, [constant(0.0, vector(128, "f32"))]))
            store_rows(total, result, first_row + warp * 16, lane, 256)

        run_roles(ring, lambda: loop(0, steps, produce), consume)

    plan = _plan("gemm", ring, {"a": (rows, depth, 128), "b": (256, depth, 256)}, rows, 256)
    return write_kernel(gemm, "sm_90a", [TENSOR_MAP] * 2 + [BUFFER], threads=THREADS, shared_bytes=ring.end, plan=plan)


def reduce_rows(tile, combine):
    """Each of a thread's two rows, reduced over the four lanes that share it."""
    parts = [tile[[first, first + 2]] for first in range(len(tile)) if first % 4 < 2]
    total = parts[0]
    for part in parts[1:]:
        total = combine(total, part)
    for mask in (1, 2):
        total = combine(total, emit(simt.ShuffleXor, total, mask=mask, result=total.type))
    return total


def spread(rows, count):
    return rows[[index // 2 % 2 for index in range(count)]]


def exp2(value):
    return build("math.exp2", value.type, value)


def warpgroup_attention(rows=384):
    """Causal attention on one head of 64, in which a step's softmax overlaps the step before's second product."""
    tile_bytes = 128 * ROW_BYTES
    ring = Ring(0, 3, 3 * tile_bytes)
    scale = math.log2(math.e) / 8

    def attention(q_map, k_map, v_map, result):
        block = emit(simt.BlockId, result=scalar("i32"))

        def produce(step):
            slot, barrier = ring.produce(step)
            for index, (tensor_map, tile) in enumerate([(q_map, block), (k_map, step), (v_map, step)]):
                emit(simt.TensorCopy, slot + index * tile_bytes, tensor_map, barrier, [0, tile * 128])

        def consume(warp, lane):
            first_row = block * 128 + warp * 16

            def start_scores(step):
                slot = ring.consume(step)
                q, k = descriptor(slot + warp // 4 * (64 * ROW_BYTES)), descriptor(slot + tile_bytes)
                (scores,) = fence(constant(0.0, vector(64, "f32")))
                for index in range(4):
                    scores = wgmma(q + 2 * index, k + 2 * index, scores, accumulate=index > 0)
                emit(simt.WarpgroupCommit)
                return scores

            def start_output(step, weights, output):
                v = descriptor(step % ring.depth * ring.slot_bytes + 2 * tile_bytes)
                weights, output = fence(weights, output)
                for index in range(8):
                    output = wgmma(weights[8 * index : 8 * index + 8], v + 128 * index, output, transpose_b=True)
                emit(simt.WarpgroupCommit)
                return output

            def mask(scores):
                distance = warp * 16 + lane // 4 - lane % 4 * 2
                reach = [constant(index // 4 * 8 + index % 2 - index // 2 % 2 * 8) for index in range(64)]
                reach = build("vector.from_elements", vector(64, "i32"), *reach)
                hidden = build("vector.broadcast", reach.type, distance) < reach
                return [build("arith.select", scores.type, hidden, constant(-math.inf, scores.type), scores)]

            def softmax(step, scores, peak, total):
                (scores,) = branch(step < block, lambda: [scores], lambda: mask(scores), [scores.type])
                new_peak = peak.maximum(reduce_rows(scores, type(scores).maximum) * scale)
                weights, decay = exp2(scores * scale - spread(new_peak, 64)), exp2(peak - new_peak)
                return weights, decay, new_peak, total * decay + reduce_rows(weights, type(scores).__add__)

            def advance(step, weights, output, peak, total):
                scores = start_scores(step)
                output = start_output(step - 1, weights, output)
                weights, decay, peak, total = softmax(step, *wait(1, scores), peak, total)
                (output,) = wait(0, output)
                ring.release(step - 1)
                return [weights.cast("truncf", "bf16"), output * spread(decay, 32), peak, total]

            zero, pair = constant(0), vector(2, "f32")
            start = constant(-math.inf, pair), constant(0.0, pair)
            weights, _, peak, total = softmax(zero, *wait(0, start_scores(zero)), *start)
            carried = [weights.cast("truncf", "bf16"), constant(0.0, vector(32, "f32")), peak, total]
            weights, output, _, total = loop(1, block + 1, advance, carried)
            (output,) = wait(0, start_output(block, weights, output))
            store_rows(output * spread(constant(1.0, pair) / total, 32), result, first_row, lane, 64)

        run_roles(ring, lambda: loop(0, block + 1, produce), consume)

    plan = _plan("attention", ring, dict.fromkeys("qkv", (rows, 64, 128)), rows, 64)
    arguments = [TENSOR_MAP] * 3 + [BUFFER]
    return write_kernel(attention, "sm_90a", arguments, threads=THREADS, shared_bytes=ring.end, plan=plan)
