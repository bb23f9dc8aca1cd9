"""The primitives of the draft loop, where no pass could fuse them. Their logits go through memory."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from trilith.dialect import dspark
from trilith.dialect.composite import Composite
from trilith.dialect.definition import Value
from trilith.dialect.dspark.constants import Stream
from trilith.dialect.layout import Shape, next_power_of_two
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import integer
from trilith.dialect.structure import users
from trilith.language.arithmetic import Operand, ceil_div, clamp, loop, where
from trilith.language.tiles import Box, convert, full, iota, reduce
from trilith.lowering.dspark.buffers import as_column, reshaped
from trilith.lowering.dspark.correction import Correction, Grid
from trilith.lowering.dspark.sampling import Best, Noise, column_of, temperature_of
from trilith.lowering.dspark.schedules import for_draft
from trilith.lowering.host import Host, KernelScope, Workgroup, allocate, size
from trilith.lowering.rules import lowers

_WORKGROUP, _TILE, _MOST_COLUMNS = Workgroup(4), 1024, 256


class _Tile:
    """A workgroup's part of one position: some requests, and some columns unless they are ids."""

    def __init__(self, kernel: KernelScope, shape: Shape, column_tiles: int, has_width: bool) -> None:
        self.kernel, self.shape, self._has_width = kernel, shape, has_width
        self.row, self.column = kernel.item // column_tiles * shape[0], kernel.item % column_tiles * shape[1]

    def of(self, buffer: Value, position: int | None = None) -> Box:
        """With `position`, the buffer is a whole block."""
        middle = [] if position is None else [position]
        origins: list[Operand] = [self.row, *middle, *[self.column] * self._has_width]
        extents = [self.shape[0], *[1] * len(middle), *[self.shape[1]] * self._has_width]
        return self.kernel.buffer(buffer).box(origins, extents)


@contextmanager
def _tiled(host: Host, name: str, like: Value) -> Iterator[_Tile]:
    width = max(math.prod(like.type.shape[1:]), 1)
    columns = min(next_power_of_two(width), _MOST_COLUMNS)
    rows, column_tiles = _TILE // columns, -(-width // columns)
    with host.kernel(name, _WORKGROUP, ceil_div(size(like, 0), rows) * column_tiles) as kernel:
        yield _Tile(kernel, (rows, columns), column_tiles, like.type.rank > 1)


def _may_be_a_view(op: dspark.Slice | dspark.Stack, length: int) -> bool:
    """What a function returns must have memory of its own."""
    return length == 1 and all(isinstance(user, Composite) for user in users(op.result))


@lowers(dspark.Slice)
def slice_block(op: dspark.Slice, host: Host) -> list[Value]:
    if _may_be_a_view(op, op.block.type.shape[1]):
        return [reshaped(op.block, op.result.type)]
    result = allocate(op.result.type, [size(op.block, 0)])
    with _tiled(host, "dspark_slice", result) as tile:
        tile.of(result).store(tile.of(op.block, op.position).load(tile.shape))
    return [result]


@lowers(dspark.Stack)
def stack(op: dspark.Stack, host: Host) -> list[Value]:
    if _may_be_a_view(op, len(op.parts)):
        return [reshaped(op.parts[0], op.result.type)]
    result = allocate(op.result.type, [size(op.parts[0], 0)])
    with _tiled(host, "dspark_stack", op.parts[0]) as tile:
        for position, part in enumerate(op.parts):
            tile.of(result, position).store(tile.of(part).load(tile.shape))
    return [result]


@lowers(dspark.Gather)
def gather(op: dspark.Gather, host: Host) -> list[Value]:
    result = allocate(op.result.type, [size(op.token_ids, 0)])
    with _tiled(host, "dspark_gather", result) as tile:
        rows, columns = tile.shape
        ids = tile.kernel.buffer(op.token_ids).box([tile.row], [rows]).load((rows, 1))
        tile.of(result).store(tile.kernel.buffer(op.token_embedding).gather(ids, tile.column, columns))
    return [result]


@lowers(dspark.Project)
def project(op: dspark.Project, host: Host) -> list[Value]:
    requests, vocabulary = size(op.latent, 0), op.result.type.shape[1]
    schedule = for_draft(host.target, op.latent.type.element_type, op.latent.type.shape[1], vocabulary)[-1]
    result, grid = allocate(op.result.type, [requests]), Grid([schedule], requests, vocabulary)
    ((_, items),), shape = grid.launches(), (schedule.rows, schedule.columns)
    with host.kernel("dspark_project", schedule.workgroup, items) as kernel:
        share, (latent, projection, out) = grid.share(kernel, schedule), map(kernel.buffer, (*op.operands, result))
        rows = iota((schedule.rows, 1), 0) + share.row
        correction = Correction(
            schedule, projection, op.vocabulary_major, lambda start: latent.gather(rows, start, schedule.chunk)
        )
        with loop(share.first_column, vocabulary, share.column_step) as column:
            out.box([share.row, column], shape).store(convert(correction.add_to(full(shape, 0.0), column)))
    return [result]


@lowers(dspark.Add)
def add(op: dspark.Add, host: Host) -> list[Value]:
    result = allocate(op.result.type, [size(op.correction, 0)])
    with _tiled(host, "dspark_add", result) as tile:
        logits = tile.of(op.base_logits).load().to(ir.F32Type.get()) + tile.of(op.correction).load()
        tile.of(result).store(where(iota(tile.shape, 1) < op.valid_columns - tile.column, logits, -math.inf))
    return [result]


@lowers(dspark.Pick)
def pick(op: dspark.Pick, host: Host) -> list[Value]:
    """A workgroup takes one request, and each of its warps a range of every tile."""
    requests, vocabulary = size(op.logits, 0), op.logits.type.shape[1]
    result, d2t = allocate(op.result.type, [requests]), None if op.d2t is None else as_column(op.d2t)
    shape = warps, columns = 8, _MOST_COLUMNS
    with host.kernel("dspark_pick", Workgroup(warps), requests) as kernel:
        request, best, out = kernel.item, Best(shape), kernel.buffer(result)
        if op.temperature is not None:
            temperature = temperature_of(kernel, op.temperature, request)
            noise = Noise(kernel, op, request, op.position, Stream.DRAFT)
        with loop(0, vocabulary, warps * columns, carry=best.carried) as start:
            first = iota(shape, 0) * columns + start
            column = first + iota(shape, 1)
            loaded = kernel.buffer(op.logits).box([request, start], [1, warps * columns]).load(shape)
            logits = where(column < vocabulary, loaded.to(ir.F32Type.get()), -math.inf)
            best.offer(logits if op.temperature is None else noise.perturb(logits, column, temperature), first)
        token = column_of(reduce(best.key(), "max", axis=0))
        if d2t is not None:
            shifted = token.to(integer(64)) + kernel.buffer(d2t).gather(token, 0, 1).to(integer(64))
            token = clamp(shifted, 0, op.input_vocabulary - 1)
        out.box([request], [1]).store(token.to(out.element))
    return [result]
