"""How a composite op is declared. This imports neither MLIR nor torch, and both are served from it.

    class Shift(Declaration, name="demo.shift", torch="demo_shift", reference="forward:shift"):
        x = Tensor((BATCH, WIDTH))
        bias = Tensor((WIDTH,), like="x", optional=True)
        amount = Count(0, default=1)
        shifted = Result(like="x")

        def check(self) -> None:
            expect(self.amount < self.size(WIDTH), "amount", self.amount, "less than the width")

`dialect/declared.py` makes the IR op of it, and `_torch/declared.py` the torch op. docs/adding-an-op.md is the recipe.
In a pass, `Shift(x, amount=2)` builds the IR op, and `isinstance(op, Shift)` recognises one.
"""

from abc import ABC
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from trilith.dialect.fields import (
    WIDE,
    Attribute,
    Axis,
    Field,
    Gradient,
    Gradients,
    Operand,
    Result,
    Shape,
    Tensor,
    Updated,
)

DECLARATIONS: dict[str, type["Declaration"]] = {}  # by the name of the IR op, and by that of the torch op


class RuleError(ValueError):
    """A rule of an op that does not hold."""


class MismatchError(RuleError):
    def __init__(self, field: str, found: object, expected: object) -> None:
        super().__init__(f"'{field}': found {found}, expected {expected}")
        self.field, self.found, self.expected = field, found, expected


def expect(condition: object, field: str, found: object, expected: object) -> None:
    """A caller from Python is told the field's public name."""
    if not condition:
        raise MismatchError(field, found, expected)


def require(condition: object, message: str) -> None:
    """For a rule that only hand-written IR can break."""
    if not condition:
        raise RuleError(message)


class TensorType(NamedTuple):
    shape: Shape
    element: str


class Item(NamedTuple):
    """One tensor among an op's operands."""

    field: str
    label: str  # with its place, if the field is a list
    value: Any
    spec: Tensor


