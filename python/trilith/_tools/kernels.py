"""What a program launches for one call, on a chip that need not be at hand."""

from math import prod
from typing import NamedTuple

from torch import Tensor

from trilith._runtime import Program
from trilith._runtime.arguments import measurements, torch_dtype
from trilith._runtime.plan import Plan, Turn
from trilith._runtime.plan_reader import read_plan
from trilith._tools.capture import Call
from trilith.dialect import tile
from trilith.dialect.context import mlir_context
from trilith.dialect.mlir import ir
from trilith.dialect.structure import ops_of
from trilith.lowering.choices import Choice, Settings, choices_of

WARPS = "workgroup.warps"


class Launch(NamedTuple):
    kernel: str
    workgroups: int
    threads: int
    choice: Choice | None
    warps: int  # without the producers
    multiplies: bool
    buffers: list[tuple[str, int]]  # each one's bytes, with an argument's name or an empty one


def launches_of(call: Call, program: Program, multiprocessors: int) -> list[Launch]:
    with mlir_context():
        module = ir.Operation.parse(program.ir("tile"))  # Its ops live only as long as this handle.
        kernels = ops_of(module, tile.Kernel)
        schedules = {kernel.sym_name: _schedule(kernel) for kernel in kernels}
        plan = read_plan(ir.Operation.parse(program.ir("simt")).operation)
    given = call.fields | {name: value for name, value, _ in call.operator.operands(call.fields)}
    shapes = [_shape(argument.shape, given[argument.name]) for argument in plan.arguments]
    pairs = zip(plan.arguments, shapes, strict=True)
    measured = [measurements(each, given[each.name]) if each.free else shape for each, shape in pairs]
    slots = plan.evaluate(measured, multiprocessors)
    described = [(each.name, each.dtype, shape) for each, shape in zip(plan.arguments, shapes, strict=True)]
    described += [("", dtype, [slots[size] for size in shape]) for dtype, shape in plan.allocations]
    buffers = [(name, prod(shape) * torch_dtype(dtype).itemsize) for name, dtype, shape in described]
    launches = []
    for launch, _ in plan.issued(slots):
        # A loop's turns each take the whole of its workspace, and a share of any other buffer.
        turns, own = (slots[launch.turn.turns], _workspace(plan, launch.turn)) if launch.turn else (1, set())
        used = [(buffers[each][0], buffers[each][1] // (1 if each in own else turns)) for each in launch.buffers]
        launches.append(Launch(launch.kernel, slots[launch.blocks], launch.threads, *schedules[launch.kernel], used))
    return launches


def _workspace(plan: Plan, turn: Turn) -> set[int]:
    """The buffers that only the launches of this loop know."""
    known = {each for launch in plan.launches if launch.turn != turn for each in launch.buffers}
    known |= {*range(len(plan.arguments)), *(result.buffer for result in plan.results)}
    return {each for launch in plan.launches for each in launch.buffers} - known


def _schedule(kernel: tile.Kernel) -> tuple[Choice | None, int, bool]:
    """Of a kernel that was joined from two, the first one's."""
    return next(iter(choices_of(kernel)), None), tile.teams_of(kernel)[0].warps, bool(ops_of(kernel, tile.Mma))


def body_that_runs(settings: Settings, warps: int | None = None) -> Settings:
    """NSA's selection has a second body, with a schedule of its own. Where both run, a kernel's warps tell which."""
    is_second = not settings.get("partials.after_queries") or warps == settings[f"partials.{WARPS}"] != settings[WARPS]
    by_keys = bool(settings.get("keys_outermost")) and is_second
    return {path: each for path, each in settings.items() if path.startswith("partials.") == by_keys}


def part_that_runs(settings: Settings, warps: int) -> Settings:
    """Of a site's several schedules for different batch sizes, the one with these warps. Empty if that is not clear."""
    if not any(path.startswith("1.") for path in settings):
        return body_that_runs(settings, warps)
    prefixes = [path.removesuffix(WARPS) for path in settings if path.endswith(WARPS) and settings[path] == warps]
    return {path: each for path, each in settings.items() if len(prefixes) == 1 and path.startswith(prefixes[0])}


def _shape(declared: tuple[int | None, ...], value: Tensor | int) -> list[int]:
    """A length travels as the size of an empty tensor, and a matrix that was transposed has no dynamic axis."""
    found = value.shape if isinstance(value, Tensor) else (value, 0)
    return [found[axis] if size is None else size for axis, size in enumerate(declared)]
