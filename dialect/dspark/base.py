"""The dialect, and the axes and constants that its ops share."""

from trilith.dialect.composite import Axis
from trilith.dialect.definition import Value, require
from trilith.dialect.mlir import ext

REQUESTS = Axis("request count", dynamic=True, least=0)
POSITIONS = Axis("draft length")
VOCABULARY = Axis("vocabulary size")
INPUT_VOCABULARY = Axis("input vocabulary size")
RANK = Axis("rank", least=0)
HIDDEN = Axis("hidden width")
ONE = Axis("single element")


class Dspark(ext.Dialect, name="dspark"):  # type: ignore[call-arg]
    pass


def require_single(value: Value | None, name: str) -> None:
    if value is not None:
        require(value.type.shape == [1], f"'{name}' must have one element, found {value.type}")


def require_together(**operands: Value | None) -> None:
    given = {value is not None for value in operands.values()}
    require(len(given) == 1, f"takes all of {', '.join(map(repr, operands))} or none")


def require_valid_columns(valid: int, vocabulary: int) -> None:
    require(1 <= valid <= vocabulary, f"valid_columns must be 1 to {vocabulary}, found {valid}")
