"""Finding passes by name, and reading their options."""

import dataclasses
import importlib
import inspect
import itertools
import pkgutil
import re
from collections.abc import Callable, Iterator

from trilith.passes.base import Pass

_PACKAGES = ("trilith.passes", "trilith.lowering")
_OUTSIDE = "trilith._driver.raising"  # which holds a pass, and modules that are too slow to import in a search
_UPSTREAM = {
    "canonicalize": "Folds constants and simplifies upstream ops.",
    "cse": "Merges equal pure ops.",
    "loop-invariant-code-motion": "Hoists pure ops out of loops.",
}
_ANCHORED = re.compile(r"(builtin\.module|func\.func|any)\s*\((.*)\)", re.DOTALL)
_ENTRY = re.compile(r"([\w-]+)\s*(?:\{([^{}]*)\})?")


class UsageError(Exception):
    pass


def parse_pass(argument: str) -> Pass | str:
    """The pass that `--name` or `--name="option=value ..."` asks for."""
    name, _, options = argument.removeprefix("--").partition("=")
    if name in _UPSTREAM:
        if options:
            raise UsageError(f"--{name}: found the options '{options}', expected none")
        return name
    kind = next((kind for kind in _all_passes() if kind.name == name), None)
    if kind is None:
        raise UsageError(f"there is no pass or option --{name}; --help lists them")
    return _construct(kind, options)


def parse_pipeline(text: str) -> list[Pass | str]:
    """The passes of `builtin.module(a,b{option=value},func.func(cse))`."""
    found = _ANCHORED.fullmatch(text.strip())
    if found is None or found[1] == "func.func":
        raise UsageError(f"--pass-pipeline: found '{text}', expected builtin.module(PASS,...)")
    return [step for entry in _entries(found[2]) for step in _steps(entry)]


def _entries(text: str) -> list[str]:
    """The parts between the commas that no bracket encloses."""
    depths = itertools.accumulate((character in "({") - (character in ")}") for character in text)
    commas = [place for place, depth in enumerate(depths) if text[place] == "," and depth == 0]
    parts = [text[start + 1 : stop].strip() for start, stop in itertools.pairwise([-1, *commas, len(text)])]
    return parts if text.strip() else []


def _steps(entry: str) -> Iterator[Pass | str]:
    if found := _ENTRY.fullmatch(entry):
        yield parse_pass(f"{found[1]}={found[2] or ''}")
    elif nested := _ANCHORED.fullmatch(entry):
        for name in _entries(nested[2]):
            if name not in _UPSTREAM:  # trilith's own take the whole module
                raise UsageError(f"--pass-pipeline: found '{name}' in {nested[1]}, expected {' or '.join(_UPSTREAM)}")
            yield f"{nested[1]}({name})"
    else:
        raise UsageError(f"--pass-pipeline: found '{entry}', expected PASS, PASS{{option=value}} or func.func(PASS)")


def describe_passes() -> str:
    summaries = dict(_UPSTREAM)
    for kind in _all_passes():
        options = " ".join(f"{name}=..." for name in _options(kind))
        usage = f'{kind.name}="{options}"' if options else kind.name
        summaries[usage] = " ".join((inspect.getdoc(kind) or "").split("\n\n")[0].split())
    return "passes:\n" + "\n".join(f"  --{usage}\n      {summary}" for usage, summary in sorted(summaries.items()))


def _all_passes() -> Iterator[type[Pass]]:
    """Imports as it goes, so that asking for an early pass does not load the back ends."""
    walks = (pkgutil.walk_packages(importlib.import_module(each).__path__, f"{each}.") for each in _PACKAGES)
    for module in itertools.chain([_OUTSIDE], (found.name for walk in walks for found in walk)):
        for value in list(vars(importlib.import_module(module)).values()):
            defined_here = inspect.isclass(value) and value.__module__ == module
            if defined_here and issubclass(value, Pass) and hasattr(value, "name") and value.__name__[0] != "_":
                yield value


def _options(kind: type[Pass]) -> dict[str, dataclasses.Field[object]]:
    return {field.name.replace("_", "-"): field for field in dataclasses.fields(kind)}


def _boolean(text: str) -> bool:
    if text not in ("", "true", "false", "1", "0"):
        raise ValueError(text)
    return text not in ("false", "0")


_READERS: dict[object, Callable[[str], object]] = {bool: _boolean, int: int, float: float}


def _construct(kind: type[Pass], options: str) -> Pass:
    fields = _options(kind)
    values = {}
    for option in options.split():
        name, _, text = option.partition("=")
        field = fields.get(name.replace("_", "-"))
        if field is None:
            raise UsageError(f"--{kind.name}: found the option '{name}', expected {' or '.join(fields) or 'none'}")
        try:
            values[field.name] = _READERS.get(field.type, str)(text)
        except ValueError:
            expected = getattr(field.type, "__name__", field.type)
            raise UsageError(f"--{kind.name}: found {name}={text}, expected a value of type {expected}") from None
    for name, field in fields.items():
        if field.name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise UsageError(f'--{kind.name} needs an option: --{kind.name}="{name}=..."')
    try:
        return kind(**values)
    except ValueError as error:
        raise UsageError(f"--{kind.name}: {error}") from None
