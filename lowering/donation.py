"""Updates in place: an op's result may take the memory of an argument that the caller has donated."""

from typing import Any

from trilith.dialect.definition import Value
from trilith.dialect.donation import DONATED, is_donated
from trilith.dialect.spec import Declaration
from trilith.dialect.structure import name_of, producer
from trilith.passes.base import PassError


def take_over(op: Declaration, name: str) -> Value:
    """The buffer of one of `op`'s operands, to be overwritten. A cache is far too large to copy instead."""
    return claim(op, getattr(op, name), name)


def claim(op: Any, buffer: Value, name: str) -> Value:
    """`take_over` for an operand that has no field of its own."""
    if producer(buffer) is None and not is_donated(buffer):
        raise PassError(op, f"updates '{name}' in place, so the function must mark that argument '{DONATED}'")
    readers = [use.owner for use in buffer.uses if name_of(use.owner) != "tensor.dim"]
    if sum(not reader.is_before_in_block(op) for reader in readers) > 1:
        raise PassError(op, f"updates '{name}' in place, so nothing may use its old value again")
    return buffer
