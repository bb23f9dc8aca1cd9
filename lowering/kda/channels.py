"""What `kda_prepare` reads and writes of one chunk and head, for some of the key channels."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from trilith.dialect import kda
from trilith.dialect.definition import Value
from trilith.dialect.kda import CHUNK
from trilith.dialect.mlir import ir
from trilith.language.arithmetic import LOG2_E, Expr, Variable, exp2, lift, log, loop
from trilith.language.tiles import Box, Multiplier, Ring, Shared, full
from trilith.lowering.host import KernelScope
from trilith.lowering.kda.chunk_units import query_unit
from trilith.lowering.kda.chunks import Span
from trilith.lowering.kda.inputs import (
    Gates,
    inverse_norm,
    inverse_norm_by_product,
    inverse_norm_in_steps,
    inverse_root,
    squares,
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
        """Starts to copy the queries and the keys. For work in blocks, the gates come ahead of those."""
        rings = {}
        for name in "gqk" if self.schedule.in_blocks and not self.op.has_head_gate else "qk":
            x = getattr(self.op, name)
            rings[name] = Ring(1, (CHUNK, self.schedule.channels), x.type.element_type)
            rings[name].fill(self._box(x))
        return replace(self, rings=rings)

    def release(self) -> None:
        """Of the queries and the keys."""
        for name in "qk":
            self.rings[name].release()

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

    def factors(self, name: str, *parts: Expr) -> Expr:
        """What normalises each row of q or k, if the op asks. The parts hold these channels of it."""
        if name in self.norms:
            return self.norms[name].load()
        return inverse_norm(*parts) if self.op.normalize else full((CHUNK, 1), 1.0)

    def usual_factors(self, name: str, total: Expr) -> Expr:
        """The `factors` of the rows whose `squares` are finite."""
        if name in self.norms or not self.op.normalize:
            return self.factors(name)
        return inverse_root(total + kda.NORM_EPSILON)

    def any_factors(self, name: str, total: Expr, *parts: Expr) -> Expr:
        """The `factors` of any rows, for the branch that those with no `usual_factors` take."""
        if self.schedule.in_blocks and self.op.normalize:
            return inverse_norm_by_product(self.schedule.block_multiply, parts[0], total)
        return self.factors(name, *parts)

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
