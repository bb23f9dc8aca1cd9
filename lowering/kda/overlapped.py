"""The state's way through the chunks where products are asynchronous.

The recurrence is three products, each of which waits for the one before. The output's two products fill the gaps
between them, and all other work runs under one or another.
"""

from typing import Any

from trilith.dialect.kda import CHUNK
from trilith.language.arithmetic import Variable, loop
from trilith.language.tiles import full
from trilith.lowering.host import Host, KernelScope
from trilith.lowering.kda.attempts import Attempt
from trilith.lowering.kda.carried import StateSlices
from trilith.lowering.kda.chunks import Span
from trilith.lowering.kda.state import Sinks, State
from trilith.lowering.kda.units import Unit


def new_state(op: Any, slices: StateSlices, host: Host, kernel: KernelScope, attempt: Attempt) -> State:
    schedule = slices.schedule
    is_one_part = op.read_keys.type.shape[3] <= schedule.channels
    overlaps = is_one_part and schedule.depth > 0 and schedule.multiply.method.asynchronous
    return (_Overlapped if overlaps else State)(op, slices, host, kernel, attempt)


class _Overlapped(State):
    def scan(self, sinks: Sinks) -> None:
        with self._scanning() as span:
            self._through(span, sinks)

    def _through(self, span: Span, sinks: Sinks) -> None:
        state, element, output = self._parts[0], self._element, sinks.output
        solvers = ["solver"] if self._op.remainder is None else ["remainder", "solver"]
        held = [Variable(first)] if (first := self._unit(state).value) is not None else []
        entering = Unit(*held)
        rounded = Variable((entering.inverse * state).to(element))
        decays = [] if self._handover else [Variable(self._decay_box(span.first, 0).load())]
        # Each output is stored during the next chunk. The first lies past the span, and so goes nowhere.
        late = [Variable(span.stop), Variable(full((self._shape[0], CHUNK), 0.0).to(element))] if output else []
        with loop(span.first, span.stop, CHUNK, carry=[state, rounded, *decays, *late, *held]) as row:
            recalling = self._start(rounded, "read_keys", row, 0, None)
            reading = self._start(rounded, "queries", row, 0, None) if output else None
            values, of_queries = self._values(row), self._query_unit(row)
            if output:
                output(*late)
            if sinks.state:
                sinks.state(row, 0, rounded)
            errors, unit = self._errors(row, values, self._finish(recalling, "read_keys"), entering)

            solving = self._start(errors, solvers[0], row, 0, None)
            for name in solvers[1:]:
                solving = self._start(errors, name, row, 0, solving)
            read = entering / unit * self._finish(reading, "queries") if reading else None
            decayed = unit.inverse * (state * decays[0] if decays else self._decayed(row, 0, row + CHUNK))
            self._close("v")  # Any sooner, its fence would wait for the load of the decays.
            updates = self._finish(solving, *solvers).to(element)

            writing = self._start(updates, "write_keys", row, 0, decayed)
            reading = self._start(updates, "scores", row, 0, read) if output else None
            for each in decays:
                each.set(self._decay_box(row + CHUNK, 0).load())
            if sinks.updates:
                sinks.updates(row, updates)
            if sinks.units:
                sinks.units(row, entering, unit)
            state.set(unit * self._finish(writing, "write_keys"))
            if (following := self._unit(state).value) is not None:
                held[0].set(following)
            rounded.set((entering.inverse * state).to(element))
            if reading:
                late[0].set(row)
                late[1].set((unit * of_queries * self._finish(reading, "scores")).to(element))
            if sinks.leaving:
                sinks.leaving(row, 0, state)
        if output:
            output(*late)
