"""Decoding by workgroups that each own whole heads, so that the kernels before and after can run inside them.

Each token's vectors are loaded once, by any thread, and go through shared memory to the threads that need them.
"""

from collections.abc import Sequence
from functools import cache
from math import prod

from trilith.dialect import kda
from trilith.dialect.composite import Composite
from trilith.dialect.definition import Value
from trilith.dialect.layout import Shape, next_power_of_two
from trilith.dialect.plan import allocation_of
from trilith.dialect.scalars import f32
from trilith.dialect.structure import producer, users
from trilith.language.arithmetic import LOG2_E, Expr, Variable, exp2, fma, lift, loop, where
from trilith.language.tiles import Box, Shared, admit_next, concat, full, iota, rematerialize
from trilith.lowering.host import Host, KernelScope
from trilith.lowering.kda.chunks import Chunks
from trilith.lowering.kda.inputs import Gates, inverse_norm_in_steps, strength
from trilith.lowering.kda.schedules import for_whole_heads
from trilith.lowering.kda.slots import NO_SLOT, first_slot, last_slot, token_slot
from trilith.lowering.kda.staging import shared, transposed_in_rows
from trilith.lowering.kda.state_parts import StateOrder

_MOST_STATE = 128 * 128  # numbers in a head whose tokens each leave a whole row of output


def gains_from_whole_heads(op: kda.Recurrent) -> bool:
    """Whether another op makes its tokens or takes its output. Alone, more and smaller workgroups end sooner."""
    if not _has_one_token(op):
        return _is_taken(op.output) and prod(next_power_of_two(x.type.shape[3]) for x in (op.q, op.v)) <= _MOST_STATE
    return _is_taken(op.output) or any(producer(allocation_of(x)) is not None for x in (op.q, op.k, op.v))


def _is_taken(value: Value) -> bool:
    takers = (user for user in users(value) if isinstance(user, Composite))
    return any(not isinstance(each, kda.Reshape) or _is_taken(each.result) for each in takers)


def _has_one_token(op: kda.Recurrent) -> bool:
    return bool(op.cu_seqlens is None and op.v.type.shape[1] == 1)


