"""The units of the f16 tiles that one kernel leaves for another: one number for each chunk and head.

States and their gradients are f32 and may lie far outside f16's range, and the scale or beta may take a tile out of it.
The composite ops speak of true values. Their kernels pass these numbers beside the tiles, in buffers of their own.
"""

from trilith.dialect import kda
from trilith.dialect.composite import tensor_type
from trilith.dialect.definition import Value
from trilith.dialect.scalars import f32
from trilith.dialect.structure import users
from trilith.language.arithmetic import Expr, Variable, lift, loop, maximum, minimum, when, where
from trilith.language.tiles import Box, Buffer, full, reduce, transpose
from trilith.lowering.host import Host, KernelScope, Workgroup, allocate
from trilith.lowering.kda.chunks import Chunks
from trilith.lowering.kda.staging import shared
from trilith.lowering.kda.units import Unit, unit_outside

_VALUES, _CHANNELS = 32, 64  # at a time
_ORDINARY_QUERIES = 2.0**-10, 2.0**10  # norms, with the scale
_ORDINARY_STRENGTHS = 2.0**-14, 2.0**10
_LEAST_SOLVER_UNIT = 2.0**-60  # in which the state that the updates are added to stays finite


def stay_between_kernels(*results: Value) -> bool:
    """Whether only kernels that know of units will see these."""
    readers = (user for result in results for user in users(result))
    return all(isinstance(each, kda.Carrying | kda.InputsBackward) for each in readers)


def allocate_beside(host: Host, chunks: Chunks, heads: int, *buffers: Value | None) -> Value:
    """A number for each chunk and head, to go with these buffers of tiles."""
    numbers = allocate(tensor_type([None, heads], f32()), [chunks.count])
    for tiles in buffers:
        if tiles is not None:
            attach_beside(host, numbers, tiles)
    return numbers


def attach_beside(host: Host, numbers: Value, tiles: Value) -> None:
    host.once((beside, tiles), lambda: numbers)


def buffer_beside(host: Host, tiles: Value) -> Value | None:
    return host.once((beside, tiles), lambda: None)


def beside(host: Host, kernel: KernelScope, tiles: Value) -> Buffer | None:
    numbers = buffer_beside(host, tiles)
    return None if numbers is None else kernel.buffer(numbers)


def query_unit(norm: Expr) -> Unit:
    """Of a chunk's queries and scores. What goes beside those is the largest norm of a query, with the scale."""
    return Unit(unit_outside(norm, *_ORDINARY_QUERIES))


def solver_unit(strength: Expr) -> Unit:
    """Of a chunk's solver and its remainder. What goes beside those is the largest magnitude of a beta."""
    return Unit(maximum(unit_outside(strength, *_ORDINARY_STRENGTHS), _LEAST_SOLVER_UNIT))


class RowUnits:
    """A scan finds a unit for each value of each chunk. Later sums run over the values, and so need one for all."""

    def __init__(self, chunks: Chunks, heads: int, width: int) -> None:
        self._chunks, self._heads, self._width = chunks, heads, width
        self.buffer = allocate(tensor_type([None, heads, width], f32()), [chunks.count])

    def align(self, host: Host, is_private: bool, states: Value | None = None, rows: Value | None = None) -> None:
        """Brings each chunk's state and rows to its largest unit, in place, or to 1 unless they are private.

        Most chunks have just one unit already, and are left as they are.
        """
        chunks, heads, width = self._chunks, self._heads, self._width
        common = allocate_beside(host, chunks, heads, states, rows)
        with host.kernel("kda_align_units", Workgroup(1), chunks.count * heads) as kernel:
            span, head = chunks.chunk(kernel, kernel.item // heads), kernel.item % heads
            buffer = kernel.buffer(self.buffer)

            def units(value: Expr) -> Expr:
                return buffer.box([span.number, head, value], [1, 1, _VALUES]).load()

            with when(span.first < span.stop):
                least, most = Variable(full((1, _VALUES), 2.0**127)), Variable(full((1, _VALUES), 0.0))
                with loop(0, width, _VALUES, carry=[least, most]) as value:
                    found = units(value)
                    least.set(minimum(least, where(found == 0.0, least, found)))  # Zeros lie past the width.
                    most.set(maximum(most, found))
                low, high = (shared(reduce(*each)).lookup(lift(0)) for each in ((least, "min"), (most, "max")))
                unit = high if is_private else lift(1.0)
                kernel.buffer(common).box([span.number, head], [1, 1]).store(full((1, 1), unit))
                with when((low != unit) | (high != unit)), loop(0, width, _VALUES) as value:
                    factors = Unit(unit).inverse * units(value)
                    if rows is not None:
                        _multiply(span.box(kernel.buffer(rows, 2), head, value, _VALUES), factors)
                    if states is not None:
                        with loop(0, states.type.shape[3], _CHANNELS) as channel:
                            place = [span.number, head, value, channel], [1, 1, _VALUES, _CHANNELS]
                            _multiply(kernel.buffer(states).box(*place), transpose(factors))


def _multiply(box: Box, factors: Expr) -> None:
    tile = box.load()
    box.store((tile.to(f32()) * factors).to(tile.element))
