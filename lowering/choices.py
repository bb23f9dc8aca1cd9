"""How a schedule is overridden and reported, both through the IR.

Each use of a schedule has a *site*, such as `nsa.for_sweep/nsa.window/1f0c6a2e9b3d`: the function that chooses it, the
op, and a digest of the target and of the op's types and attributes. A composite module's `trilith.overrides` maps a
site, or its leading parts, to new values for fields: `{"nsa.for_sweep" = {depth = 3, workgroup.warps = 4}}`. A tile
kernel's `trilith.schedule` gives its site and all the fields.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise
from typing import Any, NamedTuple, ParamSpec, TypeVar

from trilith.dialect import tile
from trilith.dialect.definition import require
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import integer
from trilith.dialect.structure import name_of, ops_of, target_of
from trilith.passes.base import PassError

OVERRIDES_ATTRIBUTE = "trilith.overrides"
SCHEDULE_ATTRIBUTE = "trilith.schedule"

Setting = bool | int | str
Settings = Mapping[str, Setting]  # by a field's path, such as `workgroup.warps` or `0.depth`
Overrides = Mapping[str, Settings]  # by site

P = ParamSpec("P")
S = TypeVar("S")


class Choice(NamedTuple):
    site: str
    settings: Settings
    overridden: tuple[str, ...]


@dataclasses.dataclass
class _Chooser:
    op: Any
    module: ir.Operation
    overrides: Overrides
    made: dict[int, Choice | None] = dataclasses.field(default_factory=dict)  # by the number of the next kernel
    reasons: list[str] | None = None  # while a schedule's function runs

    def choose(self, function: str, schedule: S, reasons: list[str]) -> S:
        parts = function, name_of(self.op), _digest(self.op)
        changes: dict[str, Setting] = {}
        for length in range(1, len(parts) + 1):
            changes |= self.overrides.get("/".join(parts[:length]), {})
        for path, value in changes.items():
            try:
                schedule = _replaced(schedule, path.split("."), value)
            except LookupError:
                fields = ", ".join(f"{name} = {old!r}" for name, old in settings_of(schedule).items())
                raise PassError(self.op, f"cannot take {path} = {value!r}: its schedule has {fields}") from None
        self.made[len(_kernels(self.module))] = Choice("/".join(parts), settings_of(schedule), tuple(changes))
        _stated.get({})["/".join(parts)] = reasons
        return schedule


_chooser: ContextVar[_Chooser | None] = ContextVar("chooser", default=None)
_stated: ContextVar[dict[str, list[str]]] = ContextVar("stated")


def function_name(module: str, function: str) -> str:
    """The first part of a site."""
    return f"{module.removeprefix('trilith.lowering.').rpartition('.')[0]}.{function}"


def tunable(function: Callable[P, S]) -> Callable[P, S]:
    """Marks a function that gives a schedule: a frozen dataclass, or a tuple of them."""
    name, path = function_name(function.__module__, function.__name__), function.__module__.partition(".")[2]
    origin = f"See {function.__name__} in {path.replace('.', '/')}.py."

    @functools.wraps(function)
    def choose(*arguments: P.args, **keywords: P.kwargs) -> S:
        chooser = _chooser.get()
        if chooser is None or chooser.reasons is not None:  # Where one calls another, the outer one is the site.
            return function(*arguments, **keywords)
        reasons = chooser.reasons = list[str]()
        try:
            return chooser.choose(name, function(*arguments, **keywords), [*reasons, origin])
        finally:
            chooser.reasons = None

    return choose


def because(reason: str) -> None:
    """States why the schedule that is being chosen is as it is, for `trilith explain`. It never reaches the IR."""
    if (chooser := _chooser.get()) and chooser.reasons is not None:
        chooser.reasons.append(reason)


def end_schedule() -> None:
    """The op's further kernels do not follow the schedule that it has chosen."""
    if chooser := _chooser.get():
        chooser.made[len(_kernels(chooser.module))] = None


@contextmanager
def stated_reasons() -> Iterator[dict[str, list[str]]]:
    """Gathers those of the ops that are lowered in this block, by site."""
    token = _stated.set(found := dict[str, list[str]]())
    try:
        yield found
    finally:
        _stated.reset(token)


