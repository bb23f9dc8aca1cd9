"""What `trilith.tile` puts before the compiler's own builder: torch's dtypes, and tensors that any kernel can use."""

import hashlib
import inspect
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from typing import Any, TypeAlias

import torch

from trilith._driver.tile_program import TileProgram
from trilith._runtime import Program, current_target, program_from_ir
from trilith._torch.checks import ELEMENTS, integer, mismatch
from trilith._torch.library import TILE_PREFIX
from trilith.dialect.context import mlir_context
from trilith.dialect.definition import Value
from trilith.dialect.donation import donate, is_donated
from trilith.dialect.function import body_of, function_of, name_arguments, new_function, retype
from trilith.dialect.locations import authoring
from trilith.dialect.mlir import ir
from trilith.dialect.parsing import located_errors
from trilith.dialect.printing import print_module
from trilith.dialect.scalars import scalar
from trilith.dialect.structure import STAGE_ATTRIBUTE, TARGET_ATTRIBUTE, emit, outer_ops_of, target_of
from trilith.dialect.targets import TARGETS, find_target
from trilith.dialect.tile import Barrier, Launch
from trilith.language import tiles as builder
from trilith.language.arithmetic import Expr, Operand
from trilith.lowering import host as hosting
from trilith.lowering.products import warp_multiplier
from trilith.passes.base import run_passes
from trilith.passes.tile.fuse import Fuse

Size: TypeAlias = int | Expr

_ELEMENTS = {dtype: name for dtype, name in ELEMENTS.items() if dtype not in (torch.float64, torch.bool)}
_LIBRARIES = re.compile(r"(trilith|torch|contextlib)\b")  # by the names of their modules


@dataclass(frozen=True)
class TensorType:
    """An argument of a program. A name in `shape` is a dynamic size, and axes of one name must agree at each call."""

    dtype: torch.dtype
    shape: Sequence[int | str]


class Tensor:
    """An argument or a result, in global memory."""

    def __init__(self, host: "Host", value: Value, dtype: torch.dtype, argument: str | None = None) -> None:
        self.dtype = dtype
        self._host, self._value, self._argument = host, value, argument

    @property
    def shape(self) -> tuple[Size, ...]:
        """A dynamic size is a value of the place that asks for it: the host, or the kernel being written."""
        type_ = self._value.type
        return tuple(self._size(axis) if type_.is_dynamic_dim(axis) else size for axis, size in enumerate(type_.shape))

    def box(self, origins: Sequence[Operand], extents: Sequence[int]) -> "Box":
        """A block whose extents are powers of two. Outside the tensor it reads zeros, and writes nothing."""
        rank = self._value.type.rank
        if not len(origins) == len(extents) == rank:
            raise ValueError(mismatch("box", f"{len(origins)} origins and {len(extents)} extents", f"{rank} of each"))
        return Box(self, self._host._buffer(self).box(origins, extents), (prod(extents[:-1]), extents[-1]))

    def read(self, *position: Operand) -> Expr:
        """One element; zero if it lies outside the tensor."""
        return self._host._buffer(self).read(*position)

    def _size(self, axis: int) -> Expr:
        return self._host._buffer(self).size(axis) if self._host._scope else hosting.size(self._value, axis)


@dataclass(frozen=True)
class Box:
    """As a tile, its last axis is the columns and all the others are the rows."""

    _tensor: Tensor
    _box: builder.Box
    _shape: tuple[int, int]

    def load(self) -> Expr:
        return builder.convert(self._box.load())

    def store(self, value: Operand) -> None:
        """Casts to the tensor's dtype. A store to an argument updates the caller's tensor in place."""
        stored = builder.convert(cast(builder.full(self._shape, value), self._tensor.dtype))
        if not self._tensor._argument:
            self._box.store(stored)
            return
        donate(self._tensor._value)
        Barrier()  # Other threads may still have to read what this one overwrites,
        self._box.store(stored)
        Barrier()  # and may go on to read what it has written.


