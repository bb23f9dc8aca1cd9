"""The log decays within a block of tokens, in base 2, with a channel in each row and a token in each column."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from trilith.dialect.layout import bits_of
from trilith.dialect.mlir import ir
from trilith.language.arithmetic import Expr, Operand, Variable, lift, loop, when, where
from trilith.language.tiles import Multiplier, iota, pick, schedule_barrier
from trilith.lowering.kda.decay import MAGNIFIED


class BlockGates(Protocol):
    def sums(self) -> Expr:
        """G, from the block's start through each token."""

    def levels(self, carry: Sequence[Variable]) -> Iterator[tuple[Operand, Expr]]:
        """The widths 1, 2, 4 and so on, each with the log decays to or from the middles of runs of twice that."""


@dataclass(frozen=True)
class SummedGates:
    """In f32. The log decay over a range is the difference of two running sums."""

    running: Expr

    def sums(self) -> Expr:
        return self.running

    def levels(self, carry: Sequence[Variable]) -> Iterator[tuple[Operand, Expr]]:
        widths = bits_of(self.running.shape[1] - 1)
        with loop(0, len(widths), carry=carry) as level:
            width, reference = lift(1) << level, Variable(self.running)
            for each in widths:
                with when(width == each, carry=[reference]):
                    reference.set(pick(self.running, 2 * each, each - 1))
            yield width, from_middles(self.running, width, reference)


@dataclass(frozen=True)
class RoundedGates:
    """In f16, which moves a decay by less than 2^-12. A range is a product with a column of zeros and ones."""

    multiply: Multiplier
    magnified: Expr

    def sums(self) -> Expr:
        return self._between(0)

    def levels(self, carry: Sequence[Variable]) -> Iterator[tuple[Operand, Expr]]:
        side = self.magnified.shape[1]
        for width in bits_of(side - 1):
            if width > 1:
                schedule_barrier(*carry)  # or the operands of all the levels would be held at once
            yield width, self._between(iota((side, side), 1) & -2 * width | width)

    def _between(self, boundary: Operand) -> Expr:
        """From each token to just before the token `boundary`, on whichever side that lies."""
        side = self.magnified.shape[1]
        gate, token = iota((side, side), 0), iota((side, side), 1)
        ones = where((gate < boundary) ^ (gate <= token), 1 / MAGNIFIED, 0.0).to(ir.F16Type.get())
        return self.multiply(self.magnified, ones).wait()


def from_middles(sums: Expr, width: Operand, reference: Expr) -> Expr:
    """`reference` has the sums at the middle of each run."""
    return (sums - reference) * later_halves(sums.shape[1], width)


def later_halves(side: int, width: Operand) -> Expr:
    """A row with 1 in the later half of each run of twice `width` tokens, and -1 in the earlier."""
    return where((iota((1, side), 1) & width) == 0, -1.0, 1.0)
