"""Letting each warp skip the work that its own rows do not need."""

from trilith.dialect.definition import Result, Value, effects_of, require
from trilith.dialect.effects import Scope
from trilith.dialect.structure import name_of, users, walk
from trilith.dialect.tile.structure import KernelOp
from trilith.dialect.tile.types import Tile, element_type, has_layout, is_tile, register_layout, require_kind, shape_of


class Bound(KernelOp, dialect=Tile, name="bound", pure=True):
    """The largest of the elements that this warp holds, with true above false: the one scalar that warps differ in.

    It serves as the condition of an `scf.if`, or the end of an `scf.for`, whose body leaves a row as it is once that
    row's own element is exceeded. The result then does not depend on which rows share a warp.
    """

    source: Value
    result: Result

    def check(self) -> None:
        require_kind(self.source, "the source")
        integers = str(self.result.type) in ("i1", "i32") and self.result.type == element_type(self.source)
        require(integers, f"gives the i1 or i32 that its source holds, found {self.result.type}")
        for user in users(self.result):
            require(name_of(user) in ("scf.if", "scf.for", "arith.select"), f"cannot be used by '{name_of(user)}'")
            for result in filter(is_tile, user.results if has_layout(self.source) else ()):
                spread = (
                    register_layout(result).resized(shape_of(self.source)).warps == register_layout(self.source).warps
                )
                require(spread, f"needs its rows in the same warps as those of {result.type}")
            for op in walk(user):
                together = effects_of(op).synchronizes > Scope.WARP
                require(not together, f"cannot decide whether '{name_of(op)}' runs, which takes other warps")
