"""Which of a host function's sizes are surely equal."""

from collections.abc import Hashable, Sequence

from trilith.dialect import plan, tile
from trilith.dialect.definition import Value
from trilith.dialect.structure import constant_of, name_of, producer

_EQ = 0  # among the predicates of arith.cmpi


def equal_sizes(launches: Sequence[tile.Launch]) -> dict[tile.Launch, "EqualSizes"]:
    """What is known at each launch."""
    known, wanted = {}, set(launches)
    for block in dict.fromkeys(launch.operation.block for launch in launches):
        sizes = EqualSizes({})
        for op in block.operations:
            test = producer(op.operands[0]) if name_of(op) == "cf.assert" else None
            if test is not None and name_of(test) == "arith.cmpi" and test.attributes["predicate"].value == _EQ:
                sizes = sizes.given_equal(*test.operands)
            elif op in wanted:
                known[op] = sizes
    return known


class EqualSizes:
    """Gives equal keys to sizes that have the same formula, or that the function has asserted equal."""

    def __init__(self, stands_for: dict[Hashable, Hashable]) -> None:
        self._stands_for = stands_for

    def given_equal(self, first: Value, second: Value) -> "EqualSizes":
        size, other = self.of_number(first), self.of_number(second)
        return EqualSizes({key: other if old == size else old for key, old in self._stands_for.items()} | {size: other})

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
