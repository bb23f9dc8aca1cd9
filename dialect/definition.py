"""How an op is declared: a class whose annotations are its operands, attributes, results and regions.

    class Shift(Op, dialect=Demo, name="shift", pure=True):
        source: Value               # an operand; also `Value | None` and `Sequence[Value]`
        amount: int                 # an attribute; also bool, float, str, Ints, Floats, Symbol and ElementType
        signed: bool = False        # an attribute with a default
        result: Result              # a result; also `Sequence[Result]`

        def check(self) -> None:
            require(self.amount >= 0, f"amount must not be negative, found {self.amount}")

    Shift(x, 3, result=x.type).result

The constructor takes the fields in order or by name, with a type for each result. Attributes go in and come out as
Python values. Optional and variadic operands may be left out. So may an attribute with a default, and the IR holds it
only while it has another value.

An op that is not pure states its effects, or inherits them: `effects=Effects(reads="source", writes="destination")`.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NewType, TypeAlias

from trilith.dialect.effects import PURE, Effects
from trilith.dialect.locations import authored_location
from trilith.dialect.mlir import ext, ir
from trilith.dialect.variadic import MixedOperation

Ints: TypeAlias = tuple[int, ...]
Floats: TypeAlias = tuple[float, ...]
Symbol = NewType("Symbol", str)
if TYPE_CHECKING:
    Value: TypeAlias = Any
    Result: TypeAlias = Any
    Region: TypeAlias = Any
    ElementType: TypeAlias = Any
else:
    Value, Result, Region, ElementType = ir.Value[Any], ir.OpResult[Any], ir.Region, ir.Type
_VALUES, _RESULTS = Sequence[Value], Sequence[Result]


class InvalidError(Exception):
    """A verifier rule that does not hold."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InvalidError(message)


_trusted = ContextVar("trusted", default=False)


@contextmanager
def trusting() -> Iterator[None]:
    """Within this block the verifier checks MLIR's own rules, and skips those written in Python, which are slow."""
    token = _trusted.set(True)
    try:
        yield
    finally:
        _trusted.reset(token)


@dataclass(frozen=True)
class _AttributeKind:
    stored_as: type
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any] = lambda attribute: attribute.value


_ATTRIBUTE_KINDS: dict[object, _AttributeKind] = {
    int: _AttributeKind(ir.IntegerAttr, lambda value: ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)),
    bool: _AttributeKind(ir.BoolAttr, ir.BoolAttr.get),
    float: _AttributeKind(ir.FloatAttr, lambda value: ir.FloatAttr.get_f64(float(value))),
    str: _AttributeKind(ir.StringAttr, ir.StringAttr.get),
    Symbol: _AttributeKind(ir.FlatSymbolRefAttr, ir.FlatSymbolRefAttr.get),
    Ints: _AttributeKind(ir.DenseI64ArrayAttr, lambda value: ir.DenseI64ArrayAttr.get(list(value)), tuple),
    Floats: _AttributeKind(ir.DenseF64ArrayAttr, lambda value: ir.DenseF64ArrayAttr.get(list(value)), tuple),
    ElementType: _AttributeKind(ir.TypeAttr, ir.TypeAttr.get),
}


