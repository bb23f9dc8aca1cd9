"""The gradients of tokens that lie outside every packed sequence."""

from collections.abc import Sequence

from trilith.dialect.definition import Value
from trilith.language.arithmetic import ceil_div, lift, loop, maximum, minimum, when
from trilith.language.tiles import full
from trilith.lowering.cuts import boundary
from trilith.lowering.host import Host, Workgroup, size

_ROWS, _COLUMNS = 16, 256


def clear_padding(host: Host, cu_seqlens: Value | None, gradients: Sequence[Value]) -> None:
    if cu_seqlens is None:
        return
    length = size(gradients[0], 1)
    with host.kernel("kda_clear_padding", Workgroup(4, resident=2, persistent=True), ceil_div(length, _ROWS)) as kernel:
        edges, rows, first = kernel.buffer(cu_seqlens), kernel.number(length), kernel.item * _ROWS
        start, end = boundary(edges, lift(0), rows), boundary(edges, edges.size(0) - 1, rows)
        for row, stop in ((first, minimum(first + _ROWS, start)), (maximum(first, end), first + _ROWS)):
            with when(row < stop):
                for gradient in gradients:
                    flat = kernel.buffer(gradient, 2, gradient.type.rank - 2)
                    with loop(0, flat.size(1), _COLUMNS) as column:
                        zeros = full((_ROWS, _COLUMNS), 0.0).to(flat.element)
                        flat.box([row, column], [_ROWS, _COLUMNS], {0: stop}).store(zeros)
