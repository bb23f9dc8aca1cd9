"""Source locations that point at the Python line of a kernel body, and the variables that hold its values."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

from trilith.dialect.mlir import ir

_BUILDERS = (
    "trilith.dialect.",
    "trilith.language.",
    "trilith._driver.extension",
    "trilith.lowering.host",
    "contextlib",
)


class _Variables:
    """Learns the first variable to hold each value, by looking at the body's frames whenever it builds an op."""

    def __init__(self) -> None:
        self.names: dict[ir.Value, str] = {}
        self._lines = {frame: frame.f_lineno for frame in _stack(inspect.currentframe())}  # when last looked at

    def look(self, innermost: FrameType) -> None:
        """Callers come first, so that a value is not named after the parameter of a function that it is passed to."""
        moved = []
        for frame in _stack(innermost):
            if self._lines.get(frame) == (line := frame.f_lineno):
                break
            self._lines[frame] = line
            moved.append(frame)
        for frame in filter(_is_authored, reversed(moved)):
            variables = dict(frame.f_locals)
            variables |= getattr(variables.pop("self", None), "__dict__", {})
            for name, held in variables.items():
                if isinstance(value := getattr(held, "__dict__", {}).get("value"), ir.Value) and name != "_":
                    self.names.setdefault(value, name.lstrip("_"))

    def forget_frames(self) -> None:
        """They form a cycle with this object, and would keep the tensors of the op's callers until a collection."""
        self._lines.clear()


_variables: ContextVar[_Variables | None] = ContextVar("variables", default=None)


@contextmanager
def authoring() -> Iterator[dict[ir.Value, str]]:
    """Within this block, new ops are located at the nearest caller outside the builders.

    The dictionary fills with the names of the Python variables that hold values.
    """
    token = _variables.set(variables := _Variables())
    try:
        yield variables.names
    finally:
        _variables.reset(token)
        variables.forget_frames()


def authored_location() -> ir.Location | None:
    """None outside `authoring`, which leaves an op the location of the enclosing `with`."""
    if (variables := _variables.get()) is not None:
        for frame in filter(_is_authored, _stack(inspect.currentframe())):
            variables.look(frame)
            return ir.Location.file(frame.f_code.co_filename, frame.f_lineno, 0)
    return None


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_authored(frame: FrameType) -> bool:
    return not frame.f_globals.get("__name__", "").startswith(_BUILDERS)
