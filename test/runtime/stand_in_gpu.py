"""A machine with two GPUs that run nothing: the stand-in driver, and the parts of torch.cuda that the runtime uses."""

import contextlib
import ctypes
import importlib.util
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from test.runtime.stand_in_hip import HipRuntime, find_headers

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "launcher"
LAUNCHER = "trilith._runtime._launcher"
MULTIPROCESSORS = 132
_OBSERVER = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_char_p, *[ctypes.c_uint] * 3, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)
)


class Map(ctypes.Structure):
    _fields_ = (
        ("address", ctypes.c_uint64),
        ("sizes", ctypes.c_uint64 * 5),
        ("strides", ctypes.c_uint64 * 4),
        ("box", ctypes.c_uint32 * 5),
        *((name, ctypes.c_uint32) for name in ("rank", "element_bytes", "swizzle_bytes")),
    )


class Seen(NamedTuple):
    kernel: str
    blocks: int
    threads: int
    shared_bytes: int
    stream: int
    parameters: list


class OnFirstGpu(torch.Tensor):
    device = torch.device("cuda", 0)


class OnSecondGpu(torch.Tensor):
    device = torch.device("cuda", 1)


def _compile(output, *arguments):
    subprocess.run([os.environ.get("CC", "cc"), "-shared", "-fPIC", "-O1", *arguments, "-o", output], check=True)
    return output


def build_driver(folder):
    places = [Path(entry, "nvidia/cu13") for entry in sys.path] + [Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))]
    include = next((place / "include" for place in places if (place / "include/cuda.h").is_file()), None)
    if include is None:
        pytest.skip("the stand-in driver needs cuda.h, from nvidia-cuda-nvcc or the CUDA toolkit")
    # -Bsymbolic keeps the stand-in's calls to itself away from a real driver in the same process.
    return _compile(folder / "stand_in.so", f"-I{include}", "-Wl,-Bsymbolic", HERE / "stand_in_driver.c")


def build_hip_runtime(folder):
    library = folder / "stand_in_hip.so"
    if library.exists():
        return library
    includes = (f"-I{each}" for each in (find_headers(folder), SOURCES, sysconfig.get_path("include")))
    return _compile(library, *includes, "-D__HIP_PLATFORM_AMD__", "-Wl,-Bsymbolic", HERE / "stand_in_hip.c")


def ensure_launcher(folder):
    """Sources that are imported straight from a checkout come with no extension."""
    if LAUNCHER not in sys.modules and importlib.util.find_spec(LAUNCHER) is None:
        sources = SOURCES.glob("*.c")
        path = _compile(folder / "_launcher.so", f"-I{sysconfig.get_path('include')}", *sources)
        sys.modules[LAUNCHER] = importlib.util.module_from_spec(importlib.util.spec_from_file_location(LAUNCHER, path))


class Machine:
    def __init__(self, library, monkeypatch):
        from trilith._runtime import gpu

        self.library = ctypes.CDLL(str(library))
        self.seen, self.allocated = [], []
        self.current, self.streams = 0, {0: 0x7F0000001000, 1: 0x7F0000002000}
        self.launch_error = 0
        self.properties = SimpleNamespace(name="Stand-in", major=9, minor=0, multi_processor_count=MULTIPROCESSORS)
        self._signatures, self._monkeypatch, self._hip = {}, monkeypatch, None
        self._observer = _OBSERVER(self._observe)
        ctypes.c_void_p.in_dll(self.library, "observer").value = ctypes.cast(self._observer, ctypes.c_void_p).value
        for name in ("libraries_loaded", "refuse_ptx", "early_launches"):
            self.variable(name).value = 0
        self.variable("driver_version").value = 13000

        monkeypatch.setattr(gpu, "_CUDA_LIBRARY", str(library))
        monkeypatch.setattr(gpu, "_loaded_hip_library", lambda: self._open_hip(library.parent))
        monkeypatch.setattr(torch.version, "hip", None)
        monkeypatch.setattr(torch.cuda, "device", self._on_device)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: self.properties)
        monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: self.current, raising=False)
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", self.streams.__getitem__, raising=False)
        monkeypatch.setattr(torch._C._dynamo.guards, "_empty_strided_cuda", self._allocate)

    def variable(self, name):
        return ctypes.c_int.in_dll(self.library, name)

    @contextlib.contextmanager
    def green_context(self, device):
        """It is current within the block, and destroyed after it."""
        self.library.create_green_context.restype = ctypes.c_void_p
        context = ctypes.c_void_p(self.library.create_green_context(device))
        self.library.cuCtxPushCurrent_v2(context)
        try:
            yield context.value
        finally:
            self.library.cuCtxPopCurrent_v2(ctypes.byref(context))
            self.destroy(context.value)

    def destroy(self, context):
        self.library.destroy_green_context(ctypes.c_void_p(context))

    def primary_context(self, device):
        context = ctypes.c_void_p()
        self.library.cuDevicePrimaryCtxRetain(ctypes.byref(context), 100 + device)
        return context.value

    @property
    def launch_context(self):
        return ctypes.c_void_p.in_dll(self.library, "launch_context").value

    def become_amd(self, architecture="gfx950:sramecc+:xnack-"):
        self._monkeypatch.setattr(torch.version, "hip", "7.0")
        self.properties.gcnArchName = architecture

    def _open_hip(self, folder):
        self._hip = self._hip or HipRuntime(build_hip_runtime(folder), lambda: self.current, self._record)
        return self._hip.path

    def expect(self, program):
        """Parameters are read as the program's own PTX declares them. HIP has each code object's word for that."""
        for kernel in program.kernels:
            entry = kernel.assembly.partition(".entry")[2].partition(")")[0]
            declared = re.findall(r"\.param (?:\.align 64 )?\.[ub](\d+)", entry)
            kinds = {"64": ctypes.c_uint64, "32": ctypes.c_int32, "8": Map}
            self._signatures[kernel.name] = [kinds[bits] for bits in declared]
        return program

    def _observe(self, name, blocks, threads, shared_bytes, stream, pointers):
        kinds = self._signatures.get(name.decode(), ())
        copies = [kind.from_buffer_copy(kind.from_address(pointers[number])) for number, kind in enumerate(kinds)]
        parameters = [getattr(copy, "value", copy) for copy in copies]
        return self._record(name.decode(), blocks, threads, shared_bytes, stream, parameters)

    def _record(self, *launch):
        self.seen.append(Seen(*launch))
        return self.launch_error

    def _allocate(self, sizes, strides, dtype):
        self.allocated.append((self.current, sizes))
        return torch._C._dynamo.guards._empty_strided_cpu(sizes, strides, dtype)

    @contextlib.contextmanager
    def _on_device(self, device):
        before, self.current = self.current, device.index
        try:
            yield
        finally:
            self.current = before
