"""A call of one of PyTorch's own ops, as plain data. Its name is looked up among the pure ops of `torch.ops`."""

import functools
from collections.abc import Callable, Sequence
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

# The commonest ops go through the bindings that eager PyTorch uses, which take a few microseconds less than torch.ops.
_FUNCTIONS = "add sub mul matmul mean rms_norm layer_norm sigmoid reshape permute transpose select unsqueeze cat"
_BINDINGS = {f"aten.{name}": getattr(torch, name) for name in _FUNCTIONS.split()}
_BINDINGS |= {f"aten.{name}": getattr(torch._C._nn, name) for name in ("linear", "silu", "gelu")}

# These give their first operand with some of its elements replaced. Some name them as a view of it would.
_SCATTERS = "index_put index_copy index_add index_fill scatter scatter_add scatter_reduce put"
_IN_PLACE = {f"aten.{name}": f"aten.{name}_" for name in _SCATTERS.split()}
VIEWS = {
    "aten.select_scatter": ("aten.select", "int"),
    "aten.slice_scatter": ("aten.slice", "Tensor"),
    "aten.diagonal_scatter": ("aten.diagonal", ""),
}


def _copy(like: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
    """torch's own copies the whole storage of which `like` is a view."""
    return torch.empty_like(like).copy_(source, non_blocking)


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

    @property
    def can_overwrite(self) -> bool:
        return self.name in _IN_PLACE or self.name in VIEWS

    def bind(self, device: torch.device) -> Callable[..., Any]:
        """The function of its operands."""
        if (op := self.op) is None or self.name == "aten.copy":
            return functools.partial(_fill, _copy if op else _BUILT_IN[self.name], self.arguments)
        return _bind(op, [device if each == DEVICE else each for each in self.arguments])

    def bind_in_place(self) -> Callable[..., Any]:
        """The same, but it writes to its first operand and gives that."""
        if self.name in _IN_PLACE:
            return _bind(_look_up(_IN_PLACE[self.name], self.overload), self.arguments)
        view = _bind(_look_up(*VIEWS[self.name]), self.arguments[1:])

        def write(tensor: torch.Tensor, source: torch.Tensor, *place: Any) -> torch.Tensor:
            view(tensor, *place).copy_(source)
            return tensor

        return write


def _bind(op: Any, arguments: Sequence[Any]) -> Callable[..., Any]:
    parameters = op._schema.arguments
    if len(arguments) > len(parameters):
        raise ValueError(f"found {len(arguments)} operands, expected at most {len(parameters)}")
    given = {each.name: value for each, value in zip(parameters, arguments, strict=False)}
    names = [name for name, value in given.items() if value == OPERAND]
    constants = {name: value for name, value in given.items() if value != OPERAND}
    # A binding takes no number for a dtype, and reads a third number by position in another way.
    is_plain = names[:1] == [each.name for each in parameters[:1]] and "dtype" not in given and "alpha" not in names
    binding = _BINDINGS.get(op._schema.name.replace("::", ".")) if is_plain else None
    if binding and not str(parameters[0].type).endswith(("Tensor", "Tensor]")):  # It is arithmetic on sizes.
        binding = None
    function = functools.partial(binding or op.op, **constants)
    by_position = [each.name for each in parameters if not each.kwarg_only]
    count = sum(name == other for name, other in zip(names, by_position, strict=False))
    if not (rest := names[count:]):
        return function
    return lambda *operands: function(*operands[:count], **dict(zip(rest, operands[count:], strict=True)))


def _fill(function: Callable[..., Any], arguments: Sequence[Any], *operands: Any) -> Any:
    remaining = iter(operands)
    return function(*(next(remaining) if each == OPERAND else each for each in arguments))


def _look_up(name: str, overload: str) -> Any:
    namespace, _, base = name.partition(".")
    if namespace not in _NAMESPACES:
        raise ValueError("it is neither PyTorch's own op nor trilith's")
    op = getattr(getattr(getattr(torch.ops, namespace), base, None), overload or "default", None)
    if not isinstance(op, OpOverload):
        raise ValueError(f"torch {torch.__version__} has no such op")
    return op


@functools.cache
def find_op(name: str, overload: str) -> Any:
    op = _look_up(name, overload)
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
