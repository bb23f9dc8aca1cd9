"""What the emulator reports."""

from typing import Literal, NamedTuple

Kind = Literal[
    "race",
    "missing-fence",
    "in-flight",
    "unwritten",
    "registers",
    "misaligned",
    "out-of-bounds",
    "barrier",
    "deadlock",
    "divergence",
    "undefined",
]


class Site(NamedTuple):
    """An op, and the line that it was written on."""

    op: str
    filename: str
    line: int

    def __str__(self) -> str:
        return f"'{self.op}' at {self.filename}:{self.line}"


class HazardError(RuntimeError):
    """A kernel did something whose outcome the hardware does not define."""

    def __init__(self, kind: Kind, message: str, site: Site | None = None) -> None:
        super().__init__(kind, message)
        self.kind, self.message = kind, message
        # These two are filled in as the error passes through the interpreter.
        self.site = site
        self.workgroup = ""

    def __str__(self) -> str:
        op, filename, line = self.site or Site("?", "?", 0)
        return f"{filename}:{line}: {self.kind}: '{op}' {self.message} ({self.workgroup})"
