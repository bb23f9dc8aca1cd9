"""What the composite ops share: tensor operands whose axes have names, and the checks that follow from the names."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from trilith.dialect.definition import Op, Value, require
from trilith.dialect.fields import Tensor
from trilith.dialect.mlir import ir

Place: TypeAlias = tuple[Value, int, str]  # an operand, one of its axes, and the operand's name


def size_of(value: Value, axis: int) -> int | None:
    """A tensor's static size along an axis; None if it is dynamic."""
    return None if value.type.is_dynamic_dim(axis) else int(value.type.get_dim_size(axis))


def tensor_type(sizes: Sequence[int | None], element: ir.Type) -> ir.Type:
    dynamic = ir.ShapedType.get_dynamic_size()
    return ir.RankedTensorType.get([dynamic if size is None else size for size in sizes], element)


def index_constant(number: int) -> Value:
    index = ir.IndexType.get()
    return ir.Operation.create(
        "arith.constant", [index], attributes={"value": ir.IntegerAttr.get(index, number)}
    ).result


def tensor_size(value: Value, axis: int) -> Value:
    return ir.Operation.create("tensor.dim", [ir.IndexType.get()], [value, index_constant(axis)]).result


def require_type(value: Value, name: str, expected: ir.Type) -> None:
    require(value.type == expected, f"result '{name}' must be {expected}, found {value.type}")


class Composite(Op):
    """A pure op on builtin tensors."""

    def signature(self) -> Mapping[str, Tensor]:
        """The rule for each tensor operand that has one, by field name."""
        return {}

    def dimensions(self) -> dict[str, list[Place]]:
        """For each named dimension, the places that must have the same size."""
        found: dict[str, list[Place]] = {}
        for name, value, rule in self._tensors():
            for number, axis in enumerate(rule.axes):
                found.setdefault(axis.name, []).append((value, number, name))
        return found

    def check(self) -> None:
        for name, value, rule in self._tensors():
            self._check_tensor(name, value, rule)
        for dimension, places in self.dimensions().items():
            sizes = [(name, size) for value, axis, name in places if (size := size_of(value, axis)) is not None]
            for name, size in sizes[1:]:
                first, expected = sizes[0]
                require(size == expected, f"'{name}' must have {dimension} {expected} like '{first}', found {size}")

    def _tensors(self) -> Iterator[tuple[str, Value, Tensor]]:
        signature = self.signature()
        for name, hint in self.declared.items():
            if name not in signature:
                continue
            given = getattr(self, name)
            if hint == Sequence[Value]:
                yield from ((f"{name}[{number}]", value, signature[name]) for number, value in enumerate(given))
            elif given is not None:
                yield name, given, signature[name]

    def _check_tensor(self, name: str, value: Value, rule: Tensor) -> None:
        found = value.type
        shape = ", ".join(axis.name for axis in rule.axes)
        ranked = isinstance(found, ir.RankedTensorType) and found.rank == len(rule.axes) and found.encoding is None
        require(ranked, f"'{name}' must be a tensor of shape [{shape}], found {found}")
        element = found.element_type
        elements = [each for each in rule.elements if each != "f64"]  # which only the references take
        require(str(element) in elements, f"'{name}' must hold {' or '.join(elements)}, found {element}")
        if rule.like:
            leader = getattr(self, rule.like)
            expected = (leader if isinstance(leader, ir.Value) else leader[0]).type.element_type
            require(element == expected, f"'{name}' must hold {expected} like '{rule.like}', found {element}")
        for number, axis in enumerate(rule.axes):
            size = size_of(value, number)
            if size is None:
                require(axis.dynamic, f"'{name}' must have a static {axis.name}, found {found}")
            else:
                require(size >= axis.least, f"'{name}' must have {axis.name} {axis.least} or more, found {size}")
