"""Products of f32 tiles on the matrix units, with the accuracy and range of f32.

A rolled loop over k reads fragments from shared memory. If the instruction takes fewer bits than f32's, each number is
split into a high and a low piece, and three products of pieces are summed. Such instructions truncate as they add, so a
step starts from zero with its smallest terms, and an ordinary addition puts it into the running sum. An infinite number
that is split may give NaN, where scalar arithmetic gives infinity.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial

from trilith.dialect import simt, tile
from trilith.dialect.arithmetic import Expr, Variable, clamp, compare, fma, lift, loop, maximum, where
from trilith.dialect.layout import log2
from trilith.dialect.layout.stepping import step_length
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import integer
from trilith.dialect.tile.types import register_layout
from trilith.lowering.simt.fragments import fragments_of, multiply_fragments
from trilith.lowering.simt.registers import Registers, element_at, join, shuffle, span
from trilith.lowering.simt.shared_memory import read_shared
from trilith.lowering.simt.thread import Thread, uniform
from trilith.passes.shared_memory import moves_of

Pieces = Sequence[Expr]  # the largest first
Splitter = Callable[[Expr], Pieces]

_FRAGMENTS_AT_ONCE = 4  # of sums. ptxas would start on the pieces of many more, and spill.
_FRACTION_BITS, _MAGNITUDE, _BIAS = 23, 0x7FFFFFFF, 127  # of f32
_TF32_UNIT = 1 << 13  # the last of f32's bits that tf32 has
_LARGEST_TF32 = (2 - 2**-10) * 2.0**127
_F16_TOP = 14  # the largest exponent whose numbers cannot round to infinity
_BAND = 27  # exponents, from that one down, at which two f16 pieces keep their precision
_LOW_SCALE = 2.0**11  # lifts the low piece clear of f16's subnormal numbers


def f32_product(op: tile.Mma, initial: Expr, thread: Thread) -> Expr:
    steps, sums, offered = _Steps(op, thread), Variable(initial), thread.target.f32_mma
    (_by_f16 if offered is None else _by_tf32 if offered.endswith("_tf32") else _by_f32)(steps, sums)
    return sums.snapshot()


class _Steps:
    """The loop over k."""

    def __init__(self, op: tile.Mma, thread: Thread) -> None:
        self._op, self._product, self._moves, self.thread = op, op.product, moves_of(op), thread

    @contextmanager
    def _each(self, carry: Sequence[Variable]) -> Iterator[list[Registers]]:
        """The addresses start from a fresh number, or those of every product would be held through the whole kernel."""
        thread = replace(self.thread, number=self.thread.fresh_number())
        with loop(0, self._product.k // step_length(self._product), carry=carry) as step:
            yield [read_shared(move, thread, step) for move in self._moves]

    def survey(self, found: Variable, update: Callable[[Expr, Expr], Expr]) -> None:
        """At each step, sets `found` to `update` of all that the thread reads of A and of B."""
        with self._each([found]) as operands:
            a, b = (held.take(move.layout.indices()) for held, move in zip(operands, self._moves, strict=True))
            found.set(update(a, b))

    def accumulate(
        self, sums: Variable, splitters: Sequence[Splitter], add: Callable[[Pieces, Pieces, Expr], Expr]
    ) -> None:
        """`add` takes the pieces of a fragment of A and of B, and adds their product to a fragment of sums."""
        product, indices = self._product, register_layout(self._op.result).indices()
        c_bases, _ = fragments_of(product.c(), product.instruction.c)
        _, a_starts = fragments_of(self._moves[0].layout, product.instruction.a)
        terms = span([basis for basis in a_starts if basis < product.k])
        with self._each([sums]) as operands:
            a, b = (self._pieces(side, operands[side], split) for side, split in enumerate(splitters))
            held = Registers.of(indices, sums)
            for count, (row, column) in enumerate(self._corners(), 1):
                own = span(c_bases, row * product.n + column)
                for k in terms:
                    held.put(own, add(a(row * product.k + k), b(k * product.n + column), held.take(own)))
                if count % _FRAGMENTS_AT_ONCE == 0 and self.thread.target.vendor == "nvidia":
                    simt.Keep(held.take(own).value)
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
        total = lift(0.0).broadcast([1 << len(self._product.instruction.c.registers.split())]) if onto is None else onto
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


# f16 lacks the range. So a warp sorts each operand's numbers into bands by their exponents, and multiplies each band
# of A by each of B, scaled to fit. One scale a row would lose a small number that meets a large one.


def _by_f16(steps: _Steps, sums: Variable) -> None:
    a_bands, b_bands = _bands(steps)
    with loop(*a_bands, _BAND, carry=[sums]) as a_top, loop(*b_bands, _BAND, carry=[sums]) as b_top:
        # What undoes both scales may be beyond f32's range, so it comes as two factors.
        both = _scaled_exponent(a_top) + _scaled_exponent(b_top)
        first, second = (_power_of_two(half - _F16_TOP) for half in (both >> 1, both - (both >> 1)))

        def add(a: Pieces, b: Pieces, total: Expr) -> Expr:
            low = steps.sum_of((a[1], b[0]), (a[0], b[1])) * (1 / _LOW_SCALE)
            return fma(steps.sum_of((a[0], b[0]), onto=low) * first, second, total)

        steps.accumulate(sums, [partial(_f16_pieces, a_top), partial(_f16_pieces, b_top)], add)


def _bands(steps: _Steps) -> list[tuple[Expr, Expr]]:
    """For each operand, the range of its bands' top exponents, biased. Zeros need no band."""

    def peaks(*operands: Expr) -> Expr:
        """The magnitude of -bits falls as that of bits rises, but is 0 for 0."""
        words = [numbers.bitcast(integer(32)) for numbers in operands]
        return join([_largest(each & _MAGNITUDE) for bits in words for each in (bits, -bits)])

    found = Variable(lift(0).broadcast([4]))
    steps.survey(found, lambda a, b: maximum(found, peaks(a, b)))
    for lane_bit in range(log2(steps.thread.target.lanes)):
        found.set(maximum(found, Expr(simt.ShuffleXor(found.value, 1 << lane_bit, found.type).result)))
    return [_range_of_tops(element_at(found, start), -element_at(found, start + 1) & _MAGNITUDE) for start in (0, 2)]


