"""How the compiler reports a failure. Nothing here needs MLIR, so that `import trilith` stays light."""

from collections.abc import Iterable
from typing import NamedTuple


class Diagnostic(NamedTuple):
    message: str
    filename: str = ""  # empty where the location is unknown
    line: int = 0
    column: int = 0
    notes: tuple["Diagnostic", ...] = ()

    def render(self, severity: str = "error") -> str:
        place = f"{self.filename}:{self.line}:{self.column}: " if self.filename else ""
        return "\n".join([f"{place}{severity}: {self.message}", *(note.render("note") for note in self.notes)])


class CompileError(ValueError):
    """A program that cannot be compiled. The message says where and why."""

    def __init__(self, *diagnostics: Diagnostic | str) -> None:
        super().__init__(*diagnostics)
        self._diagnostics = tuple(Diagnostic(each) if isinstance(each, str) else each for each in diagnostics)

    def __str__(self) -> str:
        return "\n".join(diagnostic.render() for diagnostic in self._diagnostics)


def diagnostics_of(error: CompileError) -> Iterable[Diagnostic]:
    return error._diagnostics
