"""What the front end knows of an op: its parameters, its checks, the shapes of its results and its reference."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

from torch import Tensor

from trilith._torch.checks import Operand, accept, check_operands
from trilith.dialect.fields import Choice, Count, Factors, Field, Flag, Length, Number
from trilith.dialect.fields import Tensor as TensorSpec

Fields: TypeAlias = dict[str, Any]  # a call's arguments, by parameter name
Results: TypeAlias = Any  # a tensor, or a tuple of several
Compile: TypeAlias = Callable[["Operator", Fields, str], Callable[..., Results]]  # a call's program, for a target

_SEVERAL = tuple, list
_SCHEMA_TYPES = {Length: "SymInt", Count: "int", Number: "float", Factors: "float[]", Flag: "bool", Choice: "str"}


@dataclass(frozen=True, eq=False)
class Operator:
    """`torch.ops.trilith.<name>`. The first parameter is a tensor, or a list of them, and decides the device."""

    name: str
    parameters: dict[str, Field[Any]]
    result_count: int | Callable[[Fields], int]  # a function if the call decides, and then the results are a list
    allocate: Callable[[Fields], Results]  # unwritten results
    reference: Callable[..., Results]  # takes the fields by name
    check_sizes: Callable[[Fields], None] | None = None  # what the parameters' rules cannot say
    check_values: Callable[[Fields], None] | None = None  # reads tensors on the host, and so runs only on request
    _: KW_ONLY
    compile: Compile
    differentiable_reference: bool = True  # whether it is made of torch's ops, which autograd can follow
    updated: tuple[str, ...] = ()  # the parameters that it overwrites, in the order of its last results
    # If it updates any: for each result, the parameter that a call must set to get it, and the one that it must not.
    conditions: tuple[tuple[str | None, str | None], ...] = ()
    defaults: Fields = field(default_factory=dict)  # of all the parameters, in their order
    result_axes: tuple[tuple[str | None, tuple[str, ...]], ...] = ()  # each after the flag that asks for the result

    @property
    def schema(self) -> str:
        marks = {name: f"({chr(ord('a') + number)}!)" for number, name in enumerate(self.updated)}
        parameters = (f"{_schema_type(each, marks.get(name, ''))} {name}" for name, each in self.parameters.items())
        results = ["Tensor[]"] if callable(self.result_count) else ["Tensor"] * (self.result_count - len(self.updated))
        return f"{self.name}({', '.join(parameters)}) -> ({', '.join(results)})"

    @cached_property
    def updated_positions(self) -> list[int]:
        return [list(self.parameters).index(name) for name in self.updated]

    def updated_tensors(self, fields: Fields) -> list[Tensor]:
        return [fields[name] for name in self.updated if fields[name] is not None]

    def count_results(self, fields: Fields) -> int:
        return self.result_count(fields) if callable(self.result_count) else sum(self.gives(fields))

    def gives(self, fields: Fields) -> list[bool]:
        """Of a fixed number of results, those that the call has."""
        assert isinstance(self.result_count, int)
        is_set = [name for name, value in fields.items() if value is not None and value is not False]
        conditions = self.conditions or [(None, None)] * self.result_count
        return [(when is None or when in is_set) and unless not in is_set for when, unless in conditions]

    def bind(self, arguments: Sequence[object]) -> Fields:
        """Names the arguments and checks what kind of thing each is, without looking at any size."""
        pairs = zip(self.parameters.items(), arguments, strict=True)
        return {name: accept(parameter, name, value) for (name, parameter), value in pairs}

    def operands(self, fields: Fields) -> list[Operand]:
        found: list[Operand] = []
        for name, rule in self.parameters.items():
            if isinstance(rule, TensorSpec) and rule.many:
                found += [(f"{name}[{number}]", each, rule) for number, each in enumerate(fields[name])]
            elif isinstance(rule, TensorSpec) and fields[name] is not None:
                found.append((name, fields[name], rule))
        return found

    def check(self, fields: Fields) -> None:
        check_operands(self.operands(fields))
        if self.check_sizes:
            self.check_sizes(fields)


def _schema_type(spec: Field[Any], mark: str) -> str:
    if isinstance(spec, TensorSpec):
        return f"Tensor{mark}" + ("[]" if spec.many else "?" * spec.optional)
    optional = spec.default is not None and not isinstance(spec, Flag | Choice)
    return _SCHEMA_TYPES[type(spec)] + "?" * optional


def as_tuple(results: Results) -> tuple[Tensor, ...]:
    return tuple(results) if isinstance(results, _SEVERAL) else (results,)
