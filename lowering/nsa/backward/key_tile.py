"""The gradients of one tile of keys and values, as the queries that see it stream past.

All products are formed transposed, keys by queries, so that P and dS feed the next product straight from registers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import gcd

from trilith.dialect import nsa
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.language.arithmetic import Expr, Operand, Variable, ceil_div, loop, maximum
from trilith.language.tiles import Box, Buffer, Multiplier, Ring, Shared, convert, transpose, unsigned
from trilith.lowering.host import KernelScope
from trilith.lowering.nsa.backward.statistics import FIELDS, Statistics
from trilith.lowering.nsa.branch import Heads
from trilith.lowering.nsa.pieces import Columns, Operands, Rings, Sum, inner_products, pieces_of
from trilith.lowering.nsa.schedules import KeySchedule
from trilith.lowering.nsa.streams import stream


@dataclass(frozen=True)
class QueryTile:
    first: Expr  # row of q, or place in a list of rows
    tokens: int
    packed: Expr | Shared

    def statistics(self) -> Statistics:
        """From shared memory they are read afresh at each use, since holding them all would take 64 registers."""
        packed = self.packed.load() if isinstance(self.packed, Shared) else self.packed
        return Statistics.unpack(transpose(packed), axis=0)


@dataclass(frozen=True)
class Audience:
    """The queries that may see a tile of keys: rows `first` to `stop`, or with `rows` those places of that list."""

    first: Expr
    stop: Expr
    hide: Callable[[Variable, QueryTile], None]  # zeroes the probabilities of keys that a query does not see
    rows: Buffer | Shared | None = None


@dataclass(frozen=True)
class _Sums:
    """The gradients so far, and the rings from which they take each tile of queries."""

    multiply: Multiplier
    scale: float
    audience: Audience
    own: dict[str, Operands]  # the keys and their values
    totals: dict[str, Sum]
    queries: Rings
    d_outputs: Rings
    packed: Ring

    def add(self, token: Expr, tokens: int) -> None:
        """Each product reads its tile in shared memory, as soon as that has arrived."""
        query = self.queries.consume()
        scores = inner_products(self.multiply, self.own["k"], query)
        d_output = self.d_outputs.consume()
        pending = inner_products(self.multiply, self.own["v"], d_output) if "k" in self.totals else None
        tile = QueryTile(token, tokens, self.packed.consume())
        early = tile.statistics()
        probabilities = early.probabilities(scores.wait(), self.scale)
        self.audience.hide(probabilities, tile)

        d_probabilities = None if pending is None else pending.wait()
        # With no product between them, LLVM would merge two reads, and lose the alias scopes that spare it a wait.
        late, factors = early if pending is None else tile.statistics(), {}
        if "v" in self.totals:
            factors["v"] = (probabilities * late.gate).to(query[0].element), d_output
        if d_probabilities is not None:
            factors["k"] = late.score_gradients(probabilities, d_probabilities).to(query[0].element), query
        sums = {name: self.totals[name].start(*pair) for name, pair in factors.items()}
        self.packed.release()
        for name, ring in (("v", self.d_outputs), ("k", self.queries)):
            if name in sums:
                self.totals[name].finish(sums[name])
            ring.release()

    def add_from_registers(self, token: Expr, tokens: int) -> None:
        """For both gradients. Each pair of products has its fragments read ahead, so a step waits for two bursts."""
        [query], [d_output], packed = self.queries.consume(), self.d_outputs.consume(), self.packed.consume()
        columns = {"k": transpose(query.load()), "v": transpose(d_output.load())}
        tile = QueryTile(token, tokens, packed.load())
        scores, d_probabilities = (self.multiply(self.own[name][0], columns[name]).wait() for name in "kv")
        statistics = tile.statistics()
        probabilities = statistics.probabilities(scores, self.scale)
        self.audience.hide(probabilities, tile)

        rows = {"v": d_output.load(), "k": query.load()}
        weights = {
            "v": probabilities * statistics.gate,
            "k": statistics.score_gradients(probabilities, d_probabilities),
        }
        weights = {name: each.to(query.element) for name, each in weights.items()}
        self.packed.release()
        self.d_outputs.release()
        self.queries.release()
        for name in "vk":
            self.totals[name].finish(self.totals[name].start(weights[name], [rows[name]]))


def key_gradients(
    kernel: KernelScope,
    op: nsa.BranchBackward,
    schedule: KeySchedule,
    wanted: str,
    statistics: Value,
    corner: tuple[Expr, Expr],
    audience: Audience,
) -> list[tuple[str, int, Expr]]:
    """dk, dv or both, as `wanted` is "k", "v" or "kv", of the keys from `corner`: a row of k, and a group.

    Each piece comes with its name and its first column.
    """
    heads, widths = Heads.of(op), {"k": schedule.key_width, "v": schedule.value_width}
    tile_heads = gcd(heads.group_size, schedule.rows)
    tokens, head_tiles = schedule.rows // tile_heads, heads.group_size // tile_heads

    def stationary(buffer: Buffer, piece: Columns) -> Box:
        return buffer.box([*corner, piece.start], [schedule.keys, 1, piece.width])

    needed, own = "kv" if "k" in wanted else "k", dict[str, Operands]()
    held = {
        name: Rings(1, schedule.keys, widths[name], heads.element) for name in needed if not schedule.keys_in_registers
    }
    for name in needed:
        box = partial(stationary, kernel.buffer(getattr(op, name), 2))
        if name in held:
            held[name].fill(box)
        else:
            own[name] = [convert(box(piece).load()) for piece in pieces_of(widths[name])]
    own |= {name: rings.consume() for name, rings in held.items()}
    queries, d_outputs = (Rings(schedule.depth, schedule.rows, widths[name], heads.element) for name in "kv")
    packed = stream(schedule.depth, (schedule.rows, FIELDS), ir.F32Type.get())
    totals = {name: Sum(schedule.multiply, schedule.keys, widths[name]) for name in wanted}
    sums = _Sums(schedule.multiply, op.scale, audience, own, totals, queries, d_outputs, packed)

    steps = ceil_div(maximum(audience.stop - audience.first, 0), tokens) * head_tiles
    with loop(0, steps, carry=[each for total in totals.values() for each in total.state]) as step:
        token = unsigned(audience.first + step // head_tiles * tokens)
        head = corner[1] * heads.group_size + step % head_tiles * tile_heads
        limits: dict[int, Operand] = {0: audience.stop}

        def passing(buffer: Buffer, piece: Columns) -> Box:
            return buffer.listed_box(
                audience.rows, [token, head, piece.start], [tokens, tile_heads, piece.width], limits
            )

        queries.fill(partial(passing, kernel.buffer(op.q, 2)))
        d_outputs.fill(partial(passing, kernel.buffer(op.d_output, 2)))
        extents = [tokens, tile_heads * FIELDS]
        packed.fill(kernel.buffer(statistics, 2, 2).listed_box(audience.rows, [token, head * FIELDS], extents, limits))
        (sums.add_from_registers if schedule.reads_ahead and wanted == "kv" else sums.add)(token, tokens)
    for rings in held.values():
        rings.release()
    return [(name, first, each * op.scale if name == "k" else each) for name in wanted for first, each in totals[name]]
