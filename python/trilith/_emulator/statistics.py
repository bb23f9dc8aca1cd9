"""What a run counts."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Statistics:
    """Totals over any number of launches."""

    instructions: Counter[str] = field(default_factory=Counter)  # once for each warp; a wgmma once for its four
    bytes_loaded: int = 0  # from global memory, copies included
    bytes_stored: int = 0
    bank_conflicts: int = 0  # passes over shared memory beyond the fewest that an instruction could take

    def add(self, other: "Statistics") -> None:
        self.instructions.update(other.instructions)
        self.bytes_loaded += other.bytes_loaded
        self.bytes_stored += other.bytes_stored
        self.bank_conflicts += other.bank_conflicts
