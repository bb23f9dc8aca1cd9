"""A call's tensors: checking them against a plan, giving them the layout that kernels assume, and making the others."""

from array import array
from collections.abc import Collection, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trilith._runtime.plan import Argument, Plan

TRACED_FOR = "the program was traced for sizes such that"  # how the message of a graph's guard starts

ALIGNMENT = 16


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def check_arguments(arguments: Sequence[Argument], inputs: Sequence[Tensor]) -> torch.device:
    """The device that all of the inputs are on."""
    if len(inputs) != len(arguments):
        names = ", ".join(argument.name for argument in arguments)
        raise TypeError(f"found {len(inputs)} arguments, expected {len(arguments)} ({names})")
    for (name, dtype, shape, *_), value in zip(arguments, inputs, strict=True):
        if not isinstance(value, Tensor):
            raise TypeError(f"{name}: found {type(value).__name__}, expected a tensor")
        if value.layout != torch.strided or value.is_nested:
            found = "a nested tensor" if value.is_nested else value.layout
            raise TypeError(f"{name}: found {found}, expected a dense tensor")
        if value.dtype != torch_dtype(dtype):
            raise TypeError(f"{name}: found {value.dtype}, expected {torch_dtype(dtype)}")
        if value.dim() != len(shape) or any(size not in (None, value.shape[axis]) for axis, size in enumerate(shape)):
            expected = ", ".join("any" if size is None else str(size) for size in shape)
            raise ValueError(f"{name}: found shape {list(value.shape)}, expected [{expected}]")
        if value.device != inputs[0].device:
            raise ValueError(
                f"{name}: found device {value.device}, expected {inputs[0].device} like {arguments[0].name}"
            )
    return inputs[0].device if inputs else torch.device("cpu")


def check_device(arguments: Sequence[Argument], device: torch.device) -> None:
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"{arguments[0].name}: found device {device}, expected a GPU or the CPU")


def check_updated(arguments: Sequence[Argument], inputs: Sequence[Tensor], updated: Iterable[int]) -> None:
    """A trace takes its inputs to lie apart, so one would not see a write to another."""
    for number, other in sharing(inputs, updated):
        raise _shared(arguments[number].name, arguments[other].name)


def set_apart(names: Sequence[str], inputs: Sequence[Tensor], updated: Collection[int]) -> list[Tensor]:
    """Copies each input that shares memory with an updated one, so that it is read as it was before the call."""
    for number in updated:
        shape, strides = inputs[number].shape, inputs[number].stride()
        if 0 not in shape and any(size > 1 and not stride for size, stride in zip(shape, strides, strict=True)):
            expected = "memory for each element, since it is updated in place"
            raise ValueError(f"{names[number]}: found strides {list(strides)}, expected {expected}")
    apart = list(inputs)
    for number, other in sharing(inputs, updated):
        if other in updated:
            raise _shared(names[number], names[other])
        apart[other] = contiguous_copy(inputs[other])
    return apart


def sharing(inputs: Sequence[Tensor], updated: Iterable[int]) -> list[tuple[int, int]]:
    """The position of each updated input, with that of each other input that has some of its memory."""
    storages = [tensor.untyped_storage().data_ptr() for tensor in inputs]
    pairs = [(own, other) for own in updated for other, each in enumerate(storages) if each == storages[own]]
    return [(a, b) for a, b in pairs if a != b and np.shares_memory(_footprint(inputs[a]), _footprint(inputs[b]))]


def neighbours(examples: Sequence[Tensor], updated: Iterable[int]) -> bytes:
    """What a launcher needs to see that inputs like these share no memory either. See launcher/accept.c."""
    sizes, starts = [reach(each) * each.element_size() for each in examples], [each.data_ptr() for each in examples]
    pairs = [(a, b) for a in updated for b, size in enumerate(sizes) if a != b and sizes[a] and size]
    return array("q", [word for a, b in pairs for word in (a, b, sizes[a], sizes[b], starts[b] - starts[a])]).tobytes()