class Op(MixedOperation):
    """The base of every trilith op. See the module's docstring."""

    if TYPE_CHECKING:
        declared: ClassVar[dict[str, object]]
        defaults: ClassVar[dict[str, Any]]
        declared_effects: ClassVar[Effects]
        _field_counts: ClassVar[Counter[object]]
        _attribute_kinds: ClassVar[dict[str, _AttributeKind]]

    def __init_subclass__(
        cls, *, pure: bool = False, effects: Effects | None = None, traits: Sequence[object] = (), **options: Any
    ) -> None:
        own = inspect.get_annotations(cls)
        cls.declared = getattr(cls, "declared", {}) | own
        cls.defaults = getattr(cls, "defaults", {}) | {name: vars(cls)[name] for name in own if name in vars(cls)}
        # IRDL has no optional attributes and no name for several kinds, so only `verify_invariants` knows of them.
        cls.__annotations__ = {name: hint for name, hint in own.items() if hint not in _ATTRIBUTE_KINDS}
        if pure or effects:
            cls.declared_effects = effects or PURE
        if "name" in options:
            cls._check_effects(pure or ext.Pure in getattr(cls, "_traits", ()))
        super().__init_subclass__(traits=[*traits, *([ext.Pure] if pure else [])], **options)
        cls.__annotations__ = own
        if "name" in options:
            del cls.__init__  # The generated constructor is slower than ours, and takes no Python values.
            cls._field_counts = Counter(cls.declared.values())
            hints = cls.declared.items()
            cls._attribute_kinds = {name: _ATTRIBUTE_KINDS[hint] for name, hint in hints if hint in _ATTRIBUTE_KINDS}
            for name, kind in cls._attribute_kinds.items():
                setattr(cls, name, _attribute_property(name, kind))
            if cls._ODS_OPERAND_SEGMENTS:
                operands = [name for name, hint in hints if hint in (Value, Value | None, _VALUES)]
                for number, name in enumerate(operands):
                    setattr(cls, name, _operand_property(cls._ODS_OPERAND_SEGMENTS[: number + 1]))

    @classmethod
    def _check_effects(cls, pure: bool) -> None:
        effects = getattr(cls, "declared_effects", PURE)
        if pure != (effects == PURE):
            found = "both" if pure else "neither"
            raise TypeError(f"{cls.__name__}: expected pure=True or effects=Effects(...), found {found}")
        for name in effects.fields:
            if cls.declared.get(name) not in (Value, Value | None, _VALUES, Result, _RESULTS):
                raise TypeError(f"{cls.__name__}: effects: found {name!r}, expected an operand or a result")

    def __init__(self, *positional: Any, **named: Any) -> None:
        given = dict(zip(self.declared, positional, strict=False), **named)
        if unknown := given.keys() - self.declared.keys():
            raise TypeError(f"{self.OPERATION_NAME} has no field {sorted(unknown)[0]!r}")
        operands: list[Any] = []
        results: list[Any] = []
        attributes, regions = {}, 0
        for name, hint in self.declared.items():
            if hint is Region:
                regions += 1
            elif kind := self._attribute_kinds.get(name):
                if name not in self.defaults or (name in given and not self._is_default(name, given[name])):
                    attributes[name] = kind.encode(given[name])
            elif hint in (Result, _RESULTS):
                results.append(given[name] if hint == Result else list(given[name]))
            else:
                operands.append(list(given.get(name, ())) if hint == _VALUES else given.get(name))
        ir.OpView.__init__(
            self,
            self.OPERATION_NAME,
            self._ODS_REGIONS,
            self._ODS_OPERAND_SEGMENTS,
            self._ODS_RESULT_SEGMENTS,
            attributes=attributes,
            results=results,
            operands=operands,
            regions=regions or None,
            loc=authored_location(),
        )

    def fields(self) -> dict[str, Any]:
        """The constructor arguments that would build this op again, regions aside."""
        found = {}
        for name, hint in self.declared.items():
            if hint == Result:
                found[name] = getattr(self, name).type
            elif hint == _RESULTS:
                found[name] = [result.type for result in getattr(self, name)]
            elif hint is not Region:
                found[name] = getattr(self, name)
        return found

    def all_attributes(self) -> dict[str, ir.Attribute]:
        """Those that the IR holds, and those that it leaves out at their defaults."""
        omitted = {name: self._attribute_kinds[name].encode(value) for name, value in self.defaults.items()}
        return omitted | dict(self.attributes.items())

    def identifying_attributes(self) -> dict[str, ir.Attribute]:
        """Those by which a tuned schedule knows the op. Fields that it has gained count only where one is used."""
        return self.all_attributes()

    def drop_defaults(self) -> None:
        """For a parsed op, whose text may spell them out."""
        for name in self.defaults:
            setattr(self, name, getattr(self, name))

    def _is_default(self, name: str, value: object) -> bool:
        encode = self._attribute_kinds[name].encode
        return name in self.defaults and bool(encode(value) == encode(self.defaults[name]))

    def effects(self) -> Effects:
        """An op whose effects depend on its attributes refines the declared ones here."""
        return self.declared_effects

    def reads(self) -> list[Value]:
        return self._values(self.effects().reads)

    def writes(self) -> list[Value]:
        return self._values(self.effects().writes)

    def _values(self, names: str) -> list[Value]:
        fields = (getattr(self, name) for name in names.split())
        return [each for field in fields for each in ([field] if isinstance(field, ir.Value) else field or ())]

    def check(self) -> None:
        """Raises InvalidError, through `require`, where the op breaks one of its own rules."""

    def check_placement(self) -> None:
        """Rules on where the op stands, which are checked before its own."""

    def check_body(self) -> None:
        """Rules on the ops nested in this one, which are checked after theirs."""

    def _check_declaration(self) -> None:
        """IRDL leaves all of this unchecked, and the accessors rely on it."""
        counts, attributes = self._field_counts, self.attributes
        self._check_count("operand", len(self.operands), counts[Value], self._ODS_OPERAND_SEGMENTS)
        self._check_count("result", len(self.results), counts[Result], self._ODS_RESULT_SEGMENTS)
        self._check_count("region", len(self.regions), counts[Region], None)
        for region in self.regions if counts[Region] else ():
            require(len(region.blocks) == 1, f"needs one block in its region, found {len(region.blocks)}")
        for name, kind in self._attribute_kinds.items():
            if name not in attributes:
                require(name in self.defaults, f"needs the attribute '{name}'")
            elif not isinstance(found := attributes[name], kind.stored_as):
                raise InvalidError(f"attribute '{name}' must be {kind.stored_as.__name__}, found {found}")

    def _check_count(self, what: str, found: int, expected: int, segments: list[int] | None) -> None:
        """`segments` marks each field as single (1), optional (0) or variadic (-1); it is None if all are single."""
        if segments is None:
            if found != expected:
                raise InvalidError(f"needs {expected} {what}s, found {found}")
            return
        name = f"{what}SegmentSizes"
        sizes = self.attributes[name] if name in self.attributes else None  # noqa: SIM401
        if isinstance(sizes, ir.DenseI32ArrayAttr) and sum(sizes) == found and set(segments[len(sizes) :]) == {0}:
            # Optional fields at the end may be left out. So IR stays valid when its op gains one.
            sizes = self.attributes[name] = ir.DenseI32ArrayAttr.get([*sizes, *segments[len(sizes) :]])
        fits = (
            isinstance(sizes, ir.DenseI32ArrayAttr)
            and len(sizes) == len(segments)
            and sum(sizes) == found
            and all(size >= 0 if kind < 0 else kind <= size <= 1 for size, kind in zip(sizes, segments, strict=True))
        )
        if not fits:
            raise InvalidError(f"'{name}' must share {found} {what}s among its {len(segments)} fields, found {sizes}")

    def _passes(self, *checks: Callable[[], None]) -> bool:
        try:
            for check in checks:
                check()
        except InvalidError as error:
            self.location.emit_error(f"'{self.OPERATION_NAME}' op {error}")
            return False
        except Exception as error:  # An exception must not unwind through MLIR, which would abort the process.
            self.location.emit_error(f"'{self.OPERATION_NAME}' op is malformed: {error}")
            return False
        return True

    @staticmethod
    def is_trusted() -> bool:
        return _trusted.get()

    @classmethod
    def verify_invariants(cls, operation: ir.Operation) -> bool:
        if _trusted.get():
            return True
        op: Op = operation.opview
        return op._passes(op._check_declaration, op.check_placement, op.check)

    @classmethod
    def verify_region_invariants(cls, operation: ir.Operation) -> bool:
        if _trusted.get() or cls.check_body is Op.check_body:
            return True
        op: Op = operation.opview
        return op._passes(op.check_body)


