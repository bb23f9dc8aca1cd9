"""Building the body of one `llvm.func`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir, upstream
from trilith.dialect.scalars import integer


@cache
def attribute(text: str) -> ir.Attribute:
    """An attribute of a kind for which the bindings have no constructor."""
    return ir.Attribute.parse(text)


def integer_attribute(value: int, bits: int = 32) -> ir.Attribute:
    return ir.IntegerAttr.get(integer(bits), value)


def pointer(address_space: int) -> ir.Type:
    return upstream("llvm").PointerType.get(address_space)


def struct(types: Sequence[ir.Type]) -> ir.Type:
    return upstream("llvm").StructType.get_literal(list(types))


def _segments(*sizes: int) -> ir.Attribute:
    return ir.DenseI32ArrayAttr.get(list(sizes))


@cache
def _position(index: int) -> ir.Attribute:
    return ir.DenseI64ArrayAttr.get([index])


class Builder:
    """Appends ops to `block`, at the current location. Constants go to the function's first block."""

    def __init__(self, entry: ir.Block) -> None:
        self.i1, self.i32, self.i64, self.f32 = integer(1), integer(32), integer(64), ir.F32Type.get()
        self._constants: dict[ir.Attribute, Value] = {}
        self._integers: dict[Value, int] = {}
        self._sums: dict[Value, tuple[Value, int]] = {}
        self.enter(entry)
        body = self.new_block()
        self._prologue = ir.InsertionPoint(self.branch(body))
        self.enter(body)

    def create(
        self, name: str, results: Sequence[ir.Type], operands: Sequence[Value], **attributes: ir.Attribute
    ) -> ir.Operation:
        return ir.Operation.create(name, results, operands, attributes, ip=self._end)

    def value(self, name: str, type_: ir.Type, *operands: Value, **attributes: ir.Attribute) -> Value:
        """The result of a new op."""
        return ir.Operation.create(name, [type_], operands, attributes, ip=self._end).result

    def effect(self, name: str, *operands: Value, **attributes: ir.Attribute) -> None:
        """A new op that has no result."""
        self.create(name, [], operands, **attributes)

    def intrinsic(self, name: str, type_: ir.Type, *operands: Value) -> Value:
        sizes = {"operandSegmentSizes": _segments(len(operands), 0), "op_bundle_sizes": _segments()}
        return self.value("llvm.call_intrinsic", type_, *operands, intrin=ir.StringAttr.get(name), **sizes)

    def fields(self, aggregate: Value, types: Sequence[ir.Type]) -> list[Value]:
        return [
            self.value("llvm.extractvalue", type_, aggregate, position=_position(index))
            for index, type_ in enumerate(types)
        ]

    def vector(self, scalars: Sequence[Value]) -> Value:
        type_ = ir.VectorType.get([len(scalars)], scalars[0].type)
        vector = self.value("llvm.mlir.poison", type_)
        for index, scalar in enumerate(scalars):
            vector = self.value("llvm.insertelement", type_, vector, scalar, self.integer(index))
        return vector

    def element(self, vector: Value, index: int) -> Value:
        return self.value("llvm.extractelement", vector.type.element_type, vector, self.integer(index))

    def elements(self, vector: Value) -> list[Value]:
        return [self.element(vector, index) for index in range(vector.type.shape[0])]

    def bitcast(self, value: Value, type_: ir.Type) -> Value:
        return value if value.type == type_ else self.value("llvm.bitcast", type_, value)

    def resize(self, value: Value, type_: ir.Type) -> Value:
        """An integer, cut or extended with zeros."""
        if value.type == type_:
            return value
        return self.value("llvm.trunc" if value.type.width > type_.width else "llvm.zext", type_, value)

    def with_constant(self, name: str, value: Value, constant: int) -> Value:
        """A binary integer op whose second operand is a constant."""
        return self.value(name, value.type, value, self.integer(constant, value.type))

    def offset_pointer(self, base: Value, offset: Value) -> Value:
        dynamic = ir.DenseI32ArrayAttr.get([-(2**31)])  # How the op says that its index is an operand.
        byte = ir.TypeAttr.get(integer(8))
        return self.value("llvm.getelementptr", base.type, base, offset, elem_type=byte, rawConstantIndices=dynamic)

    # Constants

    def constant(self, literal: ir.Attribute) -> Value:
        if literal not in self._constants:
            op = ir.Operation.create("llvm.mlir.constant", [literal.type], [], {"value": literal}, ip=self._prologue)
            self._constants[literal] = op.result
            if not isinstance(literal, ir.FloatAttr):
                self._integers[op.result] = int(literal.value)
        return self._constants[literal]

    def integer(self, value: int, type_: ir.Type | None = None) -> Value:
        return self.constant(ir.IntegerAttr.get(self.i32 if type_ is None else type_, value).maybe_downcast())

    def known(self, value: Value) -> int | None:
        """The value of an integer constant."""
        return self._integers.get(value)

    def add(self, left: Value, right: Value) -> Value:
        """A sum that remembers its constant terms, wherever they stand, so that `split` can take them out."""
        total = self.value("llvm.add", left.type, left, right)
        (left_base, left_constant), (right_base, right_constant) = self.split(left), self.split(right)
        if left_constant or right_constant:
            terms = [base for base in (left_base, right_base) if self.known(base) != 0] or [left_base]
            base = self.value("llvm.add", left.type, *terms) if len(terms) == 2 else terms[0]
            self._sums[total] = (base, left_constant + right_constant)
        return total

    def split(self, value: Value) -> tuple[Value, int]:
        """An address as a register and the constant added to it, for an instruction's immediate field."""
        if (constant := self.known(value)) is not None:
            base = self.integer(0, value.type)
        else:
            base, constant = self._sums.get(value, (value, 0))
        return (base, constant) if abs(constant) < 2**31 else (value, 0)

    # Control flow

    def enter(self, block: ir.Block) -> None:
        self.block = block
        self._end = ir.InsertionPoint(block)

    def new_block(self, types: Sequence[ir.Type] = ()) -> ir.Block:
        """A block at the end of the function."""
        return self.block.region.blocks.append(*types, arg_locs=[ir.Location.current] * len(types))

    def branch(self, destination: ir.Block, operands: Sequence[Value] = (), **attributes: ir.Attribute) -> ir.Operation:
        return ir.Operation.create("llvm.br", [], operands, attributes, [destination], ip=self._end)

    def branch_if(self, condition: Value, taken: ir.Block, other: ir.Block, operands: Sequence[Value] = ()) -> None:
        """`operands` go to `other`."""
        attributes = {"operandSegmentSizes": _segments(1, 0, len(operands))}
        ir.Operation.create("llvm.cond_br", [], [condition, *operands], attributes, [taken, other], ip=self._end)

    @contextmanager
    def only_if(self, condition: Value, values: list[Value]) -> Iterator[None]:
        """Guards the ops built inside. `values` holds defaults, which the body may replace, and then the outcome."""
        if self.known(condition):
            yield
            return
        taken, after = self.new_block(), self.new_block([value.type for value in values])
        self.branch_if(condition, taken, after, values)
        self.enter(taken)
        yield
        self.branch(after, values)
        self.enter(after)
        values[:] = after.arguments
