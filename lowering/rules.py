"""Which function writes the kernels of each primitive op."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from pkgutil import walk_packages
from typing import Any, TypeAlias, TypeVar

from trilith.dialect.definition import Value
from trilith.dialect.families import FAMILIES
from trilith.dialect.structure import name_of
from trilith.lowering.host import Host

Rule: TypeAlias = Callable[[Any, Host], Sequence[Value]]  # gives a buffer for each of the op's results
R = TypeVar("R", bound=Rule)

RULES: dict[type, Rule] = {}


def lowers(*kinds: type) -> Callable[[R], R]:
    """Marks the rule of one or more ops. It may stand in any module of its family's folder."""

    def mark(rule: R) -> R:
        RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return mark


def rule_for(op: Any) -> Rule | None:
    if (family := name_of(op).partition(".")[0]) in FAMILIES:
        import_rules(family)
    elif family in ("grad", "tokens", "user"):
        import_module(f"trilith.lowering.{family}")
    return RULES.get(getattr(op, "declaration", type(op)))


@cache
def import_rules(family: str) -> None:
    """A program pays for importing only the families that it uses."""
    package = import_module(f"trilith.lowering.{family}")
    for module in walk_packages(package.__path__, f"{package.__name__}."):
        import_module(module.name)
