"""From the text of a simt module to programs. This is the only part of the emulator that needs MLIR."""

from functools import cache
from typing import Any

import numpy as np

from trilith._emulator.hazards import Site
from trilith._emulator.program import Node, Program, Region
from trilith._emulator.values import Array, Type, round_to
from trilith.dialect import simt
from trilith.dialect.context import mlir_context
from trilith.dialect.definition import Op
from trilith.dialect.mlir import ir
from trilith.dialect.packing import unpack
from trilith.dialect.parsing import diagnostic_at, parse_module
from trilith.dialect.printing import relative_path
from trilith.dialect.structure import name_of, target_of

# The upstream ops whose attributes change their meaning.
_WITH_ATTRIBUTES = frozenset({"arith.cmpi", "arith.cmpf", "vector.extract", "vector.shuffle"})


def read_programs(source: str, *, packed: bool = False) -> list[Program]:
    """The emulator trusts ops and types, so the parser verifies the module unless the compiler has done so."""
    with mlir_context():
        module = unpack(source) if packed else parse_module(source, "<simt>")
        return [_Reader().kernel(op) for op in module.regions[0].blocks[0].operations if isinstance(op, simt.Kernel)]


class _Reader:
    def __init__(self) -> None:
        self._slots: dict[ir.Value, int] = {}
        self._types: list[Type] = []
        self._registers: list[Any] = []
        # A kernel has few types, attributes and source lines, and each is slow to read.
        self._type, self._attribute, self._line = cache(_type), cache(_attribute), cache(_line)

    def kernel(self, op: simt.Kernel) -> Program:
        body = self._region(op.body)
        target, types = target_of(op), [self._types[slot] for slot in body.arguments]
        return Program(op.sym_name, target, op.threads, op.shared_bytes, op.resident, types, body, self._registers)

    def _region(self, region: ir.Region) -> Region:
        read = Region([], [], [])
        for block in region.blocks:
            read.arguments = [self._define(value) for value in block.arguments]
            for op in block.operations:
                name = name_of(op)
                if name == "scf.yield":
                    read.yielded = [self._slots[value] for value in op.operands]
                elif name == "arith.constant":
                    slot = self._define(op.result)
                    self._registers[slot] = _constant(op.attributes["value"], self._types[slot])
                else:
                    read.nodes.append(self._node(op, name))
        return read

    def _node(self, op: Any, name: str) -> Node:
        operands = [self._slots[value] for value in op.operands]
        regions = [self._region(region) for region in op.regions] if name.startswith("scf.") else []
        results = [self._define(value) for value in op.results]
        stated = op.all_attributes() if isinstance(op, Op) else op.attributes if name in _WITH_ATTRIBUTES else {}
        attributes = {key: self._attribute(value) for key, value in stated.items()}
        site = Site(name, *self._line(op.location.attr))
        operand_types, result_types = [self._types[slot] for slot in operands], [self._types[slot] for slot in results]
        return Node(name, operands, operand_types, results, result_types, attributes, regions, site)

    def _define(self, value: ir.Value) -> int:
        self._slots[value] = slot = len(self._registers)
        self._types.append(self._type(value.type))
        self._registers.append(None)
        return slot


def _type(type_: ir.Type) -> Type:
    if isinstance(type_, ir.VectorType):
        return Type(str(type_.element_type), tuple(type_.shape))
    return Type(str(type_), ())


def _line(location: ir.Attribute) -> tuple[str, int]:
    place = diagnostic_at(ir.Location.from_attr(location), "")
    return relative_path(place.filename) or "<unknown>", place.line


def _attribute(attribute: ir.Attribute) -> Any:
    if isinstance(attribute, ir.DenseI64ArrayAttr):
        return list(attribute)
    if isinstance(attribute, ir.TypeAttr):
        return str(attribute.value)
    return attribute.value if isinstance(attribute, ir.IntegerAttr | ir.BoolAttr | ir.StringAttr) else None


def _constant(literal: Any, type_: Type) -> Array:
    if not type_.shape:
        numbers = [literal.value]
    elif literal.is_splat:
        numbers = [literal.get_splat_value().value] * type_.count
    elif type_.element in ("f16", "bf16"):
        numbers = _halves(literal, type_)
    else:
        numbers = list(literal)
    array = np.array(numbers).reshape(*type_.shape, 1)
    return array.astype(type_.dtype) if type_.element.startswith("i") else round_to(array, type_.dtype)


def _halves(literal: Any, type_: Type) -> list[float]:
    """The bindings cannot read 16-bit floats out of a dense attribute. It prints as a list or, if long, as bytes."""
    printed = str(literal).removeprefix("dense<").partition(">")[0]
    if printed.startswith("["):
        items = printed.strip("[]").split(", ")
    else:
        items = [hex(bits) for bits in np.frombuffer(bytes.fromhex(printed.strip('"')[2:]), "<u2")]
    return [ir.Attribute.parse(f"{item} : {type_.element}").value for item in items]
