"""The torch op of a declaration: its schema, its checks, its fake kernel and its derivative."""

from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from trilith._torch import checks
from trilith._torch.autograd import DERIVATIVES, Derivative, Gradients
from trilith._torch.call_guard import SCALARS
from trilith._torch.calls import call, invoke
from trilith._torch.operator import Compile, Fields, Operator, Results, as_tuple
from trilith._torch.precision import wide_type
from trilith._torch.registration import register
from trilith.dialect import fields as specs
from trilith.dialect.spec import Declaration, MismatchError, TensorType

DECLARED: dict[type[Declaration], Operator] = {}


def define_operator(declaration: type[Declaration], compile: Compile) -> Operator:
    signature = _Signature(declaration)
    return signature.register(signature.reference, compile)


def define_derivative(declaration: type[Declaration], backward_op: type[Declaration], compile: Compile) -> None:
    """Defines the ops that train an operator, unless they serve another already."""
    forward, saving, backward = map(_Signature, (declaration, declaration.saving_op(), backward_op))
    if saving.declaration not in DECLARED:
        saving.register(saving.reference, compile)
    if backward_op not in DECLARED:
        reference = backward.reference if backward_op.reference else partial(_pull_back, saving, backward)
        backward.register(reference, compile)
    link = _Link(forward, saving, backward)
    DERIVATIVES[DECLARED[declaration]] = Derivative(link.keep, link.differentiate)


class _Signature:
    """A declaration as Python's callers see it: by its fields' public names, and without those that only passes use."""

    def __init__(self, declaration: type[Declaration]) -> None:
        self.declaration = declaration
        visible = {name: spec for name, spec in declaration.specs.items() if spec.only != "ir"}
        self.results = {name: spec for name, spec in visible.items() if isinstance(spec, specs.Result)}
        self.public = {name: spec.public or name for name, spec in visible.items() if name not in self.results}
        self.parameters = {public: visible[name] for name, public in self.public.items()}
        self.has_derived_flags = any(spec.when not in (None, *self.parameters) for spec in self.results.values())

    def register(self, reference: Callable[..., Results], compile: Compile) -> Operator:
        declaration, results = self.declaration, self.results.values()
        updated = tuple(self.public[str(spec.like)] for spec in results if isinstance(spec, specs.Updated))
        varies = not updated and any(spec.when or isinstance(spec, specs.Gradients) for spec in results)
        reads_values = declaration.check_values is not Declaration.check_values
        operator = Operator(
            name=str(declaration.torch_name),
            parameters=self.parameters,
            result_count=self._count_results if varies else len(results),
            allocate=partial(self._allocate, varies),
            reference=reference,
            check_sizes=self._check,
            check_values=partial(self._follow, rules=["check_values"]) if reads_values else None,
            compile=compile,
            updated=updated,
            conditions=tuple(map(self._condition_of, results)) if updated else (),
            defaults={public: _absent(declaration.specs[name]) for name, public in self.public.items()},
            result_axes=tuple(map(self._axes_of, results)),
        )
        DECLARED[declaration] = register(operator)
        return DECLARED[declaration]

    def bind(self, fields: Fields) -> Declaration:
        return self.declaration.bind({name: fields.get(public) for name, public in self.public.items()}, _type_of)

    def reference(self, **fields: Any) -> Results:
        """The reference is given every field, with the defaults filled in."""
        family, op = self.declaration.__module__.split(".")[2], self.bind(fields)
        name = str(self.declaration.reference)
        plain = resolve_name(name if name.startswith("trilith.") else f"trilith.{family}._reference.{name}")
        return plain(**{public: getattr(op, name) for name, public in self.public.items()})

    def returned(self, fields: Fields) -> list[str]:
        is_set = partial(getattr, self.bind(fields)) if self.has_derived_flags else fields.get
        return [name for name, spec in self.results.items() if not spec.when or is_set(spec.when)]

    def differentiated(self, fields: Fields) -> list[str]:
        """For a backward op, the given operands whose gradients it returns."""
        names = self.declaration.differentiated(self.bind(fields).variants())
        return [self.public[name] for name in names if fields.get(self.public[name]) is not None]

    def _count_results(self, fields: Fields) -> int:
        return len(list(self.bind(fields).outputs(of_call=True)))

    def _allocate(self, as_list: bool, fields: Fields) -> Results:
        op, results = self.bind(fields), []
        for _, spec, like in op.outputs(of_call=True):
            if like and isinstance(spec, specs.Updated):
                results.append(like.value)
            else:
                shape, element = op.result_type(spec, like)
                results.append(next(op.tensors()).value.new_empty(shape, dtype=checks.DTYPES[element]))
        return results if as_list else results[0] if len(results) == 1 else tuple(results)

    def _check(self, fields: Fields) -> None:
        self._follow(fields, ["check", "check_call", "check_derived_sizes"])
        tensors = list(self.bind(fields).tensors())
        wide = wide_type(tensors[0].value)
        for each in tensors:
            if each.spec.elements == specs.WIDE and each.value.dtype != wide:
                raise TypeError(checks.mismatch(each.spec.public or each.label, each.value.dtype, wide))

    def _follow(self, fields: Fields, rules: list[str]) -> None:
        op = self.bind(fields)
        try:
            for rule in rules:
                getattr(op, rule)()
        except MismatchError as error:
            name = " and ".join(self.public.get(each, each) for each in error.field.split(" and "))
            raise ValueError(checks.mismatch(name, error.found, error.expected)) from None

    def _condition_of(self, result: specs.Result) -> tuple[str | None, str | None]:
        when = result.like if isinstance(result, specs.Updated) else result.when
        return self.public.get(str(when)), self.public.get(str(result.unless))

    def _axes_of(self, result: specs.Result) -> tuple[str | None, tuple[str, ...]]:
        like = self.declaration.specs.get(str(result.like))
        axes = result.axes if result.axes is not None else like.axes if isinstance(like, specs.Tensor) else ()
        return result.when, tuple(axis.name for axis in axes)


