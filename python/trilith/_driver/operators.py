"""Makes a declaration an op that Python can call: torch's side of it, and the compiler behind that."""

from trilith._driver.builder import compile_call
from trilith._torch.declared import define_derivative, define_operator
from trilith._torch.operator import Compile, Operator
from trilith.dialect.spec import Declaration


def declare(declaration: type[Declaration], compile: Compile = compile_call) -> Operator:
    """Registers `torch.ops.trilith.<name>`, and the backward op if there is one."""
    operator = define_operator(declaration, compile)
    if backward_op := declaration.backward_op():
        define_derivative(declaration, backward_op, compile_call)
    return operator
