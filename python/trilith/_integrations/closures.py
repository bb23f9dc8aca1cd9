"""Reaching a function that decorators have wrapped."""

from collections.abc import Iterator
from contextlib import suppress
from types import CellType, FunctionType


def cells(function: object, seen: frozenset[FunctionType] = frozenset()) -> Iterator[CellType]:
    """The filled cells of a function's closure, and those of the functions in them."""
    if type(function) is not FunctionType or function in seen:
        return
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # an empty cell
            contents = cell.cell_contents
            yield cell
            yield from cells(contents, seen | {function})
