"""The layouts that a matrix instruction's fragments impose on a whole product."""

from collections.abc import Iterable
from dataclasses import dataclass

from trilith.dialect.instructions import Instruction
from trilith.dialect.layout.linear import Shape, bits_of, log2
from trilith.dialect.layout.registers import RegisterLayout


def _bases(names: str, **axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(axes[name[0]][int(name[1:])] for name in names.split())


def _axes(shape: Shape) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return bits_of((shape[0] - 1) * shape[1]), bits_of(shape[1] - 1)


def _ordered(layout: RegisterLayout, first: Iterable[int]) -> RegisterLayout:
    first = tuple(first)
    rest = tuple(basis for basis in layout.registers if basis not in first)
    return RegisterLayout(layout.shape, first + rest, layout.lanes, layout.warps)


@dataclass(frozen=True)
class Product:
    """An m x n x k product tiled with one instruction over `warps` warps, of which `column_warps` split n.

    `a`, `b` and `c` list a fragment's registers first, so that each instruction takes a run of consecutive registers.
    With a `stacked_axis`, each warp has a k x n B of its own, and those lie side by side along that axis.
    """

    instruction: Instruction
    m: int
    n: int
    k: int
    warps: int
    column_warps: int = 1
    stacked_axis: int | None = None

    @property
    def least_shape(self) -> tuple[int, int, int]:
        """What one instruction in each warp covers."""
        row_warps = self.warps // self.column_warps
        return self.instruction.m * row_warps, self.instruction.n * self.column_warps, self.instruction.k

    @property
    def b_shape(self) -> Shape:
        down, across = (self.warps if axis == self.stacked_axis else 1 for axis in (0, 1))
        return self.k * down, self.n * across

    def _warps(self, rows: tuple[int, ...] | None, columns: tuple[int, ...] | None) -> tuple[int, ...]:
        """Warps take consecutive fragments of rows, and whole ranges of columns. None: there is no such axis."""
        first, down, across = log2(self.instruction.m), log2(self.warps // self.column_warps), log2(self.column_warps)
        row_bases = (0,) * down if rows is None else rows[first : first + down]
        return row_bases + ((0,) * across if columns is None else columns[len(columns) - across :])

    def c(self) -> RegisterLayout:
        m, n = _axes((self.m, self.n))
        layout = RegisterLayout.of((self.m, self.n), _bases(self.instruction.c.lanes, m=m, n=n), self._warps(m, n))
        return _ordered(layout, _bases(self.instruction.c.registers, m=m, n=n))

    def a(self, k_order: tuple[int, ...] | None = None) -> RegisterLayout:
        """`k_order` is the column that each of the instruction's k bits stands for, then the bits that count steps."""
        m, natural = _axes((self.m, self.k))
        k = k_order or natural
        layout = RegisterLayout.of((self.m, self.k), _bases(self.instruction.a.lanes, m=m, k=k), self._warps(m, None))
        return _ordered(layout, _bases(self.instruction.a.registers, m=m, k=k))

    def b(self, k_order: tuple[int, ...] | None = None) -> RegisterLayout:
        shape = self.b_shape
        natural, n = axes = _axes(shape)
        k = tuple(step * shape[1] for step in k_order) if k_order else natural
        stacked = self.stacked_axis
        warps = self._warps(None, n) if stacked is None else axes[stacked][log2((self.k, self.n)[stacked]) :]
        layout = RegisterLayout.of(shape, _bases(self.instruction.b.lanes, n=n, k=k), warps)
        return _ordered(layout, _bases(self.instruction.b.registers, n=n, k=k))

    def k_order_of(self, a: RegisterLayout) -> tuple[int, ...] | None:
        """The order of k in which the instruction can take `a` as it lies, if there is one.

        A sum may run in any order that A and B share. That is what lets an accumulator feed the next product with no
        traffic between lanes.
        """
        names = self.instruction.a.lanes.split()
        in_lanes = {int(name[1:]): basis for name, basis in zip(names, a.lanes, strict=True) if name[0] == "k"}
        if not all(0 < basis < self.k for basis in in_lanes.values()):
            return None
        rest = iter(basis for basis in bits_of(self.k - 1) if basis not in in_lanes.values())
        order = tuple(in_lanes.get(bit) or next(rest) for bit in range(log2(self.k)))
        wanted = self.a(order)
        return order if (wanted.lanes, wanted.warps) == (a.lanes, a.warps) else None
