"""The upstream ops that a kernel may hold, and the forms of them that every back end lowers."""

from collections.abc import Callable

from trilith.dialect.definition import require
from trilith.dialect.mlir import ir
from trilith.dialect.simt.types import contents

# These are the hardware's approximations, and flush subnormals.
SPECIAL_FUNCTIONS = frozenset(f"math.{name}" for name in ("exp2", "log2", "sqrt", "rsqrt"))
UPSTREAM_OPS = SPECIAL_FUNCTIONS | frozenset(
    f"{dialect}.{name}"
    for dialect, names in {
        "arith": "constant addi subi muli divsi divui remsi remui andi ori xori shli shrui shrsi minsi maxsi minui "
        "maxui cmpi select addf subf mulf divf negf maxnumf minnumf maximumf cmpf extf truncf extsi extui trunci "
        "sitofp uitofp fptosi bitcast",
        "math": "absf fma",
        "vector": "broadcast extract from_elements shuffle",
        "scf": "for if yield",
    }.items()
    for name in names.split()
)


def _check_constant(op: ir.OpView) -> None:
    literal = op.attributes["value"]
    listed = isinstance(literal, ir.IntegerAttr | ir.BoolAttr | ir.FloatAttr | ir.DenseElementsAttr)
    require(listed, "must be a number or a dense list of them")


def _check_rounding(op: ir.OpView) -> None:
    require("roundingmode" not in op.attributes, "rounds to nearest, and takes no rounding mode")


def _check_special_function(op: ir.OpView) -> None:
    found = contents(op.result.type).element
    require(found == "f32", f"works on f32, found {found}")


def _check_extract(op: ir.OpView) -> None:
    position = list(op.attributes["static_position"])
    require(len(position) == 1 and position[0] >= 0, "needs one constant position, since registers have no address")


def _check_shuffle(op: ir.OpView) -> None:
    require(min(op.attributes["mask"]) >= 0, "must not leave an element undefined")


RESTRICTIONS: dict[str, Callable[[ir.OpView], None]] = {
    "arith.constant": _check_constant,
    "arith.truncf": _check_rounding,
    **dict.fromkeys(SPECIAL_FUNCTIONS, _check_special_function),
    "vector.extract": _check_extract,
    "vector.shuffle": _check_shuffle,
}
