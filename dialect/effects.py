"""What an op does besides giving its results. Passes ask this, and keep no lists of ops."""

from dataclasses import dataclass
from enum import IntEnum


class Scope(IntEnum):
    """Whose work an op waits for, or keeps in order."""

    NONE = 0
    THREAD = 1  # its own only, as a fence or a hint to the scheduler does
    WARP = 2
    WORKGROUP = 3  # that of other warps too
    GRID = 4  # that of other workgroups or launches


@dataclass(frozen=True, kw_only=True)
class Effects:
    """`reads`, `writes` and `allocates` name the op's fields that stand for memory, with spaces between them."""

    reads: str = ""
    writes: str = ""
    allocates: str = ""
    synchronizes: Scope = Scope.NONE
    starts: bool = False  # its writes land later, by an op that `completes` them or by an mbarrier
    completes: bool = False  # its accesses are those that an earlier op started
    async_proxy: bool = False  # it sees ordinary shared accesses only through a proxy fence
    recursive: bool = False  # it also has the effects of the ops in its region

    @property
    def fields(self) -> list[str]:
        return f"{self.reads} {self.writes} {self.allocates}".split()

    @property
    def is_observable(self) -> bool:
        """Whether the op must stay although nothing uses its results."""
        return bool(self.writes or self.synchronizes)


PURE = Effects()
