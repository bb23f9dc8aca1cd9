"""Sampling in one pass: the token is the argmax of the logits plus Gumbel noise.

The noise is a hash of (seed, request, position, stream, token), so no tiling can change it. A request with a seed of
its own counts as request 0.

A round sees drafts beyond what it emits, and may plan the next round by them. Were those drawn again from the same
noise, how many are verified would depend on their values. So only the target's own choice goes by the place in the
text, and the other streams go by where the round starts and by the place in its block.
"""

import math

from trilith.dialect.definition import Value
from trilith.dialect.dspark import constants
from trilith.dialect.dspark.constants import LAST_COLUMN, Stream
from trilith.dialect.layout import Shape
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import integer
from trilith.dialect.spec import Declaration
from trilith.dialect.structure import emit
from trilith.language.arithmetic import LOG2_E, Expr, Operand, Variable, fma, lift, where
from trilith.language.tiles import full, iota, reduce
from trilith.lowering.host import KernelScope


def log2(value: Expr) -> Expr:
    return Expr(emit("math.log2", [value.value], [value.type]).result)


def _mix(word: Expr, key: Operand = 0) -> Expr:
    word = (word ^ word >> 16) * constants.FIRST_MULTIPLIER
    word = (word ^ word >> 15 ^ key) * constants.SECOND_MULTIPLIER
    return word ^ word >> 16


class Noise:
    """The random numbers of `rows` requests at one position, or of one request at several. `op` is `Seeded`."""

    def __init__(
        self, kernel: KernelScope, op: Declaration, request: Expr, position: Operand, stream: Stream, rows: int = 1
    ) -> None:
        # As tiles: a formula in scalars and coordinates would be rebuilt for each of its uses, and a hash has many.
        def own(vector: Value) -> Expr:
            return kernel.buffer(vector).box([request], [rows]).load((rows, 1))

        if op.seeds is None:
            seed = kernel.buffer(op.seed).box([0], [1]).load()
            number = iota((rows, 1), 0) + request if rows > 1 else request
        else:
            seed, number = own(op.seeds), lift(0)
        whole = seed.to(integer(64))
        first, second = whole.to(integer(32)), (whole >> 32).to(integer(32))
        if op.positions is not None:
            start = own(op.positions).to(integer(32))
            if stream == Stream.TARGET:
                position = start + position
            else:
                second = second ^ _mix(start)
        for word in (lift(position) * len(Stream) + int(stream), number):
            first = _mix(first + constants.GOLDEN_RATIO + _mix(second ^ word))
            second = _mix(second + first)
        self._keys = first, second

    def exponential(self, token: Operand) -> Expr:
        """A draw from the exponential distribution, times log2(e)."""
        bits = _mix(lift(token) * constants.GOLDEN_RATIO + self._keys[0], self._keys[1])
        uniform = fma((bits >> 1).to(ir.F32Type.get()), constants.UNIFORM_STEP, constants.UNIFORM_STEP / 2)
        # Small draws are the ones that win, and there 1 - uniform has lost their digits.
        series = uniform * fma(uniform, fma(uniform, LOG2_E / 3, LOG2_E / 2), LOG2_E)
        return where(uniform < 1 / 32, series, log2(1.0 - uniform) * -1.0)

    def perturb(self, logits: Expr, token: Expr, temperature: Operand) -> Expr:
        """Scales the noise and not the logits, which a temperature of zero thus leaves exactly as they are."""
        return fma(log2(self.exponential(token)), lift(temperature) * -math.log(2), logits)


def effective(temperature: Expr) -> Expr:
    """Zero for a greedy request."""
    return where(temperature >= constants.LEAST_TEMPERATURE, temperature, 0.0)


def temperature_of(kernel: KernelScope, temperatures: Value, request: Expr) -> Expr:
    return effective(kernel.buffer(temperatures).read(request))


def factor_of(temperature: Expr) -> Expr:
    """What turns a logit into a power of two. A greedy request's is never used."""
    return LOG2_E / where(temperature > 0.0, temperature, 1.0)


def clean(logits: Expr) -> Expr:
    """In f32, with -inf for NaN."""
    wide = logits.to(ir.F32Type.get())
    return where(wide == wide, wide, -math.inf)


class Best:
    """The highest score that each place of a tile has seen. A NaN never is, and of equals the first stays."""

    def __init__(self, shape: Shape) -> None:
        self._score, self._start = Variable(full(shape, -math.inf)), Variable(full(shape, 0))
        self.carried = [self._score, self._start]

    def offer(self, scores: Expr, first_column: Expr, backwards: Expr | None = None) -> None:
        """Where the tiles come `backwards`, the last of equals stays, and for -inf that is still column 0."""
        better = scores > self._score
        if backwards is not None:
            better |= (scores == self._score) & (scores > -math.inf) & backwards
        self._score.set(where(better, scores, self._score))
        self._start.set(where(better, first_column, self._start))

    def key(self) -> Expr:
        """Each row's argmax as a positive i64 that orders by score and then by lower column."""
        rows, columns = self._score.shape
        top = reduce(self._score, "max")
        column = reduce(where(self._score == top, self._start + iota((rows, columns), 1), LAST_COLUMN), "min")
        bits = where(top == 0.0, 0.0, top).bitcast(integer(32)).to(integer(64))  # -0 ties with +0
        order = where(bits < 0, ~bits, bits + 2**31)
        return order << 31 | (LAST_COLUMN - column).to(integer(64))


def column_of(key: Expr) -> Expr:
    return LAST_COLUMN - (key & LAST_COLUMN).to(integer(32))


def is_possible(key: Expr) -> Expr:
    """Whether the argmax's score is above -inf."""
    return key >> 31 >= 2**23