class _Link:
    """Autograd's route from an op to its backward op, whose fields are filled by name."""

    def __init__(self, forward: _Signature, saving: _Signature, backward: _Signature) -> None:
        self._forward, self._backward = forward, backward
        self._operator, self._saver = DECLARED[forward.declaration], DECLARED[saving.declaration]
        self._backward_operator = DECLARED[backward.declaration]
        always = [(forward.public | backward.public)[name] for name in backward.declaration.differentiated()]
        varies = backward.declaration.variants is not Declaration.variants
        self._differentiated = _remembering(backward.differentiated) if varies else lambda _: always
        self._returned = _remembering(saving.returned) if saving.has_derived_flags else saving.returned
        self._saved = {name: spec for name, spec in saving.results.items() if name in backward.parameters}
        self._flags = {spec.when: True for spec in self._saved.values() if spec.when and spec.when in saving.parameters}
        self._unread = [name for name in always if name not in backward.parameters]

    def keep(self, fields: Fields) -> tuple[Results, Fields]:
        """The results that the backward op reads are computed whether or not the caller asks for them."""
        whole = fields | self._flags
        found = dict(zip(self._returned(whole), as_tuple(invoke(self._saver, whole)), strict=True))
        results = tuple([found[name] for name in self._forward.returned(fields)])
        saved = {name: found.get(name if name in found else spec.otherwise or "") for name, spec in self._saved.items()}
        for name in self._unread:  # Only its type is kept.
            saved[name] = fields[name].new_empty(()).expand_as(fields[name])
        return results[0] if self._operator.result_count == 1 else results, fields | saved

    def differentiate(self, kept: Fields, *gradients: Tensor | None) -> Gradients:
        fields = self._backward_operator.defaults | kept
        for number, (name, gradient) in enumerate(zip(self._forward.returned(kept), gradients, strict=True)):
            rule = self._backward.parameters.get(f"d_{name}")
            if gradient is None and isinstance(rule, specs.Tensor) and not rule.optional:
                gradient = torch.zeros_like(as_tuple(self._operator.allocate(kept))[number])
            fields[f"d_{name}"] = gradient
        names: list[str] = []
        for name in self._differentiated(kept):
            if isinstance(given := fields[name], list):
                names += [f"{name}[{number}]" for number in range(len(given))]
            elif given is not None:
                names.append(name)
        found = call(self._backward_operator, *map(fields.get, self._backward.parameters))
        return dict(zip(names, as_tuple(found), strict=True))


def _remembering(function: Callable[[Fields], list[str]]) -> Callable[[Fields], list[str]]:
    """For names that depend only on a call's scalars and on which tensors it gives. Every training step asks."""
    known: dict[tuple[object, ...], list[str]] = {}

    def remembered(fields: Fields) -> list[str]:
        key = tuple([each if type(each) in SCALARS else ... for each in fields.values()])
        return known.get(key) or known.setdefault(key, function(fields))

    return remembered


def _pull_back(forward: _Signature, backward: _Signature, /, **fields: Any) -> Results:
    """The reference of a backward op that names none: autograd through the reference of its forward op."""
    cotangents = {name: given for name in forward.results if (given := fields.get(f"d_{name}")) is not None}
    fields |= {spec.when: name in cotangents for name, spec in forward.results.items() if spec.when}
    native: Any = torch._C
    # An op's kernel runs with autograd's keys switched off.
    no_autocast = native.DispatchKeySet(native.DispatchKey.AutocastCPU).add(native.DispatchKey.AutocastCUDA)
    with native._ForceDispatchKeyGuard(native._dispatch_tls_local_include_set(), no_autocast), torch.enable_grad():
        fields = tree_map_only(Tensor, Tensor.detach, fields)
        leaves = [each.requires_grad_() for name in backward.differentiated(fields) for each in as_tuple(fields[name])]
        results = dict(zip(forward.returned(fields), as_tuple(forward.reference(**fields)), strict=True))
        reached = [name for name in cotangents if results[name].requires_grad]
        outputs, upstream = ([each[name] for name in reached] for each in (results, cotangents))
        if reached:
            found = torch.autograd.grad(outputs, leaves, upstream, materialize_grads=True)
        else:
            found = tuple(map(torch.zeros_like, leaves))
    return found[0].contiguous() if len(found) == 1 else [each.contiguous() for each in found]


def _type_of(value: Tensor | list[Tensor]) -> TensorType:
    first = value[0] if isinstance(value, list) else value
    return TensorType(tuple(first.shape), checks.ELEMENTS[first.dtype])


def _absent(spec: specs.Field[Any]) -> object:
    """What a call passes for an argument that was left out. None asks for the default, where the schema allows it."""
    return spec.default if isinstance(spec, specs.Flag | specs.Choice) else None
