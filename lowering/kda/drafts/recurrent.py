"""The recurrence over drafts. A workgroup keeps some of the values of one head's state in its registers.

The time goes to storing each token's state. So that little else stands between the stores, a block of tokens is first
loaded, normalized and gated all at once, and waits in shared memory.

In a tree, the state of a parent other than the previous token is loaded back from the buffer. That needs no barrier:
no two threads hold the same element of a part, so each loads only what it stored itself.
"""

from collections.abc import Sequence
from typing import NamedTuple

from trilith.dialect import kda
from trilith.dialect.definition import Value
from trilith.dialect.layout import next_power_of_two
from trilith.dialect.scalars import element_bytes, f32
from trilith.language.arithmetic import LOG2_E, Expr, Operand, Variable, exp2, fma, loop, minimum, when, where
from trilith.language.tiles import Box, Shared, admit_next, concat, rematerialize, schedule_barrier
from trilith.lowering.donation import destination, take_over
from trilith.lowering.host import Host, KernelScope, size
from trilith.lowering.kda.chunks import Chunks
from trilith.lowering.kda.drafts.schedules import RecurrentSchedule, for_recurrent_drafts
from trilith.lowering.kda.drafts.sequences import ROOT, Drafts
from trilith.lowering.kda.inputs import Gates, inverse_norm_in_steps, strength
from trilith.lowering.kda.staging import in_rows, shared, transposed_in_rows
from trilith.lowering.kda.state_parts import StateOrder
from trilith.lowering.rules import lowers


