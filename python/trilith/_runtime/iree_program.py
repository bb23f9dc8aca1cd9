"""A part of a graph that IREE compiles and runs, on tensors that stay in torch's memory."""

import base64
import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trilith._runtime import archive, cache
from trilith._runtime.arguments import allocations, is_packed
from trilith._runtime.kernel import Kernel
from trilith._runtime.program import Program
from trilith._runtime.targeting import gpu_target
from trilith.lowering.iree.compiler import CPU, compile_linalg, options

_ALIGNMENT = 64  # what IREE's code assumes of a buffer
_lock = threading.RLock()  # for IREE's contexts, and its device's one stream


class IreeProgram(Program):
    """Its plan launches nothing: it checks the arguments, and its allocations are the results."""

    def __init__(self, lowered: dict[str, Any], modules: dict[str, bytes] | None = None) -> None:
        super().__init__(lowered)
        self._modules = dict(modules or {})  # IREE's bytecode, by target
        self._functions: dict[torch.device, tuple[Any, Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return IreeProgram, (self._lowered, self._modules)

    @functools.cached_property
    def kernels(self) -> tuple[Kernel, ...]:
        return ()

    def bind(self, device: torch.device) -> Callable[..., Any]:
        """The function of its operands. There may be none, and so they cannot tell the device."""

        def run(*inputs: Tensor) -> Any:
            results = self._run(inputs, device)
            return results[0] if len(results) == 1 else results

        return run

    def _run(self, inputs: Sequence[Tensor], device: torch.device) -> list[Tensor]:
        results = allocations(self._plan, self._evaluate(inputs, device), device)
        if not any(result.numel() for result in results):
            return results
        if device.type == CPU:
            self._invoke([*map(_packed, inputs), *results], device)
            return results
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError("a CUDA graph cannot capture IREE's code, for which the host waits")
            tensors = [*map(_packed, inputs), *results]
            # IREE has a stream of its own. It must find the inputs written, and the results' memory no longer in use.
            torch.cuda.current_stream().synchronize()
            self._invoke(tensors, device)
        return results

    def _invoke(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        """Returns once the device has finished, so whatever torch does next, on any stream, finds the results."""
        runtime = _runtime()
        with _lock:
            context, function = self._function(device)
            arguments = runtime.VmVariantList(len(tensors))
            for tensor in tensors:
                arguments.push_ref(_view(tensor, _open(device)))
            context.invoke(function, arguments, runtime.VmVariantList(len(self._plan.results)))

    def _function(self, device: torch.device) -> tuple[Any, Any]:
        if device not in self._functions:
            target = CPU if device.type == CPU else gpu_target(device.index, self._target)
            runtime, instance = _runtime(), _instance()
            module = runtime.VmModule.copy_buffer(instance, self._module(target))
            context = runtime.VmContext(instance, [runtime.create_hal_module(instance, _open(device)), module])
            self._functions[device] = context, module.lookup_function("main")
        return self._functions[device]

    def _module(self, target: str) -> bytes:
        if target not in self._modules:
            text = self._lowered["linalg"]
            key = ("iree", text, *options(target))
            encoded = cache.fetch(key, lambda: base64.b64encode(compile_linalg(text, target)).decode())
            self._modules[target] = base64.b64decode(encoded)
        return self._modules[target]

    def _for_target(self, target: str) -> Program:
        return IreeProgram({**self._lowered, "target": target}, self._modules)

    def _store(self, writer: archive.Writer) -> dict[str, Any]:
        targets = (self._target, CPU) if self._plan.results else ()
        modules = {target: writer.add_bytes(self._module(target)) for target in targets}
        return {"kind": "ordinary", "lowered": writer.add_bytes(archive.pack(self._lowered)), "modules": modules}


def _packed(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().resolve_neg()
    return tensor if is_packed(tensor, _ALIGNMENT) else tensor.clone(memory_format=torch.contiguous_format)


def _view(tensor: Tensor, device: Any) -> Any:
    """The same memory, as IREE sees it. An empty tensor has no address, and so borrows one."""
    if tensor.numel():
        return device.from_dlpack_capsule(torch._C._to_dlpack(tensor), memory_access=int(_runtime().MemoryAccess.ALL))
    spare = _view(tensor.new_empty(1), device)
    return _runtime().HalBufferView(spare.get_buffer(), list(tensor.shape), spare.element_type)


def _runtime() -> Any:
    try:
        import iree.runtime
    except ModuleNotFoundError:
        raise RuntimeError(
            "this program needs IREE's runtime, which was not found: install iree-base-runtime"
        ) from None
    return iree.runtime


@functools.cache
def _instance() -> Any:
    _runtime()._binding.disable_leak_checker()  # Devices and programs live until the process ends.
    return _runtime().VmInstance()


@functools.cache
def _open(device: torch.device) -> Any:
    """IREE's CUDA and HIP drivers number the devices as torch does, and share its primary context."""
    if device.type == CPU:
        return _runtime().get_driver("local-task").create_default_device()
    if torch.version.hip:
        from trilith._runtime.gpu import _loaded_hip_library

        # IREE looks for an unversioned name, which ROCm's wheels lack, and must share torch's copy in any case.
        if os.path.isabs(library := _loaded_hip_library()):
            os.environ.setdefault("IREE_HIP_DYLIB_PATH", f"file:{library}")
    driver = _runtime().get_driver("hip" if torch.version.hip else "cuda")
    return driver.create_device(driver.query_available_devices()[device.index], None)
