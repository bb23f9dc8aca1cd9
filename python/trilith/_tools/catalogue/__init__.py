"""Every op, with its shapes, random inputs, reference and least work. All of the commands draw on it."""

import trilith
from trilith._tools.catalogue.entry import Case, Entry, Shape
from trilith._tools.catalogue.problem import Errors, Problem, Tensors, Work
from trilith.dialect.families import family_modules

ENTRIES: dict[str, Entry] = {each.name: each for cases in family_modules("trilith.{}._cases") for each in cases.ENTRIES}

__all__ = ["ENTRIES", "Case", "Entry", "Errors", "Problem", "Shape", "Tensors", "Work", "entries_named"]


def entries_named(name: str) -> list[Entry]:
    """By an entry's own name, or by a public one such as `chunk_kda` or `kda.chunk_kda`. The plainest comes first."""
    family, _, op = name.removeprefix("trilith.").rpartition(".")
    if family and op not in getattr(getattr(trilith, family, None), "__all__", ()):
        return []
    return [entry for entry in ENTRIES.values() if op in (entry.name, *entry.functions)]
