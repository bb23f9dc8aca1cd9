"""The gradients that flow through pairs of tokens within one chunk, and between its tokens and the states at its ends.

Tiles have a channel in each row and a token in each column. A warp thus owns 16 channels of every token, needs nothing
from other warps, and cuts the chunk into blocks of tokens by naming registers.

The decay from token j to token i is split at references, so that one factor scales the key and one the query. Each
block has one reference for its keys and one for its queries, so its operands are rounded once. What lies between two
references is one number for each channel, and scales the products' sums as in Horner's rule. The states start these
sums: one is read like an earlier block, and the other written like a later one.

A pair adds one number to dG[i] and takes it from dG[j], and the running sum that follows relies on these to cancel.
So both are formed from the same rounded operands, and the pairs i = j are kept out of dG.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from trilith.dialect.layout import bits_of
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_info, f32
from trilith.language.arithmetic import Expr, Operand, Variable, exp2, lift, maximum, minimum, where
from trilith.language.tiles import (
    Shared,
    concat,
    fold,
    full,
    iota,
    part,
    pick,
    reduce,
    rematerialize,
    schedule_barrier,
    transpose,
)
from trilith.lowering.kda.backward.block_gates import BlockGates, from_middles, later_halves
from trilith.lowering.kda.backward.schedules import PairSchedule
from trilith.lowering.kda.backward.triangles import Triangles
from trilith.lowering.kda.units import Unit, magnitude, power_of_two
from trilith.lowering.products import WARP_ROWS

NOTHING = -0.0  # Adding this zero costs no instruction, since it changes no bit.
_SAFE_RUN = 16  # tokens that can share a reference, if no log decay is below -5
_SAFE_SHIFT = 54.0  # half of the 108 powers of two that such a run can lose, which keeps both factors well in range
_MOST_OPERAND, _MOST_SUM = 2.0**55, 2.0**63  # beside which that shift, and a sum over the chunk, do not overflow


@dataclass(frozen=True)
class Tokens:
    """A chunk's tokens in f32, by block number. Those that only pad it have q = k = 0 and do not decay."""

    q: Callable[[int], Expr]
    k: Callable[[int], Expr]
    beta: Callable[[int], Expr] | None  # one row, unless the overlaps' gradient and the readers' have that factor
    gates: Sequence[BlockGates]
    are_normalized: bool = False


@dataclass(frozen=True)
class Sides:
    """A tile for each way that a token takes part in a pair: as q, as beta * k that reads, and as k that is read."""

    queries: Expr
    readers: Expr
    keys: Expr


@dataclass(frozen=True)
class Ends:
    """What the states give, before any decay, in the unit of the triangles."""

    sides: Sides  # gradients, of the whole chunk
    kept: Expr  # the gradient of the decay across the chunk, as one column
    before_last: Shared  # a row, with 1 for the tokens before the chunk's last


@dataclass(frozen=True)
class Gradients:
    """Of one block, in the unit of the triangles. `dg` is that of G in natural-log units."""

    dq: Expr
    dk: Expr
    dg: Expr
    db: list[Expr]  # a row for each warp, if the tokens have a beta


def over_channels(shares: Sequence[Expr]) -> Expr:
    """The `db` of every block, as one row."""
    return reduce(concat(shares), "sum", 0)


Mask = Callable[[Expr, Expr], Expr]  # symmetric in two tokens' places within their block


@dataclass(frozen=True)
class _Block:
    """The tokens of one block, in registers."""

    number: int
    q: Expr
    k: Expr
    beta: Expr | None

    @classmethod
    def of(cls, tokens: Tokens, number: int) -> "_Block":
        return cls(number, tokens.q(number), tokens.k(number), tokens.beta(number) if tokens.beta else None)

    def weighted(self, tile: Expr) -> Expr:
        return tile if self.beta is None else tile * self.beta


