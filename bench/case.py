"""What a benchmark case is made of. A case is sent to another process, so its functions must be picklable."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from bench.libraries import Library
from trilith._tools.catalogue.problem import Draw as Draw
from trilith._torch.accuracy import Error as Error

TRILITH = "trilith"
# A peer only has to show that it computes the same function. Most round to 16 bits between their kernels.
PEER_TOLERANCE = 0.01
HALF_BYTES = 2


class Trial(NamedTuple):
    """A contender, bound to its inputs."""

    run: Callable[[], Any]  # the call that is timed
    check: Callable[[Any], dict[str, Error]]  # judges what `run` returned


@dataclass(frozen=True)
class Contender:
    name: str
    prepare: Callable[[Any], Trial]  # takes the case's inputs, and imports what it needs
    slow: bool = False  # is written in Triton, and tunes for minutes in its first call
    target: str | None = None  # whose code trilith runs, if not the GPU's own
    is_variant: bool = False  # trilith with other options
    library: Library | None = None

    @property
    def is_ours(self) -> bool:
        return self.name == TRILITH or self.target is not None

    @property
    def is_peer(self) -> bool:
        return not (self.is_ours or self.is_variant)


@dataclass(frozen=True)
class Timer:
    name: str
    measure: Callable[[Callable[[], Any]], list[float]]  # samples of the seconds that one call takes
    has_floor: bool = False  # true if it counts the GPU's time, with every byte coming from memory


class Work(NamedTuple):
    """The least that any implementation must do."""

    flops: int
    bytes: int  # each input read once, and each output written once


@dataclass(frozen=True)
class Case:
    name: str
    description: str
    inputs: Callable[[Draw], Any]
    contenders: tuple[Contender, ...]
    timers: tuple[Timer, ...]
    work: Work | None = None  # A case without it has no floor, and no breakdown by kernel.
    measures_memory: bool = False
    needs_gpu: bool = True
    dtype: torch.dtype = torch.bfloat16

    @property
    def summary(self) -> str:
        return f"{self.description}, {str(self.dtype).removeprefix('torch.')}" if self.needs_gpu else self.description


Entry = tuple[Case, Contender]


def by_folder(entries: Sequence[Entry]) -> list[list[Entry]]:
    """Groups that can each share a process: a second release of a library needs its own."""
    groups: dict[str | None, list[Entry]] = {}
    for case, contender in entries:
        groups.setdefault(contender.library.folder if contender.library else None, []).append((case, contender))
    return list(groups.values())
