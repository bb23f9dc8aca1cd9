"""Where a row-wise kernel would run inside its neighbour: at each load or store of the buffer between the two.

The two may see that buffer in different shapes. Each axis of the neighbour's must lie within one of the pivot's, as
heads and their width lie within the channels.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from trilith.dialect import tile
from trilith.dialect.tile.signs import is_unsigned
from trilith.passes.tile.fuse.indices import Coverage, Indices, Interval, in_radix, lies_below
from trilith.passes.tile.fuse.launches import box_of
from trilith.passes.tile.fuse.polynomials import ONE, ZERO, Polynomial
from trilith.passes.tile.fuse.rowwise import Axis, Rowwise
from trilith.passes.tile.fuse.sizes import is_size


class Part(NamedTuple):
    """An axis of the neighbour's box."""

    axis: int
    size: Polynomial  # of its buffer
    stride: Polynomial  # in places along the pivot's axis


@dataclass(frozen=True)
class Span:
    """The neighbour's box along one axis of the pivot."""

    parts: list[Part]
    wide: Part | None = None  # the one whose extent is more than 1
    extent: int = 1
    is_ragged: bool = False  # whether some of its elements may not be valid


@dataclass(frozen=True)
class Site:
    access: tile.Load | tile.Store
    view: tile.View
    spans: list[Span]
    doubtful: dict[int, Polynomial]  # axes of the box whose origin may not be valid, with their sizes
    coverage: Coverage | None  # of the pivot's buffer


def find_site(access: tile.Load | tile.Store, indices: Indices, guest: Rowwise) -> Site | None:
    view = tile.view_of(box_of(access))
    sizes, units = indices.shape(view.buffer), _strides([axis.size for axis in guest.axes])
    parts: list[list[Part]] = [[] for _ in guest.axes]
    for axis, (size, stride) in enumerate(zip(sizes, _strides(sizes), strict=True)):
        if size != 1 or view.extents[axis] > 1:
            number, steps = next((n, each) for n, unit in enumerate(units) if (each := stride.over(unit)))
            parts[number].append(Part(axis, size, steps))
    found = [_span(view, indices, axis, own_parts) for axis, own_parts in zip(guest.axes, parts, strict=True)]
    spans = [each for each in found if each is not None]
    if len(spans) < len(found):
        return None
    clipped = {span.wide.axis for span, axis in zip(spans, guest.axes, strict=True) if span.wide and axis.elastic}
    doubtful = {}
    for axis, size in enumerate(sizes):
        origin = indices.of(view.origins[axis])
        if not (origin.is_natural if axis in clipped else lies_below(origin, size) and axis not in view.limited):
            doubtful[axis] = size
    return Site(access, view, spans, doubtful, _mapped(indices.coverage(access, view), spans))


def _strides(sizes: Sequence[Polynomial]) -> list[Polynomial]:
    """In row-major order, which every view of an allocation keeps."""
    return [prod(sizes[axis + 1 :], start=ONE) for axis in range(len(sizes))]


def _span(view: tile.View, indices: Indices, axis: Axis, parts: list[Part]) -> Span | None:
    last = sum((part.stride * (part.size - 1) for part in parts), ZERO)
    if not ((axis.size - last - 1).is_natural and all(is_size(part.size * part.stride) for part in parts)):
        return None
    wide = [part for part in parts if view.extents[part.axis] > 1]
    if not wide:
        return Span(parts) if axis.elastic or axis.extent == 1 else None
    part, origin, extent = wide[0], indices.of(view.origins[wide[0].axis]), view.extents[wide[0].axis]
    if len(wide) > 1 or part.stride != 1 or not (origin.is_natural or is_unsigned(view.origins[part.axis])):
        return None
    is_limited, overhangs = part.axis in view.limited, not lies_below(origin + (extent - 1), part.size)
    ends_early = is_limited or (overhangs and part.size != axis.size)
    is_aligned = all(each.over(extent) is not None for each in (origin, *(p.stride for p in parts if p is not part)))
    is_own = extent == axis.extent and is_aligned and not ends_early
    return Span(parts, part, extent, is_limited or overhangs) if axis.elastic or is_own else None


def _mapped(coverage: Coverage | None, spans: Sequence[Span]) -> Coverage | None:
    if coverage is None:
        return None
    intervals = []
    for span in spans:
        pieces = [(part.stride, coverage.intervals[part.axis]) for part in span.parts]
        if (lengths := in_radix(ONE, [(stride, each.stop - each.start) for stride, each in pieces])) is None:
            return None
        start = sum((stride * each.start for stride, each in pieces), ZERO)
        intervals.append(Interval(start, start + lengths[-1]))
    named = {part.axis for span in spans for part in span.parts}
    is_whole = all(each == (ZERO, ONE) for axis, each in enumerate(coverage.intervals) if axis not in named)
    return Coverage(intervals, coverage.repeats) if is_whole else None


def cover_once(sites: Sequence[Site], guest: Rowwise) -> bool:
    """Whether the sites reach each element of the pivot's buffer exactly once. They may share out one of its axes."""
    boxes = [site.coverage.intervals for site in sites if site.coverage and site.coverage.repeats == 1]
    cut = {n for box in boxes for n, axis in enumerate(guest.axes) if box[n] != (ZERO, axis.size)} or {0}
    number = cut.pop()
    stops, reached = {box[number].start: box[number].stop for box in boxes}, ZERO
    if cut or len(stops) < len(sites):
        return False
    while reached in stops:
        reached = stops.pop(reached)
    return not stops and reached == guest.axes[number].size