def effects_of(op: ir.OpView) -> Effects:
    """For any op of a kernel, where those from upstream are arithmetic and control flow."""
    return op.effects() if isinstance(op, Op) else PURE


def written_by(op: ir.OpView) -> list[Value]:
    return op.writes() if isinstance(op, Op) else []


def _operand_property(segments: list[int]) -> property:
    """For the last of these fields, which are marked as in `_check_count`. The bindings' own is far slower."""
    *earlier, own = segments
    number = len(earlier)
    if all(kind == 1 for kind in segments):
        return property(lambda op: op.operands[number])

    def read(op: Op) -> Any:
        sizes = op.attributes["operandSegmentSizes"]
        start = sum([sizes[field] if kind < 1 else 1 for field, kind in enumerate(earlier)])
        if own < 0:
            return op.operands[start : start + sizes[number]]
        return op.operands[start] if own or sizes[number] else None

    return property(read)


def _attribute_property(name: str, kind: _AttributeKind) -> property:
    def read(op: Op) -> Any:
        attributes = op.attributes
        return kind.decode(attributes[name]) if name in attributes else op.defaults[name]

    def write(op: Op, value: object) -> None:
        if not op._is_default(name, value):
            op.attributes[name] = kind.encode(value)
        elif name in op.attributes:
            del op.attributes[name]

    return property(read, write)
