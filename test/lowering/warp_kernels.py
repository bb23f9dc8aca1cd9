"""A hand-written, double-buffered GEMM on each target's one-warp matrix instruction."""

from itertools import product

from test.lowering.simt_writing import BUFFER, constant, emit, join, loop, scalar, vector, write_kernel
from trilith.dialect import simt
from trilith.dialect.targets import TARGETS

TILE, STEP, THREADS = 128, 32, 256
ROW_BYTES = 2 * STEP
TILE_BYTES = TILE * ROW_BYTES
SHARED_BYTES = 4 * TILE_BYTES  # two slots, each with a tile of a and one of b


def start_copies(target, thread, sources, step, slot, depth):
    """Starts filling a slot, and gives a function that finishes this thread's part."""
    staged = []
    for operand, (buffer, first_row) in enumerate(sources):
        base = first_row.wide() * (2 * depth) + step.wide() * ROW_BYTES
        for half in range(2):
            offset = thread // 4 * (2 * depth) + thread % 4 * 16 + half * 64 * 2 * depth
            start = slot + (operand * TILE_BYTES + half * 64 * ROW_BYTES)
            if target.transport == "lds":
                wave = emit(simt.Uniform, thread // 64, result=scalar("i32"))
                emit(simt.LoadToShared, start + wave * 1024, buffer, base, offset)
            elif target.transport == "registers":
                value = emit(simt.Load, buffer, base + offset.wide(), True, result=vector(4, "i32"))
                staged.append((value, start + thread * 16))
            else:
                emit(simt.AsyncCopy, start + thread * 16, buffer, base + offset.wide(), True)

    def finish():
        if target.transport == "lds":
            emit(simt.LoadWait, pending=0)
        elif target.transport == "registers":
            for value, address in staged:
                emit(simt.SharedStore, value, address, True)
        else:
            emit(simt.AsyncCommit)
            emit(simt.AsyncWait, pending=0)
        emit(simt.Barrier, id=0, threads=THREADS)

    return finish


def mma_sync(target, element, warp, lane, slot, total):
    """A warp holds 16 rows of the result, four elements to each eight columns."""

    def fragments(address):
        return emit(simt.MatrixLoad, address, instruction="ldmatrix.x4", result=vector(8, element))

    rows = slot + (warp * 16 + lane % 16) * ROW_BYTES + lane // 16 * 16
    columns = slot + (lane % 8 + lane // 16 * 8) * ROW_BYTES + lane // 8 % 2 * 16
    width = 2 if target.warp_mma == "m16n8k8" else 4
    parts = [total[first : first + 4] for first in range(0, len(total), 4)]
    # k goes outermost. ptxas would put it there anyway, and spill to keep fragments that were loaded in another order.
    for step in range(0, ROW_BYTES, 32):
        a = fragments(rows + step)
        for pair in range(0, len(parts), 2):
            b = fragments(columns + (TILE_BYTES + pair * 8 * ROW_BYTES + step))
            for k, side in product(range(0, 4, width), range(2)):
                operands = a[2 * k : 2 * (k + width)], b[4 * side + k : 4 * side + k + width], parts[pair + side]
                parts[pair + side] = emit(simt.Mma, *operands, instruction=target.warp_mma, result=vector(4, "f32"))
    return join(parts)


def mfma(target, element, warp, lane, slot, total):
    """A wave holds 32 rows of the result. With b as the first operand, a lane's four elements lie along a row."""
    own = slot + lane % 16 * ROW_BYTES + lane // 16 * 16
    parts = []
    for row in range(2):
        a = emit(simt.SharedLoad, own + warp * 32 * ROW_BYTES + row * 16 * ROW_BYTES, result=vector(8, element))
        for column in range(TILE // 16):
            b = emit(simt.SharedLoad, own + (TILE_BYTES + column * 16 * ROW_BYTES), result=a.type)
            part = total[4 * len(parts) : 4 * len(parts) + 4]
            parts.append(emit(simt.Mma, b, a, part, instruction=target.warp_mma, result=part.type))
    return join(parts)


def warp_gemm(target_name, element, rows=256, depth=128):
    """a [rows, depth] times the transpose of b [128, depth]."""
    target = TARGETS[target_name]
    multiply, steps = mfma if target.lanes == 64 else mma_sync, depth // STEP

    def gemm(a, b, result):
        thread = emit(simt.ThreadId, result=scalar("i32"))
        warp, lane = thread // target.lanes, thread % target.lanes
        first_row = emit(simt.BlockId, result=scalar("i32")) * TILE
        sources = [(a, first_row), (b, constant(0))]

        def advance(step, total):
            following = (step + 1) % steps
            finish = start_copies(target, thread, sources, following, (step + 1) % 2 * 2 * TILE_BYTES, depth)
            total = multiply(target, element, warp, lane, step % 2 * 2 * TILE_BYTES, total)
            finish()
            return [total]

        start_copies(target, thread, sources, constant(0), constant(0), depth)()
        (total,) = loop(0, steps, advance, [constant(0.0, vector(64, "f32"))])
        rounded = total.cast("truncf", element)
        if target.lanes == 64:
            run, row, column = 4, warp * 32 + lane % 16, lane // 16 * 4
            places = [index // 8 * 16 * TILE + index % 8 * 16 for index in range(16)]
        else:
            run, row, column = 2, warp * 16 + lane // 4, lane % 4 * 2
            places = [index % 2 * 8 * TILE + index // 2 * 8 for index in range(32)]
        start = ((first_row + row) * TILE + column).wide() * 2
        for index, place in enumerate(places):
            emit(simt.Store, rounded[run * index : run * (index + 1)], result, start + 2 * place, True)

    a, b, result = (f"memref<{shape}x{element}>" for shape in (f"{rows}x{depth}", f"{TILE}x{depth}", f"{rows}x{TILE}"))
    plan = f"""func.func @main(%a: {a} {{trilith.name = "a"}}, %b: {b} {{trilith.name = "b"}}) -> {result} {{
      %blocks = arith.constant {rows // TILE} : index
      %result = memref.alloc() : {result}
      "plan.launch"(%blocks, %a, %b, %result) {{kernel = @gemm, threads = {THREADS} : i64,
        shared_bytes = {SHARED_BYTES} : i64, operandSegmentSizes = array<i32: 1, 3>}}
        : (index, {a}, {b}, {result}) -> ()
      return %result : {result}
    }}"""
    return write_kernel(
        gemm, target_name, [BUFFER] * 3, threads=THREADS, shared_bytes=SHARED_BYTES, resident=2, plan=plan
    )
