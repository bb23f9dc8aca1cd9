"""An op of the catalogue, and one use of it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch

from trilith._runtime import emulate, target
from trilith._tools.catalogue.problem import Draw, Errors, Problem

Shape: TypeAlias = Mapping[str, int]


@dataclass(frozen=True)
class Entry:
    name: str
    summary: str
    build: Callable[..., Problem]  # takes a Draw, and the shape by name
    shape: Shape  # the one that is timed and explained
    checked: Shape  # lengths that the reference can manage. No program depends on them, so the same kernels run.
    emulated: Shape  # sizes that the emulator can manage
    functions: tuple[str, ...] = ()  # the public names that choose it, beside its own
    in_demo: bool = False
    tuning_turn: int | None = None  # for one that `trilith tune` takes by default: the quicker, the earlier


@dataclass(frozen=True)
class Case:
    """All that decides an op's kernels and inputs. It can be sent to another process."""

    entry: Entry
    shape: Shape
    dtype: torch.dtype
    target: str
    device: str

    def __str__(self) -> str:
        return f"{self.entry.name}: {self.sizes}"

    @property
    def sizes(self) -> str:
        sizes = " ".join(f"{name}={size}" for name, size in self.shape.items())
        return f"{sizes}, {str(self.dtype).removeprefix('torch.')}"

    def resized(self, sizes: Shape) -> "Case":
        return replace(self, shape={**self.shape, **sizes})

    def shortened(self) -> "Case":
        """The case whose results are compared with the reference."""
        return self.resized(self.entry.checked)

    def on_meta(self) -> "Case":
        return replace(self, device="meta")

    def problem(self, seed: int = 0) -> Problem:
        return self.entry.build(Draw(self.device, self.dtype, seed), **self.shape)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Within this block the ops run the target's kernels."""
        with emulate(self.target) if self.device == "cpu" else target(self.target):
            yield

    def errors(self, seed: int = 0) -> Errors:
        problem = self.problem(seed)
        with self.running():
            found = problem.run()
        return problem.judge(found)
