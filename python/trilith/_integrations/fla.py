"""Puts trilith's ops in the place of flash-linear-attention's. docs/from-fla.md describes it."""

import functools
import inspect
import logging
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from trilith._integrations.closures import cells
from trilith.dialect.families import family_modules

Op = Callable[..., Any]


def patch_fla() -> None:
    """Makes FLA's layers, transformers' references to FLA, and code that imports from FLA afterwards, call trilith."""
    for family in family_modules("trilith.{}"):
        if patch := getattr(family, "patch_fla", None):
            patch()
        elif ops := getattr(family, "_FLA_OPS", None):
            replace_ops(*ops)


def replace_ops(package: str, *ops: Op, falls_back: bool = False) -> None:
    """Rebinds the functions that FLA defines in the package by these ops' names, wherever FLA or transformers has one.

    Modules that load later import them from there. With `falls_back`, and always in transformers, a call that an op
    refuses goes to FLA's function.
    """
    if falls_back and find_spec(package) is None:
        return
    import_module(package)
    in_fla, in_transformers = _namespaces("fla"), _namespaces("transformers", "transformers_modules")
    in_closures = [cell for names in in_transformers for function in _functions(names) for cell in cells(function)]
    for op in ops:
        named = (names[op.__name__] for names in in_fla if op.__name__ in names)
        for original in {each for each in named if _is_defined_in(package, each)}:
            either = _with_fallback(op, original)
            _rebind(in_fla, original, either if falls_back else op)
            _rebind(in_transformers, original, either)
            for cell in in_closures:
                if cell.cell_contents is original:
                    cell.cell_contents = either


def _with_fallback(op: Op, original: Op) -> Op:
    """Arguments go to `op` by name, since FLA's releases order them differently."""
    names = list(inspect.signature(original).parameters)

    @functools.wraps(original, updated=())
    def either(*arguments: object, **keywords: object) -> Any:
        try:
            return op(**dict(zip(names[: len(arguments)], arguments, strict=True)), **keywords)
        except (TypeError, ValueError, NotImplementedError) as refusal:  # An op checks a call before it runs any of it.
            _tell_once(op.__name__, str(refusal).partition(":")[0], str(refusal))
        return original(*arguments, **keywords)

    # Dynamo cannot catch the error of an op. FLA's own functions break the graph too.
    eager: Any = torch.compiler.disable(either)  # type: ignore[no-untyped-call]
    eager.trilith_op = op
    return eager  # type: ignore[no-any-return]


_told: set[tuple[str, str]] = set()


def _tell_once(op: str, argument: str, refusal: str) -> None:
    if (op, argument) not in _told:
        _told.add((op, argument))
        logging.getLogger("trilith").warning("FLA runs a call of %s that trilith refuses: %s", op, refusal)


def _is_defined_in(package: str, value: object) -> bool:
    is_flas = inspect.isfunction(value) and not hasattr(value, "trilith_op")
    return is_flas and f"{value.__module__}.".startswith(f"{package}.")


def _namespaces(*packages: str) -> list[dict[str, Any]]:
    return [vars(module) for name, module in list(sys.modules.items()) if name.partition(".")[0] in packages and module]


def _functions(names: dict[str, Any]) -> Iterator[object]:
    """Where the package `kernels` is installed, transformers keeps some of its functions inside torch modules."""
    for value in names.values():
        yield type(value).forward if issubclass(type(value), torch.nn.Module) else value


def _rebind(namespaces: list[dict[str, Any]], original: Op, replacement: Op) -> None:
    for names in namespaces:
        names.update({name: replacement for name, value in names.items() if value is original})
