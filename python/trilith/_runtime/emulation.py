"""Following a plan on the CPU, with the emulator in place of a GPU."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trilith import _emulator
from trilith._emulator.storing import restore
from trilith._runtime.arguments import allocations, elements_past_alignment, reach, results_among
from trilith._runtime.plan import Integer, Parameter, Plan, Pointer, Turn
from trilith._runtime.targeting import current_statistics


class EmulatedPlan:
    def __init__(self, plan: Plan, described_kernels: list[Any]) -> None:
        self._plan = plan
        self._kernels = restore(described_kernels)

    def run(self, inputs: Sequence[Tensor], slots: Sequence[int]) -> Tensor | tuple[Tensor, ...]:
        """The inputs are packed, and `slots` is the plan's evaluation of their measurements."""
        tensors = [*inputs, *map(_poison, allocations(self._plan, slots, "cpu"))]
        buffers = [_bytes_of(tensor) for tensor in tensors]
        statistics = current_statistics() or _emulator.Statistics()
        for launch, turn in self._plan.issued(slots):
            arguments = [_argument(parameter, buffers, slots, turn) for parameter in launch.parameters]
            self._kernels[launch.kernel].run(slots[launch.blocks], arguments, statistics)
        return results_among(tensors, self._plan, slots)


def _poison(tensor: Tensor) -> Tensor:
    """So that an element which no kernel writes cannot pass for a result."""
    return tensor.fill_(math.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max)


def _bytes_of(tensor: Tensor) -> NDArray[np.uint8]:
    """From the aligned address that a kernel is given, to the tensor's last element."""
    before = elements_past_alignment(tensor)
    storage = tensor.as_strided([before + reach(tensor)], [1], tensor.storage_offset() - before)
    return storage.view(torch.uint8).numpy()


def _argument(
    parameter: Parameter, buffers: Sequence[NDArray[np.uint8]], slots: Sequence[int], turn: int
) -> NDArray[np.uint8] | int | _emulator.TensorMap:
    if isinstance(parameter, Pointer):
        return buffers[parameter.buffer]
    if isinstance(parameter, Integer):
        return slots[parameter.slot]
    if isinstance(parameter, Turn):
        return turn
    buffer, element_bytes, sizes, strides, box, swizzle = parameter
    sizes, strides = tuple(slots[size] for size in sizes), tuple(slots[stride] for stride in strides)
    return _emulator.TensorMap(buffers[buffer], element_bytes, sizes, strides, box, swizzle)
