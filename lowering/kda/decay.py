"""Decay within a chunk, on tensor cores and for any gate.

The log decay over a range of tokens is a row of zeros and ones times the gates, so one matrix product gives a range to
each row. Nothing is subtracted: small gates survive beside huge ones, and rounding the gates to f16 moves a decay by
less than 2^-12, however long the range.

The decay from token j to a later token i splits at any boundary between them into two factors of at most 1. For each
width w of 1, 2, .., 32, take the middle of every aligned group of 2w rows: each pair j < i lies across just one of
these boundaries, and each row needs one factor for each width.
"""

from dataclasses import dataclass

from trilith.dialect.kda import CHUNK
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_info
from trilith.language.arithmetic import LOG2_E, Expr, Operand, exp2, lift, where
from trilith.language.tiles import Multiplier, Shared, concat, iota, part, reduce, schedule_barrier
from trilith.lowering.kda.channels import Channels
from trilith.lowering.kda.staging import shared

MAGNIFIED = 256  # lifts the slowest gates clear of f16's subnormal numbers
FLOOR = -250.0 * MAGNIFIED  # decays to exactly 0, and is finite in f16
_ROWS_OF_ALL_WARPS = 8
UNIT = LOG2_E * MAGNIFIED  # a natural log of 1
SQUARE = (CHUNK, CHUNK)


def row_numbers() -> Expr:
    return iota((CHUNK, 1), 0)


def columns_before(stop: Operand) -> Expr:
    return iota(SQUARE, 1) < stop


def middle(width: Operand) -> Expr:
    """For each row, the first row of the later half of its group."""
    return row_numbers() & (0 - lift(width) * 2) | width


def fine_type(element: ir.Type) -> ir.Type:
    """For operands of a known range: the most precise type that the products on `element` take."""
    return ir.F16Type.get() if element_info(element).native_mma else element


def _within_threads(sums: Expr) -> Expr:
    """Adds up rows as far as that takes no exchange."""
    while (rows := sums.shape[0] // 2) >= _ROWS_OF_ALL_WARPS:
        sums = part(sums, (0, 0), (rows, sums.shape[1])) + part(sums, (rows, 0), (rows, sums.shape[1]))
    return sums


@dataclass(frozen=True)
class Decays:
    multiply: Multiplier
    gates: Shared
    tokens: Expr  # The rows from here on do not decay.
    sums: Expr  # of some rows each, of the gates before they were rounded

    @classmethod
    def of(cls, channels: Channels) -> "Decays":
        """Registers hold half of the chunk's gates at a time in f32."""
        gate, raw, tokens = channels.gates, channels.raw_gates(), channels.tokens
        rounded, sums, shape = [], lift(-0.0), (CHUNK // 2, raw.shape[1])
        for first in (0, shape[0]):
            gates = gate.log_decays(part(raw, (first, 0), shape), channels.column, UNIT)
            if first == 0 and channels.undecayed_rows is not None:
                gates = where(iota((shape[0], 1), 0) < channels.undecayed_rows, 0.0, gates)
            floored = gates if gate.least * UNIT >= FLOOR else where(gates < FLOOR, FLOOR, gates)
            rounded.append(floored.to(fine_type(gate.op.q.type.element_type)))
            sums = _within_threads(gates * where(iota((shape[0], 1), 0) + first < tokens, 1.0, 0.0)) + sums
            schedule_barrier(sums)
        return cls(channels.multiply, shared(concat(rounded, axis=0)), tokens, sums)

    def whole(self) -> Expr:
        """The decay across the chunk, as one row."""
        return exp2(reduce(self.sums, "sum", axis=0) * (1 / MAGNIFIED))

    def exponents(self, boundary: Operand) -> Expr:
        """The base-2 log of the decay between each row and the boundary just before the row `boundary`."""
        between = columns_before(boundary) ^ columns_before(row_numbers() + 1)
        ones = where(between, 1 / MAGNIFIED, 0.0).to(self.gates.element)
        return self.multiply(ones, self.gates).wait()

    def factors(self, boundary: Operand) -> Expr:
        return exp2(self.exponents(boundary))