class _Operands:
    """A block's tokens, decayed to their references and rounded.

    They may be in some unit, and then so are their gradients. `key_decay` is given in that unit, and `query_decay`
    times it. What is kept of each takes its gradient back to true values.
    """

    def __init__(
        self, block: _Block, query_decay: Expr, key_decay: Expr, element: ir.Type, unit: Unit, packs: bool = False
    ) -> None:
        self.squared_unit = unit * unit
        self.query_decay, self.key_decay = query_decay, self.squared_unit * key_decay
        query_decay = self.squared_unit.inverse * query_decay
        self.queries, self.readers, self.keys = (
            tokens.to(element) * decay.to(element) if packs else (tokens * decay).to(element)
            for tokens, decay in ((block.q, query_decay), (block.weighted(block.k), query_decay), (block.k, key_decay))
        )


class _Sums:
    """A block's gradients while its pairs are added. `d_read` is that of beta * k."""

    def __init__(self, schedule: PairSchedule) -> None:
        self.all = [Variable(full(schedule.shape, NOTHING)) for _ in range(4)]
        self.dq, self.dk, self.dg, self.d_read = self.all

    def add(
        self, operands: _Operands, d_queries: Expr, d_readers: Expr | None, d_keys: Expr, signs: Operand = -1
    ) -> None:
        """From the gradients of the operands. Without `d_readers`, `d_keys` has those too, where `signs` is 1."""
        self.dq.set(self.dq + d_queries * operands.query_decay)
        self.dk.set(self.dk + d_keys * operands.key_decay)
        unit = operands.squared_unit
        dg = self.dg.snapshot() if unit.value is None else lift(NOTHING)  # With no unit the terms join one chain.
        dg += d_queries * operands.queries.to(f32())
        if d_readers is not None:
            self.d_read.set(self.d_read + d_readers * operands.query_decay)
            dg += d_readers * operands.readers.to(f32())
        dg += d_keys * signs * operands.keys.to(f32())
        self.dg.set(dg if unit.value is None else self.dg + unit * dg)


