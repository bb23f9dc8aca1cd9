"""Writing kernels of your own, which trilith compiles for every target. docs/extending.md is the guide.

Only what that page lists is public. The objects have other members, which belong to the compiler and may change.
"""

from trilith._driver.extension import Box, Host, Tensor, TensorType, cast, compile, dot, staged
from trilith.language.arithmetic import Expr as Value
from trilith.language.arithmetic import (
    Variable,
    ceil_div,
    exp,
    exp2,
    log,
    loop,
    maximum,
    minimum,
    rsqrt,
    sigmoid,
    sqrt,
    tanh,
    when,
    where,
)
from trilith.language.arithmetic import absolute as abs
from trilith.language.tiles import full, iota, reduce

__all__ = [
    "Box",
    "Host",
    "Tensor",
    "TensorType",
    "Value",
    "Variable",
    "abs",
    "cast",
    "ceil_div",
    "compile",
    "dot",
    "exp",
    "exp2",
    "full",
    "iota",
    "log",
    "loop",
    "maximum",
    "minimum",
    "reduce",
    "rsqrt",
    "sigmoid",
    "sqrt",
    "staged",
    "tanh",
    "when",
    "where",
]
