"""Tiles spread over the registers of a group of warps, and what it takes to go from one spread to another."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum

from trilith.dialect.layout.linear import LinearMap, Shape, axis_mask, bits_of, log2, transpose_index

VECTOR_BYTES = 16  # the widest access by one lane, on every target


@dataclass(frozen=True)
class RegisterLayout:
    """The bases of the register, lane and warp bits.

    The IR holds *canonical* layouts only, those made by `of`: each lane or warp basis is 0 or a bit of its own, and
    registers take the remaining bits in ascending order. Two layouts that differ by a renaming of registers are thus
    equal. The lowering uses other orders, and bases of several bits, for its own ends.
    """

    shape: Shape
    registers: tuple[int, ...]
    lanes: tuple[int, ...]
    warps: tuple[int, ...]

    @classmethod
    def of(cls, shape: Shape, lanes: Iterable[int], warps: Iterable[int]) -> "RegisterLayout":
        lanes, warps = tuple(lanes), tuple(warps)
        return cls(shape, bits_of((shape[0] * shape[1] - 1) & ~LinearMap(lanes + warps).support), lanes, warps)

    @classmethod
    def coalesced(cls, shape: Shape, element_bytes: int, lanes: int, warps: int) -> "RegisterLayout":
        """Neighbouring lanes hold neighbouring runs of a row, each as long as can be."""
        size = shape[0] * shape[1]
        run = min(shape[1], VECTOR_BYTES // element_bytes, max(1, size // (lanes * warps)))
        bases = [basis if basis < size else 0 for basis in (run << bit for bit in range(log2(lanes * warps)))]
        return cls.of(shape, bases[: log2(lanes)], bases[log2(lanes) :])

    @property
    def count(self) -> int:
        """Elements in one thread."""
        return 1 << len(self.registers)

    @property
    def threads(self) -> LinearMap:
        """Thread number to the index of its first element."""
        return LinearMap(self.lanes + self.warps)

    def indices(self) -> list[int]:
        """The index in each register of thread 0."""
        return LinearMap(self.registers).image()

    @property
    def is_canonical(self) -> bool:
        used = [basis for basis in self.lanes + self.warps if basis]
        distinct_bits = sorted(used) == list(bits_of(self.threads.support & (self.shape[0] * self.shape[1] - 1)))
        return distinct_bits and self == self.canonical()

    def canonical(self) -> "RegisterLayout":
        return self.of(self.shape, self.lanes, self.warps)

    def run_length(self) -> int:
        """How many consecutive elements of a row sit in consecutive registers."""
        run = 1
        for basis in self.registers:
            if basis != run or run == self.shape[1]:
                break
            run *= 2
        return run

    def resized(self, shape: Shape) -> "RegisterLayout":
        """The same spread for another shape: threads that fall outside replicate, and growth goes to registers."""

        def move(basis: int) -> int:
            row, column = divmod(basis, self.shape[1])
            return row * shape[1] + column if row < shape[0] and column < shape[1] else 0

        return self._mapped(shape, move)

    def spread(self, shape: Shape, over_warps: bool = False) -> "RegisterLayout":
        """Grown to `shape`, with the lanes that replicated put to use on the new elements, and perhaps the warps."""
        grown = self.resized(shape)
        old = _index_mask(self.shape, shape)
        fresh = iter(bits_of((shape[0] * shape[1] - 1) & ~old))
        lanes = [basis or next(fresh, 0) for basis in grown.lanes]
        return self.of(shape, lanes, (basis or next(fresh, 0) for basis in grown.warps) if over_warps else grown.warps)

    def strided(self, run: int) -> "RegisterLayout":
        """In a tile with `run` times the rows, of which it reaches the first of each run. It is not canonical."""
        rows, columns = self.shape
        bases = (self.registers, self.lanes, self.warps)
        moved = (tuple(basis * run if basis >= columns else basis for basis in each) for each in bases)
        return RegisterLayout((rows * run, columns), *moved)

    def transposed(self) -> "RegisterLayout":
        return self._mapped((self.shape[1], self.shape[0]), lambda basis: transpose_index(basis, self.shape))

    def within_warps(self, mask: int) -> "RegisterLayout":
        """Changed so that elements which differ only in the bits of `mask` share a warp."""
        return self.of(self.shape, self.lanes, (basis & ~mask for basis in self.warps))

    def within_threads(self, mask: int) -> "RegisterLayout":
        """Changed so that elements which differ only in the bits of `mask` share a thread."""
        return self._mapped(self.shape, lambda basis: basis & ~mask)

    def widened(self, element_bytes: int) -> "RegisterLayout":
        """With lanes and registers exchanged, as far as a row allows, until each lane holds runs of 16 bytes."""
        run = VECTOR_BYTES // element_bytes
        spare = iter(basis for basis in self.registers if basis >= run and basis & axis_mask(self.shape, 1))
        lanes = [next(spare, basis) if 0 < basis < run else basis for basis in self.lanes]
        return self.of(self.shape, lanes, self.warps)

    def coalesced_in_warps(self, element_bytes: int) -> "RegisterLayout":
        """Each warp keeps its elements. Its lanes hold neighbouring runs of them, each as long as can be."""
        own = sorted(basis for basis in self.registers + self.lanes if basis)
        run = min(log2(VECTOR_BYTES // element_bytes), len(self.registers))
        return self.of(self.shape, (own[run:] + [0] * len(self.lanes))[: len(self.lanes)], self.warps)

    def folded(self, group: int) -> "RegisterLayout":
        """The layout of the sums of each `group` rows. Lanes that the sum frees take elements from registers.

        They take columns, but rows first if no row has a whole warp anyway: work along a row then crosses fewer lanes.
        """
        rows, columns = self.shape
        summed = (group - 1) * columns
        untaken = summed if max(self.lanes) >= group * columns else axis_mask(self.shape, 0)
        spare = (basis for basis in reversed(self.registers) if not basis & untaken)

        def move(basis: int) -> int:
            basis = next(spare, 0) if basis & summed else basis
            return basis if basis < columns else basis // group

        return self._mapped((rows // group, columns), move)

    def _mapped(self, shape: Shape, move: Callable[[int], int]) -> "RegisterLayout":
        return self.of(shape, map(move, self.lanes), map(move, self.warps))

    def __str__(self) -> str:
        def show(bases: tuple[int, ...]) -> str:
            return " ".join("({}, {})".format(*divmod(basis, self.shape[1])) for basis in bases) or "none"

        return f"registers {show(self.registers)}; lanes {show(self.lanes)}; warps {show(self.warps)}"


def _index_mask(part: Shape, whole: Shape) -> int:
    """The bits of an index into `whole` that vary within its corner of shape `part`."""
    return (part[0] - 1) * whole[1] | (part[1] - 1)


class Conversion(Enum):
    RENAME = "rename"  # every thread has what it needs
    SHUFFLE = "shuffle"  # lane bits trade places with register bits
    SHARED = "shared"  # a trip through shared memory


def classify(source: RegisterLayout, result: RegisterLayout) -> Conversion:
    """The cheapest way from one canonical layout to another."""
    if source == result:
        return Conversion.RENAME
    changed = [(old, new) for old, new in zip(source.lanes, result.lanes, strict=True) if old != new]
    swaps = all(old in result.registers and new in source.registers for old, new in changed)
    return Conversion.SHUFFLE if swaps and source.warps == result.warps else Conversion.SHARED
