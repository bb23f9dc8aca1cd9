"""Turns a function made of trilith ops into a graph, by running it on meta tensors whose sizes are symbols."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from trilith._driver.builder import GraphBuilder, Kept
from trilith._driver.grad_mode import GradModeWatch
from trilith._driver.graph import Detached, Input, Output, Size, Source
from trilith._driver.retracing import RetracingProgram
from trilith._driver.symbols import free_axes, static_sizes, symbols_of
from trilith._driver.weights import Weights
from trilith._runtime import Program
from trilith._torch.checks import ELEMENTS, OrdinaryOpError, check_target, mismatch
from trilith._torch.operator import Operator, Results, as_tuple
from trilith._torch.registration import OPERATORS
from trilith._torch.updates import schema_results
from trilith.dialect.errors import CompileError

# What a function of trilith ops alone may do with a traced tensor, besides giving it to an op.
_QUERIES = {"shape", "size", "stride", "__len__", "ndim", "dim", "numel"}
_QUERIES |= {"dtype", "is_floating_point", "element_size", "layout", "is_nested"}
_RANDOM = re.compile(r"rand|normal_?$|uniform|bernoulli|multinomial|poisson|exponential|geometric|cauchy|dropout")
_READS = frozenset({"item", "tolist", "__bool__", "__int__", "__float__", "__index__"})  # of a tensor's values
_UPDATE = re.compile(r".*[^_]_|__setitem__|__i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor|[lr]shift)__")


def compile_function(function: Callable[..., Any], examples: Sequence[Tensor], target: str, ordinary: str) -> Program:
    name, names = getattr(function, "__name__", type(function).__name__), _input_names(function, len(examples))
    is_mixed = False

    def trace(examples: Sequence[Tensor], weights: Weights) -> Program:
        """A function that turns out to hold ordinary ops is traced again by torch.export, which is far slower."""
        nonlocal is_mixed
        tracer = _Tracer(name if name.isidentifier() else "main", target, weights)
        try:
            inputs = [tracer.add_input(*pair) for pair in zip(names, examples, strict=True)]
            with torch.no_grad(), tracer, (watch := GradModeWatch()):
                results = function(*inputs)
            return watch.mark(tracer.compile(results))
        except OrdinaryOpError:
            is_mixed = True
        from trilith._driver.graphs.exporting import export, guarding_size_one
        from trilith._driver.graphs.sources import compile_exported

        with guarding_size_one():
            exported = export(function, examples, weights.device, watch := GradModeWatch())
            return watch.mark(compile_exported(exported, target, ordinary, names, weights.follow))

    weights = Weights(function)
    with torch.inference_mode(False):
        program = trace(examples, weights)
    return RetracingProgram(function, trace, examples, program, weights) if weights.finish() or is_mixed else program


def _input_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        signature = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    except ValueError:  # A built-in function may have none.
        return [f"argument {number}" for number in range(count)]
    try:
        bound = signature.bind(*range(count)).arguments
    except TypeError as error:
        raise TypeError(f"example_inputs: found {count}, expected what {signature} takes: {error}") from None
    names: list[str] = []
    for name, value in bound.items():
        names += [f"{name}[{number}]" for number in range(len(value))] if isinstance(value, tuple) else [name]
    return names


class _Tracer(TorchFunctionMode):
    def __init__(self, name: str, target: str, weights: Weights) -> None:
        super().__init__()
        self._builder, self._target, self._weights = GraphBuilder(name), target, weights
        self._calls = 0
        self._fixed: set[Any] = set()  # the symbols of the sizes that are part of a kernel
        self._symbols = ShapeEnv(specialize_zero_one=False, duck_shape=False)
        self._inputs: list[tuple[Tensor, Input]] = []
        # These go by a tensor's id, and keep the tensor alive so that the id stays its own.
        self._traced: dict[int, tuple[Tensor, Input | Output]] = {}
        self._captured: dict[int, tuple[Tensor, Input]] = {}
        self._derived: dict[int, tuple[Tensor, Kept]] = {}  # from a weight, as `weight.t()` is
        self._detached: set[int] = set()  # those among the traced
        self._scratch: dict[int, UntypedStorage] = {}  # what the function has made, and no op has taken yet

    def add_input(self, name: str, example: Tensor) -> Tensor:
        if example.dtype not in ELEMENTS:
            raise OrdinaryOpError
        sizes = [self._symbol(f"{name}.size({axis})", size) for axis, size in enumerate(example.shape)]
        with self._symbols.suppress_guards():
            traced = torch.empty(sizes, dtype=example.dtype, device="meta")
        self._inputs.append((traced, self._builder.add_input(name, example)))
        self._traced[id(traced)] = self._inputs[-1]
        return traced

    def compile(self, returned: Any) -> Program:
        results = []
        for result in returned if isinstance(returned, tuple | list) else [returned]:
            _, source = self._traced.get(id(result), (None, None))
            if isinstance(source, Output):
                results.append(self._find_tensor("", result))
            elif self._calls or any(isinstance(leaf, Tensor) for leaf in tree_leaves(returned)):
                raise OrdinaryOpError
        if not results:
            raise CompileError(mismatch("the function's result", type(returned).__name__, "tensors"))
        for traced, given in self._inputs:
            dynamic = self._builder.dynamic_axes(given)
            if not self._builder.is_used(given):
                dynamic |= {axis for axis in free_axes(_example_of(traced)) if not self._is_guarded(traced.shape[axis])}
            # One op may take any size where another may not.
            dynamic -= {axis for axis, size in enumerate(traced.shape) if symbols_of(size) & self._fixed}
        kept = tuple(self._follow(tensor) for tensor, _ in self._captured.values())
        return self._builder.compile(results, self._target, static=self._depends_on_a_dynamic_size(), kept=kept)

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if operator := OPERATORS.get(getattr(function, "default", function)):
            rest = list(operator.parameters)[len(arguments) :]
            return self._record(operator, [*arguments, *(keywords[name] for name in rest)])
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        updates = _UPDATE.fullmatch(name) or "out" in keywords
        if updates and _storages(keywords.get("out", arguments[:1] or keywords)).keys() - self._scratch.keys():
            raise OrdinaryOpError  # A module's buffer, or what an op has taken, would change now and never again.
        if _RANDOM.search(name):
            raise OrdinaryOpError
        tensors = [leaf for leaf in tree_leaves((arguments, keywords)) if isinstance(leaf, Tensor)]
        if any(id(each) in self._traced for each in tensors):
            if name == "contiguous":
                return arguments[0]
            if name == "detach" and arguments:
                with self._symbols.suppress_guards():
                    detached = function(*arguments)
                self._traced[id(detached)] = detached, self._traced[id(arguments[0])][1]
                self._detached.add(id(detached))
                return detached
            if name not in _QUERIES:
                raise OrdinaryOpError
            return function(*arguments, **keywords)
        result, given = function(*arguments, **keywords), _storages(tensors)
        if given.keys() <= self._scratch.keys():
            self._scratch |= _storages(result)
        elif name in _READS or _storages(result):
            if updates or len(tensors) > 1 or not arguments or tensors[0] is not arguments[0]:
                raise OrdinaryOpError
            self._repeat(lambda tensor, rest=arguments[1:]: function(tensor, *rest, **keywords), tensors[0], result)
        return result

    def _repeat(self, function: Callable[..., Any], tensor: Tensor, result: Any) -> None:
        """What the function does to a weight before an op takes it must be done at each call."""
        source = self._follow(tensor)

        def again() -> Any:
            return function(source() if callable(source) else source)

        if isinstance(result, Tensor):
            self._derived[id(result)] = result, again
        elif _storages(result):
            raise OrdinaryOpError
        else:
            self._weights.assume(lambda: bool(again() == result))

    def _follow(self, tensor: Tensor) -> Kept:
        return self._derived[id(tensor)][1] if id(tensor) in self._derived else self._weights.follow(tensor)

    def _record(self, operator: Operator, arguments: Sequence[object]) -> Results:
        fields, self._calls = operator.bind(arguments), self._calls + 1
        updated = operator.updated_tensors(fields)
        if not self._scratch.keys().isdisjoint(_storages(updated)):
            raise OrdinaryOpError  # Each call must start from a new tensor.
        self._detached -= set(map(id, updated))  # The update must reach the tensor itself.
        # Checking the examples' own sizes leaves the symbols free: the program checks them again at each call.
        concrete = tree_map_only((Tensor, torch.SymInt), _example_of, fields)
        operator.check(concrete)
        check_target(operator.operands(concrete), self._target)
        self._fixed.update(*map(symbols_of, static_sizes(operator, fields)))
        outputs = self._builder.add_call(operator, fields, self._find_tensor, self._find_length)
        on_meta = tree_map_only(Tensor, lambda each: each if id(each) in self._traced else _example_of(each), fields)
        with self._symbols.suppress_guards():
            results = operator.allocate(on_meta)
        for result, output in zip(as_tuple(results), outputs, strict=True):
            self._traced[id(result)] = result, output
        return schema_results(operator, fields, results) if operator.updated else results

    def _find_tensor(self, name: str, tensor: Tensor) -> Source:
        if id(tensor) in self._traced:
            source = self._traced[id(tensor)][1]
            return Detached(source) if id(tensor) in self._detached else source
        self._scratch.pop(id(tensor.untyped_storage()), None)
        if id(tensor) not in self._captured:
            self._captured[id(tensor)] = tensor, self._builder.add_input(name, tensor.detach(), constant=True)
        return self._captured[id(tensor)][1]

    def _find_length(self, name: str, length: int | torch.SymInt) -> Size | int:
        if isinstance(length, torch.SymInt):
            for tensor, source in self._traced.values():
                for axis, size in enumerate(tensor.shape):
                    if isinstance(size, torch.SymInt) and size.node.expr == length.node.expr:
                        return Size(source, axis)
        return int(length)

    def _symbol(self, name: str, size: int) -> Any:
        source = ConstantSource(name)
        symbol = self._symbols.create_symbol(size, source, DimDynamic.DYNAMIC, positive=None)
        return self._symbols.create_symintnode(symbol, hint=size, source=source)

    def _depends_on_a_dynamic_size(self) -> bool:
        sizes = (tensor.shape[axis] for tensor, source in self._inputs for axis in self._builder.dynamic_axes(source))
        return any(map(self._is_guarded, sizes))

    def _is_guarded(self, size: Any) -> bool:
        """Whether the function branched on a size or took its value, so that the trace holds for that size alone."""
        guarded = (symbol for guard in self._symbols.guards for symbol in guard.expr.free_symbols)
        # A symbol that was found equal to a number may have been replaced by it.
        return not isinstance(size, torch.SymInt) or size.node._expr in guarded


def _storages(tree: object) -> dict[int, UntypedStorage]:
    tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.layout == torch.strided)
    return {id(storage): storage for storage in (each.untyped_storage() for each in tensors)}


def _example_of(value: Any) -> Any:
    """A size or a tensor, with each symbol replaced by the size that it had in the examples."""
    if isinstance(value, Tensor):
        return torch.empty([_example_of(size) for size in value.shape], dtype=value.dtype, device="meta")
    return value.node.hint if isinstance(value, torch.SymInt) else value
