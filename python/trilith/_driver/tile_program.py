"""What `trilith.tile.compile` gives."""

from typing import Any

from torch import Tensor

from trilith._driver.builder import _AdaptedProgram
from trilith._runtime import Program, archive
from trilith._torch.calls import call
from trilith._torch.tile_operator import tile_operator
from trilith._torch.updates import update


class TileProgram(_AdaptedProgram):
    """A call of it is a call of the op `name`."""

    def __init__(self, program: Program, name: str) -> None:
        super().__init__(program, tuple(each.name for each in program._plan.arguments), (), ())
        self._operator = tile_operator(name, program)

    def __call__(self, *inputs: Tensor) -> Any:
        if not (tensors := self._adapt(inputs)):
            return self._program()
        return (update if self._operator.updated else call)(self._operator, *tensors)

    def __reduce__(self) -> tuple[Any, ...]:
        return TileProgram, (self._program, self._operator.name)

    def _for_target(self, target: str) -> Program:
        return self._program._for_target(target)

    def _store(self, writer: archive.Writer) -> dict[str, Any]:
        return {"kind": "tile", "name": self._operator.name, "program": self._program._store(writer)}