def _range_of_tops(largest: Expr, least: Expr) -> tuple[Expr, Expr]:
    top, bottom = largest >> _FRACTION_BITS, least >> _FRACTION_BITS
    return uniform(bottom + (top - bottom) % _BAND), uniform(top + 1)


def _largest(vector: Expr) -> Expr:
    while (count := vector.shape[0]) > 1:
        vector = maximum(*(shuffle(vector, vector, range(start, count, 2)) for start in (0, 1)))
    return vector


def _scaled_exponent(top: Expr) -> Expr:
    """The biased exponent that a band's scale takes to f16's top. It is the band's own, if f32 has such a scale."""
    return maximum(top, _F16_TOP)


def _power_of_two(biased_exponent: Expr) -> Expr:
    return (biased_exponent << _FRACTION_BITS).bitcast(ir.F32Type.get())


def _f16_pieces(top: Expr, numbers: Expr) -> Pieces:
    """Of the numbers in the band whose largest biased exponent is `top`. The others count as zero."""
    f32, f16 = numbers.element, ir.F16Type.get()
    above_bottom = (numbers.bitcast(integer(32)) & _MAGNITUDE) - (top - (_BAND - 1) << _FRACTION_BITS)
    scale = _power_of_two(2 * _BIAS + _F16_TOP - _scaled_exponent(top))
    scaled = where(compare("below", above_bottom, _BAND << _FRACTION_BITS), numbers * scale, 0.0)
    high = scaled.to(f16)
    return high, ((scaled - high.to(f32)) * _LOW_SCALE).to(f16)
