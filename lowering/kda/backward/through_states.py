"""The sums over the value width that a chunk's gradients start from."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from trilith.dialect import kda
from trilith.dialect.definition import Value
from trilith.dialect.kda import CHUNK
from trilith.dialect.scalars import f32
from trilith.language.arithmetic import Expr, Variable, lift, maximum
from trilith.language.tiles import Multiplier, Pending, Shared, full, reduce, rematerialize, schedule_barrier
from trilith.lowering.kda.backward.pairs import Sides
from trilith.lowering.kda.backward.place import Reader, columns
from trilith.lowering.kda.backward.schedules import InputsSchedule
from trilith.lowering.kda.backward.triangles import Triangles
from trilith.lowering.kda.staging import shared
from trilith.lowering.kda.units import Unit

SCANNED = "states", "updates", "d_states", "d_residuals"
_LEAST_NORMAL = 2.0**-126


@dataclass(frozen=True)
class TokenSums:
    """What all channels share."""

    triangles: Triangles
    d_strengths: Shared  # a row. See `ThroughStates`.


class _Step:
    """The columns from `value` on, of the operands with a row for each token, and the products in flight."""

    def __init__(self, reader: Reader, value: Expr, width: int, held: ExitStack) -> None:
        self.value, self.held, self._products = value, held, list[tuple[Variable, Pending]]()
        self.d_output, self.updates, self.d_residuals = (
            held.enter_context(reader.rows(name, value, (CHUNK, width)))
            for name in ("d_output", "updates", "d_residuals")
        )

    def add(self, total: Variable, multiply: Multiplier, left: Shared, right: Shared) -> None:
        self._products.append((total, multiply(left, right.T, total)))

    def wait(self) -> None:
        for total, product in self._products:
            total.set(product.wait())


class ThroughStates:
    """With S the state that enters the chunk and D the gradient of the one that leaves it, both K first.

    The tokens' sums, and `dv`, come from the pass that makes the channels' if that takes all channels. Otherwise they
    get a pass of their own, first.

    Beta's sigmoid needs only beta times beta's gradient, which is sum(d_residuals * updates). All that the keys read
    then has the factor beta from here on. For a given beta, which may be 0, the gradient starts as
    sum(d_residuals * v), and the channels add their shares.
    """

    tokens: TokenSums

    def __init__(
        self,
        op: kda.InputsBackward,
        schedule: InputsSchedule,
        reader: Reader,
        strengths: Shared,
        dv: Value | None,
        units: Mapping[str, Unit],
        decays: Shared | None = None,
    ) -> None:
        """`units` are those of the operands that the scans have left. `decays` has a factor for each pair."""
        self._units, self._decays = units, decays
        self._op, self._schedule, self._reader, self._strengths, self._dv = op, schedule, reader, strengths, dv
        self._together = op.q.type.shape[3] <= schedule.pairs.channels
        self._token_sums = [Variable(full((CHUNK, width), 0.0)) for width in (CHUNK, CHUNK, 1)]
        if not self._together:
            with self._steps(*self._token_sums) as step:
                self._multiply_tokens(step)
                self._weigh_residuals(step)
            self._share_tokens()

    def channels(self, number: Expr, column: Expr) -> tuple[Sides, Expr]:
        """Of chunk `number`, from `column` on: the gradients of undecayed operands, and each channel's sum(S * D)."""
        multiply, count = self._schedule.multiply, self._schedule.pairs.channels
        queried, read, written, kept = sums = [Variable(full((count, width), 0.0)) for width in (*[CHUNK] * 3, 1)]
        with self._steps(*(self._token_sums if self._together else ()), *sums) as step:
            state, d_state = (self._state(name, step, number, column) for name in ("states", "d_states"))
            if self._together:
                self._multiply_tokens(step)
            step.add(queried, multiply, state, step.d_output)
            step.add(read, multiply, state, step.d_residuals)
            step.add(written, multiply, d_state, step.updates)
            kept.set(kept + reduce(state.load().to(f32()) * d_state.load().to(f32()), "sum"))
            if self._decays:  # The caller may hold sums over other heads.
                schedule_barrier(kept)
                rematerialize()
            if self._together:
                self._weigh_residuals(step)
        if self._together:
            self._share_tokens()
        of_state, of_updates, of_d_state, of_residuals = (self._units[name] for name in SCANNED)
        of_state, of_updates = (each / self.tokens.triangles.unit for each in (of_state, of_updates))
        sides = Sides(
            queried * (of_state * lift(self._op.scale)),
            self._weighted(read * (of_state * of_residuals * lift(-1.0)), self._strengths),
            of_d_state * of_updates * written,
        )
        return sides, of_state * of_d_state * kept

    @contextmanager
    def _steps(self, *sums: Variable) -> Iterator[_Step]:
        with columns(self._op.updates.type.shape[3], self._schedule.values, *sums) as value, ExitStack() as held:
            step = _Step(self._reader, value, self._schedule.values, held)
            yield step
            step.wait()

    def _state(self, name: str, step: _Step, number: Expr, column: Expr) -> Shared:
        place, extents = self._reader.place, [1, 1, self._schedule.values, self._schedule.pairs.channels]
        box = place.kernel.buffer(getattr(self._op, name)).box([number, place.head, step.value, column], extents)
        return step.held.enter_context(self._reader.opened(name, box)).T

    def _multiply_tokens(self, step: _Step) -> None:
        d_scores, d_overlaps, _ = self._token_sums
        step.add(d_scores, self._schedule.multiply_tokens, step.d_output, step.updates)
        step.add(d_overlaps, self._schedule.multiply_tokens, step.d_residuals, step.updates)

    def _weigh_residuals(self, step: _Step) -> None:
        residuals, shape, d_strengths = step.d_residuals.load().to(f32()), step.d_residuals.shape, self._token_sums[2]
        strengths, is_given = self._strengths.T.load(), self._op.beta_form == "given"
        if self._dv is None:  # Beta leaves first, since its square might underflow.
            residuals *= 1.0 / maximum(strengths, _LEAST_NORMAL)
        else:
            dv = (residuals * (self._units["d_residuals"] * strengths)).to(self._schedule.pairs.element)
            self._reader.place.box(self._dv, step.value, shape).store(dv)
        values = self._reader.load("v", step.value, shape) if is_given else step.updates.load()
        d_strengths.set(d_strengths + reduce(residuals * values.to(f32()), "sum"))

    def _weighted(self, tile: Expr, strengths: Shared) -> Expr:
        """A product of `d_residuals`, with the factor beta unless it has that already or the pairs apply it."""
        return tile if self._dv is None or self._op.beta_form == "given" else tile * strengths.load()

    def _share_tokens(self) -> None:
        d_scores, d_overlaps, d_strengths = (each.snapshot() for each in self._token_sums)
        of_updates, of_residuals = self._units["updates"], self._units["d_residuals"]
        d_scores *= of_updates * lift(self._op.scale)
        d_overlaps = self._weighted(d_overlaps * (of_residuals * of_updates * lift(-1.0)), self._strengths.T)
        decays = self._decays.load() if self._decays else None
        triangles = Triangles.of(self._schedule.pairs, d_scores, d_overlaps, strict=True, decays=decays)
        unit = of_residuals if self._op.beta_form == "given" else of_residuals * of_updates
        self.tokens = TokenSums(triangles, shared(unit * d_strengths).T)