class Pairs:
    """Sweeps the blocks twice: forwards for the gradients of queries and readers, then backwards for those of keys."""

    def __init__(self, schedule: PairSchedule, tokens: Tokens, triangles: Triangles, ends: Ends | None = None) -> None:
        self._schedule, self._tokens, self._ends = schedule, tokens, ends
        self._d_scores, self._d_overlaps, self._count = triangles.d_scores, triangles.d_overlaps, len(tokens.gates)
        self._of_runs = _run_unit(tokens, triangles.sizes, ends) if schedule.bounded else Unit()
        if self._of_runs.value is not None:
            schedule_barrier(self._of_runs.value)  # or the tokens that it reads would wait in registers
        # Where one reference serves both sides of a whole block, the sweeps take the pairs within it too.
        self._one_run = schedule.bounded and schedule.block == _SAFE_RUN
        self._of_sweeps = self._of_runs if self._one_run else Unit()
        self._steps, self._key_decays = self._one_reference() if self._one_run else self._at_the_edges()
        self._d_queries, self._d_readers, self._d_keys = map(self._start, ("queries", "readers", "keys"))

    def forwards(self) -> Expr:
        """Gives the gradient of the last G, which is a sum over the keys that the last state is written with."""
        self._schedule_barrier(*self._key_decays)
        d_last = full((self._schedule.channels, 1), 0.0) if self._ends is None else self._ends.kept
        for number, (step, key_decay) in enumerate(zip(self._steps, self._key_decays, strict=False)):
            keys = self._decaying(number, (self._tokens.k(number) * key_decay).to(self._schedule.element))
            later_blocks = range(number + 1 - self._one_run, self._count)
            for sums, matrix in ((self._d_queries, self._d_scores), (self._d_readers, self._d_overlaps)):
                for later in later_blocks:
                    sums[later] = self._product(keys, matrix.below.T, number, later, sums[later] * step)
            if self._ends is not None:
                d_last = d_last * step + reduce(self._d_keys[number] * keys.to(f32()), "sum")
        self._schedule_barrier(*self._d_queries, *self._d_readers, d_last)
        if self._one_run:
            d_last *= self._of_sweeps * self._of_sweeps * self._steps[-1]
        return d_last

    def backwards(self) -> Iterator[tuple[int, Gradients]]:
        """Gives each block as soon as it is complete: the last one first."""
        for number in reversed(range(self._count)):
            rematerialize()
            block, sums = _Block.of(self._tokens, number), _Sums(self._schedule)
            operands = _Operands(block, *self._decays(number), self._schedule.element, self._of_sweeps)
            for earlier in reversed(range(number + self._one_run)):
                so_far = self._d_keys[earlier] * self._steps[number + self._one_run]
                self._d_keys[earlier] = self._key_products(operands, number, earlier, so_far)
            operands.keys = self._decaying(number, operands.keys)
            sums.add(operands, self._d_queries[number], self._d_readers[number], self._d_keys[number])
            if not self._one_run:
                (self._within_runs if self._schedule.bounded else self._level_by_level)(number, sums)
                block = _Block.of(self._tokens, number)
            gradients = self._with_diagonal(block, sums)
            self._schedule_barrier(gradients.dq, gradients.dk, gradients.dg, *gradients.db, *self._d_keys[:number])
            rematerialize()
            yield number, gradients

    def _schedule_barrier(self, *tiles: Expr) -> None:
        """With no states and no levels there are registers to spare, and the back end does best unhindered."""
        if self._ends is not None or not self._one_run:
            schedule_barrier(*tiles)

    def _start(self, side: str) -> list[Expr]:
        shape = self._schedule.shape
        if self._ends is None:
            return [full(shape, 0.0)] * self._count
        return [part(getattr(self._ends.sides, side), (0, number * shape[1]), shape) for number in range(self._count)]

    def _at_the_edges(self) -> tuple[list[Expr], list[Expr]]:
        """With queries referred to their block's start and keys to its end, no factor exceeds 1 for any gate.

        Gives the decays across each block, and those of its keys.
        """
        sums = [gates.sums() for gates in self._tokens.gates]
        return [exp2(_last(each)) for each in sums], [exp2(_last(each) - each) for each in sums]

    def _one_reference(self) -> tuple[list[Expr], list[Expr]]:
        """The decays from the chunk's start through each reference to its end, and those of each block's keys."""
        steps, key_decays, rest, into = [], [], lift(NOTHING), self._of_sweeps.inverse
        for gates in (each.sums() for each in self._tokens.gates):
            reference = _safe_reference(gates)
            steps.append(exp2(reference + rest))
            key_decays.append(into * exp2(reference - gates))
            rest = _last(gates) - reference
        return [into * steps[0], *steps[1:], into * exp2(rest)], key_decays  # The ends start the sums in their unit.

    def _decays(self, number: int) -> tuple[Expr, Expr]:
        """Of a block's queries and of its keys. Only one tile a block is held from the first sweep to the second."""
        if self._one_run:
            return 1.0 / self._key_decays[number], self._key_decays[number]
        gates = self._tokens.gates[number].sums()
        # The same bits as in the first sweep, from a formula that no compiler will trade for that tile.
        return exp2(gates), exp2((gates - _last(gates)) * -1.0)

    def _decaying(self, number: int, keys: Expr) -> Expr:
        """The last token's write does not decay: its two terms would only cancel, and leave their rounding behind."""
        side = self._schedule.block
        return keys if self._ends is None else keys * self._ends.before_last.part((0, number * side), (1, side))

    def _with_diagonal(self, block: _Block, sums: _Sums) -> Gradients:
        dq, dk, dg, d_read = (each.snapshot() for each in sums.all)
        place = (0, block.number * self._schedule.block), (1, self._schedule.block)
        if self._d_scores.diagonal is not None:
            own = self._d_scores.diagonal.part(*place)
            dq, dk = dq + block.k * own, dk + block.q * own
        if self._d_overlaps.diagonal is not None:
            own = self._d_overlaps.diagonal.part(*place)
            d_read, dk = d_read + block.k * own, dk + block.k * block.weighted(own)
        db = [] if block.beta is None else [fold(d_read * block.k, WARP_ROWS)]
        return Gradients(dq, dk + block.weighted(d_read), dg, db)

    def _within_runs(self, number: int, sums: _Sums) -> None:
        """The pairs within a block, for safe gates. One reference serves a whole run, though one factor then grows."""
        gates = self._tokens.gates[number].sums()
        exponent = gates - _safe_reference(gates)
        decays = self._of_runs * exp2(exponent), self._of_runs.inverse * exp2(exponent * -1.0)
        operands = _Operands(_Block.of(self._tokens, number), *decays, self._schedule.element, self._of_runs)
        self._meet(number, sums, operands, lambda i, j: (i ^ j) < _SAFE_RUN)
        for width in bits_of(self._schedule.block - _SAFE_RUN):
            self._level(number, sums, width, from_middles(gates, width, pick(gates, 2 * width, width - 1)))

    def _level_by_level(self, number: int, sums: _Sums) -> None:
        """The pairs within a block, for any gate. The levels have the widths 1, 2, 4 and so on."""
        for width, exponents in self._tokens.gates[number].levels(sums.all):
            if not element_info(self._schedule.element).native_mma:
                rematerialize()  # or the addresses of the operands would be held through the loop
            self._level(number, sums, width, exponents)

    def _level(self, number: int, sums: _Sums, width: Operand, exponents: Expr) -> None:
        """In each run of twice `width` tokens, the later half meets the earlier."""
        block, decay, schedule = _Block.of(self._tokens, number), exp2(exponents), self._schedule
        operands = _Operands(block, decay, decay, schedule.element, Unit(), schedule.packs)
        # With no beta a key has one operand. It either reads or is read, so one sum takes both of its gradients.
        signs = later_halves(schedule.block, width) if block.beta is None else None
        self._meet(number, sums, operands, lambda i, j: ((i ^ j) >= width) & ((i ^ j) < 2 * width), signs)

    def _meet(self, number: int, sums: _Sums, operands: _Operands, mask: Mask, signs: Expr | None = None) -> None:
        d_queries, d_readers = (
            self._product(operands.keys, matrix.below.T, number, number, None, mask)
            for matrix in (self._d_scores, self._d_overlaps)
        )
        if signs is None:
            sums.add(operands, d_queries, d_readers, self._key_products(operands, number, number, None, mask))
        else:
            sums.add(operands, d_queries, None, self._key_products(operands, number, number, d_readers, mask), signs)

    def _key_products(
        self, operands: _Operands, later: int, earlier: int, total: Expr | None, mask: Mask | None = None
    ) -> Expr:
        total = self._product(operands.queries, self._d_scores.below, later, earlier, total, mask)
        return self._product(operands.readers, self._d_overlaps.below, later, earlier, total, mask)

    def _product(
        self, operand: Expr, matrix: Shared, row: int, column: int, total: Expr | None, mask: Mask | None = None
    ) -> Expr:
        """`total`, and `operand` times one block of `matrix`."""
        side = self._schedule.block
        block = matrix.T.part((column * side, row * side), (side, side))  # so that a register's pair lies along k
        if mask is not None:
            # A product masks two halves at once. What lay above the diagonal, and may not be finite, is zero already.
            block *= where(mask(iota((side, side), 0), iota((side, side), 1)), 1.0, 0.0).to(block.element)
        return self._schedule.multiply(operand, transpose(block), total).wait()


def _run_unit(tokens: Tokens, sizes: Sequence[Shared], ends: Ends | None) -> Unit:
    """For each channel, the least in which nothing overflows. Then even the smallest terms survive a run's decay."""
    q, k = (
        lift(1.0) if tokens.are_normalized else maximum(magnitude(*map(blocks, range(len(tokens.gates)))), 1.0)
        for blocks in (tokens.q, tokens.k)
    )
    operands, (d_scores, d_overlaps) = maximum(q, k), (reduce(each.T.load(), "max") for each in sizes)
    sums = maximum(d_scores * operands, d_overlaps * k)
    if ends is not None:
        sums = maximum(sums, magnitude(ends.sides.queries, ends.sides.readers, ends.sides.keys))
    return Unit(power_of_two(minimum(maximum(operands * (1 / _MOST_OPERAND), sums * (1 / _MOST_SUM)), _MOST_SUM)))


def _last(sums: Expr) -> Expr:
    """In every column."""
    return pick(sums, sums.shape[1], sums.shape[1] - 1)


def _safe_reference(gates: Expr) -> Expr:
    return pick(gates, _SAFE_RUN, 0) - _SAFE_SHIFT