class Host:
    """The side of a program that allocates its results and launches its kernels."""

    def __init__(self, function: Any) -> None:
        self._host = hosting.Host(function)
        self._scope: hosting.KernelScope | None = None
        self._buffers: dict[Tensor, builder.Buffer] = {}

    def empty(self, shape: Sequence[Size], dtype: torch.dtype) -> Tensor:
        """A result or a workspace. Kernels must write each of its elements that is read."""
        self._require_outside("empty")
        value = hosting.allocate(_memref(shape, dtype), [hosting.index(size) for size in shape])
        return Tensor(self, value, dtype)

    @contextmanager
    def kernel(self, name: str, grid: Sequence[Size], *, warps: int = 4) -> Iterator[tuple[Expr, ...]]:
        """Launches a workgroup for each point of `grid`. The block is its program, and is given the point."""
        self._require_outside("kernel")
        with self._host.kernel(name, hosting.Workgroup(integer("warps", warps, 1)), hosting.index(prod(grid))) as scope:
            self._scope, self._buffers = scope, {}
            point, rest = [], scope.item
            for size in reversed(grid):
                extent = scope.number(size) if isinstance(size, Expr) else size
                point.append(rest % extent)
                rest //= extent
            try:
                yield tuple(reversed(point))
            finally:
                self._scope = None

    def _buffer(self, tensor: Tensor) -> builder.Buffer:
        if self._scope is None:
            raise ValueError("found a tensor's elements used on the host, expected that inside `with host.kernel`")
        if tensor not in self._buffers:
            self._buffers[tensor] = self._scope.buffer(tensor._value)
        return self._buffers[tensor]

    def _require_outside(self, method: str) -> None:
        if self._scope is not None:
            raise ValueError(f"found host.{method} inside a kernel, expected it before or after")


@contextmanager
def staged(box: Box, depth: int = 2) -> Iterator[builder.Shared]:
    """The box in shared memory, for `dot`. In a loop, `depth` turns' copies are in flight or in use at once."""
    ring = builder.Ring(depth, box._shape, _element(box._tensor.dtype))
    ring.fill(box._box)
    yield ring.consume()
    ring.release()


def dot(a: Expr | builder.Shared, b: Expr | builder.Shared, accumulator: Expr | None = None) -> Expr:
    """`a @ b + accumulator` in float32: on the matrix cores for 16-bit operands, and exactly for float32 ones."""
    a = a.load() if isinstance(a, builder.Shared) else a
    target = target_of(ir.InsertionPoint.current.block.owner)
    return warp_multiplier(target, a.element)(a, b, accumulator).wait()


def cast(value: Expr, dtype: torch.dtype) -> Expr:
    return value.to(_element(dtype))


def compile(function: Callable[..., Any], *arguments: TensorType, target: str | None = None) -> Program:
    """Runs `function(host, *tensors)` once, and compiles the kernels that it writes.

    The function returns a tensor from `host.empty`, a tuple of them, or None if it only updates its arguments.
    `target` is by default that of an enclosing `trilith.emulate` block, or else the one that an op would use on the
    current GPU.
    """
    if target is None:
        target = current_target(torch.device("cpu"))
    if target is None and torch.cuda.is_available():
        target = current_target(torch.device("cuda"))
    if target is None:
        raise ValueError(mismatch("target", None, f"one of {', '.join(TARGETS)}, since there is no GPU"))
    names = _argument_names(function, len(arguments))
    for name, argument in zip(names, arguments, strict=True):
        if not isinstance(argument, TensorType):
            raise TypeError(mismatch(name, type(argument).__name__, "a trilith.tile.TensorType"))
        if argument.dtype == torch.bfloat16 and "bf16" not in find_target(target).half_types:
            raise TypeError(mismatch(name, argument.dtype, f"float16 or float32: {target} has no bfloat16"))
    with mlir_context():
        text = print_module(_write(function, dict(zip(names, arguments, strict=True)), find_target(target).name))
    label = re.sub(r"\W", "", getattr(function, "__name__", ""), flags=re.ASCII)
    return TileProgram(program_from_ir(text), f"{TILE_PREFIX}{label}_{hashlib.sha256(text.encode()).hexdigest()[:16]}")


