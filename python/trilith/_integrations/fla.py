"""Puts trilith's ops in the place of flash-linear-attention's."""

import sys
from collections.abc import Callable
from importlib import import_module

from trilith.dialect.families import family_modules


def patch_fla() -> None:
    """Makes FLA's NSA and KDA layers, and code that imports those ops from FLA afterwards, call trilith's."""
    for family in family_modules("trilith.{}"):
        if ops := getattr(family, "_FLA_OPS", None):
            replace_ops(*ops)


def replace_ops(package: str, *ops: Callable[..., object]) -> None:
    """Rebinds each op's name in the package, and in every loaded module of FLA that has the same function by it.

    Modules that load later import it from one of these.
    """
    home = vars(import_module(package))
    modules = [vars(module) for name, module in list(sys.modules.items()) if name.partition(".")[0] == "fla" and module]
    for op in ops:
        original = home[op.__name__]
        for names in modules:
            if names.get(op.__name__) is original:
                names[op.__name__] = op
