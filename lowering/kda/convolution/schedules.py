"""How many channels a thread has, and how many tokens it loads at a time."""

from dataclasses import dataclass

from trilith.dialect.targets import Target
from trilith.lowering.choices import because, tunable
from trilith.lowering.host import Workgroup

_WARPS = 4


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


def for_states(target: Target, channels: int, state_length: int) -> StateSchedule:
    """A thread holds the states of two channels, or of one if they are long."""
    a_warp = target.lanes * (2 if state_length <= 8 else 1)
    warps = _WARPS if channels > a_warp else 1
    return StateSchedule(Workgroup(warps), warps * a_warp)


def _walk(target: Target, channels: int, element_bytes: int, most_steps: int) -> WalkSchedule:
    """`channels` are a thread's."""
    because("Memory bounds this kernel. Each thread keeps a step's loads in flight while it works on the step before.")
    workgroup, width = Workgroup(_WARPS, resident=4), _WARPS * target.lanes * channels
    return WalkSchedule(workgroup, width, 16 // element_bytes, 2, most_steps)


@tunable
def for_forward(target: Target, taps: int, element_bytes: int) -> WalkSchedule:
    because("Short stretches even out the last wave of workgroups.")
    return _walk(target, 4 if taps <= 4 else 2, element_bytes, most_steps=4)


@tunable
def for_backward(target: Target, taps: int, element_bytes: int) -> WalkSchedule:
    because("Each stretch leaves a share of the weights' gradient, so the stretches are as few as fill the chip.")
    return _walk(target, 2 if taps <= 4 else 1, element_bytes, most_steps=1024)
