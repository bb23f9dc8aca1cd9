"""The `user` dialect: a program from `trilith.tile`, as one op among the composite ones."""

from collections.abc import Sequence

from trilith.dialect.composite import Composite, require_type
from trilith.dialect.definition import Ints, Result, Value, require
from trilith.dialect.effects import Effects
from trilith.dialect.mlir import ext, ir


class User(ext.Dialect, name="user"):  # type: ignore[call-arg]
    pass


class Call(Composite, dialect=User, name="call", effects=Effects(reads="tensors", writes="tensors")):
    """Calls the function of `source`, a module of the tile stage, which `composite-to-tile` puts in its place.

    `outputs` are the function's results, and then the new contents of the tensors at the positions `updated`.
    """

    tensors: Sequence[Value]
    source: str
    updated: Ints = ()
    outputs: Sequence[Result]

    def updates(self) -> dict[Value, Value]:
        """The operand whose memory each of the last results takes."""
        last = list(self.outputs)[len(self.outputs) - len(self.updated) :]
        return {result: self.tensors[number] for result, number in zip(last, self.updated, strict=True)}

    def check(self) -> None:
        for value in (*self.tensors, *self.outputs):
            require(isinstance(value.type, ir.RankedTensorType), f"takes and gives tensors, found {value.type}")
        listed = sorted(set(self.updated) & set(range(len(self.tensors))))
        fits = list(self.updated) == listed and len(listed) <= len(self.outputs)
        require(fits, f"needs ascending positions in 'updated', and a result for each, found {list(self.updated)}")
        for result, operand in self.updates().items():
            require_type(result, "outputs", operand.type)
