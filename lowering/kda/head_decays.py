"""Decay within a chunk, where all of a head's channels share one gate.

The decay between two tokens is then one number, so it scales the products of keys that have not decayed. Its log is the
difference of two running sums. Each gate is cut into a coarse part, whose sums are exact, and a tiny rest, so a slow
gate survives beside a huge one.
"""

from dataclasses import dataclass

from trilith.dialect.kda import CHUNK
from trilith.language.arithmetic import LOG2_E, Expr, exp2, lift, where
from trilith.language.tiles import Shared, iota, pick, running_sum
from trilith.lowering.kda.inputs import Gates
from trilith.lowering.kda.staging import shared

FLOOR = -250.0  # a base-2 log that decays to exactly 0. A chunk's sum of them stays below 2^14.
_ROUNDER = 1.5 * 2**15  # Adding it rounds a log to a multiple of 2^-8.


@dataclass(frozen=True)
class HeadDecays:
    """Each tile is a row, with a column for each token."""

    sums: tuple[Shared, Shared]  # of the coarse parts, and of the rests
    from_start: Shared  # through the token
    to_end: Shared  # from after it

    @classmethod
    def of(cls, gates: Gates, raw: Expr, tokens: Expr, undecayed: Expr | None) -> "HeadDecays":
        """The first `undecayed` tokens do not decay, nor do those from `tokens` on."""
        logs, place = gates.log_decays(raw, 0, LOG2_E), iota((1, CHUNK), 1)
        decays = place < tokens if undecayed is None else (place < tokens) & (place >= undecayed)
        logs = where(decays, where(logs < FLOOR, FLOOR, logs), 0.0)
        rounded = (logs + _ROUNDER) - _ROUNDER
        coarse, rest = running_sum(rounded), running_sum(logs - rounded)
        later = (pick(coarse, CHUNK, CHUNK - 1) - coarse) + (pick(rest, CHUNK, CHUNK - 1) - rest)
        return cls((shared(coarse), shared(rest)), shared(exp2(coarse + rest)), shared(exp2(later)))

    def whole(self) -> Expr:
        return self.from_start.T.lookup(lift(CHUNK - 1))

    def between(self) -> Expr:
        """From each column's token to each row's. What lies above the diagonal means nothing."""
        coarse, rest = (each.T.load() - each.load() for each in self.sums)
        return exp2(coarse + rest)
