"""Which of a host function's sizes are surely equal."""

from collections.abc import Hashable
from itertools import takewhile
from typing import Any

from trilith.dialect import plan
from trilith.dialect.definition import Value
from trilith.dialect.structure import constant_of, name_of, producer

_EQ = 0  # among the predicates of arith.cmpi


class EqualSizes:
    """Gives equal keys to sizes that have the same formula, or that the function has asserted equal before `launch`."""

    def __init__(self, launch: Any) -> None:
        self._stands_for: dict[Hashable, Hashable] = {}
        for op in takewhile(lambda op: op != launch, launch.operation.block.operations):
            test = producer(op.operands[0]) if name_of(op) == "cf.assert" else None
            if test is not None and name_of(test) == "arith.cmpi" and test.attributes["predicate"].value == _EQ:
                size, other = map(self.of_number, test.operands)
                self._stands_for = {key: other if old == size else old for key, old in self._stands_for.items()}
                self._stands_for[size] = other

    def of_number(self, number: Value) -> Hashable:
        op = producer(number)
        if op is not None and name_of(op) == "memref.dim" and (axis := constant_of(op.operands[1])) is not None:
            return self.of_axis(op.operands[0], int(axis))
        is_product = op is not None and name_of(op) == "arith.muli"
        key = tuple(map(self.of_number, number.owner.operands)) if is_product else number
        return self._stands_for.get(key, key)

    def of_axis(self, buffer: Value, axis: int) -> Hashable:
        op, shape = producer(buffer), buffer.type.shape
        is_made = op is not None and (isinstance(op, plan.Reshape) or name_of(op) == "memref.alloc")
        if not (is_made and 0 <= axis < len(shape) and shape[axis] < 0):
            return self._stands_for.get((buffer, axis), (buffer, axis))
        sizes = op.sizes if isinstance(op, plan.Reshape) else buffer.owner.operands
        return self.of_number(sizes[sum(each < 0 for each in shape[:axis])])
