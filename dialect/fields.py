"""What a declaration is made of: axes, operands, attributes and results. `spec.py` says how they are put together."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Generic, Literal, Self, TypeAlias, TypeVar, cast

T = TypeVar("T")
Formula: TypeAlias = Callable[[Any], T]  # of the op
Shape: TypeAlias = tuple[Any, ...]  # In the IR a dynamic size is None, and under torch.compile it is a symbol.
# Aligned slices have a dense last axis, and other strides that are multiples of 16 bytes. In gapless ones, each
# sequence also starts where the one before ends. "either" takes any slice too, but aligned ones get their own program.
Slices: TypeAlias = Literal["gapless", "aligned", "any", "either"]

# Only the references take f64.
FLOATS = ("f16", "bf16", "f32", "f64")
WIDE = ("f32", "f64")  # f32, or f64 where the first operand is
INTEGERS = ("i32", "i64")


@dataclass(frozen=True)
class Axis:
    """Axes of one name have one size."""

    name: str
    dynamic: bool = False  # whether one program serves all its sizes
    least: int = 1
    size: Formula[int] | None = None  # for one that follows from the others
    empty_in_calls: bool = False  # whether a call may have size 0, though the IR may not


@dataclass(frozen=True, kw_only=True)
class Field(Generic[T]):
    public: str | None = None  # the argument's name in calls from Python, if it is another
    only: Literal["ir", "call"] | None = None  # "ir" for what only passes use, and "call" for what the IR does not keep
    default: T | Formula[T] | None = None
    added: bool = False  # after a release. It follows the other fields and, if unused, leaves tuned schedules valid.

    def __get__(self, op: object, owner: type | None = None) -> T:
        """Python asks only for a field that `op` was not given."""
        return cast(T, self.default(op) if callable(self.default) else self.default)


class Operand(Field[Any]):
    optional = many = False


@dataclass(frozen=True)
class Tensor(Operand):
    axes: tuple[Axis, ...]
    elements: tuple[str, ...] = FLOATS
    _: KW_ONLY
    like: str | None = None  # an operand whose element type it shares. Autocast gives all such the type of the first.
    optional: bool = False
    many: bool = False  # a list of such tensors
    either_order: bool = False  # a matrix that may be stored column by column, which sets the attribute `transposed`
    cache: bool = False  # too large to copy, so under autocast the operands that share its dtype are cast to that
    strided: Slices | None = None  # the slices that a call takes in place. Others are copied.
    expected: Callable[[Any, str], str] | None = None  # puts the shape that it should have into words
    typical: tuple[float, float] = (0.0, 1.0)  # the mean and the deviation of random inputs
    summed: Axis | None = None  # a product's inner axis: random weights are divided by the root of its size
    indexes: Axis | None = None  # random integers are below its size

    @property
    def axis_names(self) -> tuple[str, ...]:
        return tuple([axis.name for axis in self.axes])

    def or_none(self) -> Self:
        return replace(self, optional=True)

    def at_any_strides(self) -> Self:
        """For an operand that is so small a part of the traffic that loads of single elements beat a copy."""
        return replace(self, strided="any")


class Length(Operand):
    """An integer that may change from call to call: an `index` in the IR, and a `SymInt` to torch."""


class Attribute(Field[T]):
    """A constant of the compiled program."""


class Flag(Attribute[bool]):
    pass


@dataclass(frozen=True)
class Count(Attribute[int]):
    least: int


class Number(Attribute[float]):
    """It must be finite."""


class Factors(Attribute[tuple[float, ...]]):
    """They must be positive."""


@dataclass(frozen=True)
class Choice(Attribute[str]):
    options: tuple[str, ...]


@dataclass(frozen=True)
class Result(Field[Any]):
    """It has the shape and the element type of the operand that it is `like`, unless it states its own."""

    axes: tuple[Axis, ...] | None = None
    element: str | tuple[str, ...] | Formula[str | tuple[str, ...]] | None = None  # a name such as "i32", or WIDE
    _: KW_ONLY
    like: str | None = None
    otherwise: str | None = None  # a result that it equals wherever a call leaves it out
    when: str | None = None  # a flag without which a call does not return it. Unused, it is never written.
    unless: str | None = None  # an operand that a call updates in its stead, such as `out`
    free: Literal["element", "shape", "dynamic sizes"] | None = None  # what the IR may choose otherwise


class Updated(Result):
    """The operand that it is `like`, after an update in place. These come after the other results.

    A call gives none for an optional operand that it lacks. The IR has no such results: see `Declaration.variants`.
    """


@dataclass(frozen=True)
class Gradient(Result):
    """Of the operand that it is `like`, or else `of` one of the forward op's, which training then need not save."""

    of: str | None = None


@dataclass(frozen=True)
class Gradients(Result):
    """A list, with a gradient for each tensor that is given among the operands `of`."""

    of: tuple[str, ...] = ()
