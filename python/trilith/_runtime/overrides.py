"""Which overrides of schedules a program is compiled with. `lowering/choices.py` says what an override is."""

import json
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from trilith._runtime import tuned as winners
from trilith._runtime.program import Program, cached_program
from trilith.dialect.errors import CompileError

if TYPE_CHECKING:
    from trilith.lowering.choices import Overrides

_forced: "list[Overrides]" = []


@contextmanager
def overriding(overrides: "Overrides") -> Iterator[None]:
    """Within this block, every thread's ops use these overrides and no others."""
    from trilith._torch.calls import forget_calls

    _forced.append(overrides)
    forget_calls()
    try:
        yield
    finally:
        _forced.pop()
        forget_calls()


def tuned_program(key: Hashable, build: Callable[[], str], target: str, device: torch.device) -> Program:
    """`cached_program`, with those overrides for this device that name one of its sites."""
    usual = cached_program(key, build, target)
    offered = _forced[-1] if _forced else winners.for_device(device, target)
    reports = usual.ir("tile") if offered else ""
    overrides = {site: each for site, each in offered.items() if f'site = "{site}' in reports}

    def compiled(some: "Overrides") -> Program:
        if not some:
            return usual
        return cached_program((key, json.dumps(some, sort_keys=True)), lambda: _stated(build(), some), target)

    try:
        return compiled(overrides)
    except CompileError:
        if _forced:
            raise
    kept: Overrides = {}
    for site, changes in overrides.items():
        try:
            compiled(more := {**kept, site: changes})
            kept = more
        except CompileError as error:
            warnings.warn(f"trilith ignores a tuned schedule that does not compile: {error}", stacklevel=1)
    return compiled(kept)


def _stated(source: str, overrides: "Overrides") -> str:
    from trilith.dialect.context import mlir_context
    from trilith.dialect.parsing import parse_module
    from trilith.lowering.choices import set_overrides
    from trilith.lowering.pipeline import print_module

    with mlir_context():
        module = parse_module(source, "<built>")
        set_overrides(module, overrides)
        return print_module(module, locations=False)
