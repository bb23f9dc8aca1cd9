"""Matrix products by warp-level instructions, and by scalar arithmetic."""

from trilith.dialect import tile
from trilith.dialect.layout import bits_of, log2
from trilith.dialect.structure import producer
from trilith.dialect.tile.types import is_shared, register_layout
from trilith.language.arithmetic import Expr, Variable, fma, lift, loop
from trilith.lowering.simt.f32_products import f32_product
from trilith.lowering.simt.fragments import fragments_of, multiply_fragments
from trilith.lowering.simt.registers import Registers, span
from trilith.lowering.simt.shared_memory import read_shared
from trilith.lowering.simt.thread import Thread, rule
from trilith.lowering.simt.warpgroup import wait_for_warpgroup, warpgroup_product
from trilith.passes.tile.shared_memory import moves_of


@rule(tile.Mma)
def _mma(op: tile.Mma, thread: Thread) -> Expr | Registers:
    if op.method.asynchronous:
        return warpgroup_product(op, thread)
    initial = lift(0.0).broadcast([op.product.c().count]) if op.accumulator is None else thread[op.accumulator]
    return {"mma_f32": f32_product, "fma": _scalar_product}.get(op.instruction, _warp_product)(op, initial, thread)


@rule(tile.Wait)
def _wait(op: tile.Wait, thread: Thread) -> Expr:
    return wait_for_warpgroup(op, thread) if producer(op.product).method.asynchronous else thread[op.product]


def _warp_product(op: tile.Mma, initial: Expr, thread: Thread) -> Registers:
    product, instruction = op.product, op.product.instruction
    order = op.k_order() or bits_of(product.k - 1)
    a_layout, b_layout = product.a(order), product.b(order)
    moves = iter(moves_of(op))
    a, b = (read_shared(next(moves), thread) if is_shared(each) else thread.registers(each) for each in (op.a, op.b))
    (a_bases, _), (b_bases, _) = fragments_of(a_layout, instruction.a), fragments_of(b_layout, instruction.b)
    c_bases, corners = fragments_of(product.c(), instruction.c)
    sums = Registers.of(register_layout(op.result).indices(), initial)
    for k in span(order[log2(instruction.k) :]):
        for corner in span(corners):
            row, column = divmod(corner, product.n)
            pair = a.take(span(a_bases, row * product.k + k)), b.take(span(b_bases, k * b_layout.shape[1] + column))
            own = span(c_bases, corner)
            sums.put(own, multiply_fragments(op.instruction, *pair, sums.take(own)))
    return sums


def _scalar_product(op: tile.Mma, initial: Expr, thread: Thread) -> Expr:
    """A loop of outer products."""
    product, (a, b), sums = op.product, moves_of(op), Variable(initial)
    places = [divmod(index, product.n) for index in register_layout(op.result).indices()]
    with loop(0, product.k, carry=[sums]) as step:
        column = read_shared(a, thread, step).take([row * product.k for row, _ in places])
        row = read_shared(b, thread, step).take([column for _, column in places])
        sums.set(fma(column, row, sums))
    return sums.snapshot()