def _argument_names(function: Callable[..., Any], count: int) -> tuple[str, ...]:
    bound = inspect.signature(function).bind(*range(count + 1)).arguments
    names = [name for name, value in bound.items() if isinstance(value, int)][1:]
    return (*names, *(f"argument {number}" for number in range(len(names), count)))


def _write(function: Callable[..., Any], arguments: dict[str, TensorType], target: str) -> ir.Operation:
    module = new_function([_memref(each.shape, each.dtype) for each in arguments.values()])
    module.attributes[STAGE_ATTRIBUTE] = ir.StringAttr.get("tile")
    module.attributes[TARGET_ATTRIBUTE] = ir.StringAttr.get(target)
    name_arguments(function_of(module), arguments)
    block, host = body_of(module), Host(function_of(module))
    values = dict(zip(arguments, block.arguments, strict=True))
    with ir.InsertionPoint(block), authoring():
        _assert_named_sizes(arguments, values)
        tensors = [Tensor(host, values[name], each.dtype, name) for name, each in arguments.items()]
        with _in_the_users_terms():
            returned = function(host, *tensors)
        results = list(returned) if isinstance(returned, tuple | list) else [] if returned is None else [returned]
        made = {each for each in results if isinstance(each, Tensor) and not each._argument}
        if len(made) < len(results) or not (results or any(map(is_donated, block.arguments))):
            expected = "tensors from host.empty, each once, or None if it updates an argument"
            raise TypeError(mismatch("the function's result", repr(returned), expected))
        emit("func.return", [each._value for each in results], [])
    retype(module)
    if len(outer_ops_of(module, Launch)) > 1:
        with located_errors():
            module.verify()
            run_passes(module, [Fuse()])
    return module


@contextmanager
def _in_the_users_terms() -> Iterator[None]:
    """An error gets the innermost line that is the user's, and the name by which the user knows an `Expr`."""
    try:
        yield
    except (TypeError, ValueError, AttributeError) as error:
        frames = traceback.walk_tb(error.__traceback__)
        own = [(frame, line) for frame, line in frames if not _LIBRARIES.match(frame.f_globals.get("__name__", ""))]
        if own and type(error) in (TypeError, ValueError, AttributeError):  # A subclass may word itself.
            (frame, line), message = own[-1], re.sub(r"\bExpr\b", "Value", str(error))
            if isinstance(error, AttributeError) and isinstance(error.obj, Expr):
                message += ": use the functions of trilith.tile, as in tile.exp(value)"
            error.args = (f"{frame.f_code.co_filename}:{line}: {message}",)
        raise


def _assert_named_sizes(arguments: dict[str, TensorType], values: dict[str, Value]) -> None:
    known: dict[str, tuple[str, Expr]] = {}
    for name, argument in arguments.items():
        for axis, label in enumerate(argument.shape):
            if isinstance(label, str):
                size = hosting.size(values[name], axis)
                source, expected = known.setdefault(label, (name, size))
                if expected is not size:
                    hosting.runtime_assert(size == expected, f"{name}: expected the {label} of {source}")


def _element(dtype: torch.dtype) -> ir.Type:
    if dtype not in _ELEMENTS:
        raise TypeError(mismatch("dtype", dtype, " or ".join(map(str, _ELEMENTS))))
    return scalar(_ELEMENTS[dtype])


def _memref(shape: Sequence[Size | str], dtype: torch.dtype) -> ir.Type:
    dynamic = ir.ShapedType.get_dynamic_size()
    sizes = [dynamic if isinstance(size, str | Expr) else integer("shape", size, 0) for size in shape]
    return ir.MemRefType.get(sizes, _element(dtype))
