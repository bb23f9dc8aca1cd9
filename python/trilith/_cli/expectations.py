"""`--verify-diagnostics`: the errors that a file's comments expect, against those that occurred."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from trilith.dialect.errors import CompileError, Diagnostic

_MENTION = re.compile(r"//.*?\b(expected-(?:error|warning|remark|note).*)")
_EXPECTATION = re.compile(r"expected-error(?P<regex>-re)? *(?:@(?P<where>[+-]\d+|below|above))? *\{\{(?P<text>.+)\}\}")


@dataclass(frozen=True)
class _Expectation:
    written_at: int
    line: int
    text: str
    pattern: re.Pattern[str]


def mismatches(source: str, filename: str, occurred: Iterable[Diagnostic]) -> list[Diagnostic]:
    """One diagnostic for each error that was not expected, and for each expected one that did not occur."""
    waiting = list(_expectations(source, filename))
    found = []
    for error in occurred:
        here = (each for each in waiting if (filename, each.line) == (error.filename, error.line))
        match = next((each for each in here if each.pattern.search(error.message)), None)
        if match is None:
            found.append(error._replace(message=f"unexpected error: {error.message}"))
        else:
            waiting.remove(match)
    for each in waiting:
        found.append(Diagnostic(f'expected error "{each.text}" was not produced', filename, each.written_at, 1))
    return found


def _expectations(source: str, filename: str) -> Iterator[_Expectation]:
    lines = enumerate(source.split("\n"), start=1)
    mentions = {number: mention[1] for number, line in lines if (mention := _MENTION.search(line))}
    for number, comment in mentions.items():
        match = _EXPECTATION.match(comment)
        if match is None:
            message = f"found '{comment}', expected 'expected-error[-re] [@+N|@-N|@below|@above] {{{{text}}}}'"
            raise CompileError(Diagnostic(message, filename, number, 1))
        line = number
        if step := {"below": 1, "above": -1}.get(match["where"]):
            while line in mentions:
                line += step
        elif match["where"]:
            line += int(match["where"])
        try:
            pattern = _pattern(match["text"]) if match["regex"] else re.compile(re.escape(match["text"]))
        except re.error as error:
            raise CompileError(Diagnostic(f"bad regular expression: {error}", filename, number, 1)) from None
        yield _Expectation(number, line, match["text"], pattern)


def _pattern(text: str) -> re.Pattern[str]:
    """The text is literal, but for the regular expressions in double braces."""
    pieces = re.split(r"\{\{(.*?)\}\}", text)
    return re.compile("".join(f"(?:{piece})" if index % 2 else re.escape(piece) for index, piece in enumerate(pieces)))
