"""How much of a state one workgroup takes, and how many tokens it loads at a time."""

from dataclasses import dataclass

from trilith.dialect.targets import Target
from trilith.lowering.choices import because
from trilith.lowering.host import Workgroup

_THREADS = 128
_LINE_BYTES = 128
_MOST_TOKENS = 8


@dataclass(frozen=True)
class RecurrentSchedule:
    workgroup: Workgroup
    values: int  # of the value width, in one workgroup
    channels: int  # of the key width, in one part of the state
    tokens: int  # that are loaded together


@dataclass(frozen=True)
class ConvolutionSchedule:
    workgroup: Workgroup
    width: int  # channels
    tokens: int  # that are loaded together


def _even_share(drafts: int, most: int) -> int:
    return -(-drafts // -(-drafts // most))


def for_recurrent_drafts(
    target: Target, key_width: int, drafts: int, element_bytes: int, state_v_first: bool
) -> RecurrentSchedule:
    """`element_bytes` is the pool's."""
    if not state_v_first:
        because("One warp holds 16 values of a K-first state, so that no sum over the keys leaves it.")
        return RecurrentSchedule(Workgroup(1), 16, 32, _even_share(drafts, _MOST_TOKENS // 2))
    because("Eight lanes share a row of the state. They store 128 bytes of it at once, and sum it in three shuffles.")
    workgroup = Workgroup(_THREADS // target.lanes, resident=4 if key_width <= 128 else 2)
    channels = _LINE_BYTES // element_bytes
    return RecurrentSchedule(workgroup, channels // 2, channels, _even_share(drafts, _MOST_TOKENS))


def for_convolution(target: Target, drafts: int, state_length: int, form: str, is_tree: bool) -> ConvolutionSchedule:
    """A thread has four channels, unless their states would crowd its registers or shared memory."""
    channels = 1 if state_length > 4 else 4 if form == "channels_last" and not is_tree else 2
    tokens = _even_share(drafts, max(_MOST_TOKENS * 4 // max(state_length, 4), 1))
    return ConvolutionSchedule(Workgroup(_THREADS // target.lanes, resident=4), _THREADS * channels, tokens)
