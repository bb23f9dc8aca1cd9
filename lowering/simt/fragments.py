"""The parts of a thread's tiles that one matrix instruction takes."""

from trilith.dialect import simt
from trilith.dialect.instructions import INSTRUCTIONS, Fragment
from trilith.dialect.layout import RegisterLayout
from trilith.language.arithmetic import Expr


def fragments_of(layout: RegisterLayout, fragment: Fragment) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The register bases within one instruction's fragment, and those that count fragments."""
    size = len(fragment.registers.split())
    return layout.registers[:size], layout.registers[size:]


def multiply_fragments(name: str, a: Expr, b: Expr, c: Expr) -> Expr:
    first, second = (b, a) if INSTRUCTIONS[name].swapped else (a, b)
    return Expr(simt.Mma(first.value, second.value, c.value, name, c.type).result)
