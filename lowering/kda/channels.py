"""What `kda_prepare` reads and writes of one chunk and head, for some of the key channels."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from trilith.dialect import kda
from trilith.dialect.definition import Value
from trilith.dialect.kda import CHUNK
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_info, f32
from trilith.language.arithmetic import LOG2_E, Expr, Variable, exp2, fma, lift, log, loop, when, where
from trilith.language.tiles import Box, Multiplier, Ring, Shared, bound, full
from trilith.lowering.host import KernelScope
from trilith.lowering.kda.chunk_units import query_unit
from trilith.lowering.kda.chunks import Span
from trilith.lowering.kda.inputs import (
    Gates,
    inverse_norm,
    inverse_norm_in_steps,
    inverse_root,
    squares,
    squares_by_product,
)
from trilith.lowering.kda.schedules import PrepareSchedule
from trilith.lowering.kda.staging import shared
from trilith.lowering.kda.undecayed import Undecayed
from trilith.lowering.kda.units import largest


@dataclass(frozen=True)
class Channels:
    op: kda.Prepare
    schedule: PrepareSchedule
    kernel: KernelScope
    span: Span
    head: Expr
    results: Mapping[str, Value | None]  # None for one that nothing uses
    column: Expr  # the first channel
    query_norms: Value | None  # if the queries are to be in a unit: see `query_unit`
    undecayed: Undecayed | None
    undecayed_rows: Expr | None = None  # See `FirstDecays`.
    norms: Mapping[str, Shared] = field(default_factory=dict)  # inverse, of q and k, if there are other channels
    scale: Expr | float | None = None  # of the queries, likewise
    rings: Mapping[str, Ring] = field(default_factory=dict)  # by the input's name, once `fetching` has begun

    @property
    def element(self) -> ir.Type:
        return self.op.q.type.element_type

    @property
    def multiply(self) -> Multiplier:
        return self.schedule.multiply

    @property
    def tokens(self) -> Expr:
        return self.span.stop - self.span.first

    @property
    def gates(self) -> Gates:
        return Gates(self.kernel, self.op, self.head)

    def raw_gates(self) -> Expr:
        return self._box(self.op.g).load()

    def scalars(self, x: Value) -> Expr:
        """Of a tensor with one number for each token and head, as a row."""
        box = self.kernel.buffer(x, 2).box([self.span.first, self.head], [CHUNK, 1], {0: self.span.stop})
        return box.load((1, CHUNK))

    def fetching(self) -> "Channels":
        """Starts to copy the queries and the keys, and before them the gates if the schedule says so."""
        rings = {}
        for name in "gqk" if "ring" in self.schedule.trial and not self.op.has_head_gate else "qk":
            x = getattr(self.op, name)
            rings[name] = Ring(1, (CHUNK, self.schedule.channels), x.type.element_type)
            rings[name].fill(self._box(x))
        return replace(self, rings=rings)

    def prefetch_earlier_chunk(self) -> None:
        """Chunks are taken from the last to the first. The heads share out one's tokens, each of which is one run."""
        heads = self.op.g.type.shape[2]
        first = self.span.first - -(-self.schedule.lookahead // heads) * CHUNK
        with loop(self.head, CHUNK, heads) as token:
            for x in (self.op.g, self.op.q, self.op.k):
                self.kernel.buffer(x, 2).prefetch(first + token)

    def log_decays(self, unit: float) -> Expr:
        """Natural logs times `unit`, for results of 16 bits."""
        if "g" not in self.rings:
            return self.gates.log_decays(self.raw_gates(), self.column, unit, rough=True)
        formula = self.gates.formula(self.schedule.channels, self.column, unit, rough=True)
        return formula(self.rings["g"].take())

    def with_norms_of_all(self) -> "Channels":
        """For a head that has several tiles of channels."""
        steps = CHUNK, self.op.q.type.shape[3], self.schedule.channels
        names = "qk" if self.op.normalize else ""
        norms = {name: shared(inverse_norm_in_steps(*steps, partial(self._load, name))) for name in names}
        return replace(self, norms=norms, scale=self.query_scale(self._squares_of_all_queries))

    def query_scale(self, squared: Callable[[], Expr]) -> Expr | float:
        """The op's scale, in the queries' unit. `squared` gives their `squares`."""
        if self.scale is not None or self.query_norms is None:
            return self.op.scale if self.scale is None else self.scale
        raw = full((1, 1), 1.0) if self.op.normalize else exp2(log(largest(squared())) * (0.5 * LOG2_E))
        norm = raw * abs(self.op.scale)
        self.kernel.buffer(self.query_norms).box([self.span.number, self.head], [1, 1]).store(norm)
        return query_unit(norm).inverse * lift(self.op.scale)

    def factors(self, name: str, *parts: Expr, total: Expr | None = None) -> Expr:
        """What normalises each row of q or k, if the op asks. The parts hold these channels of it."""
        if name in self.norms:
            return self.norms[name].load()
        return inverse_norm(*parts, total=total) if self.op.normalize else full((CHUNK, 1), 1.0)

    def scaled(self, name: str, rows: Shared, multiply: Multiplier) -> tuple[Expr, Expr]:
        """q or k, normalised if the op asks and with its scale, and the `squares` of that.

        Split in two, a factor of 16 bits rounds no more than one of f32. Few rows lack the range for that.
        """
        x = rows.load()
        total = squares_by_product(multiply, x, rows)
        if name == "k" and not self.op.normalize:
            return x, total
        scale = self.query_scale(lambda: total) if name == "q" else 1.0
        factors = (inverse_root(total + kda.NORM_EPSILON) if self.op.normalize else full((CHUNK, 1), 1.0)) * scale
        coarse, most = factors.to(x.element), 2.0**13 if element_info(x.element).lacks_range else 2.0**100
        result = Variable(fma(x, coarse, x * (factors - coarse.to(f32())).to(x.element)))
        is_extreme = ~((abs(factors) >= 1 / most) & (abs(factors) <= most))
        with when(bound(is_extreme), carry=[result]):
            x = rows.load()
            result.set(where(is_extreme, (x.to(f32()) * (self.factors(name, x) * scale)).to(x.element), result))
        return result.snapshot(), total * factors * factors

    def boxes(self, *names: str) -> list[Box | None]:
        results = (self.results[name] for name in names)
        return [None if result is None else self._box(result) for result in results]

    def store(self, name: str, tile: Expr) -> None:
        if (result := self.results[name]) is not None:
            self.span.box(self.kernel.buffer(result, 2), self.head, self.column, tile.shape[1]).store(tile)

    def store_decays(self, row: Expr) -> None:
        if (result := self.results["decays"]) is not None:
            self.kernel.buffer(result).box([self.span.number, self.head, self.column], [1, *row.shape]).store(row)

    def _squares_of_all_queries(self) -> Expr:
        total = Variable(full((CHUNK, 1), 0.0))
        with loop(0, self.op.q.type.shape[3], self.schedule.channels, carry=[total]) as column:
            total.set(total + squares(self._load("q", column)))
        return total

    def _load(self, name: str, column: Expr) -> Expr:
        return replace(self, column=column)._box(getattr(self.op, name)).load()

    def _box(self, x: Value) -> Box:
        head = self.head // (self.op.g.type.shape[2] // x.type.shape[2])
        return self.span.box(self.kernel.buffer(x, 2), head, self.column, self.schedule.channels)