def _shared(updated: str, other: str) -> ValueError:
    return ValueError(f"{updated}: found memory that {other} shares, expected its own, since it is updated in place")


def _footprint(tensor: Tensor) -> Any:
    """An array over the same addresses, which must never be read."""
    size = tensor.element_size()
    layout = {"shape": tuple(tensor.shape), "strides": tuple(size * each for each in tensor.stride())}
    interface = {"version": 3, "typestr": f"|V{size}", "data": (tensor.data_ptr() or 1, True), **layout}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def is_packed(tensor: Tensor, alignment: int = ALIGNMENT) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % alignment == 0


def reach(tensor: Tensor) -> int:
    """How many elements of its storage lie from its first to its last."""
    steps = ((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return 1 + sum(steps) if tensor.numel() else 0


def elements_past_alignment(tensor: Tensor) -> int:
    return min(tensor.data_ptr() % ALIGNMENT // tensor.element_size(), int(tensor.storage_offset()))


def measurements(argument: Argument, tensor: Tensor) -> list[int]:
    """Those of `packed(argument, tensor)`, without making a copy."""
    if not argument.free:
        return list(tensor.shape)
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    if (layout := _layout(argument, tensor) or _layout(argument, copy)) is None:
        expected = f"strides along the axes {list(argument.free)} that are multiples of {ALIGNMENT} bytes"
        raise ValueError(f"{argument.name}: found strides {list(tensor.stride())}, expected {expected}")
    return [*tensor.shape, *layout]


def _layout(argument: Argument, tensor: Tensor) -> list[int] | None:
    """A strided argument's strides and offset, or None if it cannot take the tensor. So does launcher/accept.c.

    An axis of size 1 has no stride of its own. If it is free, it takes that of the axes which follow it.
    """
    strides, expected = dict.fromkeys(argument.free, 0), 1
    unknown = None  # a free axis that has no stride yet
    for axis in reversed(range(tensor.dim())):
        unknown = axis if axis in strides else unknown
        if tensor.shape[axis] > 1:
            if unknown is not None:
                strides[unknown] = expected = tensor.stride(axis)
            if tensor.stride(axis) != expected:
                return None
            unknown, expected = None, expected * tensor.shape[axis]
    if not argument.aligned:
        return [*strides.values(), elements_past_alignment(tensor)]
    places = [tensor.data_ptr(), *(stride * tensor.element_size() for stride in strides.values())]
    return None if any(place % ALIGNMENT for place in places) else list(strides.values())


def packed(argument: Argument, tensor: Tensor) -> Tensor:
    """The tensor's elements, laid out as the argument has them: copied only if they are not."""
    tensor = tensor.detach()
    if _layout(argument, tensor) is not None if argument.free else is_packed(tensor):
        return tensor
    if argument.donated:  # The update would go to the copy, and be lost.
        found = f"strides {list(tensor.stride())}, {tensor.data_ptr() % ALIGNMENT} bytes past an aligned address"
        expected = f"a contiguous tensor aligned to {ALIGNMENT} bytes, since it is updated in place"
        raise ValueError(f"{argument.name}: found {found}, expected {expected}")
    return contiguous_copy(tensor)


def contiguous_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def allocations(plan: Plan, slots: Sequence[int], device: torch.device | str) -> list[Tensor]:
    return [
        torch.empty([slots[size] for size in shape], dtype=torch_dtype(dtype), device=device)
        for dtype, shape in plan.allocations
    ]


def results_among(buffers: Sequence[Tensor], plan: Plan, slots: Sequence[int]) -> Tensor | tuple[Tensor, ...]:
    found = [
        buffers[n] if view is None else buffers[n].view([slots[size] for size in view]) for n, view in plan.results
    ]
    return found[0] if len(found) == 1 else tuple(found)
