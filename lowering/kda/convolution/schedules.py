"""How many channels a thread has, and how many tokens it loads at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

from trilith.dialect.layout import next_power_of_two
from trilith.dialect.targets import Target
from trilith.lowering.choices import tunable
from trilith.lowering.host import Workgroup


@dataclass(frozen=True)
class StateSchedule:
    workgroup: Workgroup
    width: int  # channels


@dataclass(frozen=True)
class WalkSchedule:
    workgroup: Workgroup
    width: int  # channels
    rows: int  # in one step
    least_steps: int  # in one stretch
    most_steps: int
    depth: int


def _warps(target: Target, channels: int, each: int) -> int:
    return 4 if channels > target.lanes * each else 1


def for_states(target: Target, channels: int, state_length: int) -> StateSchedule:
    each = 2 if state_length <= 8 else 1
    warps = _warps(target, channels, each)
    return StateSchedule(Workgroup(warps), warps * target.lanes * each)


@tunable
def for_forward(target: Target, channels: int, taps: int, sizes: Sequence[int]) -> WalkSchedule:
    each = max(16 // next_power_of_two(max(taps, 4)) * 2 // max(sizes), 1)
    warps = _warps(target, channels, each)
    return WalkSchedule(Workgroup(warps, resident=4), warps * target.lanes * each, 8, 2, 1024, 1)


@tunable
def for_backward(target: Target, channels: int, taps: int, size: int) -> WalkSchedule:
    each = max(16 // next_power_of_two(max(taps, 4)) * 2 // size, 1)
    warps = _warps(target, channels, each)
    return WalkSchedule(Workgroup(warps, resident=2), warps * target.lanes * each, 8, 2, 1024, 1)
