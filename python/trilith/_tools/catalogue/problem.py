"""An op bound to its inputs, and how its results are judged."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trilith._torch.accuracy import Error as Error
from trilith._torch.accuracy import relative_error
from trilith._torch.registration import OPERATORS
from trilith._torch.updates import schema_results
from trilith.dialect.fields import INTEGERS, Axis
from trilith.dialect.fields import Tensor as TensorSpec
from trilith.dialect.spec import Declaration, TensorType

Tensors: TypeAlias = dict[str, Tensor]
Errors: TypeAlias = dict[str, Error]  # by result
Function: TypeAlias = Callable[[Tensors], Tensors]


@dataclass(frozen=True)
class Work:
    """The least that an op's kernels must do. A launch moves each of its buffers once, unless `touched` says less."""

    flops: Mapping[str, float] = field(default_factory=dict)  # of matrix products, by kernel or by a site's end
    touched: Mapping[tuple[str, str], float] = field(default_factory=dict)  # by globs for the kernel and the buffer


@dataclass(frozen=True)
class Problem:
    run: Callable[[], Tensors]
    judge: Callable[[Tensors], Errors]  # of the first run's results, since an op may update its inputs
    work: Work = field(default_factory=Work)


class Draw:
    """Random inputs. On the meta device they have only their shapes."""

    def __init__(self, device: str, dtype: torch.dtype, seed: int) -> None:
        self.device, self.dtype = device, dtype
        self._generator = None if device == "meta" else torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device, dtype=dtype or self.dtype)

    def operands(
        self, declaration: type[Declaration], sizes: Mapping[Axis, int], *names: str, wide: Collection[str] = ()
    ) -> Tensors:
        """Typical values for the named operands, or else for the required ones, by their public names.

        Those in `wide` are float32, too.
        """
        op, found = declaration.bind({}, _type_of), {}
        required = (
            name for name, spec in declaration.specs.items() if isinstance(spec, TensorSpec) and not spec.optional
        )
        for name in names or required:
            spec = declaration.specs[name]
            assert isinstance(spec, TensorSpec)
            shape = [sizes[axis] if axis in sizes else op.size(axis) for axis in spec.axes]
            if spec.elements == INTEGERS:
                drawn = self.integers(sizes[spec.indexes] if spec.indexes else 2**62, *shape)
            else:
                drawn = self._floats(spec, shape, torch.float32 if name in wide or "f16" not in spec.elements else None)
            vars(op)[name] = found[spec.public or name] = drawn
        return found

    def _floats(self, spec: TensorSpec, shape: list[int], dtype: torch.dtype | None) -> Tensor:
        """A matrix that may have either order has a checkpoint's."""
        drawn = self.normal(*shape[::-1], dtype=dtype).t() if spec.either_order else self.normal(*shape, dtype=dtype)
        mean, deviation = spec.typical
        if spec.summed:
            deviation /= max(shape[spec.axes.index(spec.summed)], 1) ** 0.5
        return drawn if (mean, deviation) == (0, 1) else drawn * deviation + mean

    def integers(self, stop: int, *shape: int) -> Tensor:
        return torch.randint(stop, shape, generator=self._generator, device=self.device)

    def order(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator, device=self.device, dtype=torch.int32)

    def boundaries(self, sequences: int, length: int) -> Tensor:
        return torch.arange(sequences + 1, device=self.device, dtype=torch.int32) * length


class References(TorchFunctionMode):
    """Within this block the ops run their references, on any device, and autograd follows those."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if operator := OPERATORS.get(getattr(function, "default", function)):
            results = operator.reference(**(fields := operator.bind(arguments)))
            return schema_results(operator, fields, results) if operator.updated else results
        return function(*arguments, **keywords or {})


def _type_of(tensor: Tensor) -> TensorType:
    return TensorType(tuple(tensor.shape), str(tensor.dtype))


def widened(tensors: Tensors) -> Tensors:
    return {name: each.detach().double() if each.is_floating_point() else each for name, each in tensors.items()}


def with_gradients(function: Function, leaves: Collection[str]) -> Function:
    """Adds `dx` for each leaf `x`. The input `d_y`, if there is one, is the gradient of the result `y`."""

    def differentiate(x: Tensors) -> Tensors:
        x = x | {name: x[name].detach().requires_grad_() for name in leaves}
        results = function(x)
        outputs, given = zip(*((each, x[f"d_{y}"]) for y, each in results.items() if f"d_{y}" in x), strict=True)
        gradients = torch.autograd.grad(outputs, [x[name] for name in leaves], given)
        results |= {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
        return {name: each.detach() for name, each in results.items()}

    return differentiate


def compare(found: Tensors, expected: Tensors, tolerances: Mapping[str, float]) -> Errors:
    return {name: Error(relative_error(found[name], each), tolerances[name]) for name, each in expected.items()}


def by_reference(function: Function, x: Tensors, tolerances: Mapping[str, float]) -> Problem:
    """Judged by the same call on the float64 reference."""

    def judge(found: Tensors) -> Errors:
        with References():
            return compare(found, function(widened(x)), tolerances)

    return Problem(lambda: function(x), judge)


def worst(errors: Errors) -> tuple[str, Error]:
    """A result that fails, or else the one that is nearest to its tolerance."""
    return max(errors.items(), key=lambda pair: (not pair[1].passes, pair[1].found / (pair[1].tolerance or 1)))
