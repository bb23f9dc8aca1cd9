"""Every upstream op that a kernel may hold, on every type that it takes."""

from dataclasses import dataclass, field

from test.lowering.simt_writing import BUFFER, build, constant, emit, join, scalar, vector, write_kernel
from trilith.dialect import simt
from trilith.dialect.mlir import ir

LENGTH = 5  # two pairs and a lone element
SLOT_BYTES = 64  # that each operand and each result has to itself
INTEGERS = ("i8", "i16", "i32", "i64")
_INTEGER_OPS = "addi subi muli divsi divui remsi remui andi ori xori shli shrui shrsi minsi maxsi minui maxui"
_FLOAT_OPS = {"addf": 2, "subf": 2, "mulf": 2, "divf": 2, "negf": 1, "maxnumf": 2, "minnumf": 2, "maximumf": 2}


@dataclass(frozen=True)
class Sample:
    name: str
    operands: tuple[str, ...]
    result: str
    attributes: dict[str, int] = field(default_factory=dict)


def bits(element):
    return int(element.lstrip("bfi"))


def samples(half_types):
    floats = (*half_types, "f32")
    for element in INTEGERS:
        yield from (Sample(f"arith.{name}", (element,) * 2, element) for name in _INTEGER_OPS.split())
        for other in ("i1", *INTEGERS):
            if bits(other) < bits(element):
                yield from (Sample(f"arith.{name}", (other,), element) for name in ("extsi", "extui"))
                yield Sample("arith.trunci", (element,), other)
        for other in floats:
            yield from (Sample(f"arith.{name}", (element,), other) for name in ("sitofp", "uitofp"))
            yield Sample("arith.fptosi", (other,), element)
    for element in floats:
        yield from (Sample(f"arith.{name}", (element,) * count, element) for name, count in _FLOAT_OPS.items())
        yield from (Sample("arith.cmpf", (element,) * 2, "i1", {"predicate": number}) for number in range(16))
        yield Sample("math.absf", (element,), element)
        yield Sample("math.fma", (element,) * 3, element)
        yield Sample("arith.bitcast", (element,), f"i{bits(element)}")
        yield Sample("arith.bitcast", (f"i{bits(element)}",), element)
    for element in half_types:
        yield Sample("arith.extf", (element,), "f32")
        yield Sample("arith.truncf", ("f32",), element)
    yield from (Sample("arith.cmpi", ("i32",) * 2, "i1", {"predicate": number}) for number in range(10))
    yield from (Sample(f"arith.{name}", ("i1",) * 2, "i1") for name in ("andi", "ori", "xori"))
    yield from (Sample("arith.select", ("i1", element, element), element) for element in ("i1", *INTEGERS, *floats))
    yield from (Sample(f"math.{name}", ("f32",), "f32") for name in ("exp2", "log2", "sqrt", "rsqrt"))


def _runs(element):
    """The first element, the length and the byte offset of each access that moves a vector."""
    size = bits(element) // 8
    return [(first, length, first * size) for first, length in ((0, 2), (2, 2), (4, 1))]


def load(buffer, slot, element):
    """An i1 is held in memory as a byte."""
    if element == "i1":
        return load(buffer, slot, "i8").cast("trunci", "i1")
    places = [(constant(slot * SLOT_BYTES + offset, "i64"), length) for _, length, offset in _runs(element)]
    return join([emit(simt.Load, buffer, place, True, result=vector(length, element)) for place, length in places])


def store(value, buffer, slot):
    if str(value.type.element_type) == "i1":
        value = value.cast("extui", "i8")
    for first, length, offset in _runs(str(value.type.element_type)):
        emit(simt.Store, value[first : first + length], buffer, constant(slot * SLOT_BYTES + offset, "i64"), True)


def arithmetic_kernel(target, chosen):
    """Sample n reads the slots from 3 n of the first buffer, and writes slot n of the second."""

    def arithmetic(source, result):
        for number, sample in enumerate(chosen):
            operands = [load(source, 3 * number + index, element) for index, element in enumerate(sample.operands)]
            attributes = {name: ir.IntegerAttr.get(scalar("i64"), value) for name, value in sample.attributes.items()}
            store(build(sample.name, vector(LENGTH, sample.result), *operands, **attributes), result, number)

    return write_kernel(arithmetic, target, [BUFFER] * 2, threads=64, shared_bytes=0)
