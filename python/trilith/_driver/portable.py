"""A compiled function whose kept tensors follow its inputs from device to device."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from trilith._driver.builder import _CompiledFunction

_COPIES: Any = WeakIdKeyDictionary()


class PortableFunction(_CompiledFunction):
    """The tensors that it keeps are copied to each device on which it is called."""

    @cached_property
    def _copies(self) -> dict[torch.device, tuple[Tensor, ...]]:
        return {}

    def _constants_for(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        if not inputs or not isinstance(inputs[0], Tensor):
            return self._constants
        if (device := inputs[0].device) not in self._copies:
            self._copies.setdefault(device, tuple(_copy_on(device, each) for each in self._constants))
        return self._copies[device]


def _copy_on(device: torch.device, tensor: Tensor) -> Tensor:
    """One for each tensor, so that tied weights stay tied, and a program's traces share their weights and buffers."""
    if tensor.device == device:
        return tensor
    if device not in (copies := _COPIES.setdefault(tensor, {})):
        with torch.inference_mode(False):  # A later call may update it outside that mode.
            copies.setdefault(device, tensor.to(device))
    moved: Tensor = copies[device]
    return moved
