"""Figures and tables, as the commands print them."""

from collections.abc import Sequence

_PREFIXES = {1e15: "P", 1e12: "T", 1e9: "G", 1e6: "M", 1e3: "k", 1: ""}


def duration(seconds: float) -> str:
    unit, scale = ("s", 1.0) if seconds >= 0.9995 else ("ms", 1e3) if seconds >= 0.9995e-3 else ("us", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def amount(value: float, unit: str) -> str:
    scale = next((each for each in _PREFIXES if value >= 0.9995 * each), 1)
    return f"{value / scale:.3g} {_PREFIXES[scale]}{unit}"


def table(headings: Sequence[str], rows: Sequence[Sequence[str]], markdown: bool = True) -> str:
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    rule = [["-" * width for width in widths]] * markdown
    cells = (map(str.ljust, line, widths) for line in (headings, *rule, *rows))
    return "\n".join(f"| {' | '.join(line)} |" if markdown else f"  {'  '.join(line)}".rstrip() for line in cells)
