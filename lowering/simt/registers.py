"""A thread's share of a tile, addressed by element. All of this is renaming, and costs no instruction."""

from collections.abc import Callable, Sequence
from functools import cache

from trilith.dialect.layout import LinearMap
from trilith.dialect.mlir import ir
from trilith.language.arithmetic import Expr, compute


@cache
def vector_type(count: int, element: ir.Type) -> ir.Type:
    return ir.VectorType.get([count], element)


def shuffle(first: Expr, second: Expr, positions: Sequence[int]) -> Expr:
    if list(positions) == list(range(first.shape[0])):
        return first
    mask = ir.DenseI64ArrayAttr.get(list(positions))
    result = vector_type(len(positions), first.element)
    return compute("vector.shuffle", [first.value, second.value], result, mask=mask)


def join(vectors: Sequence[Expr]) -> Expr:
    if len(vectors) == 1:
        return vectors[0]
    first, second = join(vectors[: len(vectors) // 2]), join(vectors[len(vectors) // 2 :])
    return shuffle(first, second, range(first.shape[0] + second.shape[0]))


def element_at(vector: Expr, position: int) -> Expr:
    where = ir.DenseI64ArrayAttr.get([position])
    return compute("vector.extract", [vector.value], vector.element, static_position=where)


def span(bases: Sequence[int], start: int = 0) -> list[int]:
    """The indices that the register bits `bases` reach from `start`, in register order."""
    return [start ^ index for index in LinearMap.of(bases).image()]


class Registers:
    """Elements by their index in thread 0. One that is missing when it is taken is asked of `fetch`."""

    def __init__(self, fetch: Callable[[int], tuple[Sequence[int], Expr]] | None = None) -> None:
        self._fetch = fetch
        self._vectors: list[Expr] = []
        self._places: dict[int, tuple[int, int]] = {}

    @classmethod
    def of(cls, indices: Sequence[int], vector: Expr) -> "Registers":
        registers = cls()
        registers.put(indices, vector)
        return registers

    def put(self, indices: Sequence[int], vector: Expr) -> None:
        self._places.update((index, (len(self._vectors), position)) for position, index in enumerate(indices))
        self._vectors.append(vector)

    def take(self, indices: Sequence[int]) -> Expr:
        starts: dict[int, int] = {}
        positions, total = [], 0
        for index in indices:
            if index not in self._places and self._fetch:
                self.put(*self._fetch(index))
            number, position = self._places[index]
            if number not in starts:
                starts[number] = total
                total += self._vectors[number].shape[0]
            positions.append(starts[number] + position)
        joined = join([self._vectors[number] for number in starts])
        return shuffle(joined, joined, positions)
