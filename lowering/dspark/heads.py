"""The gated and rnn heads, which put another vector, the latent, in the place of the previous token's embedding."""

from collections.abc import Callable

from trilith.dialect import dspark
from trilith.dialect.composite import tensor_type
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.language.arithmetic import Expr, Variable, ceil_div, loop, sigmoid, tanh
from trilith.language.tiles import Buffer, Ring, convert, iota
from trilith.lowering.dspark.buffers import reshaped, workspace
from trilith.lowering.host import Host, KernelScope, Workgroup, allocate, index, size
from trilith.lowering.products import WARP_ROWS, warp_multiplier
from trilith.lowering.rules import lowers

_WORKGROUP = Workgroup(4)
_ROWS, _COLUMNS, _CHUNK = _WORKGROUP.warps * WARP_ROWS, 16, 64


def own_rows(kernel: KernelScope, position: Expr, row: Expr, rows: int) -> Expr:
    """For a table that has a row for each request."""
    return iota((rows, 1), 0) + row


@lowers(dspark.Head)
def head(op: dspark.Head, host: Host) -> list[Value]:
    """A head that stayed outside the loop, as a block of one position."""

    def as_block(rows: Value) -> Value:
        return reshaped(rows, tensor_type([None, 1, rows.type.shape[1]], rows.type.element_type))

    requests = size(op.embedding, 0)
    alone = Head(op, as_block(op.hidden_states), op.embedding, host)
    alone.launch(own_rows, index(0), None if op.state is None else as_block(op.state))
    if op.head == "gated":
        return [reshaped(alone.latents, op.latent.type), allocate(op.next_state.type, [requests])]
    return [reshaped(alone.latents, op.latent.type), reshaped(alone.states, op.next_state.type)]


class Head:
    """The hidden states' part of the linear layer waits for no token, so one launch computes it for all positions."""

    def __init__(self, op: dspark.FusedSteps | dspark.Head, hidden_states: Value, table: Value, host: Host) -> None:
        assert op.head_weight is not None
        self._op, self._host, self._table, self._requests = op, host, table, size(hidden_states, 0)
        (_, length, self._hidden), self._rank = hidden_states.type.shape, table.type.shape[1]
        element, outputs = table.type.element_type, op.head_weight.type.shape[0]
        self._multiply = warp_multiplier(host.target, element)
        self.latents = workspace(element, self._requests, self._rank)
        self._terms = workspace(ir.F32Type.get(), self._requests, length, outputs)
        if op.head == "rnn":
            self.states = workspace(ir.F32Type.get(), self._requests, length, self._rank)

        parts = -(-outputs // _COLUMNS)
        with host.kernel("draft_hidden_terms", _WORKGROUP, ceil_div(self._requests * length, _ROWS) * parts) as kernel:
            row, column = kernel.item // parts * _ROWS, kernel.item % parts * _COLUMNS
            hidden, weight = kernel.buffer(hidden_states, 2), kernel.buffer(op.head_weight)
            bias = kernel.buffer(op.head_bias).box([column], [_COLUMNS]).load().to(ir.F32Type.get())
            total = Variable(bias.broadcast((_ROWS, _COLUMNS)))
            first = 0 if op.head == "gated" else 2 * self._rank
            self._add(
                [total], weight, column, first, self._hidden, lambda at: hidden.box([row, at], [_ROWS, _CHUNK]).load()
            )
            kernel.buffer(self._terms, 2).box([row, column], [_ROWS, _COLUMNS]).store(total)

    def launch(
        self, rows_of: Callable[[KernelScope, Expr, Expr, int], Expr], step: Expr, given: Value | None = None
    ) -> None:
        """Leaves the latents of position `step`, from the table's `rows_of`. A `given` state replaces the last one."""
        op, rank, parts = self._op, self._rank, -(-self._rank // _COLUMNS)
        with self._host.kernel("draft_head", _WORKGROUP, ceil_div(self._requests, _ROWS) * parts) as kernel:
            row, column, position = kernel.item // parts * _ROWS, kernel.item % parts * _COLUMNS, kernel.number(step)
            table, weight, terms = map(kernel.buffer, (self._table, op.head_weight, self._terms))
            previous, extents = rows_of(kernel, position, row, _ROWS), [_ROWS, 1, _COLUMNS]
            thirds = range(0, self._terms.type.shape[2], rank)
            totals = [Variable(terms.box([row, position, column + third], extents).load()) for third in thirds]
            first = self._hidden if op.head == "gated" else rank
            self._add(totals, weight, column, first, rank, lambda at: table.gather(previous, at, _CHUNK))
            if op.head == "gated":
                latent = table.gather(previous, column, _COLUMNS).to(ir.F32Type.get()) * sigmoid(totals[0])
            else:
                states = kernel.buffer(self.states)
                earlier, back = (states, 1) if given is None else (kernel.buffer(given), 0)

                def state(start: Expr, width: int) -> Expr:
                    """At the first position the box lies outside the buffer, and so reads as zero."""
                    return earlier.box([row, position - back, start], [_ROWS, 1, width]).load()

                self._add(totals, weight, column, 0, rank, lambda at: state(at, _CHUNK).to(table.element))
                keep, fresh, latent = sigmoid(totals[0]), tanh(totals[1]), tanh(totals[2])
                states.box([row, position, column], extents).store(keep * (state(column, _COLUMNS) - fresh) + fresh)
            kernel.buffer(self.latents).box([row, column], [_ROWS, _COLUMNS]).store(latent.to(table.element))

    def _add(
        self,
        totals: list[Variable],
        weight: Buffer,
        output: Expr,
        first: int,
        width: int,
        inputs: Callable[[Expr], Expr],
    ) -> None:
        """Adds the product with `width` of the weight's columns. The totals' rows of the weight lie a rank apart."""
        rings = [Ring(2, (_COLUMNS, _CHUNK), weight.element) for _ in totals]
        with loop(0, width, _CHUNK, carry=totals) as start:
            left = convert(inputs(start))
            for third, (total, ring) in enumerate(zip(totals, rings, strict=True)):
                ring.fill(
                    weight.box([output + third * self._rank, start + first], [_COLUMNS, _CHUNK], {1: first + width})
                )
                total.set(self._multiply(left, ring.consume().T, total).wait())
                ring.release()
