"""Writes a row-wise kernel's body into its neighbour, for the box of one site."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import reduce
from math import prod
from operator import and_
from typing import NamedTuple

from trilith.dialect import tile
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.structure import emit, name_of, walk
from trilith.dialect.tile.types import SharedType, contents, element_type, is_tile, shape_of
from trilith.language.arithmetic import Expr, Variable, compare, constant, lift, minimum, when, where
from trilith.language.tiles import Buffer, iota, reshape, unsigned
from trilith.passes.rewriting import blocks_of, clone, ops_before, terminator
from trilith.passes.tile.fuse.launches import box_of
from trilith.passes.tile.fuse.polynomials import Polynomial
from trilith.passes.tile.fuse.rowwise import Rowwise
from trilith.passes.tile.fuse.sites import Site, Span


def retiled(value: Value, guest: Rowwise, site: Site) -> list[int]:
    """The extents that one of the guest's tiles or boxes has at a site."""
    extents, pairs = list(contents(value.type).shape), list(zip(guest.axes, site.spans, strict=True))
    for number in range(len(extents)):
        if along := [span.extent for axis, span in pairs if (value, number) in axis.elastic]:
            extents[number] = prod(along)
    return extents


class _Range(NamedTuple):
    """Of the site's box, along one axis of the pivot."""

    origin: Expr
    stop: Expr | None  # of its valid elements, unless all are


