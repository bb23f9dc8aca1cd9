"""The names of values.

A name is a `NameLoc` around the location of the value's op or block argument, so a pass that keeps locations keeps
names. An op has one location, and the names of several results are joined in it by `JOINER`.
"""

import re
from collections.abc import Container, Iterator, Mapping
from typing import Any

from trilith.dialect.definition import Op, Result, Value
from trilith.dialect.mlir import ir
from trilith.dialect.structure import name_of, producer, walk

JOINER = "$"

_RESULTS = re.compile(r"(?:%[\w$.-]++(?::\d+)?,? *+)++= *+$")
_NAME = re.compile(r"%([\w$.-]+)")
_NUMBERED = re.compile(r"(arg)?\d+")


def value_name(value: Value) -> str:
    """Empty if it has none."""
    names = _name(value.location).split(JOINER)
    is_joined = len(names) > 1 and (op := producer(value)) is not None and len(op.results) == len(names)
    return names[ir.OpResult(value).result_number if is_joined else 0]


def name_values(root: Any, names: Mapping[Value, str]) -> None:
    """Names the block arguments and single results in `root`. A loop's and a branch's are named as they are printed."""
    for op in (root, *walk(root)):
        if len(op.regions):
            for argument in filter(names.__contains__, _arguments(op)):
                _name_argument(argument, names[argument])
        elif len(op.results) == 1 and op.result in names:
            op.location = named(op.location, names[op.result])
            source = producer(op.operands[0]) if name_of(op) == "tile.convert" else None
            if source is not None and not _name(source.location):  # Layout inference drops most conversions.
                source.location = named(source.location, names[op.result])


def name_as_written(module: ir.Operation, text: str, filenames: Container[str]) -> None:
    """MLIR's parser drops the names in a text. They are read from the places that it gives, under these file names."""
    lines = text.split("\n")

    def around(location: ir.Location) -> tuple[str, int]:
        place = ir.Location.from_attr(location.attr)
        if isinstance(place, ir.FileLineColLoc) and place.filename in filenames and 0 < place.start_line <= len(lines):
            return lines[place.start_line - 1], place.start_col - 1
        return "", 0

    for op in walk(module):
        for argument in _arguments(op):
            line, column = around(argument.location)
            if (found := _NAME.match(line, column)) and not _NUMBERED.fullmatch(found[1]):
                _name_argument(argument, found[1])
        line, column = around(op.location)
        names = _NAME.findall(found[0]) if (found := _RESULTS.match(line[:column].lstrip())) else []
        if names and not any(map(_NUMBERED.fullmatch, names)):
            op.location = named(op.location, JOINER.join(names))


def complete_names(root: Any) -> None:
    """Adds the names that follow from the IR, for the printer. Inner ops come first, as a loop may yield theirs."""
    for op in (op for region in root.regions for block in region.blocks for op in block.operations):
        kind = name_of(op)
        if kind == "arith.constant":  # Equal constants merge, and MLIR names them after their values.
            op.location = named(op.location, "")
        elif kind == "func.func":
            _name_parameters(op)
            complete_names(op)
        elif kind in ("scf.for", "scf.if"):
            complete_names(op)
            _name_carried(op)
        elif len(op.regions) and kind != "llvm.func":
            complete_names(op)
        elif isinstance(op, Op) and name_of(root) == "func.func":
            _name_result_fields(op)


def _name_parameters(function: Any) -> None:
    stated = function.attributes["arg_attrs"] if "arg_attrs" in function.attributes else []  # noqa: SIM401
    for argument, attributes in zip(_arguments(function), stated, strict=False):
        if "trilith.name" in attributes and isinstance(name := attributes["trilith.name"], ir.StringAttr):
            _name_argument(argument, re.sub(r"\W+", "_", name.value).strip("_"))


def _name_carried(op: Any) -> None:
    """What a loop or a branch gives is named after its block's argument, or else after what it yields."""
    if not len(op.results):
        return
    block = op.regions[0].blocks[0]
    names = [value_name(value) or "carried" for value in block.operations[len(block.operations) - 1].operands]
    for number, argument in enumerate(list(block.arguments)[1:]):
        names[number] = value_name(argument) or names[number]
        _name_argument(argument, names[number])
    if _name(op.location).count(JOINER) + 1 != len(names) or not _name(op.location):
        op.location = named(op.location, JOINER.join(names))


def _name_result_fields(op: Op) -> None:
    """A field that is just called `result` says less than the op's own name."""
    fields = [name for name, hint in op.declared.items() if hint == Result]
    names = [name_of(op).partition(".")[2] if name == "result" else name for name in fields]
    op.location = named(op.location, JOINER.join(names) if len(names) == len(op.results) else "")


def _arguments(op: Any) -> Iterator[Value]:
    return (argument for region in op.regions for block in region.blocks for argument in block.arguments)


def _name_argument(argument: Value, name: str) -> None:
    argument.set_location(named(argument.location, name))


def _name(location: ir.Location) -> str:
    location = ir.Location.from_attr(location.attr)  # Only some accessors hand back the specific class.
    return str(location.name_str) if isinstance(location, ir.NameLoc) else ""


def named(location: ir.Location, name: str) -> ir.Location:
    """With this name in place of its own, or with none if it is empty."""
    location = ir.Location.from_attr(location.attr)
    place = location.child_loc if isinstance(location, ir.NameLoc) else location
    return ir.Location.name(name, place) if name else place
