"""The confidence head. A workgroup takes one request, and each of its warps some of the positions."""

from collections.abc import Callable

from trilith.dialect import dspark
from trilith.dialect.definition import Value
from trilith.dialect.layout import next_power_of_two
from trilith.dialect.mlir import ir
from trilith.dialect.structure import users
from trilith.language.arithmetic import Expr, Variable, fma, loop, where
from trilith.language.tiles import Shared, as_index, full, iota, pick, reduce
from trilith.lowering.dspark.buffers import as_column
from trilith.lowering.dspark.survival import survivals
from trilith.lowering.host import Host, Workgroup, allocate, size
from trilith.lowering.rules import lowers

_WARPS, _RUN = 8, 4
_ROWS_IN_FLIGHT = 128  # Loads wait for memory together only within one turn of the loop.


@lowers(dspark.Confidence, dspark.ConfidenceSurvival)
def confidence(op: dspark.Confidence | dspark.ConfidenceSurvival, host: Host) -> list[Value]:
    requests, (_, length, hidden), f32 = size(op.hidden_states, 0), op.hidden_states.type.shape, ir.F32Type.get()
    rows, columns = max(next_power_of_two(length), _WARPS), host.target.lanes * _RUN
    results = [allocate(result.type, [requests]) for result in op.results]
    tokens = None if op.tokens is None else as_column(op.tokens)

    with host.kernel("confidence", Workgroup(_WARPS), requests) as kernel:
        request, states, weight = kernel.item, kernel.buffer(op.hidden_states), kernel.buffer(op.weight)
        total = Variable(full((rows, columns), 0.0))

        def add(features: Callable[[Expr], Expr], first: int, width: int) -> None:
            step = min(_ROWS_IN_FLIGHT // rows, max(-(-width // columns), 1)) * columns
            with loop(0, width, step, carry=[total]) as start:
                for offset in range(0, step, columns):
                    weights = weight.box([0, start + (first + offset)], [1, columns], {1: first + width}).load()
                    total.set(fma(features(start + offset).to(f32), weights.to(f32), total))

        if tokens is not None:
            position = iota((rows, 1), 0)
            drafted = as_index(kernel.buffer(tokens).gather(position + (request * length - 1), 0, 1))
            previous = where(position == 0, as_index(kernel.buffer(op.anchor_ids).read(request)), drafted)
        add(lambda start: states.box([request, 0, start], [1, rows, columns]).load(), 0, hidden)
        if op.token_embedding is not None:
            table = kernel.buffer(op.token_embedding)
            add(lambda start: table.gather(previous, start, columns), hidden, op.token_embedding.type.shape[1])

        across_warps = Shared.allocate((rows, 1), f32)
        across_warps.store(reduce(total, "sum"))
        logits = across_warps.T.load()
        if op.bias is not None:
            logits = logits + kernel.buffer(op.bias).read(0).to(f32)
        if users(op.logits):
            kernel.buffer(results[0]).box([request, 0], [1, rows]).store(logits)
        if isinstance(op, dspark.ConfidenceSurvival):
            survival, _ = survivals(op, kernel, iota((1, rows), 1), lambda position: pick(logits, rows, position))
            kernel.buffer(results[1]).box([request, 0], [1, rows]).store(survival)
    return results
