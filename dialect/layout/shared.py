"""Tiles in shared memory, and the widest instructions that move them to and from registers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from trilith.dialect.layout.linear import LinearMap, Shape, bits_of, log2, transpose_index
from trilith.dialect.layout.registers import VECTOR_BYTES, RegisterLayout

_LINE_BYTES = 128  # one pass over 32 banks, and the widest swizzle
BANK_BYTES = 4
# The lane bases of one pass of CDNA4's 8- and 16-byte reads, which alone use all of its 64 banks. AMD does not document
# them. These follow the measurements that the authors of HipKittens published.
_WIDE_READ_PASSES = {8: (1, 2, 4, 8, 16), 16: (1, 2, 12, 20)}


@dataclass(frozen=True)
class SharedLayout:
    """The basis of each bit of an element's offset."""

    shape: Shape
    offsets: tuple[int, ...]

    @classmethod
    def swizzled(cls, shape: Shape, element_bytes: int) -> "SharedLayout":
        """The form that TMA writes and warpgroup products read, which also spares ldmatrix its bank conflicts.

        Columns are cut into panels of at most 128 bytes, stored one after another. Within a panel, the number of each
        16-byte chunk is XORed with the number of its 128-byte line.
        """
        rows, columns = shape
        width = panel_columns(shape, element_bytes)
        plain = bits_of(width - 1) + bits_of((rows - 1) * columns) + bits_of(columns - width)
        chunk, line = VECTOR_BYTES // element_bytes, _LINE_BYTES // element_bytes
        flips = {line * step: chunk * step for step in (1, 2, 4) if chunk * step < width}
        bases = (basis ^ flips.get(1 << bit, 0) for bit, basis in enumerate(plain))
        return cls(shape, tuple(bases))

    @cached_property
    def offset_of(self) -> LinearMap:
        """An element's index to its offset, in elements."""
        return LinearMap(self.offsets).inverse()

    @property
    def is_valid(self) -> bool:
        size, offsets = self.shape[0] * self.shape[1], LinearMap(self.offsets)
        return 1 << len(self.offsets) == size == 1 << offsets.rank and offsets.support < size

    def keeps_runs(self, length: int) -> bool:
        """Whether each aligned run of `length` consecutive elements is stored together, and in order."""
        within, others = self.offsets[: log2(length)], self.offsets[log2(length) :]
        return within == bits_of(length - 1) and not any(basis % length for basis in others)

    def transposed(self) -> "SharedLayout":
        """The same bytes, seen as the transposed tile."""
        offsets = tuple(transpose_index(basis, self.shape) for basis in self.offsets)
        return SharedLayout((self.shape[1], self.shape[0]), offsets)