def recur_by_heads(op: kda.Recurrent, host: Host, chunks: Chunks, output: Value, final_state: Value | None) -> None:
    """With one token, a workgroup takes all the value heads of a key head, so that no other reads its q and k."""
    (_, _, heads, width), schedule = op.v.type.shape, for_whole_heads(host.target)
    part = schedule.part(host.target, op.q.type.shape[3], width, op.state_v_first)
    group = heads // op.q.type.shape[2] if _has_one_token(op) else 1
    with host.kernel("kda_recurrent", schedule.workgroup, chunks.sequences * (heads // group)) as kernel:
        admit_next()
        sequence = _Sequence(op, kernel, part, chunks, kernel.item // (heads // group), output, final_state)
        number = kernel.item % (heads // group)
        keys = sequence.keys(lift(0), number) if _has_one_token(op) and (group > 1 or part[1] < width) else None
        with loop(0, group) as member:
            sequence.scan(number * group + member, keys)


class _Sequence:
    def __init__(
        self,
        op: kda.Recurrent,
        kernel: KernelScope,
        part: Shape,
        chunks: Chunks,
        number: Expr,
        output: Value,
        final_state: Value | None,
    ) -> None:
        self._op, self._kernel, self._chunks, (self._channels, self._values) = op, kernel, chunks, part
        self._buffer, self._out, self._final_state = cache(kernel.buffer), kernel.buffer(output, 2), final_state
        self._span = chunks.sequence(kernel, number)
        self._start = first_slot(op, self._buffer, number)
        self._order, self._key_width = StateOrder(op.state_v_first), next_power_of_two(op.q.type.shape[3])
        self._firsts = range(0, op.q.type.shape[3], self._channels)  # channel of each part

    def keys(self, token: Expr, key_head: Expr) -> list[Shared]:
        """q and k."""
        return [shared(self._load(x, token, key_head, 0, self._key_width)) for x in (self._op.q, self._op.k)]

    def scan(self, head: Expr, keys: Sequence[Shared] | None) -> None:
        """A state too large for the registers goes through them in slices. One token's output is still stored whole."""
        op, span, values, width = self._op, self._span, self._values, self._op.v.type.shape[3]
        is_single, output = _has_one_token(op), Variable(full((1, next_power_of_two(width)), 0.0))
        with loop(0, width, values, carry=[output]) as value:
            if keys is not None:
                rematerialize()
            state = [Variable(part) for part in self._initial_state(head, value)]
            with loop(0, 1 if is_single else span.stop - span.first, carry=[*state, output]) as token:
                q, k = keys or self.keys(token, head // (op.v.type.shape[2] // op.q.type.shape[2]))
                self._update(state, k, token, head, value)
                queries = self._unit_parts(q)  # After the stores, its loads would queue behind them.
                if op.has_drafts:
                    self._store(state, token_slot(op, self._buffer, span.sequence, self._start, token), head, value)
                elif is_single:
                    self._store(state, self._start, head, value)
                result = self._order.dot(state, queries) * op.scale
                result = transposed_in_rows(result) if op.state_v_first else result
                if is_single and width > values:
                    is_here = iota((1, output.shape[1]), 1) // values == value // values
                    output.set(where(is_here, concat([result] * (output.shape[1] // values)), output))
                else:
                    self._write(span.first + token, head, value, result)
            if not (op.has_drafts or is_single):
                self._store(state, last_slot(op, span, self._start), head, value)
        if is_single and width > values:
            self._write(span.first, head, lift(0), output)
        self._chunks.clear_outside(self._kernel, span, self._out, head, 0, output.shape[1])

    def _update(self, state: Sequence[Variable], k: Shared, token: Expr, head: Expr, value: Expr) -> None:
        op = self._op
        v = shared(self._load(op.v, token, head, value, self._values))
        beta = strength(self._buffer(op.beta).read(*self._place(token), head), op.beta_form)
        decayed = [part * decay for part, decay in zip(state, self._decays(token, head), strict=True)]
        units = self._unit_parts(k)
        update = ((v.T if op.state_v_first else v).load().to(f32()) - self._order.dot(decayed, units)) * beta
        for part, unit, old in zip(state, units, decayed, strict=True):
            part.set(fma(unit, update, old))

    def _decays(self, token: Expr, head: Expr) -> list[Expr]:
        op, gates = self._op, Gates(self._kernel, self._op, head)
        if op.has_head_gate:
            g = full((1, 1), self._buffer(op.g).read(*self._place(token), head))
            return [exp2(gates.log_decays(g, 0, LOG2_E))] * len(self._firsts)
        return self._parts(shared(exp2(gates.log_decays(self._load(op.g, token, head, 0, self._key_width), 0, LOG2_E))))

    def _unit_parts(self, row: Shared) -> list[Expr]:
        if not self._op.normalize:
            return self._parts(row)
        factor = inverse_norm_in_steps(1, self._key_width, self._key_width, lambda _: row.load())
        return [part * factor for part in self._parts(row)]

    def _parts(self, row: Shared) -> list[Expr]:
        """Each lies along the state's key axis."""
        tile = row if self._op.state_v_first else row.T
        shape = self._order.pair(self._channels, 1)
        return [tile.part(self._order.pair(at, 0), shape).to(f32()) for at in self._firsts]

    def _boxes(self, states: Value, slot: Expr, head: Expr, value: Expr) -> list[Box]:
        extents = [1, 1, *self._order.pair(self._channels, self._values)]
        return [self._buffer(states).box([slot, head, *self._order.pair(at, value)], extents) for at in self._firsts]

    def _initial_state(self, head: Expr, value: Expr) -> list[Expr]:
        if self._op.initial_state is None:
            return [full(self._order.pair(self._channels, self._values), 0.0)] * len(self._firsts)
        return [box.load().to(f32()) for box in self._boxes(self._op.initial_state, self._start, head, value)]

    def _store(self, state: Sequence[Expr], slot: Expr, head: Expr, value: Expr) -> None:
        if self._final_state is not None:
            for box, part in zip(self._boxes(self._final_state, slot, head, value), state, strict=True):
                box.store(part.to(self._final_state.type.element_type))

    def _place(self, token: Expr) -> tuple[Expr | int, Expr]:
        """In the batch and the length."""
        return (self._span.sequence, token) if self._op.cu_seqlens is None else (0, self._span.first + token)

    def _load(self, x: Value, token: Expr, head: Expr, first: Expr | int, width: int) -> Expr:
        return self._buffer(x).box([*self._place(token), head, first], [1, 1, 1, width]).load()

    def _write(self, row: Expr, head: Expr, value: Expr, result: Expr) -> None:
        rounded = where(self._start == NO_SLOT, 0.0, result).to(self._out.element)
        self._out.box([row, head, value], [1, 1, result.shape[1]]).store(rounded)
