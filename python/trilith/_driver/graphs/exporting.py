"""From a function or a module to an ExportedProgram, with the sizes dynamic that the kernels allow to be."""

import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram
from torch.fx import Node
from torch.fx import traceback as fx_traceback
from torch.fx.experimental import _config as shape_settings
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode

from trilith._driver.symbols import free_axes, static_sizes, symbols_of
from trilith._torch.registration import OPERATORS
from trilith.dialect.errors import CompileError, Diagnostic

_aten = torch.ops.aten
_GATHERS = (_aten.embedding, _aten.index, _aten.index_select)
_PRODUCTS = (_aten.matmul, _aten.mm, _aten.addmm, _aten.linear)
_LIBRARIES = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[2]}/")  # torch and trilith


def export(
    function: Callable[..., Any], examples: Sequence[Tensor], device: torch.device | None, mode: TorchFunctionMode
) -> ExportedProgram:
    """Meta examples are traced on `device`. If a dynamic size turns out to be part of a kernel, it exports again."""
    module = _Caller(function, mode)
    # New tensors, since export takes one that is passed twice to be the same at every call.
    inputs = tuple(_stand_in(each, device) for each in examples)
    dynamic = list(map(free_axes, inputs))
    exported = _export(module, inputs, dynamic)
    if fixed := _symbols_to_fix(exported):
        names = exported.graph_signature.user_inputs
        traced = [node.meta["val"] for node in exported.graph.find_nodes(op="placeholder") if node.name in names]
        for axes, tensor in zip(dynamic, traced, strict=True):
            axes -= {axis for axis in axes if symbols_of(tensor.shape[axis]) & fixed}
        exported = _export(module, inputs, dynamic)
    return exported


def guarding_size_one() -> AbstractContextManager[None]:
    """Outside it torch takes a dynamic size to be 2 or more, and records no branch that this decides."""
    settings: Any = shape_settings
    return cast(AbstractContextManager[None], settings.patch(backed_size_oblivious=True))


def _stand_in(example: Tensor, device: torch.device | None) -> Tensor:
    return torch.empty(
        example.shape, dtype=example.dtype, device=(device or "cpu") if example.is_meta else example.device
    )


def _export(module: torch.nn.Module, inputs: tuple[Tensor, ...], dynamic: list[set[int]]) -> ExportedProgram:
    shapes = tuple(dict.fromkeys(sorted(axes), Dim.AUTO) for axes in dynamic)
    with torch.no_grad(), warnings.catch_warnings(action="ignore", category=FutureWarning):
        return torch.export.export(module, inputs, dynamic_shapes=(shapes,) if inputs else None, strict=False)


def _symbols_to_fix(exported: ExportedProgram) -> set[Any]:
    return {symbol for node in exported.graph.nodes for size in _static_sizes(node) for symbol in symbols_of(size)}


def _static_sizes(node: Node) -> Iterator[Any]:
    """The sizes of a node's operands that are part of a compiled kernel."""
    arguments: Any = torch.fx.node.map_arg(node.args, lambda each: each.meta.get("val"))
    if operator := OPERATORS.get(node.target):
        yield from static_sizes(operator, dict(zip(operator.parameters, arguments, strict=True)))
    elif _packet(node) is _aten.scaled_dot_product_attention:  # It may be raised, as may the next.
        yield from (tensor.shape[axis] for tensor in arguments[:3] if tensor.dim() == 4 for axis in (1, 3))
    elif _packet(node) in _GATHERS and arguments[0].dim() == node.meta["val"].dim() == 2 and _is_multiplied(node):
        yield from arguments[0].shape if node.all_input_nodes[0].op == "placeholder" else ()


def _is_multiplied(node: Node) -> bool:
    return any(
        _packet(user) in _PRODUCTS or (_packet(user) is _aten.to and _is_multiplied(user)) for user in node.users
    )


def _packet(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


class _Caller(torch.nn.Module):
    def __init__(self, function: Callable[..., Any], mode: TorchFunctionMode) -> None:
        super().__init__()
        self.function, self._mode = function, mode

    def forward(self, *inputs: Tensor) -> Any:
        with fx_traceback.preserve_node_meta(), _Locating(), self._mode:
            return self.function(*inputs)


class _Locating(TorchFunctionMode):
    """Gives each op the line that called it. Export itself records only those of methods named `forward`."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling():  # as it is within torch.cond, where it records lines itself
            fx_traceback.set_stack_trace(['File "{}", line {}, in forward'.format(*_caller())])
        try:
            return function(*arguments, **(keywords or {}))
        except GuardOnDataDependentSymNode as error:
            message = "found that the function's course depends on a tensor's values, expected on sizes alone"
            raise CompileError(Diagnostic(message, *_caller())) from error
        except NotImplementedError as error:  # So is `from_file` refused.
            message = f"'{function.__name__}' cannot be part of a program, since torch cannot trace it"
            raise CompileError(Diagnostic(message, *_caller())) from error


def _caller() -> tuple[str, int]:
    """The innermost line that is the user's."""
    frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    return next((each for each in frames if not each[0].startswith(_LIBRARIES)), (__file__, 0))
