"""Products of f32 tiles on the matrix units, with the accuracy and range of f32.

A rolled loop over k reads fragments from shared memory. If the instruction takes fewer bits than f32's, each number is
split into a high and a low piece, and three products of pieces are summed. Such instructions truncate as they add, so a
step starts from zero with its smallest terms, and an ordinary addition puts it into the running sum. An infinite number
that is split may give NaN, where scalar arithmetic gives infinity.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from trilith.dialect import simt, tile
from trilith.dialect.layout.stepping import step_length
from trilith.dialect.scalars import integer
from trilith.dialect.tile.types import register_layout
from trilith.language.arithmetic import Expr, Variable, clamp, lift, loop
from trilith.lowering.simt.fragments import fragments_of, multiply_fragments
from trilith.lowering.simt.registers import Registers, span
from trilith.lowering.simt.shared_memory import read_shared
from trilith.lowering.simt.thread import Thread
from trilith.passes.tile.shared_memory import moves_of

Pieces = Sequence[Expr]  # the largest first
Splitter = Callable[[Expr], Pieces]

_FRAGMENTS_AT_ONCE = 4  # of sums. ptxas would start on the pieces of many more, and spill.
_TF32_UNIT = 1 << 13  # the last of f32's bits that tf32 has
_LARGEST_TF32 = (2 - 2**-10) * 2.0**127


def f32_product(op: tile.Mma, initial: Expr, thread: Thread) -> Expr:
    sums = Variable(initial)
    (_by_tf32 if op.product.instruction.truncates_to_tf32 else _by_f32)(_Steps(op, thread), sums)
    return sums.snapshot()


class _Steps:
    """The loop over k."""

    def __init__(self, op: tile.Mma, thread: Thread) -> None:
        self._op, self._product, self._moves, self._thread = op, op.product, moves_of(op), thread

    def accumulate(
        self, sums: Variable, splitters: Sequence[Splitter], add: Callable[[Pieces, Pieces, Expr], Expr]
    ) -> None:
        """`add` takes the pieces of a fragment of A and of B, and adds their product to a fragment of sums."""
        product, indices = self._product, register_layout(self._op.result).indices()
        c_bases, _ = fragments_of(product.c(), product.instruction.c)
        _, a_starts = fragments_of(self._moves[0].layout, product.instruction.a)
        terms = span([basis for basis in a_starts if basis < product.k])
        # The addresses start from a fresh number, or those of every product would be held through the whole kernel.
        thread = replace(self._thread, number=self._thread.fresh_number())
        with loop(0, product.k // step_length(product), carry=[sums]) as step:
            operands = [read_shared(move, thread, step) for move in self._moves]
            a, b = (self._pieces(side, operands[side], split) for side, split in enumerate(splitters))
            held = Registers.of(indices, sums)
            for count, (row, column) in enumerate(self._corners(), 1):
                own = span(c_bases, row * product.n + column)
                for k in terms:
                    held.put(own, add(a(row * product.k + k), b(k * product.n + column), held.take(own)))
                if count % _FRAGMENTS_AT_ONCE == 0 and self._thread.target.vendor == "nvidia":
                    simt.ScheduleBarrier(held.take(own).value)
            sums.set(held.take(indices))

    def _pieces(self, side: int, held: Registers, split: Splitter) -> Callable[[int], Pieces]:
        """Gives the pieces of the fragment that starts at an index. They are made when they are first asked for."""
        instruction = self._product.instruction
        bases, _ = fragments_of(self._moves[side].layout, (instruction.a, instruction.b)[side])
        return cache(lambda start: split(held.take(span(bases, start))))

    def _corners(self) -> list[tuple[int, int]]:
        """Of the fragments of sums, so ordered that the smaller operand stays in registers while the larger passes."""
        (a, b), product = self._moves, self._product
        corners = [divmod(index, product.n) for index in span(fragments_of(product.c(), product.instruction.c)[1])]
        return sorted(corners, key=lambda corner: corner[a.layout.count <= b.layout.count])

    def sum_of(self, *pairs: tuple[Expr, Expr], onto: Expr | None = None) -> Expr:
        total = lift(0.0).broadcast([self._product.instruction.c.length]) if onto is None else onto
        for a, b in pairs:
            total = multiply_fragments(self._op.machine_instruction, a, b, total)
        return total


def _by_f32(steps: _Steps, sums: Variable) -> None:
    steps.accumulate(sums, [lambda whole: [whole]] * 2, lambda a, b, total: steps.sum_of((a[0], b[0]), onto=total))


def _by_tf32(steps: _Steps, sums: Variable) -> None:
    """Truncating is quicker than rounding. But were both operands truncated, the term left out would be a bias."""

    def add(a: Pieces, b: Pieces, total: Expr) -> Expr:
        return total + steps.sum_of((a[1], b[0]), (a[0], b[1]), (a[0], b[0]))

    steps.accumulate(sums, [_rounded_tf32_pieces, _truncated_tf32_pieces], add)


def _rounded_tf32_pieces(numbers: Expr) -> Pieces:
    bits = clamp(numbers, -_LARGEST_TF32, _LARGEST_TF32).bitcast(integer(32))
    high = (bits + _TF32_UNIT // 2 & -_TF32_UNIT).bitcast(numbers.element)
    return high, numbers - high


def _truncated_tf32_pieces(numbers: Expr) -> Pieces:
    high = (numbers.bitcast(integer(32)) & -_TF32_UNIT).bitcast(numbers.element)
    return high, numbers - high
