"""Rules for the `arith`, `math` and `vector` ops that are the same on every target."""

import struct
from collections.abc import Callable, Sequence

from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_of
from trilith.dialect.structure import name_of
from trilith.lowering.llvm.builder import attribute
from trilith.lowering.llvm.kernel import KernelBuilder, Rules
from trilith.lowering.llvm.registers import Element, Half, count_of, from_pieces, is_paired

RULES = Rules()

_INTEGER_OPS = {
    "arith.subi": "llvm.sub",
    "arith.muli": "llvm.mul",
    "arith.divsi": "llvm.sdiv",
    "arith.divui": "llvm.udiv",
    "arith.remsi": "llvm.srem",
    "arith.remui": "llvm.urem",
    "arith.andi": "llvm.and",
    "arith.ori": "llvm.or",
    "arith.xori": "llvm.xor",
    "arith.shli": "llvm.shl",
    "arith.shrui": "llvm.lshr",
    "arith.shrsi": "llvm.ashr",
    "arith.minsi": "llvm.intr.smin",
    "arith.maxsi": "llvm.intr.smax",
    "arith.minui": "llvm.intr.umin",
    "arith.maxui": "llvm.intr.umax",
}
_FLOAT_OPS = {
    "arith.addf": "llvm.fadd",
    "arith.subf": "llvm.fsub",
    "arith.mulf": "llvm.fmul",
    "arith.divf": "llvm.fdiv",
    "arith.negf": "llvm.fneg",
    "arith.maxnumf": "llvm.intr.maxnum",
    "arith.minnumf": "llvm.intr.minnum",
    "arith.maximumf": "llvm.intr.maximum",
    "math.absf": "llvm.intr.fabs",
    "math.fma": "llvm.intr.fma",
}
_CASTS = {
    "arith.extsi": "llvm.sext",
    "arith.extui": "llvm.zext",
    "arith.trunci": "llvm.trunc",
    "arith.sitofp": "llvm.sitofp",
    "arith.uitofp": "llvm.uitofp",
    "arith.fptosi": "llvm.fptosi",
    "arith.bitcast": "llvm.bitcast",
}


def _each(build: Callable[..., Value], columns: Sequence[Sequence[Element]]) -> list[Value]:
    """Applies `build` to each row. Broadcasts repeat rows, and those are built once."""
    rows = list(zip(*columns, strict=True))
    built = {row: build(*row) for row in dict.fromkeys(rows)}
    return [built[row] for row in rows]


def map_scalars(kernel: KernelBuilder, op: ir.OpView, build: Callable[..., Value]) -> None:
    kernel.registers[op.result] = _each(build, [kernel.registers.scalars(value) for value in op.operands])


@RULES.lowers("arith.constant")
def _constant(kernel: KernelBuilder, op: ir.OpView) -> None:
    literal, type_ = op.attributes["value"], op.result.type
    if not isinstance(type_, ir.VectorType):
        elements = [kernel.constant(literal)]
    elif literal.is_splat:
        elements = [kernel.constant(literal.get_splat_value())] * count_of(type_)
    elif isinstance(type_.element_type, ir.IntegerType):
        elements = [kernel.integer(value, type_.element_type) for value in literal]
    else:
        elements = [kernel.constant(ir.FloatAttr.get(type_.element_type, value)) for value in _floats(literal)]
    kernel.registers[op.result] = elements


def _floats(literal: ir.Attribute) -> list[float]:
    element = literal.type.element_type
    if not is_paired(element):
        return list(literal)
    # The bindings cannot read 16-bit floats out of a dense attribute. It prints as a list or, if long, as its bytes.
    printed = str(literal).removeprefix("dense<").partition(">")[0]
    if printed.startswith("["):
        items = printed.strip("[]").split(", ")
    else:
        items = [hex(bits) for (bits,) in struct.iter_unpack("<H", bytes.fromhex(printed.strip('"')[2:]))]
    return [ir.Attribute.parse(f"{item} : {element}").value for item in items]


@RULES.lowers("arith.addi")
def _add(kernel: KernelBuilder, op: ir.OpView) -> None:
    map_scalars(kernel, op, kernel.add)


