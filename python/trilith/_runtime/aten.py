"""A call of one of PyTorch's own ops, as plain data. Its name is looked up among the pure ops of `torch.ops`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

# Among a call's constants, these stand for its next operand and for the device that the program runs on.
OPERAND, DEVICE = {"is": "operand"}, {"is": "device"}

_NAMESPACES = ("aten", "prims", "prim")
_IMPURE = ("from_file", "_cufft_", "seed")
_CHECKS = ("aten._assert_async", "aten._assert_scalar", "aten._linalg_check_errors")  # These give nothing.
_SIZES = ("aten.size", "aten.numel", "aten.dim")
_MADE_OF_OTHERS = torch._C.DispatchKey.CompositeImplicitAutograd
_NUMBERS = ("int", "float", "bool", "complex", "number")


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


_BUILT_IN: dict[str, Callable[..., Any]] = {
    "prim.ListConstruct": lambda *items: list(items),
    "prim.ListUnpack": lambda items: items[0] if len(items) == 1 else items,
    "runtime.assert": _require,
}


class Call(NamedTuple):
    name: str  # such as "aten.add"
    overload: str
    arguments: tuple[Any, ...]  # in the order of the op's schema
    results: int

    @property
    def op(self) -> Any:
        """None for what only torch-mlir has. A ValueError says why a program cannot call it."""
        return None if self.name in _BUILT_IN else find_op(self.name, self.overload)

    @property
    def reads_sizes(self) -> bool:
        return self.name in _SIZES

    @property
    def gives_tensors(self) -> bool:
        return self.op is not None and any("Tensor" in str(each.type) for each in self.op._schema.returns)

    @property
    def may_alias(self) -> bool:
        """Whether a result may be an operand's memory. An op that is made of others need not say so in its schema."""
        op = self.op
        return op is None or op.is_view or not _is_dispatched(op) or op.has_kernel_for_dispatch_key(_MADE_OF_OTHERS)

    def bind(self, device: torch.device) -> Callable[..., Any]:
        """The function of its operands."""
        arguments = [device if each == DEVICE else each for each in self.arguments]
        if (op := self.op) is None:
            return functools.partial(_fill, _BUILT_IN[self.name], arguments)
        parameters = op._schema.arguments
        if len(arguments) > len(parameters):
            raise ValueError(f"found {len(arguments)} operands, expected at most {len(parameters)}")
        given = {each.name: value for each, value in zip(parameters, arguments, strict=False)}
        names = [name for name, value in given.items() if value == OPERAND]
        constants = {name: value for name, value in given.items() if value != OPERAND}
        if names == [each.name for each in parameters[: len(names)] if not each.kwarg_only]:
            return functools.partial(op.op, **constants)
        return lambda *operands: op.op(**constants, **dict(zip(names, operands, strict=True)))


def _fill(function: Callable[..., Any], arguments: list[Any], *operands: Any) -> Any:
    remaining = iter(operands)
    return function(*(next(remaining) if each == OPERAND else each for each in arguments))


@functools.cache
def find_op(name: str, overload: str) -> Any:
    namespace, _, base = name.partition(".")
    if namespace not in _NAMESPACES:
        raise ValueError("it is neither PyTorch's own op nor trilith's")
    op = getattr(getattr(getattr(torch.ops, namespace), base, None), overload or "default", None)
    if not isinstance(op, OpOverload):
        raise ValueError(f"torch {torch.__version__} has no such op")
    schema = op._schema
    # What the dispatcher does not know is TorchScript's, which has ops for anything.
    types = {str(each.type).removeprefix("List[").removesuffix("]") for each in (*schema.arguments, *schema.returns)}
    known = _is_dispatched(op) or types <= {"Tensor", *_NUMBERS}
    if not known or not (schema.returns or name in _CHECKS) or any(each in name for each in _IMPURE):
        raise ValueError("it is not a pure function of tensors and numbers")
    if schema.is_mutable:
        raise ValueError("it writes to an operand, expected a graph that torch has made functional")
    return op


def _is_dispatched(op: Any) -> bool:
    return bool(torch._C._dispatch_has_kernel(op.name()))