def panel_columns(shape: Shape, element_bytes: int) -> int:
    return min(shape[1], _LINE_BYTES // element_bytes)


@dataclass(frozen=True)
class SharedAccess:
    """How a register tile is moved: one instruction for each setting of the register bits outside `group`."""

    instruction: str | None  # a matrix load or store; None for plain vectors
    group: tuple[int, ...]  # the register bases that one instruction covers, in the order of its elements
    addresses: LinearMap  # thread number to the offset that it supplies, in elements
    lane_bytes: int  # what is read or written at each address

    def contenders(self, element_bytes: int, lanes: int, writes: bool = False) -> "Contenders":
        wide = lanes == 64 and not writes and self.lane_bytes in _WIDE_READ_PASSES
        unit = max(self.lane_bytes, BANK_BYTES)
        together = _WIDE_READ_PASSES[unit] if wide else bits_of(_LINE_BYTES // unit - 1)
        addresses = tuple(self.addresses(lane) * element_bytes // unit * unit for lane in together)
        return Contenders(addresses, _LINE_BYTES * (2 if wide else 1), lanes >> len(together))

    def bank_conflicts(self, element_bytes: int, lanes: int, writes: bool = False) -> int:
        """The extra passes that one instruction takes."""
        return self.contenders(element_bytes, lanes, writes).conflicts()


@dataclass(frozen=True)
class Contenders:
    """The lanes that compete for banks. An instruction serves `groups` such sets in turn, which all conflict alike."""

    addresses: tuple[int, ...]  # the bases of their byte addresses
    line_bytes: int  # of all the banks
    groups: int

    def conflicts(self, swizzle: LinearMap | None = None) -> int:
        """Each dimension that the addresses span and their banks do not doubles the passes. `swizzle` moves them."""
        addresses = LinearMap.of(map(swizzle, self.addresses) if swizzle else self.addresses)
        banks = LinearMap.of(address % self.line_bytes for address in addresses.bases)
        return self.groups * ((1 << addresses.rank - banks.rank) - 1)


@dataclass(frozen=True)
class _MatrixMove:
    """A matrix load or store in terms of the bits of the place that gets the data: r0 is its first register bit."""

    run: str  # the bits that step through consecutive elements in memory
    address_lanes: str  # the bit that each bit of the *addressing* lane selects; "-" where the hardware ignores it


_MATRIX_MOVES = {
    f"{verb}matrix.x{count}{suffix}": _MatrixMove(run, f"{rows} {matrices}")
    for verb in ("ld", "st")
    for count, matrices in ((4, "r1 r2"), (2, "r1 -"), (1, "- -"))
    for suffix, run, rows in (("", "r0 l0 l1", "l2 l3 l4"), (".trans", "l2 l3 l4", "r0 l0 l1"))
} | {"ds_read_b64_tr_b16": _MatrixMove("l0 l1", "l2 l3 r0 r1 l4 l5")}


@lru_cache(maxsize=4096)
def plan_access(
    layout: RegisterLayout,
    shared: SharedLayout,
    element_bytes: int,
    instructions: tuple[str, ...] = (),
    vector_bytes: int = VECTOR_BYTES,
) -> SharedAccess:
    """The access that moves the most at a time: vectors, or one of the matrix `instructions`.

    A matrix instruction takes the first registers of `layout` that suit it.
    """
    offset_of = shared.offset_of
    matrices = (_matrix_access(name, layout, offset_of) for name in instructions if element_bytes == 2)
    candidates = [_vector_access(layout, offset_of, element_bytes, vector_bytes), *filter(None, matrices)]
    return max(candidates, key=lambda access: len(access.group))


def _is_run(run: Sequence[int], layout: RegisterLayout, offset_of: LinearMap) -> bool:
    """Whether the bases of `run` step through consecutive offsets, from a start that all the others keep aligned."""
    others = (basis for basis in layout.registers + layout.lanes + layout.warps if basis not in run)
    consecutive = all(offset_of(basis) == 1 << bit for bit, basis in enumerate(run))
    return consecutive and all(offset_of(basis) % (1 << len(run)) == 0 for basis in others)


def _vector_access(layout: RegisterLayout, offset_of: LinearMap, element_bytes: int, most_bytes: int) -> SharedAccess:
    at_offset = {offset_of(basis): basis for basis in layout.registers}
    run: tuple[int, ...] = ()
    while element_bytes << len(run) < most_bytes and (basis := at_offset.get(1 << len(run))):
        if not _is_run((*run, basis), layout, offset_of):
            break
        run = (*run, basis)
    return SharedAccess(None, run, offset_of.after(layout.threads), element_bytes << len(run))


def _matrix_access(name: str, layout: RegisterLayout, offset_of: LinearMap) -> SharedAccess | None:
    move = _MATRIX_MOVES[name]
    run, address_lanes = move.run.split(), move.address_lanes.split()
    needed = sum(bit.startswith("r") for bit in run + address_lanes)
    registers = sorted(layout.registers, key=lambda basis: offset_of(basis) != 1)
    if len(registers) < needed:
        return None
    bases = {f"r{bit}": basis for bit, basis in enumerate(registers)}
    bases |= {f"l{bit}": basis for bit, basis in enumerate(layout.lanes)} | {"-": 0}
    if not _is_run([bases[bit] for bit in run], layout, offset_of):
        return None
    suppliers = LinearMap(tuple(bases[bit] for bit in address_lanes) + layout.warps)
    return SharedAccess(name, tuple(registers[:needed]), offset_of.after(suppliers), 2 << len(run))
