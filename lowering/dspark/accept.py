"""Accepting the drafts that equal the target's tokens."""

from trilith.dialect import dspark
from trilith.dialect.definition import Value
from trilith.dialect.layout import next_power_of_two
from trilith.dialect.scalars import integer
from trilith.language.arithmetic import Expr, Variable, ceil_div, clamp, loop, minimum, where
from trilith.language.tiles import as_index, full, iota, reduce
from trilith.lowering.dspark.packing import check_offsets, row_range
from trilith.lowering.host import Host, Workgroup, allocate, size
from trilith.lowering.rules import lowers

_TILE = 128


@lowers(dspark.Accept)
def accept(op: dspark.Accept, host: Host) -> list[Value]:
    requests, length = size(op.draft_tokens, 0), op.draft_tokens.type.shape[1]
    columns = next_power_of_two(length + 1)
    shape = rows, _ = _TILE // columns, columns
    results = [allocate(result.type, [requests]) for result in op.results]
    check_offsets(op)

    with host.kernel("accept", Workgroup(1), ceil_div(requests, rows)) as kernel:
        row, position = kernel.item * rows, iota(shape, 1)
        drafts, targets = (
            kernel.buffer(each).box([row, 0], shape).load().to(integer(64))
            for each in (op.draft_tokens, op.target_tokens)
        )
        verified = full((rows, 1), length)
        if op.lengths is not None:
            verified = clamp(as_index(kernel.buffer(op.lengths).box([row], [rows]).load((rows, 1))), 0, length)
        if op.cu_seqlens is not None:
            offsets = kernel.buffer(op.cu_seqlens)
            _, count = row_range(*(offsets.box([row + after], [rows]).load((rows, 1)) for after in (0, 1)))
            verified = clamp(count - 1, 0, verified)

        def first(condition: Expr) -> Expr:
            return reduce(where(condition, position, length), "min")

        matched = minimum(first((drafts != targets) | (drafts < 0)), verified)
        last = Variable(matched)
        if op.stop_token_ids is not None:
            stops = kernel.buffer(op.stop_token_ids)
            with loop(0, stops.size(0), carry=[last]) as number:
                last.set(minimum(last, first(targets == stops.read(number).to(integer(64)))))
        if op.cu_seqlens is not None:
            last.set(where(count > 0, last, -1))
        accepted = minimum(matched, last + 1)

        accepted_lengths, emitted_tokens, emitted_lengths, waste = map(kernel.buffer, results)
        emitted_tokens.box([row, 0], shape).store(where(position <= last, targets, -1).to(emitted_tokens.element))
        for counts, value in ((accepted_lengths, accepted), (emitted_lengths, last + 1), (waste, verified - accepted)):
            counts.box([row], [rows]).store(value)
    return results
