"""The schedules that lie one step from a given one.

A step may give a schedule that does not fit the chip, or that its kernel body cannot follow. The compiler refuses most
of those, and the trial the rest.
"""

from collections.abc import Callable, Iterator
from typing import Any

from trilith._tools.kernels import WARPS, body_that_runs, part_that_runs
from trilith.lowering.choices import Settings
from trilith.lowering.host import ALL_NEIGHBOURS

_SHALLOW = 4


def _scaled(value: int) -> list[int]:
    return [value * 2, value // 2] if value > 1 else [2 * value]


def _counted(value: int) -> list[int]:
    steps = (value + 1, value - 1) if value <= _SHALLOW else (value // 2, value - 2)
    return [each for each in steps if each > 0]


# By the last part of a field's path, in the order of what is most often worth a try. Widths, and fields that choose an
# algorithm for a range of values, are facts about the op and must stay.
_STEPS: dict[str, Callable[[Any], list[Any]]] = {
    "cached_megabytes": lambda size: [size + 4, size - 4] if size else [24, 16, 32],
    **dict.fromkeys(("alternating", "skips_padding"), lambda flag: [not flag]),
    **dict.fromkeys(("keys", "rows", "columns", "values", "channels"), _scaled),
    "depth": _counted,
    "warps": _scaled,
    **dict.fromkeys(("resident", "scanning_workgroups", "selecting_workgroups"), _counted),
    **dict.fromkeys(("splits", "ranked_tiles", "merged_columns"), _scaled),
    **dict.fromkeys(("software_pipelined", "prefetch_addend", "persistent"), lambda flag: [not flag]),
    **dict.fromkeys(("rescales_lazily", "reads_ahead"), lambda flag: [not flag]),
    "priority": lambda level: [0 if level else 1],
    "query_slots": _counted,
    "neighbours": lambda run: [1, min(8 * run, ALL_NEIGHBOURS)],
    "warp_rows": lambda rows: [16, 32],
    "producer_registers": lambda registers: [24, 40, 72] if registers else [],
}


def neighbours(settings: Settings) -> Iterator[Settings]:
    """The changes that lead to each."""
    for name, step in _STEPS.items():
        for path, old in settings.items():
            if ("depth" if path.startswith("depths.") else path.rpartition(".")[2]) == name:
                yield from ({path: new, **_tied(settings, path, new)} for new in step(old) if new != old)


def _tied(settings: Settings, path: str, new: int) -> Settings:
    """Fields that must change along with this one."""
    if path == "tuning.warps":
        return {"multiply.column_warps": new}
    if path == "pairs.channels" and WARPS in settings:
        return {WARPS: int(settings[WARPS]) * new // int(settings[path])}
    return {}


def tunable_part(settings: Settings, warps: int) -> Settings:
    """Of several schedules for different batch sizes, a trial runs only the one with these warps, which must stay."""
    part = part_that_runs(settings, warps)
    is_alone = part == body_that_runs(settings, warps)
    return part if is_alone else {path: each for path, each in part.items() if WARPS not in path}
