"""The loop over the chunks where products overlap.

The recurrence is three products, each of which waits for the one before. The output's two products fill the gaps
between them. So that all other work runs under one or another, the state is rounded at the end of the chunk before,
and each output is stored during the chunk after.
"""

from dataclasses import replace
from typing import Any

from trilith.dialect.kda import CHUNK
from trilith.language.arithmetic import Expr, Variable, loop
from trilith.language.tiles import full
from trilith.lowering.host import Host, KernelScope
from trilith.lowering.kda.attempts import Attempt
from trilith.lowering.kda.carried import StateSlices
from trilith.lowering.kda.state import Sinks, State
from trilith.lowering.kda.units import Unit


def new_state(op: Any, slices: StateSlices, host: Host, kernel: KernelScope, attempt: Attempt) -> State:
    overlaps = slices.schedule.overlaps_at(op.read_keys.type.shape[3])
    return (_Rotated if overlaps else State)(op, slices, host, kernel, attempt)


class _Rotated(State):
    def scan(self, sinks: Sinks) -> None:
        with self._scanning() as span:
            state, output = self._parts[0], sinks.output
            self._held = [Variable(first)] if (first := self._unit(state).value) is not None else []
            self._ready = Variable(self._rounded(Unit(*self._held), state))
            _, *decays = self._to_carry(span.first)
            # The first of these outputs lies past the span, and so goes nowhere.
            late = (
                [Variable(span.stop), Variable(full((self._shape[0], CHUNK), 0.0).to(self._element))] if output else []
            )

            def put_off(*place_and_tile: Expr) -> None:
                for variable, value in zip(late, place_and_tile, strict=True):
                    variable.set(value)

            with loop(span.first, span.stop, CHUNK, carry=[state, self._ready, *decays, *late, *self._held]) as row:
                self._products.meanwhile(output, *late)
                entering = Unit(*(each.snapshot() for each in self._held))
                self._step(self._chunk(row), entering, lambda _: self._ready, replace(sinks, output=output and put_off))
            if output:
                output(*late)

    def _look_ahead(self) -> None:
        if (unit := self._unit(self._parts[0]).value) is not None:
            self._held[0].set(unit)
        self._ready.set(self._rounded(Unit(*self._held), self._parts[0]))
