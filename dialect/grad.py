"""The `grad` dialect: the few composite ops that differentiation needs beside the families' own backward ops."""

from collections.abc import Mapping, Sequence

from trilith.dialect.composite import Composite, require_type
from trilith.dialect.definition import Result, Value, require
from trilith.dialect.fields import Axis, Tensor
from trilith.dialect.mlir import ext, ir
from trilith.dialect.scalars import FLOAT_TYPES


class Grad(ext.Dialect, name="grad"):  # type: ignore[call-arg]
    pass


def holds_floats(value: Value) -> bool:
    """Whether it is a tensor that can have a gradient."""
    return isinstance(value.type, ir.RankedTensorType) and str(value.type.element_type) in FLOAT_TYPES


class Sum(Composite, dialect=Grad, name="sum", pure=True):
    """The terms added element by element, in f32, and rounded once. The result has the type of the first."""

    terms: Sequence[Value]
    result: Result

    def signature(self) -> Mapping[str, Tensor]:
        axes = (Axis(f"axis-{number} size", dynamic=True, least=0) for number in range(self.terms[0].type.rank))
        return {"terms": Tensor(tuple(axes), like="terms")}

    def check(self) -> None:
        require(len(self.terms) > 0 and holds_floats(self.terms[0]), "needs at least one term, a tensor of floats")
        super().check()
        require_type(self.result, "result", self.terms[0].type)


class Zeros(Composite, dialect=Grad, name="zeros", pure=True):
    """The gradient of a result that nothing used. `sizes` are those of its dynamic axes."""

    sizes: Sequence[Value]
    result: Result

    def check(self) -> None:
        require(holds_floats(self.result), f"must give a tensor of floats, found {self.result.type}")
        count = sum(map(self.result.type.is_dynamic_dim, range(self.result.type.rank)))
        fits = [each.type for each in self.sizes] == [ir.IndexType.get()] * count
        require(fits, f"needs an index for each of its {count} dynamic axes")


class Detach(Composite, dialect=Grad, name="detach", pure=True):
    """`source` itself, but no gradient flows back through it."""

    source: Value
    result: Result

    def check(self) -> None:
        require_type(self.result, "result", self.source.type)
