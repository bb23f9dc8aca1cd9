"""Hands a plan to the C launcher, along with its loaded kernels and the parts of torch that it calls."""

import functools
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from trilith._runtime.arguments import torch_dtype
from trilith._runtime.kernel import Kernel
from trilith._runtime.older_files import may_start_early, refuse_races
from trilith._runtime.plan import Argument, Integer, Launch, Parameter, Plan, Pointer, Turn
from trilith.dialect.targets import ALL_TARGETS

try:
    from trilith._runtime._launcher import OPERATIONS, Device, Launcher
except ModuleNotFoundError:
    raise RuntimeError("trilith's C launcher, which GPU tensors need, is not built: run `pip install .`") from None

_CUDA_LIBRARY = "libcuda.so.1"
_NONE = -1  # for a dynamic size, and for the rank of a result that needs no view
_STRIDED = -2  # ahead of such an argument's words
_LOOP = -3  # in place of a kernel, ahead of the launches that repeat
_POINTER, _INTEGER, _TENSOR_MAP, _TURN = range(4)
# Workspaces up to this size share one allocation. Larger ones would gain no time, and need a large free block.
_SMALL_BYTES = 8 << 20


@dataclass(frozen=True)
class Gpu:
    """One device, as the driver and as torch know it."""

    driver: Device
    is_hip: bool
    device: torch.device
    multiprocessors: int
    allocate: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]  # on the current device
    current_device: Callable[[], int]
    current_stream: Callable[[int], int]
    _functions: dict[tuple[bytes, str, int], int] = field(default_factory=dict)

    def dynamic_bytes(self, shared_bytes: int) -> int:
        """A code object declares its shared memory itself."""
        return 0 if self.is_hip else shared_bytes

    def function(self, kernel: Kernel) -> int:
        """A kernel is loaded once and for good, since a captured graph may outlive its program."""
        key = (kernel._image, kernel.name, self.dynamic_bytes(kernel.shared_bytes))
        if key not in self._functions:
            refuse_races(kernel)
            self._functions[key] = self.driver.load(*key)
        return self._functions[key]


@functools.cache
def open_gpu(target: str, index: int) -> Gpu:
    is_hip = ALL_TARGETS[target].vendor == "amd"
    driver = Device(_loaded_hip_library() if is_hip else _CUDA_LIBRARY, is_hip, index)
    multiprocessors = torch.cuda.get_device_properties(index).multi_processor_count
    # What the code that torch.compile generates calls. Their public wrappers take longer than a launch does.
    native: Any = torch._C
    hooks = native._dynamo.guards._empty_strided_cuda, native._cuda_getDevice, native._cuda_getCurrentRawStream
    return Gpu(driver, is_hip, torch.device("cuda", index), multiprocessors, *hooks)


def _loaded_hip_library() -> str:
    """torch may bring a HIP runtime of its own, and its streams mean nothing to any other copy."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "/libamdhip64.so" in line:
            return line[line.index("/") :]
    return "libamdhip64.so"


def make_launcher(plan: Plan, kernels: Sequence[Kernel], gpu: Gpu) -> Launcher:
    words = array("q", _words(plan, {kernel.name: kernel for kernel in kernels}, gpu)).tobytes()
    dtypes = [argument.dtype for argument in plan.arguments] + [each.dtype for each in plan.allocations] + ["uint8"]
    hooks = gpu.allocate, gpu.current_device, gpu.current_stream
    return Launcher(gpu.driver, gpu.device, words, tuple(map(torch_dtype, dtypes)), *hooks)


def _words(plan: Plan, kernels: Mapping[str, Kernel], gpu: Gpu) -> Iterator[int]:
    """The plan in the order in which launcher/accept.c and launcher/issue.c read it."""
    slots = sum(argument.measurement_count for argument in plan.arguments) + 1 + len(plan.steps)
    yield from (len(plan.arguments), slots, max((len(launch.parameters) for launch in plan.launches), default=0))
    for argument in plan.arguments:
        yield from _argument_words(argument)
    yield from (gpu.multiprocessors, len(plan.steps))
    for operation, a, b, c in plan.steps:
        yield from (OPERATIONS.index(operation), a, b, c)
    yield _SMALL_BYTES
    returned = {result.buffer for result in plan.results}
    for buffer, (dtype, shape) in enumerate(plan.allocations, len(plan.arguments)):
        yield from (0 if buffer in returned else torch_dtype(dtype).itemsize, *_counted(shape))
    yield sum(1 if turn else len(launches) for turn, launches in plan.stretches())
    for turn, launches in plan.stretches():
        words = [word for launch in launches for word in _launch_words(launch, kernels[launch.kernel], gpu)]
        yield from (_LOOP, turn.turns, *_counted(words)) if turn else words
    yield len(plan.results)
    for buffer, view in plan.results:
        yield buffer
        yield from [_NONE] if view is None else _counted(view)


def _launch_words(launch: Launch, kernel: Kernel, gpu: Gpu) -> Sequence[int]:
    _, blocks, threads, shared_bytes, parameters = launch
    passed = _counted([word for parameter in parameters for word in _parameter_words(parameter)])
    return gpu.function(kernel), may_start_early(kernel), blocks, threads, gpu.dynamic_bytes(shared_bytes), *passed


def _argument_words(argument: Argument) -> Sequence[int]:
    shape = _counted([_NONE if size is None else size for size in argument.shape])
    if not argument.free:
        return shape
    is_free = [axis in argument.free for axis in reversed(range(len(argument.shape)))]
    return _STRIDED, *shape, torch_dtype(argument.dtype).itemsize, argument.aligned, len(argument.free), *is_free


def _parameter_words(parameter: Parameter) -> Sequence[int]:
    if isinstance(parameter, Pointer):
        return _POINTER, parameter.buffer
    if isinstance(parameter, Integer):
        return _INTEGER, parameter.slot
    if isinstance(parameter, Turn):
        return (_TURN,)
    buffer, element_bytes, sizes, strides, box, swizzle = parameter
    return _TENSOR_MAP, buffer, element_bytes, swizzle, *_counted(sizes), *strides, *box


def _counted(words: Sequence[int]) -> Sequence[int]:
    return len(words), *words
