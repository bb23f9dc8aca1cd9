"""A compiled program, and the two ways to get one."""

import base64
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from trilith._runtime import archive, cache
from trilith._runtime.arguments import check_arguments, check_device, measurements, packed
from trilith._runtime.kernel import Kernel
from trilith._runtime.plan import Integer, Parameter, Plan, Pointer, Turn
from trilith._runtime.targeting import gpu_target
from trilith.dialect.targets import find_target

if TYPE_CHECKING:
    from trilith._runtime._launcher import Launcher
    from trilith._runtime.emulation import EmulatedPlan

# Few, so that persistent kernels loop even on small inputs, and odd, so that they share the work unevenly.
EMULATED_MULTIPROCESSORS = 3

Recorder: TypeAlias = Callable[..., Any]  # calls a program of kernels alone on tensors, and tells autograd
UPDATES_IN_PLACE = "it updates a tensor in place. Leave that update out of it, or train with the function itself"


class TensorMapArgument(NamedTuple):
    buffer: str
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int


class Launch(NamedTuple):
    """One kernel launch of a call. Among its arguments, a buffer is given by its name."""

    kernel: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int
    arguments: tuple[str | int | TensorMapArgument, ...]


class Program:
    """Kernels for one target and the plan that launches them. `trilith.compile` and `trilith.load` make one.

    A subclass that holds other programs can be saved if it overrides `_store` and `_for_target`.
    """

    _ready: "tuple[Launcher, ...]" = ()  # its launchers, in a form that another thread cannot change under a loop

    def __init__(self, lowered: Mapping[str, Any]) -> None:
        self._lowered = lowered
        self._target: str = lowered["target"]
        self._plan = Plan.from_json(lowered["plan"])
        self._launchers: dict[torch.device, Launcher] = {}
        self._derived: dict[Hashable, Any] = {}  # the programs that train it

    def __call__(self, *inputs: Tensor) -> Any:
        """Runs on the inputs' GPU, or on the emulator for CPU tensors. Gives one tensor, or a tuple of several."""
        for launcher in self._ready:
            if (results := launcher(*inputs)) is not None:
                return results
        return self._check_and_run(inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy loads its kernels for itself, so a model that holds a program can be deep-copied and pickled."""
        return Program, (self._lowered,)

    def __repr__(self) -> str:
        names = ", ".join(argument.name for argument in self._plan.arguments)
        return f"<trilith.Program ({names}) for {self._target}>"

    @property
    def target(self) -> str:
        return self._target

    def ir(self, stage: str) -> str:
        """The text of a stage, with source locations: composite, tile, scheduled, simt or llvm."""
        if stage == "llvm":
            return str(self._code["llvm"])
        if stage not in self._stages:
            expected = ", ".join(dict.fromkeys([*self._stages, "llvm"]))
            raise ValueError(f"stage: found {stage!r}, expected one of {expected}")
        return self._stages[stage]

    @cached_property
    def kernels(self) -> tuple[Kernel, ...]:
        shared = {launch.kernel: launch.shared_bytes for launch in self._plan.launches}
        return tuple(
            Kernel(
                code["name"],
                shared[code["name"]],
                code["assembly"],
                self._target,
                base64.b64decode(code["image"]),
                code["registers"],
                code["spill_bytes"],
            )
            for code in self._code["kernels"]
            if code["name"] in shared
        )

    def launches(self, *inputs: Tensor) -> tuple[Launch, ...]:
        """What a call on these inputs would launch. Nothing runs, so meta tensors will do."""
        slots = self._evaluate(inputs, check_arguments(self._plan.arguments, inputs))
        return tuple(
            Launch(
                kernel,
                (slots[blocks], 1, 1),
                (threads, 1, 1),
                shared_bytes,
                tuple(self._describe(parameter, slots, turn) for parameter in parameters),
            )
            for (kernel, blocks, threads, shared_bytes, parameters), turn in self._plan.issued(slots)
        )

    def save(self, path: str | os.PathLike[str], *, targets: Iterable[str] | None = None) -> None:
        """Writes one file for `trilith.load`, with the machine code and any weights that the program keeps.

        Args:
            path: the file, which is replaced atomically. After a failure it is as it was.
            targets: those to save code for, by default the program's own. Others are compiled from its composite IR.
        """
        if isinstance(targets, str):
            raise TypeError(f"targets: found the string {targets!r}, expected a list of names")
        names = [self.target] if targets is None else [find_target(name).name for name in targets]
        if not names:
            raise ValueError("targets: found none, expected at least one")
        names.sort(key=lambda name: name != self.target)  # With no GPU to decide, `load` takes the first.
        programs = {name: self if name == self.target else self._for_target(name) for name in names}
        with archive.writing(path) as writer:
            writer.index["programs"] = {name: program._store(writer) for name, program in programs.items()}

    @cached_property
    def _updates(self) -> Mapping[int, Iterable[int]]:
        """The arguments that a call overwrites, each with those from which its new contents are computed."""
        arguments = self._plan.arguments
        return {number: range(len(arguments)) for number, each in enumerate(arguments) if each.donated}

    @cached_property
    def _refusal(self) -> str | None:
        """Why it cannot be trained."""
        if "composite" not in self._stages:
            return "it was not compiled from composite ops. Give it a backward pass with a torch.autograd.Function"
        return UPDATES_IN_PLACE if self._updates else None

    def _record(self, record: Recorder, inputs: Sequence[Tensor]) -> Any:
        """A call that autograd can follow."""
        return record(self, *inputs)

    def _for_target(self, target: str) -> "Program":
        """The same program, compiled for another target."""
        if "composite" not in self._stages:
            reason = f"the program was compiled from IR of the {next(iter(self._stages))} stage"
            raise ValueError(f"targets: found {target}, expected {self._target} alone, since {reason}")
        return program_from_ir(self._stages["composite"], target)

    def _store(self, writer: archive.Writer) -> dict[str, Any]:
        """Adds its members to a file, and gives the description from which `_driver/loading.py` restores it."""
        parts = {"plan": self._plan.to_json(), "stages": dict(self._stages), "code": dict(self._code)}
        if "simt" in self._stages:
            parts["emulated"] = self._described_kernels()
        members = {name: writer.add_bytes(archive.pack(part)) for name, part in parts.items()}
        return {"kind": "kernels", "target": self._target, "parts": members}

    def _check_and_run(self, inputs: Sequence[Tensor]) -> Any:
        """Takes the calls that no launcher would: the first on a GPU, the emulator's, and those with a fault."""
        device = check_arguments(self._plan.arguments, inputs)
        check_device(self._plan.arguments, device)
        slots = self._evaluate(inputs, device)
        inputs = list(map(packed, self._plan.arguments, inputs))
        if device.type == "cpu":
            return self._emulated.run(inputs, slots)
        with torch.cuda.device(device):
            results = self._launcher(device)(*inputs)
        if results is None:
            found = ", ".join(type(tensor).__name__ for tensor in inputs)
            raise TypeError(f"found arguments of the types {found}, expected tensors that hold their own GPU memory")
        return results

    def _specialized(self, examples: Sequence[Tensor]) -> "Launcher | None":
        """After a call on a GPU, a launcher that trusts its inputs to differ from these only in their addresses."""
        return next(filter(None, (launcher.specialized(*examples) for launcher in self._ready)), None)

    def _evaluate(self, inputs: Sequence[Tensor], device: torch.device) -> list[int]:
        count = EMULATED_MULTIPROCESSORS
        if device.type == "cuda":
            count = torch.cuda.get_device_properties(device).multi_processor_count
        return self._plan.evaluate(list(map(measurements, self._plan.arguments, inputs)), count)

    def _launcher(self, device: torch.device) -> "Launcher":
        if device not in self._launchers:
            from trilith._runtime.gpu import make_launcher, open_gpu

            gpu = open_gpu(gpu_target(device.index, self._target), device.index)
            self._launchers[device] = make_launcher(self._plan, self.kernels, gpu)
            self._ready = tuple(self._launchers.values())
        return self._launchers[device]

    @cached_property
    def _emulated(self) -> "EmulatedPlan":
        from trilith._runtime.emulation import EmulatedPlan

        if "simt" not in self._stages:
            raise ValueError("found CPU tensors, expected GPU tensors: the emulator cannot run IR of the llvm stage")
        return EmulatedPlan(self._plan, self._described_kernels())

    def _described_kernels(self) -> Any:
        keys = [("emulated", unit["digest"]) for unit in self._lowered["units"]]
        return list(chain(*cache.fetch_kernels(keys, lambda some: _compiler().describe_kernels(self._units(some)))))

    def _machine_code(self) -> list[Any]:
        units = self._lowered["units"]

        def generate(some: list[int]) -> Any:
            return _compiler().generate_code(self._units(some), [units[number]["aliases"] for number in some])

        return list(chain(*cache.fetch_kernels([("code", unit) for unit in units], generate)))

    def _units(self, numbers: list[int]) -> list[str]:
        whole, *kernels = self._lowered[self._lowered["stages"][-1]]
        return [(kernels or [whole])[number] for number in numbers]

    def _print(self, stage: str) -> Any:
        held = stage if stage in self._stages else "simt"
        key = ("text", stage, self._lowered["digest"])
        return cache.fetch(key, lambda: _compiler().print_stage(self._lowered[held], stage))

    @cached_property
    def _stages(self) -> Mapping[str, str]:
        return cache.Lazy(self._lowered["stages"], self._print)

    @cached_property
    def _code(self) -> Mapping[str, Any]:
        return cache.Lazy(("llvm", "kernels"), lambda key: self._print(key) if key == "llvm" else self._machine_code())

    def _describe(self, parameter: Parameter, slots: Sequence[int], turn: int) -> str | int | TensorMapArgument:
        if isinstance(parameter, Turn):
            return turn
        if isinstance(parameter, Integer):
            return slots[parameter.slot]
        name = self._buffer_name(parameter.buffer)
        if isinstance(parameter, Pointer):
            return name
        sizes, strides = (tuple(slots[slot] for slot in each) for each in (parameter.sizes, parameter.strides))
        return TensorMapArgument(name, sizes, strides, parameter.box, parameter.swizzle)

    def _buffer_name(self, buffer: int) -> str:
        arguments, returned = self._plan.arguments, [result.buffer for result in self._plan.results]
        if buffer < len(arguments):
            return arguments[buffer].name
        if buffer in returned:
            return f"result {returned.index(buffer)}"
        return f"workspace {sum(earlier not in returned for earlier in range(len(arguments), buffer))}"


def program_from_ir(
    ir: str, target: str | None = None, filename: str = "<input>", default: str | None = None
) -> Program:
    """Compiles IR of any stage. Where the IR names its target, `target` must agree with it and `default` yields."""
    key = ("ir", ir, filename, "" if target is None else find_target(target).name, default or "")
    return Program(cache.fetch_parts(key, lambda: _lower(lambda: ir, filename, target, default)))


_programs: dict[tuple[Hashable, str], Program] = {}


def cached_program(key: Hashable, build: Callable[[], str], target: str) -> Program:
    """The one program for a key whose `repr` determines the IR. Only a miss on disk too calls `build` for that IR."""
    program = _programs.get((key, target))
    if program is None:
        on_disk = ("key", repr(key), find_target(target).name)
        lowered = cache.fetch_parts(on_disk, lambda: _lower(build, "<built>", target))
        program = _programs.setdefault((key, target), Program(lowered))
    return program


def programs_in_use() -> list[Program]:
    """Those that `cached_program` has given out, oldest first."""
    return list(_programs.values())


def _lower(build: Callable[[], str], filename: str, target: str | None, default: str | None = None) -> Any:
    from trilith.lowering import workers

    workers.start()  # They import the compiler while this process does, and while it writes the kernels.
    return _compiler().lower_to_simt(build(), filename, target, default)


def _compiler() -> Any:
    from trilith._runtime import compiler

    return compiler
