"""The text of a module: named values, layouts as aliases, and no absolute paths."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import count
from pathlib import Path

from trilith.dialect.mlir import ir
from trilith.dialect.naming import JOINER, complete_names
from trilith.dialect.pretty import with_named_operands, wrapped

WIDTH = 160

_PACKAGE = Path(__file__).parent.parent
# MLIR prints a quote within a string as an escape, so every quote opens or closes one.
_ABSOLUTE_PATH = re.compile(r'"/[^"]*"(?=:\d)')
_LAYOUT = re.compile(r'#tile\.(registers|offsets)<(?:[^<>"]|<[^<>"]*>)*+>')
_VALUE = re.compile(r"%([\w$.-]+)")
_JOINED = re.compile(rf"%([\w.-]*+{re.escape(JOINER)}[\w$.-]*+)(?::(\d+)(?= =)|#(\d+))?")


def print_module(module: ir.Operation, *, locations: bool = True, pretty: bool = False, width: int = WIDTH) -> str:
    """The text of a verified module. With its locations, later diagnostics still point at the first source.

    The text parses, unless it is `pretty`: a view with named operands whose lines break at `width`, if that is not 0.
    """
    named = module.clone(ip=False).operation
    complete_names(named)
    text: str = named.get_asm(
        enable_debug_info=locations,
        use_local_scope=pretty and locations,
        use_name_loc_as_prefix=True,
        assume_verified=True,
    )
    text = _outside_strings(with_relative_paths(text), lambda code: _with_aliases(_with_results_apart(code)))
    return (wrapped(with_named_operands(named, text), width) if pretty else text).rstrip("\n") + "\n"


def with_relative_paths(text: str) -> str:
    """Printed IR whose locations say nothing of where trilith, or the user's project, lies on the disk."""

    @cache
    def relative(literal: str) -> str:
        return str(ir.StringAttr.get(relative_path(ir.Attribute.parse(literal).value)))

    return _ABSOLUTE_PATH.sub(lambda found: relative(found[0]), text)


def relative_path(filename: str) -> str:
    """From the package's folder or the working directory. Any other file goes by its name alone."""
    if not (path := Path(filename)).is_absolute():
        return filename
    if path.is_relative_to(_PACKAGE):
        return str(path.relative_to(_PACKAGE.parent))
    with suppress(FileNotFoundError):  # The working directory may have been deleted.
        if (here := Path.cwd()).name and path.is_relative_to(here):
            return str(path.relative_to(here))
    return path.name


def _outside_strings(text: str, rewrite: Callable[[str], str]) -> str:
    pieces = text.split('"')
    pieces[::2] = rewrite('"'.join(pieces[::2])).split('"')
    return '"'.join(pieces)


def _with_aliases(code: str) -> str:
    aliases: dict[str, str] = {}
    kinds: Counter[str] = Counter()

    def alias(layout: re.Match[str]) -> str:
        if layout[0] not in aliases:
            aliases[layout[0]] = f"#{layout[1]}{kinds[layout[1]]}"
            kinds[layout[1]] += 1
        return aliases[layout[0]]

    code = _LAYOUT.sub(alias, code)
    return "".join(f"{name} = {layout}\n" for layout, name in aliases.items()) + code


def _with_results_apart(code: str) -> str:
    """MLIR prints `%output$lse:2`, used as `%output$lse#1`. They become `%output, %lse`, and `%lse`."""
    if JOINER not in code:
        return code
    taken = set(_VALUE.findall(code))

    @cache
    def fresh(joined: str, number: int) -> str:
        names = re.sub(r"_\d+$", "", joined).split(JOINER)
        stem = names[min(number, len(names) - 1)]
        stem = stem if stem[:1].isalpha() else f"_{stem}"
        name = next(each for each in (f"{stem}_{n}" if n else stem for n in count()) if each not in taken)
        taken.add(name)
        return f"%{name}"

    def apart(found: re.Match[str]) -> str:
        joined, results, used = found.groups()
        return ", ".join(fresh(joined, number) for number in (range(int(results)) if results else [int(used or 0)]))

    return _JOINED.sub(apart, code)