class Declaration(ABC):
    """The class states an op. An instance, from `bind`, is one use of it, on torch's tensors or on the IR's values.

    Args:
        name: of the IR op. An op without one has `expand`.
        torch: its name in `torch.ops.trilith`. An op that only passes make has none.
        reference: `module:function` in the family's `_reference`, or a whole name. A backward op may leave it out.
        backward: the name of the op that gives its gradients. That op's fields are filled by name: with this op's
            operands, attributes and results, and `d_<result>` with a result's gradient. Its results are `Gradient`s.
        saving: the name of an op that training runs in this one's place. It takes this op's fields and gives its
            results, by name, and also gives the further tensors that the backward op reads.
    """

    op_name: ClassVar[str | None]
    torch_name: ClassVar[str | None]
    reference: ClassVar[str | None]
    backward_name: ClassVar[str | None]
    saving_name: ClassVar[str | None]
    specs: ClassVar[dict[str, Field[Any]]] = {}  # the operands, the attributes and the results, each in their order
    op_class: ClassVar[Any]  # from when the MLIR context is made
    _type_of: Callable[[Any], TensorType]
    _in_ir: bool

    def __init_subclass__(
        cls,
        name: str | None = None,
        torch: str | None = None,
        reference: str | None = None,
        backward: str | None = None,
        saving: str | None = None,
    ) -> None:
        cls.op_name, cls.torch_name, cls.reference = name, torch, reference
        cls.backward_name, cls.saving_name = backward, saving
        bases = reversed(cls.__mro__)
        found = {name: spec for base in bases for name, spec in vars(base).items() if isinstance(spec, Field)}
        kinds = Operand, Attribute, Result
        cls.specs = {name: spec for kind in kinds for name, spec in found.items() if isinstance(spec, kind)}
        DECLARATIONS.update(dict.fromkeys(filter(None, (name, torch)), cls))

    # What an op may define

    def check(self) -> None:  # noqa: B027
        """Rules beyond what the fields state, for the verifier and for calls alike. Ranks and axes already agree."""

    def check_call(self) -> None:  # noqa: B027
        """Further rules for calls from Python, where every size is known."""

    def check_values(self) -> None:  # noqa: B027
        """Rules on the contents of tensors, which run only on request."""

    def variants(self) -> Mapping[str, Field[Any]]:
        """Fields that are other than declared, because of fields that only passes use."""
        return {}

    def expand(self) -> Sequence[Any]:
        """Builds other ops in place of one that the IR does not have, and gives the results."""
        raise NotImplementedError

    # Building IR

    def __new__(cls, *positional: Any, **named: Any) -> Self:
        """Builds the IR op. The results' types need not be given."""
        return cls.op_class(*positional, **named)  # type: ignore[no-any-return]

    @classmethod
    def taking(cls, *sources: Any, **given: Any) -> Self:
        """Builds the IR op. What is not given it takes from the last of `sources` that has a field of that name."""
        names = [name for name, spec in cls.specs.items() if not isinstance(spec, Result)]
        return cls(**{name: getattr(each, name) for each in sources for name in names if name in each.specs} | given)

    if TYPE_CHECKING:  # It stands for the IR op too.

        def __getattr__(self, name: str) -> Any: ...

    # One use of the op

    @classmethod
    def bind(cls, values: Mapping[str, Any], type_of: Callable[[Any], TensorType], in_ir: bool = False) -> Self:
        """A field that is None, or is left out, has its default."""
        op = object.__new__(cls)
        vars(op).update({name: value for name, value in values.items() if value is not None})
        op._type_of, op._in_ir = type_of, in_ir
        return op

    def is_given(self, field: str) -> bool:
        """False for a field that has its default, and for one that the op lacks."""
        return vars(self).get(field) is not None

    def current_specs(self) -> dict[str, Field[Any]]:
        """In the IR, a result that goes to an operand is the update of that operand."""
        specs = {**self.specs, **self.variants()}
        for name, spec in list(specs.items()) if self._in_ir else ():
            if isinstance(spec, Updated) and spec.only == "call":
                del specs[name]
            elif isinstance(spec, Result) and spec.unless and self.is_given(spec.unless):
                specs[name] = Updated(like=spec.unless)
        return specs

    def tensors(self) -> Iterator[Item]:
        for name, spec in self.current_specs().items():
            if isinstance(spec, Tensor) and (given := getattr(self, name)) is not None:
                if spec.many:
                    yield from (Item(name, f"{name}[{number}]", each, spec) for number, each in enumerate(given))
                else:
                    yield Item(name, name, given, spec)

    def shape(self, field: str) -> Shape:
        return self._type_of(getattr(self, field)).shape

    def shape_text(self, field: str) -> str:
        return _text(self.shape(field))

    def element(self, field: str) -> str:
        return self._type_of(getattr(self, field)).element

    def holder(self, axis: Axis) -> str:
        """The first operand that has the axis."""
        return next(each.label for each in self.tensors() if axis in each.spec.axes)

    def size(self, axis: Axis) -> Any:
        """An integer, unless the axis is dynamic and this is IR: then it may be None."""
        if axis.size:
            return axis.size(self) if self._knows(axis) else None
        places = ((each.value, each.spec.axes.index(axis)) for each in self.tensors() if axis in each.spec.axes)
        return next((self._type_of(value).shape[number] for value, number in places), None)

    def known_size(self, axis: Axis) -> Any:
        """As `size`, but from any operand that states it, and not only from the first."""
        holders = (each for each in self.tensors() if axis in each.spec.axes)
        sizes = (self._type_of(each.value).shape[each.spec.axes.index(axis)] for each in holders)
        return next((size for size in sizes if size is not None), None)

    def check_derived_sizes(self) -> None:
        for _, label, value, spec in self.tensors():
            found = self._type_of(value).shape
            sizes = [self.size(axis) if axis.size else None for axis in spec.axes]
            wanted = [own if size is None else size for own, size in zip(found, sizes, strict=True)]
            for axis, own, size in zip(spec.axes, found, sizes, strict=True):
                if size is not None and own != size and spec.expected:
                    raise MismatchError(label, f"shape {_text(found)}", spec.expected(self, _text(wanted)))
                expect(size is None or own == size, label, f"{axis.name} {own}", size)

    def outputs(self, *, of_call: bool = False) -> Iterator[tuple[str, Result, Item | None]]:
        """Each result's field, and the operand that it is like. A list of gradients gives one for each element."""
        tensors = list(self.tensors())
        for name, spec in self.current_specs().items():
            if not isinstance(spec, Result):
                continue
            if of_call and not self.returns(spec):
                continue
            if isinstance(spec, Gradients):
                yield from ((name, spec, each) for field in spec.of for each in tensors if each.field == field)
            else:
                yield name, spec, next((each for each in tensors if each.field == spec.like), None)

    def returns(self, spec: Result) -> bool:
        if spec.only == "ir" or (spec.unless and self.is_given(spec.unless)):
            return False
        return self.is_given(str(spec.like)) if isinstance(spec, Updated) else not spec.when or getattr(self, spec.when)

    def result_type(self, spec: Result, like: Item | None) -> TensorType:
        first = self._type_of((like or next(self.tensors())).value)
        if spec.axes is None and like:
            pairs = zip(like.spec.axes, first.shape, strict=True)
            shape = [size if self._knows(axis) else None for axis, size in pairs]
        else:
            shape = [self.size(axis) for axis in spec.axes or ()]
        element = spec.element(self) if callable(spec.element) else spec.element
        if element == WIDE:
            element = "f64" if self._type_of(next(self.tensors()).value).element == "f64" else "f32"
        return TensorType(tuple(shape), str(element or first.element))

    def _knows(self, axis: Axis) -> bool:
        """The IR leaves a dynamic size that has a formula to run time."""
        return not (axis.dynamic and axis.size and self._in_ir)

    # The link to the backward op

    @classmethod
    def backward_op(cls) -> type["Declaration"] | None:
        return DECLARATIONS[cls.backward_name] if cls.backward_name else None

    @classmethod
    def saving_op(cls) -> type["Declaration"]:
        return DECLARATIONS[cls.saving_name] if cls.saving_name else cls

    @classmethod
    def differentiated(cls, variants: Mapping[str, Field[Any]] | None = None) -> list[str]:
        """For a backward op, the operands whose gradients its results are, where they are given."""
        names: list[str] = []
        for spec in {**cls.specs, **(variants or {})}.values():
            if isinstance(spec, Gradient | Gradients):
                names += spec.of if isinstance(spec, Gradients) else [str(spec.of or spec.like)]
        return names


def _text(shape: Sequence[Any]) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"