@RULES.lowers(*_INTEGER_OPS, *_CASTS)
def _scalar_op(kernel: KernelBuilder, op: ir.OpView) -> None:
    name, type_ = _INTEGER_OPS.get(name_of(op)) or _CASTS[name_of(op)], element_of(op.result.type)
    map_scalars(kernel, op, lambda *operands: kernel.value(name, type_, *operands))


@RULES.lowers(*_FLOAT_OPS)
def float_op(kernel: KernelBuilder, op: ir.OpView) -> None:
    name, flags = _FLOAT_OPS[name_of(op)], attribute("#llvm.fastmath<contract>")

    def build(*operands: Value) -> Value:
        return kernel.value(name, operands[0].type, *operands, fastmathFlags=flags)

    pieces = _each(build, [kernel.registers.pieces(value) for value in op.operands])
    kernel.registers[op.result] = from_pieces(pieces) if is_paired(op.result.type) else pieces


@RULES.lowers("arith.cmpi", "arith.cmpf")
def _compare(kernel: KernelBuilder, op: ir.OpView) -> None:
    name = "llvm.icmp" if name_of(op) == "arith.cmpi" else "llvm.fcmp"
    predicate = op.attributes["predicate"]  # Both dialects number their predicates alike.
    map_scalars(kernel, op, lambda left, right: kernel.value(name, kernel.i1, left, right, predicate=predicate))


@RULES.lowers("arith.select")
def _select(kernel: KernelBuilder, op: ir.OpView) -> None:
    def build(condition: Value, chosen: Value, other: Value) -> Value:
        return kernel.value("llvm.select", chosen.type, condition, chosen, other)

    condition, *choices = op.operands
    conditions = list(kernel.registers[condition])
    if len(conditions) == 1:
        conditions *= count_of(op.result.type)
    if is_paired(op.result.type) and conditions[:-1:2] == conditions[1::2]:
        pieces = _each(build, [conditions[::2], *map(kernel.registers.pieces, choices)])
        kernel.registers[op.result] = from_pieces(pieces)
    else:
        kernel.registers[op.result] = _each(build, [conditions, *map(kernel.registers.scalars, choices)])


@RULES.lowers("arith.truncf")
def _round(kernel: KernelBuilder, op: ir.OpView) -> None:
    kernel.registers.set_rounded(op.result, kernel.registers.scalars(op.operands[0]))


@RULES.lowers("arith.extf")
def _widen(kernel: KernelBuilder, op: ir.OpView) -> None:
    source = op.operands[0]
    is_bf16 = isinstance(element_of(source.type), ir.BF16Type)

    def build(element: Element) -> Value:
        if not isinstance(element, Half):
            return kernel.value("llvm.fpext", kernel.f32, element)
        if not is_bf16:
            return kernel.value("llvm.fpext", kernel.f32, kernel.element(element.pair, element.index))
        # A bf16 is the top of an f32, so one instruction does it. Taking the half out first would make two.
        word = kernel.bitcast(element.pair, kernel.i32)
        name, constant = ("llvm.and", -(1 << 16)) if element.index else ("llvm.shl", 16)
        return kernel.bitcast(kernel.with_constant(name, word, constant), kernel.f32)

    kernel.registers[op.result] = _each(build, [kernel.registers[source]])


# Renaming, which builds nothing


@RULES.lowers("vector.broadcast")
def _broadcast(kernel: KernelBuilder, op: ir.OpView) -> None:
    elements = list(kernel.registers[op.operands[0]])
    kernel.registers[op.result] = elements * (count_of(op.result.type) // len(elements))


@RULES.lowers("vector.extract")
def _extract(kernel: KernelBuilder, op: ir.OpView) -> None:
    (position,) = op.attributes["static_position"]
    kernel.registers[op.result] = [kernel.registers[op.operands[0]][position]]


@RULES.lowers("vector.from_elements")
def _from_elements(kernel: KernelBuilder, op: ir.OpView) -> None:
    kernel.registers[op.result] = [kernel.registers[value][0] for value in op.operands]


@RULES.lowers("vector.shuffle")
def _shuffle(kernel: KernelBuilder, op: ir.OpView) -> None:
    first, second = op.operands
    elements = [*kernel.registers[first], *kernel.registers[second]]
    kernel.registers[op.result] = [elements[index] for index in op.attributes["mask"]]
