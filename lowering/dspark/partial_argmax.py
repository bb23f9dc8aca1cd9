"""Each workgroup's best token, left in memory for the next launch to compare. That spares a barrier across the grid."""

from trilith.dialect import dspark
from trilith.dialect.composite import tensor_type
from trilith.dialect.definition import Value
from trilith.dialect.scalars import integer
from trilith.language.arithmetic import Expr, Variable, ceil_div, clamp, constant, loop, maximum, when
from trilith.language.tiles import Box, Buffer, Shared, as_index, full, reduce, transpose
from trilith.lowering.dspark.buffers import as_column
from trilith.lowering.dspark.sampling import column_of
from trilith.lowering.host import KernelScope, allocate, index, size
from trilith.lowering.products import WARP_ROWS

_STREAMS_IN_TILE = 4


class Drafted:
    """The tokens so far, from a key for each request and position."""

    def __init__(self, op: dspark.FusedSteps, keys: Value) -> None:
        self._op, self._keys = op, keys
        self._d2t: Value | None = None if op.d2t is None else as_column(op.d2t)

    def tokens(self, kernel: KernelScope, position: Expr, row: Expr, rows: int) -> Expr:
        """What these requests drafted at `position`, as a column."""
        columns = column_of(self._best(kernel.buffer(self._keys), position, row, rows))
        if self._d2t is None:
            return columns
        shifted = columns.to(integer(64)) + kernel.buffer(self._d2t).gather(columns, 0, 1).to(integer(64))
        return clamp(shifted, 0, self._op.token_embedding.type.shape[0] - 1).to(integer(32))

    def previous(self, kernel: KernelScope, position: Expr, row: Expr, rows: int) -> Expr:
        ids = Variable(as_index(kernel.buffer(self._op.anchor_ids).box([row], [rows]).load((rows, 1))))
        with when(position > 0, carry=[ids]):
            ids.set(self.tokens(kernel, position - 1, row, rows))
        return ids.snapshot()

    def _best(self, keys: Buffer, position: Expr, row: Expr, rows: int) -> Expr:
        return keys.box([row, position], [rows, 1]).load()


class PartialArgmax(Drafted):
    """The same from a key for each position, stream and request."""

    def __init__(self, op: dspark.FusedSteps, streams: Expr, at_once: int) -> None:
        length, self._at_once = op.tokens.type.shape[1], at_once
        # A static last axis lets the loads be wide.
        sizes = [index(length), streams, ceil_div(size(op.base_logits, 0), WARP_ROWS)]
        super().__init__(op, allocate(tensor_type([length, None, None, WARP_ROWS], integer(64)), sizes))

    def store(self, kernel: KernelScope, position: Expr, stream: Expr, row: Expr, keys: Expr) -> None:
        box = kernel.buffer(self._keys).box([position, stream, row // WARP_ROWS, 0], _extents(1, keys.shape[0]))
        box.store(transpose(keys))

    def _best(self, keys: Buffer, position: Expr, row: Expr, rows: int) -> Expr:
        shape = _STREAMS_IN_TILE, rows

        def box(stream: Expr) -> Box:
            return keys.box([position, stream, row // WARP_ROWS, 0], _extents(*shape))

        best, step = Variable(full(shape, constant(0, integer(64)))), self._at_once
        with loop(0, keys.size(1), step, carry=[best]) as first:
            for loaded in [box(first + offset).load(shape) for offset in range(0, step, _STREAMS_IN_TILE)]:
                best.set(maximum(best, loaded))
        across_warps = Shared.allocate(shape, integer(64))
        across_warps.store(best)
        return reduce(across_warps.T.load(), "max")


def _extents(streams: int, rows: int) -> list[int]:
    return [1, streams, rows // WARP_ROWS, WARP_ROWS]