@contextmanager
def choosing(op: Any, module: ir.Operation) -> Iterator[None]:
    """Applies the module's overrides while `op` is lowered, and notes each schedule on the kernels that follow it."""
    chooser = _Chooser(op, module, overrides_of(module))
    token = _chooser.set(chooser)
    try:
        yield
    except (ArithmeticError, AssertionError, LookupError, ValueError) as error:
        if not any(choice and choice.overridden for choice in chooser.made.values()):
            raise
        raise PassError(op, f"cannot be written with its overridden schedule: {error}") from error
    finally:
        _chooser.reset(token)
    for start, stop in pairwise([*chooser.made, len(_kernels(module))]):
        if (choice := chooser.made[start]) is None:
            continue
        site, settings, overridden = choice
        report = _attribute({"site": site, "settings": settings, "overridden": " ".join(overridden)})
        # Beside its products, an op may launch small kernels that make tables and follow no schedule.
        kernels = _kernels(module)[start:stop]
        for kernel in [each for each in kernels if ops_of(each, tile.Mma)] or kernels[-1:]:
            kernel.attributes[SCHEDULE_ATTRIBUTE] = report


def settings_of(schedule: object) -> dict[str, Setting]:
    return dict(_flattened(schedule))


def choices_of(kernel: tile.Kernel) -> list[Choice]:
    """A kernel that was joined from two has the choice of each."""
    teams = (team for team in tile.teams_of(kernel) if SCHEDULE_ATTRIBUTE in team.attributes)
    reports = (_value(team.attributes[SCHEDULE_ATTRIBUTE]) for team in teams)
    return [Choice(report["site"], report["settings"], tuple(report["overridden"].split())) for report in reports]


def overrides_of(module: ir.Operation) -> Overrides:
    found = _value(module.attributes[OVERRIDES_ATTRIBUTE]) if OVERRIDES_ATTRIBUTE in module.attributes else {}
    nested = isinstance(found, dict) and all(isinstance(settings, dict) for settings in found.values())
    require(nested, f"needs '{OVERRIDES_ATTRIBUTE}' to map each site to a dictionary of fields")
    return dict(found)


def set_overrides(module: ir.Operation, overrides: Overrides) -> None:
    module.attributes[OVERRIDES_ATTRIBUTE] = _attribute(overrides)


def _kernels(module: ir.Operation) -> list[tile.Kernel]:
    return [op for op in module.regions[0].blocks[0].operations if isinstance(op, tile.Kernel)]


def _digest(op: Any) -> str:
    types = [str(value.type) for value in (*op.operands, *op.results)]
    attributes = sorted(f"{name}={value}" for name, value in op.identifying_attributes().items())
    return hashlib.sha256(repr((target_of(op).name, types, attributes)).encode()).hexdigest()[:12]


def _parts(whole: Any) -> dict[str, Any] | None:
    if dataclasses.is_dataclass(whole):
        return {field.name: getattr(whole, field.name) for field in dataclasses.fields(whole)}
    if isinstance(whole, tuple):
        return {str(number): part for number, part in enumerate(whole)}
    return dict(whole) if isinstance(whole, Mapping) else None


def _flattened(whole: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Setting]]:
    if (parts := _parts(whole)) is None:
        yield ".".join(path), whole if isinstance(whole, Setting) else str(whole)
        return
    for name, part in parts.items():
        yield from _flattened(part, (*path, name))


def _replaced(whole: Any, path: list[str], value: Setting) -> Any:
    parts = _parts(whole)
    if not path and type(value) is type(whole):
        return value
    if not path or parts is None:
        raise LookupError
    name, *rest = path
    if isinstance(whole, Mapping):  # It holds counts, and one that it lacks is 0.
        return parts | {name: _replaced(parts.get(name, 0), rest, value)}
    parts[name] = _replaced(parts[name], rest, value)
    return tuple(parts.values()) if isinstance(whole, tuple) else dataclasses.replace(whole, **{name: parts[name]})


def _attribute(value: Setting | Mapping[str, Any]) -> ir.Attribute:
    if isinstance(value, Mapping):
        return ir.DictAttr.get({name: _attribute(each) for name, each in value.items()})
    if isinstance(value, bool):
        return ir.BoolAttr.get(value)
    return ir.IntegerAttr.get(integer(64), value) if isinstance(value, int) else ir.StringAttr.get(value)


def _value(attribute: ir.Attribute) -> Any:
    if isinstance(attribute, ir.DictAttr):
        return {each.name: _value(each.attr) for each in attribute}
    return attribute.value if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.StringAttr) else None
