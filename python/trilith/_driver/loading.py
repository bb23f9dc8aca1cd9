"""`trilith.load`. It needs neither MLIR nor LLVM.

A file's index is {"programs": {target: description}}. A description is what a program's `_store` gave: a JSON object
whose "kind" names a row of `_KINDS`, and which may hold members of the file and other descriptions.
"""

import os
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch

from trilith._driver.portable import PortableFunction
from trilith._driver.retracing import TracedProgram
from trilith._driver.tile_program import TileProgram
from trilith._runtime import Program, archive, current_target
from trilith._runtime.aten import Call
from trilith._runtime.iree_program import IreeProgram
from trilith._runtime.mixed import MixedProgram
from trilith._runtime.targeting import gpu_target
from trilith._runtime.wiring import Wiring
from trilith._torch.gradients import CheckedKernels
from trilith.dialect.errors import CompileError
from trilith.dialect.targets import ALL_TARGETS, find_target


def load(path: str | os.PathLike[str], *, target: str | None = None) -> Program:
    """Reads a program that `Program.save` wrote. It runs without MLIR or LLVM, on a GPU or on the emulator.

    A file that is truncated, altered, of a newer format or for another chip raises a ValueError that says which.

    Args:
        path: the file. It holds code that the GPU will run, so load only what you trust.
        target: one of those that the file holds. By default it is that of an enclosing `emulate` block, or else the
            best that the current GPU can run, or else, with no GPU, the one that the program was compiled for.
    """
    with archive.reading(path) as reader:
        programs = reader.index["programs"]
        try:
            return restore(programs[_choose(programs, target)], reader)
        except ValueError as error:
            raise ValueError(f"{os.fspath(path)}: {error}") from None


def restore(description: Any, reader: archive.Reader) -> Program:
    if (kind := description["kind"]) not in _KINDS:
        expected = ", ".join(_KINDS)
        raise ValueError(f"a newer trilith saved this file: found a program of the kind {kind!r}, expected {expected}")
    return _KINDS[kind](description, reader)


def _choose(held: Collection[str], target: str | None) -> str:
    found = f"the file is for another chip: found code for {', '.join(held)}"
    target = current_target(torch.device("cpu")) if target is None else find_target(target).name
    if target is not None:
        if target not in held:
            raise ValueError(f"{found}, expected {target}")
        return target
    if not torch.cuda.is_available():
        return next(iter(held))
    index, runnable = torch.cuda.current_device(), []
    with suppress(ValueError):
        runnable.append(current_target(torch.device("cuda", index)))
    for name in ALL_TARGETS:
        with suppress(ValueError):
            runnable.append(gpu_target(index, name))
    for candidate in runnable:
        if candidate in held:
            return str(candidate)
    gpu = f"cuda:{index} ({torch.cuda.get_device_properties(index).name})"
    can_run = ", ".join(dict.fromkeys(map(str, runnable))) or "none of trilith's targets"
    raise ValueError(f"{found}, but {gpu} runs {can_run}. To use the emulator, name a target")


class _LoadedKernels(CheckedKernels):
    """Each part stays packed until it is needed: a GPU call reads neither the IR nor the emulator's kernels."""

    def __init__(self, target: str, parts: dict[str, bytes]) -> None:
        super().__init__({"target": target, "plan": archive.unpack(parts["plan"])})
        self._parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return _LoadedKernels, (self._target, self._parts)

    @cached_property
    def _stages(self) -> Any:
        return archive.unpack(self._parts["stages"])

    @cached_property
    def _code(self) -> Any:
        return archive.unpack(self._parts["code"])

    def _described_kernels(self) -> Any:
        return archive.unpack(self._parts["emulated"])


def _restore_kernels(description: Any, reader: archive.Reader) -> Program:
    parts = {name: reader.bytes(member) for name, member in description["parts"].items()}
    return _LoadedKernels(description["target"], parts)


def _restore_function(description: Any, reader: archive.Reader) -> Program:
    program, constants = restore(description["program"], reader), tuple(map(reader.tensor, description["constants"]))
    function = PortableFunction(program, tuple(description["names"]), constants, tuple(description["transposed"]))
    function._refusal = description.get("refusal", "its file does not say what was detached. Compile and save it again")
    return function


def _restore_tile(description: Any, reader: archive.Reader) -> Program:
    return TileProgram(restore(description["program"], reader), description["name"])


def _restore_traces(description: Any, reader: archive.Reader) -> Program:
    small = {tuple(map(tuple, sizes)): restore(each, reader) for sizes, each in description["small"]}
    return TracedProgram(restore(description["main"], reader), small)


def _restore_mixed(description: Any, reader: archive.Reader) -> Program:
    graph, wiring = archive.unpack(reader.bytes(description["graph"])), Wiring.from_json(description["wiring"])
    if reader.version == 1:  # Nobody chose IREE's code, which is the last resort. The graph takes MLIR to read.
        with suppress(ImportError, CompileError):
            from trilith._driver.graphs.sources import compile_source

            return compile_source(graph, "<saved>", description["target"], None, "torch")
    parts = [_restore_call(each) if each["kind"] == "call" else restore(each, reader) for each in description["parts"]]
    return MixedProgram(description["target"], graph, wiring, parts)


def _restore_call(description: Any) -> Call:
    call = Call(description["name"], description["overload"], tuple(description["arguments"]), description["results"])
    try:
        call.bind(torch.device("cpu"))
    except ValueError as error:
        raise ValueError(f"{call.name!r} cannot be part of a program: {error}") from None
    return call


def _restore_ordinary(description: Any, reader: archive.Reader) -> Program:
    modules = {target: reader.bytes(member) for target, member in description["modules"].items()}
    return IreeProgram(archive.unpack(reader.bytes(description["lowered"])), modules)


_KINDS: dict[str, Callable[[Any, archive.Reader], Program]] = {
    "kernels": _restore_kernels,
    "function": _restore_function,
    "tile": _restore_tile,
    "traces": _restore_traces,
    "mixed": _restore_mixed,
    "ordinary": _restore_ordinary,
}
