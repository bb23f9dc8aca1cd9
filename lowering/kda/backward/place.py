"""Where a workgroup's chunk lies in the buffers, and the way there from a product's layout."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from trilith.dialect.definition import Value
from trilith.dialect.kda import CHUNK
from trilith.dialect.layout import Shape
from trilith.language.arithmetic import Expr, Operand, Variable, lift, loop
from trilith.language.tiles import Box, Buffer, Shared, rematerialize
from trilith.lowering.host import KernelScope
from trilith.lowering.kda.staging import Feed, Feeds


@dataclass(frozen=True)
class Place:
    """The rows `first` to `stop` of one value head. A buffer with fewer heads gives the head that serves this one."""

    kernel: KernelScope
    first: Expr
    stop: Expr
    head: Expr
    heads: int
    _buffers: dict[Value, Buffer] = field(default_factory=dict)

    def box(self, tensor: Value, column: Operand, shape: Shape, row: int = 0) -> Box:
        head = self.head // (self.heads // tensor.type.shape[2])
        origins = [self.first + row, head, column]
        return self._buffer(tensor).sequence_box(origins, [shape[0], 1, shape[1]], self.stop)

    def scalars(self, tensor: Value, rows: int) -> Box:
        """Of a tensor with one number for each token and head."""
        return self._buffer(tensor).sequence_box([self.first, self.head], [rows, 1], self.stop)

    def _buffer(self, tensor: Value) -> Buffer:
        """One argument for each tensor, however many blocks use it."""
        if tensor not in self._buffers:
            self._buffers[tensor] = self.kernel.buffer(tensor, 2)
        return self._buffers[tensor]


class Reader:
    """Reads a chunk of an op's operands by their names. Those that have a depth come through rings."""

    def __init__(self, op: Any, place: Place, depths: Mapping[str, int]) -> None:
        self._op, self.place, self._depths = op, place, depths
        self._feeds = Feeds()

    def opened(self, name: str, box: Box) -> AbstractContextManager[Shared]:
        return self._feed(name, box).opened(box)

    def hold(self, names: str, column: Operand, shape: Shape, held: ExitStack) -> dict[str, Shared]:
        """The rows of several operands, whose copies are all on their way at once."""
        boxes = {name: self.place.box(getattr(self._op, name), column, shape) for name in names}
        arrivals = {name: self._feed(name, box).start(box) for name, box in boxes.items()}
        for name in names:
            held.callback(self._feeds[name].close)
        return {name: arrive() for name, arrive in arrivals.items()}

    def rows(self, name: str, column: Operand, shape: Shape, row: int = 0) -> AbstractContextManager[Shared]:
        return self.opened(name, self.place.box(getattr(self._op, name), column, shape, row))

    def load(self, name: str, column: Operand, shape: Shape, row: int = 0) -> Expr:
        if name not in self._depths:
            return self.place.box(getattr(self._op, name), column, shape, row).load()
        with self.rows(name, column, shape, row) as copy:
            return copy.load()

    def scalars(self, name: str) -> Expr:
        """Of an operand with one number for each token and head, as a row."""
        box, shape = self.place.scalars(getattr(self._op, name), CHUNK), (1, CHUNK)
        if name not in self._depths:
            return box.load(shape)
        with self._feeds.of(name, self._depths[name], box, shape).opened(box) as copy:
            return copy.load()

    def _feed(self, name: str, box: Box) -> Feed:
        return self._feeds.of(name, self._depths.get(name, 0), box)


@contextmanager
def columns(width: int, step: int, *carry: Variable) -> Iterator[Expr]:
    """A loop over the first column of each `step`, or no loop if there is just one."""
    if width <= step:
        yield lift(0)
    else:
        with loop(0, width, step, carry=carry) as column:
            yield column
        rematerialize()  # or addresses from before the loop would be held through it


def turned(tiles: Sequence[Expr]) -> list[Expr]:
    """The transposes, laid out for wide global accesses. They pass through shared memory between the same barriers."""
    copies = [Shared.allocate((tile.shape[1], tile.shape[0]), tile.element) for tile in tiles]
    for copy, tile in zip(copies, tiles, strict=True):
        copy.T.store(tile)
    return [copy.load() for copy in copies]
