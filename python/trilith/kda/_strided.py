"""Decoding from tensors that are not contiguous, such as slices of one projection or a pool with padded slots.

A program takes contiguous tensors only. So it is given the stretch of storage that such a tensor covers, and an empty
tensor whose sizes say where the elements lie. Those sizes are dynamic, so new strides compile nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from trilith._driver.builder import compile_call, compile_graph
from trilith._driver.graph import Argument, Call, Field, Graph, Input, Output, Size
from trilith._runtime import Program
from trilith._torch.checks import LARGEST_INTEGER
from trilith._torch.operator import Fields, Operator, Results
from trilith.dialect.fields import Tensor as TensorSpec

_ALIGNMENT = 16
# How many leading axes may have any stride. The others must be dense.
_FREE_AXES = dict.fromkeys(("q", "k", "v", "g", "beta"), 3) | {"draft_state_indices": 2}
_FREE_AXES |= dict.fromkeys(("initial_state", "ssm_state_indices", "num_accepted_tokens"), 1)


@dataclass(frozen=True)
class _Cover:
    """The storage under tensors of one shape and strides, counted in elements, or for states in rows of `row`."""

    length: int
    row: tuple[int, ...]
    strides: tuple[int, ...]
    layouts: dict[int, Tensor] = field(default_factory=dict)  # by offset

    @classmethod
    def of(cls, name: str, x: Tensor) -> "_Cover | None":
        """None leaves the tensor to the runtime, which copies it if it has to."""
        if x.is_contiguous() or name not in _FREE_AXES or not x[(0,) * _FREE_AXES[name]].is_contiguous():
            return None
        free, is_state = _FREE_AXES[name], name == "initial_state"
        unit, inner = x.shape[-1] if is_state else 1, x.shape[free:].numel()
        strides = [x.stride(axis) * (x.shape[axis] > 1) for axis in range(free)]
        length = (inner + sum((size - 1) * stride for size, stride in zip(x.shape, strides, strict=False))) // unit
        if (is_state and (strides[0] % unit or strides[0] < inner)) or length > LARGEST_INTEGER - _ALIGNMENT:
            return None
        return cls(length, (unit,) * is_state, tuple(stride // unit for stride in strides))

    def split(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The storage, from an aligned address on, and a layout of the shape [0, offset, *shape, *strides]."""
        first = int(x.storage_offset())
        offset = 0 if self.row else min(x.data_ptr() % _ALIGNMENT // x.element_size(), first)
        if offset not in self.layouts:
            sizes = 0, offset, *x.shape, *self.strides
            self.layouts[offset] = torch.empty_strided(sizes, [0] * len(sizes), dtype=torch.int32, device=x.device)
        return x.as_strided((offset + self.length, *self.row), (*self.row, 1), first - offset), self.layouts[offset]


def compile_in_place(operator: Operator, fields: Fields, target: str) -> Callable[..., Results]:
    """Does what `compile_call` does, and leaves a call to it where no copy can be saved."""
    operands = operator.operands(fields)
    covers = {number: found for number, (name, x, _) in enumerate(operands) if (found := _Cover.of(name, x))}
    if not covers:
        return compile_call(operator, fields, target)
    # The update of a strided pool is no result of the program.
    pools = [number for number in covers if operands[number][0] in operator.updated]
    graph = _graph(operator, fields, covers, operator.count_results(fields) - len(pools))
    return partial(_run, compile_graph(graph, target, fields["q"].device), covers, pools)


def _run(program: Program, covers: dict[int, _Cover], pools: list[int], *tensors: Tensor) -> Results:
    inputs = list(tensors)
    for number, cover in covers.items():
        inputs[number], layout = cover.split(tensors[number])
        inputs.append(layout)
    return (program(*inputs), tensors[pools[0]]) if pools else program(*inputs)


def _graph(operator: Operator, fields: Fields, covers: dict[int, _Cover], results: int) -> Graph:
    """A `kda.strided` for each cover, and then the operator."""
    arguments, layouts, calls = list[Argument](), list[Argument](), list[Call]()
    given = {name: value for name, value in fields.items() if value is not None}
    operands = operator.operands(fields)
    for number, (name, x, rule) in enumerate(operands):
        sizes, given[name] = _sizes(x, rule, "cu_seqlens" in given), Input(number)
        if cover := covers.get(number):
            layout, first_stride = Input(len(operands) + len(layouts)), 2 + x.dim()
            view: dict[str, Field] = {"storage": Input(number), "offset": Size(layout, 1), "result": sizes}
            view["sizes"] = tuple(Size(layout, 2 + axis) for axis, size in enumerate(sizes) if size is None)
            view["strides"] = tuple(Size(layout, first_stride + axis) for axis in range(len(cover.strides)))
            layouts.append(Argument(f"the layout of {name}", "int32", (0, None, *sizes, *[None] * len(cover.strides))))
            sizes, given[name] = (None, *cover.row), Output(len(calls), 0)
            calls.append(Call("kda.strided", tuple(view.items())))
        arguments.append(Argument(name, str(x.dtype).removeprefix("torch."), sizes))
    outputs = tuple(Output(len(calls), number) for number in range(results))
    return Graph(operator.name, (*arguments, *layouts), (*calls, Call(operator.name, tuple(given.items()))), outputs)


def _sizes(x: Tensor, rule: TensorSpec, packed: bool) -> tuple[int | None, ...]:
    dynamic = [axis.dynamic and not (packed and axis.name == "batch") for axis in rule.axes]
    return tuple(None if is_dynamic else size for is_dynamic, size in zip(dynamic, x.shape, strict=True))
