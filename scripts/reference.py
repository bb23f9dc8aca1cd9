"""Writes docs/reference.md from the definitions of the dialects and passes: `python scripts/reference.py`."""

import dataclasses
import importlib
import inspect
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trilith._cli.pass_names import _UPSTREAM, _all_passes, _options
from trilith.dialect.context import DIALECTS
from trilith.dialect.definition import ElementType, Floats, Ints, Op, Region, Result, Symbol, Value
from trilith.dialect.effects import Effects
from trilith.dialect.fields import Field
from trilith.dialect.mlir import ext

PAGE = Path(__file__).parents[1] / "docs/reference.md"

_INTRODUCTION = """\
# Dialects and passes

`python scripts/reference.py` writes this page from the definitions. [Architecture](architecture.md) says how the parts
fit together, and [`trilith-opt`](commands.md#trilith-opt) runs the passes.

Ops are written in MLIR's generic form ([`--pretty`](commands.md#reading-the-ir) shows the names below), with
operands and results in the order given here. `x?` is optional and `x...` is variadic; an op with such operands also
takes `operandSegmentSizes`, which may leave out optional ones at the end. An attribute with a default may be left out.
A pure op is dropped if nothing uses it. Each op's name leads to its source, whose verifier has the rules on its
types."""

# For each annotation of a field: where the field is listed, and how.
_FIELDS: dict[object, tuple[str, str]] = {
    Value: ("Operands", "{}"),
    Value | None: ("Operands", "{}?"),
    Sequence[Value]: ("Operands", "{}..."),
    int: ("Attributes", "{}: i64"),
    bool: ("Attributes", "{}: bool"),
    float: ("Attributes", "{}: f64"),
    str: ("Attributes", "{}: string"),
    Symbol: ("Attributes", "{}: symbol"),
    Ints: ("Attributes", "{}: array<i64>"),
    Floats: ("Attributes", "{}: array<f64>"),
    ElementType: ("Attributes", "{}: type"),
    Result: ("Results", "{}"),
    Sequence[Result]: ("Results", "{}..."),
    Region: ("Regions", "{}"),
}


def render() -> str:
    contents = " · ".join(f"[{name}](#{name.lower()})" for name in (*(each.name for each in DIALECTS), "Passes"))
    dialects = (paragraph for dialect in DIALECTS for paragraph in _dialect(dialect))
    return "\n\n".join(filter(None, (_INTRODUCTION, contents, *dialects, *_passes()))) + "\n"


def _dialect(dialect: Any) -> Iterator[str]:
    yield f"## {dialect.name}"
    yield _text(importlib.import_module(f"trilith.dialect.{dialect.name}"))
    named = [(f"!{dialect.name}.{each._name}", each) for each in dialect.types]
    named += [(f"#{dialect.name}.{each._name}", each) for each in dialect.attributes]
    yield "\n".join(f"- `{name}{_parameters(kind)}`: {_text(kind)}" for name, kind in named)
    for op in sorted(dialect.operations, key=lambda op: op.OPERATION_NAME):
        yield from _op(op)


def _parameters(kind: type) -> str:
    names = ", ".join(inspect.get_annotations(kind))
    return names and f"<{names}>"


def _op(op: type[Op]) -> Iterator[str]:
    """The text of a base class that declares fields is part of the op's, unless it begins "An op"."""
    own, *bases = getattr(op, "declaration", op).__mro__
    owners = [own, *(base for base in bases if _own_fields(base) & op.declared.keys())]
    notes = {name: note for owner in reversed(owners) for name, note in _notes(owner)}
    yield _heading(op.OPERATION_NAME, op) + " (pure)" * (ext.Pure in op._traits)
    yield _text(own)
    yield from (text for text in map(_text, owners[1:]) if not text.startswith("An op"))
    lists: dict[str, list[str]] = {title: [] for title, _ in _FIELDS.values()}
    for name, hint in op.declared.items():
        title, form = _FIELDS[hint]
        default = f" = {json.dumps(op.defaults[name])}" if name in op.defaults else ""
        lists[title].append(f"`{form.format(name)}{default}`" + (f" ({notes[name]})" if name in notes else ""))
    lists["Effects"] = list(_effects(op.declared_effects))
    yield "\n".join(f"- {title}: {', '.join(fields)}" for title, fields in lists.items() if fields)


def _own_fields(owner: type) -> set[str]:
    if issubclass(owner, Op):
        return set(inspect.get_annotations(owner))
    return {name for name, value in vars(owner).items() if isinstance(value, Field)}


def _effects(effects: Effects) -> Iterator[str]:
    for verb in ("allocates", "reads", "writes"):
        yield from (f"{verb} `{name}`" for name in getattr(effects, verb).split())
    if effects.synchronizes:
        yield f"synchronizes its {effects.synchronizes.name.lower()}"
    if effects.recursive:
        yield "those of its body"


def _passes() -> Iterator[str]:
    yield "## Passes"
    yield f"`trilith-opt` also runs MLIR's own {', '.join(f'`{name}`' for name in _UPSTREAM)}."
    for kind in sorted(_all_passes(), key=lambda kind: kind.name):
        yield _heading(kind.name, kind)
        yield _text(kind)
        yield "\n".join(f"- Option `{name}`: {_default(field)}" for name, field in _options(kind).items())


def _default(field: dataclasses.Field[object]) -> str:
    return "required" if field.default is dataclasses.MISSING else f"`{field.default!r}` by default"


def _heading(name: str, definition: type) -> str:
    """The path goes by the module's name, since the package may be installed anywhere."""
    path = definition.__module__.removeprefix("trilith.").replace(".", "/")
    path = f"python/trilith/{path}" if path.startswith("_") else path
    is_package = inspect.getfile(definition).endswith("__init__.py")
    return f"### [`{name}`](../{path}{'/__init__' * is_package}.py)"


def _text(definition: Any) -> str:
    return inspect.cleandoc(definition.__doc__ or "")


def _notes(owner: type) -> list[tuple[str, str]]:
    """The comments that follow fields."""
    return re.findall(r"(?m)^    (\w+)(?::| =) [^#\n]+  # (?!type:|noqa)(.*)$", inspect.getsource(owner))


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
