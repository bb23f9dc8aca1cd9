"""Reverse-mode differentiation of a composite function. All that it knows of an op is in the op's declaration."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from trilith.dialect import grad
from trilith.dialect.composite import tensor_size
from trilith.dialect.declared import Declared
from trilith.dialect.definition import Value, require
from trilith.dialect.fields import Gradient, Result
from trilith.dialect.function import functions_of
from trilith.dialect.mlir import ir
from trilith.dialect.naming import complete_names, named, value_name
from trilith.dialect.structure import emit, outer_ops_of, producer
from trilith.passes.base import Pass, PassError
from trilith.passes.dataflow import replace
from trilith.passes.rewriting import clone, terminator

# Lists of positions, which the backward function states.
SAVED = "trilith.saved"  # of its first arguments, among the forward function's arguments followed by its results
DIFFERENTIABLE = "trilith.differentiable"  # of the results that depend on the arguments which need gradients
GRADIENTS = "trilith.gradients"  # of the arguments whose gradients it returns


@dataclass(frozen=True)
class Differentiate(Pass):
    """Replaces the function @f by @f_forward, which also returns what is saved, and @f_backward.

    `arguments` lists those that need gradients, and `results` those that have them, as in `0,2`. Both default to all
    that hold floats. @f_backward takes the saved tensors and then the results' gradients. What is saved does not depend
    on `results`, so one forward function serves whichever of its results turn out to be used.
    """

    name = "differentiate"

    arguments: str = "all"
    results: str = "all"

    def run(self, module: ir.Operation) -> None:
        functions = functions_of(module)
        require(len(functions) == 1, f"needs one function, found {len(functions)}")
        if len((function := functions[0]).regions[0].blocks) != 1:
            raise PassError(function, "must have a body of one block")
        block, name = function.regions[0].blocks[0], function.attributes["sym_name"].value
        arguments, returned = list(block.arguments), terminator(block)
        needing = _chosen("arguments", self.arguments, arguments)
        given = _chosen("results", self.results, list(returned.operands))

        sources = [arguments[number] for number in needing]
        links = [_link(op) for op in _path(block, _dependents(block, sources))]
        active, results = _dependents(block, sources), list(returned.operands)
        complete_names(module)
        saved = list(dict.fromkeys(tensor for link in links for tensor in _tensors_needed(link)))
        kept = [each for each in saved if each not in arguments and each not in results]

        with ir.InsertionPoint(module.regions[0].blocks[0]), function.location:
            backward = emit("func.func", [], [], regions=1, sym_name=ir.StringAttr.get(f"{name}_backward"))
        names = [*map(value_name, saved), *(f"d_{value_name(results[number]) or number}" for number in given)]
        types = [each.type for each in (*saved, *(results[number] for number in given))]
        body = backward.regions[0].blocks.append(*types, arg_locs=[named(function.location, each) for each in names])
        with ir.InsertionPoint(body), function.location:
            sweep = _Sweep(active, dict(zip(saved, body.arguments, strict=False)))
            for number, gradient in zip(given, list(body.arguments)[len(saved) :], strict=True):
                sweep.add(results[number], gradient)
            for link in reversed(links):
                with link.op.location:
                    sweep.pull_back(*link)
            found = {number: total for number in needing if (total := sweep.take(arguments[number])) is not None}
            _return(backward, found.values())
        backward.attributes[SAVED] = _positions(map([*arguments, *results, *kept].index, saved))
        backward.attributes[DIFFERENTIABLE] = _positions(n for n, each in enumerate(results) if each in active)
        backward.attributes[GRADIENTS] = _positions(found)

        returned.operation.erase()
        with ir.InsertionPoint(block), function.location:
            _return(function, [*results, *kept])
        function.attributes["sym_name"] = ir.StringAttr.get(f"{name}_forward")


@dataclass(frozen=True)
class DropDetach(Pass):
    """Removes each grad.detach, which matters only to differentiation and would stand in the way of fusions."""

    name = "grad-drop-detach"

    def run(self, module: ir.Operation) -> None:
        for op in outer_ops_of(module, grad.Detach):
            replace(op, result=op.source)


class _Link(NamedTuple):
    op: Any
    backward: Any  # the declaration of its backward op; None if it has none
    shared: dict[str, Any]  # the operands, attributes and results of `op` that this takes, by its names for them


class _Sweep:
    """Builds the backward function's body. It holds the terms of each forward value's gradient so far."""

    def __init__(self, active: set[Value], saved: dict[Value, Value]) -> None:
        self._active, self._known = active, saved
        self._terms: dict[Value, list[Value]] = {}

    def add(self, value: Value, gradient: Value) -> None:
        if value in self._active:
            self._terms.setdefault(value, []).append(gradient)

    def take(self, value: Value) -> Value | None:
        terms = self._terms.pop(value, [None])
        return terms[0] if len(terms) == 1 else grad.Sum(terms, terms[0].type).result

    def pull_back(self, op: Any, backward: Any, shared: dict[str, Any]) -> None:
        if not any(result in self._terms for result in op.results):
            return
        if backward is None:
            raise PassError(op, "has no backward op, and a gradient must pass through it: detach its operands")
        forward, specs = op.bound(), backward.op_class.specs
        for name, _, value, spec in forward.tensors():
            if spec.only == "ir" and grad.holds_floats(value):
                raise PassError(op, f"has no backward op once '{name}' is fused into it: differentiate first")
            if value in self._active and name not in backward.differentiated():
                raise PassError(op, f"has no backward op that gives the gradient of '{name}'")
        operands = {each.label: each.value for each in forward.tensors()}
        fields = {name: self._recall(value) for name, value in shared.items()}
        for result, (name, _, _) in zip(op.results, forward.outputs(), strict=True):
            if f"d_{name}" in specs:
                fields[f"d_{name}"] = self._gradient(result, specs[f"d_{name}"], fields, specs)
            elif result in self._terms:
                raise PassError(op, f"has no backward op that takes the gradient of '{name}'")
        for name, spec in specs.items():  # An op that can add the gradient so far to its own spares a kernel.
            addend = "addend" if name == "result" else f"{name}_addend"
            if isinstance(spec, Gradient) and addend in specs:
                fields[addend] = self.take(operands[str(spec.of or spec.like)])
        built = backward(**{name: value for name, value in fields.items() if value is not None})
        for gradient, (_, spec, like) in zip(built.results, built.bound().outputs(), strict=True):
            if isinstance(spec, Gradient) and spec.of:
                self.add(operands[spec.of], gradient)
            elif like:
                self.add(operands[like.label], gradient)
        for name in (name for name in op.attributes if name.startswith("trilith.")):  # notes on its operands
            built.attributes[name] = op.attributes[name]

    def _gradient(self, result: Value, spec: Any, fields: dict[str, Any], specs: dict[str, Any]) -> Value | None:
        """Zeros stand in for one that the backward op cannot do without. Its other operands have their sizes."""
        if (total := self.take(result)) is not None or spec.optional:
            return total
        places = {
            axis: (value, number)
            for name, value in fields.items()
            if isinstance(value, ir.Value)
            for number, axis in enumerate(getattr(specs[name], "axes", ()))
        }
        dynamic = [axis for number, axis in enumerate(spec.axes) if result.type.is_dynamic_dim(number)]
        return grad.Zeros([tensor_size(*places[axis]) for axis in dynamic], result.type).result

    def _recall(self, field: Any) -> Any:
        """A field of a forward op, in the backward function. Tensors were saved, and sizes are worked out again."""
        if not isinstance(field, ir.Value):
            return [self._recall(each) for each in field] if _is_list(field) else field
        if field not in self._known:
            for operand in producer(field).operands:
                self._recall(operand)
            clone(producer(field), self._known)
        return self._known[field]


def _chosen(option: str, text: str, values: Sequence[Value]) -> list[int]:
    possible = [number for number, value in enumerate(values) if grad.holds_floats(value)]
    if text == "all":
        return possible
    fits = re.fullmatch(r"(\d+(,\d+)*)?", text) and set(map(int, re.findall(r"\d+", text))) <= set(possible)
    require(fits, f"takes {option} among those that hold floats, {possible}, found '{text}'")
    return sorted(set(map(int, re.findall(r"\d+", text))))


def _dependents(block: ir.Block, arguments: Iterable[Value]) -> set[Value]:
    """The arguments, and the tensors of floats whose gradients would reach them."""
    active = set(arguments)
    for op in block.operations:
        if len(op.regions):
            raise PassError(op, "has regions, and only straight-line code can be differentiated")
        if not isinstance(op, grad.Detach) and not active.isdisjoint(op.operands):
            active.update(filter(grad.holds_floats, op.results))
    return active


def _path(block: ir.Block, active: set[Value]) -> list[Any]:
    """The ops that a gradient of some result passes through, in the forward order."""
    reached, path = active.intersection(terminator(block).operands), []
    for op in reversed(list(block.operations)):
        if not reached.isdisjoint(op.results):
            reached |= active.intersection(op.operands)
            path.append(op)
    return path[::-1]


def _link(op: Any) -> _Link:
    """If the op names another that saves what its backward op reads, that one takes its place."""
    if not isinstance(op, Declared) or (backward := op.declaration.backward_op()) is None:
        return _Link(op, None, {})
    if (saving := op.declaration.saving_op()) is not op.declaration:
        with ir.InsertionPoint(op), op.location:
            saver: Any = saving.taking(op)
        replace(op, **{name: getattr(saver, name) for name, spec in op.specs.items() if isinstance(spec, Result)})
        op = saver
    shared = {}
    for name, spec in backward.op_class.specs.items():
        source = spec.public if spec.public in op.specs else name
        own = op.specs.get(source)
        if isinstance(own, Result) and own.when and own.when not in saving.specs and not getattr(op, own.when):
            source = own.otherwise  # The op does not compute it.
        if source in op.specs and not isinstance(spec, Result):
            shared[name] = getattr(op, source)
    return _Link(op, backward, shared)


def _tensors_needed(link: _Link) -> Iterator[Value]:
    waiting = list(link.shared.values())[::-1]
    while waiting:
        if _is_list(field := waiting.pop()):
            waiting += list(field)[::-1]
        elif isinstance(field, ir.Value):
            source = producer(field)
            if source is None or (isinstance(field.type, ir.RankedTensorType) and not isinstance(source, grad.Detach)):
                yield field
            else:
                waiting += source.operands


def _is_list(field: Any) -> bool:
    return isinstance(field, list | ir.OpOperandList | ir.OpResultList)


def _return(function: Any, values: Iterable[Value]) -> None:
    """Ends the function's body, and states its type."""
    returned = emit("func.return", list(values), [])
    inputs = list(function.regions[0].blocks[0].arguments.types)
    signature = ir.FunctionType.get(inputs, [each.type for each in returned.operands])
    function.attributes["function_type"] = ir.TypeAttr.get(signature)
    if "res_attrs" in function.attributes:
        del function.attributes["res_attrs"]


def _positions(numbers: Iterable[int]) -> ir.Attribute:
    return ir.DenseI64ArrayAttr.get(list(numbers))