@dataclass(frozen=True)
class Instance:
    guest: Rowwise
    site: Site
    arguments: Sequence[Value]  # the neighbour's, which stand for the guest's
    number: Callable[[Polynomial], Expr]  # brings a size into the neighbour

    def replace_load(self, keeps_buffer: bool) -> None:
        """The guest computes what the neighbour loaded."""
        load = self.site.access
        with ir.InsertionPoint(load), load.location:
            result = Variable(constant(0, element_type(load.result)).broadcast(shape_of(load.result)))
            with when(self._is_valid(), carry=[result]) if self.site.doubtful else nullcontext():
                copies = self._write()
                store = copies[self.guest.pivot.operation]
                result.set(_shaped(self._masked(Expr(store.value), self.site.spans), result.shape))
                if not keeps_buffer:
                    store.operation.erase()
        load.result.replace_all_uses_with(result.value)
        load.operation.erase()

    def follow_store(self, keeps_buffer: bool) -> None:
        """The guest takes what the neighbour stores, which is rounded already."""
        store, pivot = self.site.access, box_of(self.guest.pivot)
        rigid = [span for span, axis in zip(self.site.spans, self.guest.axes, strict=True) if not axis.elastic]
        with ir.InsertionPoint(store), store.location, when(self._is_valid()) if self.site.doubtful else nullcontext():
            stored, copies = self._masked(Expr(store.value), rigid), self._write()
            for load in [copies[use.owner.operation] for use in pivot.uses]:
                with ir.InsertionPoint(load):
                    load.result.replace_all_uses_with(_shaped(stored, shape_of(load.result)).value)
                load.operation.erase()
        if not keeps_buffer:
            store.operation.erase()

    def _end(self, axis: int, size: Polynomial) -> Expr:
        """Of the valid places along an axis of the site's box."""
        view, end = self.site.view, self.number(size)
        return minimum(Expr(view.limits[view.limited.index(axis)]), end) if axis in view.limited else end

    def _origin(self, axis: int) -> Expr:
        return Expr(self.site.view.origins[axis])

    def _is_valid(self) -> Expr:
        origins = ((self._origin(axis), self._end(axis, size)) for axis, size in self.site.doubtful.items())
        return reduce(and_, ((origin >= 0) & compare("lt", origin, end) for origin, end in origins))

    def _masked(self, value: Expr, spans: Sequence[Span]) -> Expr:
        """With zeros for the elements that are not valid along these spans, as a load would give."""
        wide = [(span, span.wide) for span in self.site.spans if span.wide]
        *outer, columns = [span.extent for span, _ in wide] or [1]
        shape = prod(outer), columns
        for number, (span, part) in enumerate(wide):
            if span.is_ragged and any(span is each for each in spans):
                room = self._end(part.axis, part.size) - self._origin(part.axis)
                place = iota(shape, 1) if number == len(outer) else iota(shape, 0) // prod(outer[number + 1 :])
                place = place % span.extent if 0 < number < len(outer) else place
                value = where(place < room, _shaped(value, shape), 0)
        return value

    def _range(self, span: Span) -> _Range:
        outer = (self._origin(part.axis) * self.number(part.stride) for part in span.parts if part is not span.wide)
        base = sum(outer, lift(0))
        if (wide := span.wide) is None:
            return _Range(base, None)
        return _Range(
            base + self._origin(wide.axis), base + self._end(wide.axis, wide.size) if span.is_ragged else None
        )

    def _write(self) -> dict[ir.Operation, ir.OpView]:
        """Gives the copy of each of the guest's ops."""
        guest, kernel = self.guest, self.guest.launched.kernel
        ranges = [self._range(span) for span in self.site.spans]
        ranges = [each._replace(origin=unsigned(each.origin)) for each in ranges] if self.site.doubtful else ranges
        given = {number: lift(value) for number, value in guest.constants.items()}
        for axis, each in zip(guest.axes, ranges, strict=True):
            given |= dict.fromkeys(axis.numbers, lift(0) if axis.elastic else each.origin // axis.extent)
        mapping = dict(zip(kernel.block.arguments, self.arguments, strict=True))
        tops = [clone(op, mapping) for op in list(kernel.block.operations)]
        pairs = list(zip(walk(kernel), [each for op in tops for each in (op, *walk(op))], strict=True))
        copies = {op.operation: copy for op, copy in pairs}
        for op, copy in pairs:
            with ir.InsertionPoint(copy), copy.location:
                if len(op.results) == 1 and op.results[0] in given:
                    copy.results[0].replace_all_uses_with(given[op.results[0]].value)
                elif isinstance(op, tile.View):
                    copy.result.replace_all_uses_with(self._moved(op, copy, ranges))
                elif isinstance(op, tile.Barrier):
                    copy.within_warp = tile.kernel_of(copy).warps == 1
                else:
                    self._retype(op, copy)
        for memory in guest.launched.updates:
            _order_update([copies[op.operation] for op in guest.launched.accesses(memory)], tops[0].operation.block)
        return copies

    def _moved(self, view: tile.View, copy: tile.View, ranges: Sequence[_Range]) -> Value:
        """Along an elastic axis, the copy's origin is so far only what the guest adds to that of the pivot."""
        origins, limits = list(map(Expr, copy.origins)), dict(zip(copy.limited, map(Expr, copy.limits), strict=True))
        for axis, (origin, stop) in zip(self.guest.axes, ranges, strict=True):
            for number in (number for number in range(len(origins)) if (view.result, number) in axis.elastic):
                if stop is not None:
                    end = origins[number] + stop
                    limits[number] = minimum(limits[number], end) if number in limits else end
                origins[number] += origin
        return Buffer(copy.buffer).box(origins, retiled(view.result, self.guest, self.site), limits).value

    def _retype(self, op: ir.OpView, copy: ir.OpView) -> None:
        for old, new in zip(_defined_by(op), _defined_by(copy), strict=True):
            if is_tile(old) and (shape := retiled(old, self.guest, self.site)) != list(shape_of(old)):
                if name_of(op) == "arith.constant":
                    splat = op.attributes["value"].get_splat_value()
                    scalar = Expr(emit("arith.constant", [], [element_type(old)], value=splat).result)
                    new.replace_all_uses_with(scalar.broadcast(shape).value)
                else:
                    new.set_type(ir.RankedTensorType.get(shape, element_type(old)))


def _shaped(value: Expr, shape: Sequence[int]) -> Expr:
    return value if value.shape == tuple(shape) else reshape(value, (shape[0], shape[1]))


def _defined_by(op: ir.OpView) -> list[Value]:
    return [*op.results, *(argument for block in blocks_of(op) for argument in block.arguments)]


def _order_update(accesses: Sequence[ir.OpView], block: ir.Block) -> None:
    """A store in place waits at a barrier, since in the neighbour's layouts other threads may read the old values.

    If it is a buffer's last access and only store, it moves on to the next load from shared memory, which needs a
    barrier anyway, or to the end of the block. There the updates share a barrier, and hold up no load.
    """
    stores, last = [op for op in accesses if isinstance(op, tile.Store)], terminator(block)
    if stores == accesses[-1:] and (store := stores[0]).operation.block == block and store != last:
        later = (op for op in block.operations if store.operation.is_before_in_block(op.operation))
        place = next((op for op in later if _reads_shared(op) or name_of(op) == "scf.yield"), None)
        if place is None:
            store.operation.move_after(last)
        else:
            store.operation.move_before(place)
    for store in stores:
        if not isinstance(next((op for op in ops_before(store) if not isinstance(op, tile.Store)), None), tile.Barrier):
            with ir.InsertionPoint(store), store.location:
                tile.Barrier(within_warp=tile.kernel_of(store).warps == 1)


def _reads_shared(op: ir.OpView) -> bool:
    return isinstance(op, tile.Load | tile.LoadPart) and isinstance(op.source.type, SharedType)
