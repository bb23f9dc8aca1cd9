"""Updates in place: an op's result may take the memory of an argument that the caller has donated."""

from collections.abc import Sequence
from typing import Any

from trilith.dialect.definition import Value
from trilith.dialect.donation import DONATED, is_donated
from trilith.dialect.spec import Declaration
from trilith.dialect.structure import name_of, producer
from trilith.language.arithmetic import Expr
from trilith.lowering.grad import copy_of
from trilith.lowering.host import Host, allocate
from trilith.passes.base import PassError


def take_over(op: Declaration, name: str, host: Host) -> Value:
    """The buffer of one of `op`'s operands, to be overwritten. A cache is far too large to copy instead."""
    return claim(op, getattr(op, name), name, host)


def destination(op: Declaration, result: Value, sizes: Sequence[Expr], host: Host) -> Value:
    """The buffer for a result that goes to the operand `out`, if there is one. `sizes` are as for `allocate`."""
    return allocate(result.type, sizes) if op.out is None else take_over(op, "out", host)


def claim(op: Any, buffer: Value, name: str, host: Host) -> Value:
    """`take_over` for an operand that has no field of its own.

    Later ops that want the old value get a copy. It stands for a `clone`, or a repeated call, that was folded away.
    """
    if producer(buffer) is None and not is_donated(buffer):
        raise PassError(op, f"updates '{name}' in place, so the function must mark that argument '{DONATED}'")
    if list(op.operands).count(buffer) > 1:
        raise PassError(op, f"updates '{name}' in place, so it may take that value only once")
    if later := [use for use in buffer.uses if op.is_before_in_block(use.owner) and name_of(use.owner) != "tensor.dim"]:
        old = copy_of(buffer, host)
        for owner, number in [(use.owner, use.operand_number) for use in later]:
            owner.operands[number] = old
    return buffer
