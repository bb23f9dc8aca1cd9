"""Decoding. One warp keeps some of the values of one head's state in its registers, and takes token after token.

The time goes to moving the state, so it stays in the order in which it is stored. Beside kernels that could be fused
with it, the op takes the body in `whole_heads.py`.
"""

from dataclasses import dataclass
from functools import cache

from trilith.dialect import kda
from trilith.dialect.definition import Value
from trilith.dialect.layout import next_power_of_two
from trilith.dialect.scalars import f32
from trilith.dialect.structure import users
from trilith.language.arithmetic import LOG2_E, Expr, Operand, Variable, exp2, fma, lift, loop, when, where
from trilith.language.tiles import Box, full, reduce, transpose
from trilith.lowering.donation import destination, take_over
from trilith.lowering.host import Host, KernelScope, allocate, size
from trilith.lowering.kda.chunks import Chunks
from trilith.lowering.kda.inputs import Gates, normalized, strength
from trilith.lowering.kda.schedules import for_recurrent
from trilith.lowering.kda.slots import NO_SLOT, Buffers, first_slot, token_slot
from trilith.lowering.kda.whole_heads import gains_from_whole_heads, recur_by_heads
from trilith.lowering.rules import lowers


@lowers(kda.Recurrent, kda.RecurrentUpdate)
def recurrent(op: kda.Recurrent, host: Host) -> list[Value]:
    chunks, output = Chunks(op.v, op.cu_seqlens), destination(op, op.output, [size(op.v, 0), size(op.v, 1)], host)
    if op.slots is None:
        chunks.assert_state_count(op.initial_state)
    else:
        chunks.assert_entries(op, "slots")
    if op.slots is not None or isinstance(op, kda.RecurrentUpdate):
        final_state = take_over(op, "initial_state", host)
    else:
        final_state = allocate(op.final_state.type, [chunks.sequences]) if users(op.final_state) else None
    body = recur_by_heads if gains_from_whole_heads(op) else _recur_by_warps
    body(op, host, chunks, output, final_state)
    return [output, op.final_state if final_state is None else final_state]


def _recur_by_warps(op: kda.Recurrent, host: Host, chunks: Chunks, output: Value, final_state: Value | None) -> None:
    _, _, heads, width = op.v.type.shape
    schedule = for_recurrent(op.q.type.shape[3], width)
    tiles = -(-width // schedule.values)
    with host.kernel("kda_recurrent", schedule.workgroup, chunks.sequences * (heads * tiles)) as kernel:
        span = chunks.sequence(kernel, kernel.item // (heads * tiles))
        head, value = kernel.item // tiles % heads, kernel.item % tiles * schedule.values
        buffer, out = cache(kernel.buffer), kernel.buffer(output, 2)
        tile = _Tile(op, kernel, buffer, head, value, schedule.values)
        start = first_slot(op, buffer, span.sequence)
        state = Variable(full(tile.shape, 0.0))
        if op.initial_state is not None:
            state.set(tile.box(op.initial_state, start).load().to(f32()))
        with loop(span.first, span.stop, carry=[state]) as row:
            token = (span.sequence, row - span.first) if op.cu_seqlens is None else (0, row)
            result = where(start == NO_SLOT, 0.0, tile.step(state, token))
            out.box([row, head, value], [1, 1, schedule.values]).store(result.to(out.element))
            if op.has_drafts:
                tile.store(final_state, token_slot(op, buffer, span.sequence, start, row - span.first), state)
        if final_state is not None and not op.has_drafts:
            with when(lift(True) if op.slots is None else span.stop > span.first):
                tile.store(final_state, start, state)
        chunks.clear_outside(kernel, span, out, head, value, schedule.values)


@dataclass(frozen=True)
class _Tile:
    """`values` of a state's values, from `value` on."""

    op: kda.Recurrent
    kernel: KernelScope
    buffer: Buffers
    head: Expr
    value: Expr
    values: int

    @property
    def shape(self) -> tuple[int, int]:
        channels = next_power_of_two(self.op.q.type.shape[3])
        return (self.values, channels) if self.op.state_v_first else (channels, self.values)

    def box(self, states: Value, number: Expr) -> Box:
        corner = (self.value, 0) if self.op.state_v_first else (0, self.value)
        return self.buffer(states).box([number, self.head, *corner], [1, 1, *self.shape])

    def store(self, states: Value, number: Expr, state: Expr) -> None:
        self.box(states, number).store(state.to(states.type.element_type))

    def step(self, state: Variable, token: tuple[Operand, Operand]) -> Expr:
        """Takes `state` past the token at a place in the batch and the length, and gives the token's output."""
        op, key_axis = self.op, int(self.op.state_v_first)
        key_head = self.head // (op.v.type.shape[2] // op.q.type.shape[2])

        def load(x: Value, head: Expr, first: Expr | int, width: int) -> Expr:
            return self.buffer(x).box([*token, head, first], [1, 1, 1, width]).load()

        q, k = (load(x, key_head, 0, self.shape[key_axis]) for x in (op.q, op.k))
        if op.has_head_gate:
            g = full((1, 1), self.buffer(op.g).read(*token, self.head))
        else:
            g = load(op.g, self.head, 0, self.shape[key_axis])
        v = load(op.v, self.head, self.value, self.values)
        beta = strength(self.buffer(op.beta).read(*token, self.head), op.beta_form)
        q, k = (normalized(x) if op.normalize else x.to(f32()) for x in (q, k))
        decay = exp2(Gates(self.kernel, op, self.head).log_decays(g, 0, LOG2_E))
        if op.state_v_first:
            v = transpose(v)
        else:
            q, k, decay = map(transpose, (q, k, decay))

        decayed = state * decay
        state.set(fma(k, (v.to(f32()) - reduce(decayed * k, "sum", key_axis)) * beta, decayed))
        return reduce(state * q, "sum", key_axis) * op.scale