@lowers(kda.RecurrentDrafts)
def recurrent_drafts(op: kda.RecurrentDrafts, host: Host) -> list[Value]:
    chunks, (_, _, heads, width) = Chunks(op.v, op.cu_seqlens), op.v.type.shape
    sizes = op.q.type.shape[3], op.states.type.shape[1], element_bytes(op.initial_state.type)
    schedule = for_recurrent_drafts(host.target, *sizes, op.state_v_first)
    output, tiles = destination(op, op.output, [size(op.v, 0), size(op.v, 1)], host), -(-width // schedule.values)
    states = take_over(op, "states", host)
    chunks.assert_entries(op, "initial_state" if op.slots is None else "slots", "rows", "parents")

    with host.kernel("kda_recurrent_drafts", schedule.workgroup, chunks.sequences * (heads * tiles)) as kernel:
        admit_next()
        drafts = Drafts(op, kernel, chunks, kernel.item // (heads * tiles))
        head, value = kernel.item // tiles % heads, kernel.item % tiles * schedule.values
        tile, out, span = _Tile(op, kernel, schedule, drafts, head, value), kernel.buffer(output, 2), drafts.span
        with loop(0, drafts.length, schedule.tokens, carry=tile.state) as first:
            rematerialize()
            outputs = where(drafts.is_real, tile.take_block(first), 0.0)
            stop = span.first + minimum(first + schedule.tokens, drafts.length)
            box = out.box([span.first + first, head, value], [outputs.shape[0], 1, schedule.values], {0: stop})
            box.store(outputs.to(out.element))
        chunks.clear_outside(kernel, span, out, head, value, schedule.values)
    return [output, states]


class _Block(NamedTuple):
    """Each has a row of f32 for each token."""

    q: Shared
    k: Shared
    v: Shared
    decay: Shared
    beta: Shared


class _Tile:
    """Some of a state's values, from `value` on, in parts along the key axis."""

    def __init__(
        self,
        op: kda.RecurrentDrafts,
        kernel: KernelScope,
        schedule: RecurrentSchedule,
        drafts: Drafts,
        head: Expr,
        value: Expr,
    ) -> None:
        self._op, self._kernel, self._schedule, self._drafts = op, kernel, schedule, drafts
        self._head, self._value, self._order = head, value, StateOrder(op.state_v_first)
        self._firsts = range(0, op.q.type.shape[3], schedule.channels)  # channel of each part
        # Widening the pool's state here would wait for it, before the tokens' loads have even started.
        pooled, self._stored = op.initial_state.type.element_type, op.states.type.element_type
        self._carried = pooled if pooled == self._stored else f32()
        self.state = [Variable(box.load().to(self._carried)) for box in self._boxes(op.initial_state, drafts.slot)]

    def take_block(self, first: Expr) -> Expr:
        """Takes the tokens from `first` on, and gives their outputs as rows."""
        op, count = self._op, self._schedule.tokens
        parents = [] if op.parents is None else [self._drafts.parent(first + number) for number in range(count)]
        block, outputs = self._load_block(first), list[Expr]()
        for number in range(count):
            if parents:
                self._go_to(parents[number], first + number)
            state = self._advanced(block, number)
            schedule_barrier(*outputs[-1:])  # Only the last token's output is summed beside this one's update.
            self._keep(state, first + number)
            outputs.append(self._order.dot(state, self._parts(block.q, number)))
        joined = concat(outputs + outputs[: next_power_of_two(count) - count], self._order.key_axis) * op.scale
        return transposed_in_rows(joined) if op.state_v_first else in_rows(joined)

    def _load_block(self, first: Expr) -> _Block:
        op, head, rows = self._op, self._head, next_power_of_two(self._schedule.tokens)
        width = max(next_power_of_two(op.q.type.shape[3]), self._schedule.channels)

        def load(x: Value, origins: list[Operand], extents: list[int]) -> Expr:
            return self._drafts.tokens(x, first, rows, origins, extents).load((rows, extents[-1]))

        def unit(x: Expr) -> Expr:
            return x.to(f32()) * inverse_norm_in_steps(rows, width, width, lambda _: x) if op.normalize else x.to(f32())

        key_head = head // (op.v.type.shape[2] // op.q.type.shape[2])
        q, k = (load(x, [key_head, 0], [1, width]) for x in (op.q, op.k))
        g = load(op.g, [head], [1]) if op.has_head_gate else load(op.g, [head, 0], [1, width])
        v, beta = load(op.v, [head, self._value], [1, self._schedule.values]), load(op.beta, [head], [1])
        decay = exp2(Gates(self._kernel, op, head).log_decays(g, 0, LOG2_E))
        return _Block(*map(shared, (unit(q), unit(k), v.to(f32()), decay, strength(beta, op.beta_form))))

    def _go_to(self, parent: Expr, token: Expr) -> None:
        op, drafts = self._op, self._drafts
        with when((parent != token - 1) & (token < drafts.length), carry=self.state):
            with when(parent == ROOT, carry=self.state):
                self._load(self._boxes(op.initial_state, drafts.slot))
            with when(parent != ROOT, carry=self.state):
                self._load(self._boxes(op.states, drafts.row, parent))

    def _load(self, boxes: Sequence[Box]) -> None:
        for part, box in zip(self.state, boxes, strict=True):
            part.set(box.load().to(self._carried))

    def _advanced(self, block: _Block, number: int) -> list[Expr]:
        """The state after one of the block's tokens."""
        k, decays = self._parts(block.k, number), self._parts(block.decay, number)
        values = block.v.T if self._op.state_v_first else block.v
        v = values.part(self._order.pair(number, 0), self._order.pair(1, self._schedule.values))
        decayed = [part.to(f32()) * decay for part, decay in zip(self.state, decays, strict=True)]
        update = (v - self._order.dot(decayed, k)) * block.beta.part((number, 0), (1, 1))
        return [fma(unit, update, old) for unit, old in zip(k, decayed, strict=True)]

    def _keep(self, state: Sequence[Expr], token: Expr) -> None:
        """Stores it, and goes on from what was stored."""
        boxes = self._boxes(self._op.states, self._drafts.row_for(token), token)
        for carried, part, box in zip(self.state, state, boxes, strict=True):
            box.store(rounded := part.to(self._stored))
            carried.set(rounded.to(self._carried))

    def _parts(self, rows: Shared, number: int) -> list[Expr]:
        """Of one row. Each lies along the state's key axis, unless the row has one number for all channels."""
        if rows.shape[1] == 1:
            return [rows.part((number, 0), (1, 1))] * len(self._firsts)
        tile, shape = rows if self._op.state_v_first else rows.T, self._order.pair(self._schedule.channels, 1)
        return [tile.part(self._order.pair(at, number), shape) for at in self._firsts]

    def _boxes(self, states: Value, *place: Expr) -> list[Box]:
        buffer = self._drafts.buffer(states)
        extents = [*[1] * (len(place) + 1), *self._order.pair(self._schedule.channels, self._schedule.values)]
        return [buffer.box([*place, self._head, *self._order.pair(at, self._value)], extents) for at in self._firsts]
