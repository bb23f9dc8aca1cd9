"""A scan's products, each with a copied tile on its right. A schedule has them run in turn, or overlap.

A body starts each product as early as it can, and waits for it as late as it can. It gives work that nothing waits
for, such as a store, to `meanwhile`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TypeAlias, TypeVar

from trilith.language.arithmetic import Expr
from trilith.language.tiles import Pending, Shared, schedule_barrier
from trilith.lowering.kda.schedules import ScanSchedule

T = TypeVar("T")
Work: TypeAlias = Callable[..., object] | None


@dataclass(frozen=True)
class Tile:
    """Of one operand and chunk. It is in shared memory from when it is opened until it is closed."""

    open: Callable[[], Shared]
    close: Callable[[], None]

    @property
    def T(self) -> "Tile":
        return replace(self, open=lambda: self.open().T)


@dataclass
class Product:
    pending: Pending | Expr
    tiles: list[Tile]  # that are open for it
    before_waiting: Callable[[], None]

    def wait(self) -> Expr:
        if isinstance(self.pending, Pending):
            self.before_waiting()
            self.pending = self.pending.wait()
            for tile in self.tiles:
                tile.close()
        return self.pending

    def then(self, function: Callable[[Expr], T]) -> Callable[[], T]:
        """A function of the result, which waits for it when it is first called."""
        return cache(lambda: function(self.wait()))


class Products:
    def __init__(self, schedule: ScanSchedule, overlap: bool) -> None:
        self._schedule, self.overlap = schedule, overlap
        self._put_off: list[Callable[[], object]] = []

    def __call__(
        self, left: Expr | Shared, right: Tile, total: Product | Expr | None = None, meanwhile: Work = None
    ) -> Product:
        """Starts `left @ right + total`. Unless products overlap, it also ends here."""
        product = self.start(left, right, total)
        self.meanwhile(meanwhile)
        if not self.overlap:
            result = product.wait()
            if self._schedule.serial:
                schedule_barrier(result)
        return product

    def start(self, left: Expr | Shared, right: Tile, total: Product | Expr | None = None) -> Product:
        """On any schedule, it runs until the body waits for it."""
        tiles = total.tiles if isinstance(total, Product) and isinstance(total.pending, Pending) else []
        pending = self._schedule.multiply(left, right.open(), total.pending if isinstance(total, Product) else total)
        return Product(pending, [*tiles, right], self._catch_up)

    def meanwhile(self, work: Work, *arguments: object) -> None:
        """Where products overlap, the work is put off until the body would next wait for one."""
        if work is not None:
            self._put_off.append(partial(work, *arguments))
        if not self.overlap:
            self._catch_up()

    def _catch_up(self) -> None:
        while self._put_off:
            self._put_off.pop(0)()
