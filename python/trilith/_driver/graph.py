"""A function made of trilith ops, as plain data. Its `repr` determines its IR, and so is its key in the disk cache."""

from typing import NamedTuple, TypeAlias


class Argument(NamedTuple):
    name: str
    dtype: str
    sizes: tuple[int | None, ...]  # None is dynamic
    free: tuple[int, ...] = ()  # the axes that have strides of their own
    aligned: bool = True


class Input(NamedTuple):
    number: int


class Output(NamedTuple):
    call: int
    number: int


class Detached(NamedTuple):
    of: Input | Output


Source: TypeAlias = Input | Output | Detached


class Size(NamedTuple):
    of: Input | Output
    axis: int


Field: TypeAlias = Source | Size | tuple[Source | Size | int | None, ...] | int | float | str


class Call(NamedTuple):
    operator: str
    fields: tuple[tuple[str, Field], ...]  # by the operator's parameter names, leaving out those that are None


class Graph(NamedTuple):
    name: str
    arguments: tuple[Argument, ...]
    calls: tuple[Call, ...]
    results: tuple[Source, ...]
