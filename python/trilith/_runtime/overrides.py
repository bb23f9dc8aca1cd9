"""Which overrides of schedules a program is compiled with. `lowering/choices.py` says what an override is."""

import json
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from trilith._runtime import cache, older_files, tuned
from trilith._runtime.program import Program, cached_program
from trilith._runtime.tuned import TunedSchedule
from trilith.dialect.errors import CompileError

if TYPE_CHECKING:
    from trilith.lowering.choices import Overrides

ON_CHANGE: list[Callable[[], None]] = []  # for those who remember programs
_forced: "list[Overrides | torch.device]" = []


@contextmanager
def overriding(overrides: "Overrides | torch.device") -> Iterator[None]:
    """Within this block, every thread's ops use these overrides, or this device's tuned schedules, and no others."""
    _forced.append(overrides)
    _announce_change()
    try:
        yield
    finally:
        _forced.pop()
        _announce_change()


def _announce_change() -> None:
    for listener in ON_CHANGE:
        listener()


def tuned_program(key: Hashable, build: Callable[[], str], target: str, device: torch.device) -> Program:
    """`cached_program`, with those of the device's tuned schedules that were checked in the very same kernels."""
    variants, chosen = _Variants(key, build, target), _forced[-1] if _forced else device
    usual = variants.program({})
    if not isinstance(chosen, torch.device):
        sites = variants.sites({}) if chosen else ()
        return variants.program({start: chosen[start] for start in chosen if any(s.startswith(start) for s in sites)})
    if not (stored := tuned.for_device(chosen, target)):
        return usual
    sites = variants.sites({})
    schedules = [each for each in stored if each.site in sites and _was_tuned_for(each, target, *sites[each.site])]
    try:
        while True:  # A body may have changed just on the path that a tuned schedule takes.
            sites = variants.sites(overrides := {each.site: each.changes for each in schedules})
            if not (changed := [each for each in schedules if each.tuned not in (None, sites[each.site][0])]):
                break
            schedules = [each for each in schedules if each not in changed]
        program = variants.program(overrides)
        if overrides and chosen.type == "cuda":
            _ = program.kernels  # The back end may refuse them too.
    except CompileError as error:
        warnings.warn(f"trilith ignores tuned schedules that do not compile: {error}", stacklevel=1)
        return usual
    return program


def _was_tuned_for(schedule: TunedSchedule, target: str, digest: str, fields: list[str]) -> bool:
    is_first = older_files.has_its_first_kernels(schedule.site, target)
    is_same = is_first if schedule.usual is None else schedule.usual == digest
    return is_same and schedule.changes.keys() <= set(fields)


@dataclass(frozen=True)
class _Variants:
    """One program under different overrides."""

    key: Hashable
    build: Callable[[], str]
    target: str

    def program(self, overrides: "Overrides") -> Program:
        if not overrides:
            return cached_program(self.key, self.build, self.target)
        key = self.key, json.dumps(overrides, sort_keys=True)
        return cached_program(key, lambda: _stated(self.build(), overrides), self.target)

    def sites(self, overrides: "Overrides") -> Any:
        def read() -> Any:
            from trilith._runtime.sites import read_sites  # MLIR is slow to import.

            return read_sites(self.program(overrides))

        return cache.fetch(("sites", repr(self.key), self.target, json.dumps(overrides, sort_keys=True)), read)


def _stated(source: str, overrides: "Overrides") -> str:
    from trilith.dialect.context import mlir_context
    from trilith.dialect.parsing import parse_module
    from trilith.dialect.printing import print_module
    from trilith.lowering.choices import set_overrides

    with mlir_context():
        module = parse_module(source, "<built>")
        set_overrides(module, overrides)
        return print_module(module, locations=False)
