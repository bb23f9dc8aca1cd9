"""Linear maps over F2, with bit strings held as integers."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from operator import or_

Shape = tuple[int, int]


def is_power_of_two(value: int) -> bool:
    return value > 0 and value & (value - 1) == 0


def next_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def log2(value: int) -> int:
    return value.bit_length() - 1


def bits_of(mask: int) -> tuple[int, ...]:
    """The powers of two that add up to `mask`, ascending."""
    return tuple(1 << bit for bit in range(mask.bit_length()) if mask >> bit & 1)


def axis_mask(shape: Shape, axis: int) -> int:
    """The bits of a row-major index that belong to one axis."""
    rows, columns = shape
    return columns - 1 if axis == 1 else (rows - 1) * columns


def transpose_index(index: int, shape: Shape) -> int:
    row, column = divmod(index, shape[1])
    return column * shape[0] + row


@dataclass(frozen=True)
class LinearMap:
    """Sends bit i of its argument to `bases[i]`, and XORs what it gets."""

    bases: tuple[int, ...]

    @classmethod
    def of(cls, bases: Iterable[int]) -> "LinearMap":
        return cls(tuple(bases))

    def __call__(self, argument: int) -> int:
        result = 0
        for basis in self.bases:
            if not argument:
                break
            if argument & 1:
                result ^= basis
            argument >>= 1
        return result

    def after(self, inner: "LinearMap") -> "LinearMap":
        return LinearMap.of(map(self, inner.bases))

    def image(self) -> list[int]:
        """The result for every argument, in order."""
        results = [0]
        for basis in self.bases:
            results += [result ^ basis for result in results]
        return results

    @property
    def support(self) -> int:
        """The bits that some result has set."""
        return reduce(or_, self.bases, 0)

    @property
    def rank(self) -> int:
        return len(self._echelon())

    def inverse(self) -> "LinearMap":
        """A right inverse, for a map onto all strings of some length. It sets no bit whose basis is redundant."""
        rows = self._echelon()
        if sorted(rows) != list(range(len(rows))):
            raise ValueError(f"{self} does not reach every bit string")
        inverse: list[int] = []
        for bit in range(len(rows)):
            result, argument = rows[bit]
            inverse.append(argument ^ LinearMap.of(inverse)(result ^ (1 << bit)))
        return LinearMap.of(inverse)

    def _echelon(self) -> dict[int, tuple[int, int]]:
        """Gaussian elimination: for each leading bit, a result and the argument that gives it."""
        rows: dict[int, tuple[int, int]] = {}
        for bit, result in enumerate(self.bases):
            argument = 1 << bit
            while result and log2(result) in rows:
                pivot, pivot_argument = rows[log2(result)]
                result, argument = result ^ pivot, argument ^ pivot_argument
            if result:
                rows[log2(result)] = result, argument
        return rows
