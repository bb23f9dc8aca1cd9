"""Shows the kernels of an op for a shape and a target, why each has its schedule, and what bounds it."""

import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence

import torch

from trilith._cli.files import write_output
from trilith._cli.options import choose_cases, make_parser, runnable_target
from trilith._runtime import tuned
from trilith._runtime.overrides import overriding
from trilith._tools.catalogue import ENTRIES
from trilith._tools.explain.chips import chip_for
from trilith._tools.explain.page import render
from trilith._tools.explain.report import CAVEAT, Report, explain
from trilith._tools.text import table
from trilith.dialect.targets import ALL_TARGETS

_WIDEST, _NARROWEST, _INDENT = 120, 60, 13


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser("explain", __doc__, ENTRIES.values())
    parser.add_argument("op", metavar="OP")
    parser.add_argument("--target", choices=ALL_TARGETS, help="default: the GPU's, or else sm_90a")
    parser.add_argument("--html", metavar="FILE", help="also write a page with the IR and the layouts")
    options = parser.parse_args(argv)
    target = options.target or runnable_target() or "sm_90a"
    case, *_ = choose_cases(parser, options, [options.op], target, "meta")
    device = torch.device("cuda" if runnable_target(target) else "cpu")
    try:
        with overriding(device):
            report = explain(case, chip_for(target, tuned.card_of(device) or ""))
    except ValueError as error:  # The compiler or the plan refuses the shape.
        print(error, file=sys.stderr)
        return 1
    if options.html != "-":
        print(*_lines(report), sep="\n")
    if options.html:
        try:
            write_output(options.html, render(report))
        except OSError as error:
            parser.error(f"cannot write {options.html}: {error.strerror}")
    return 0


def _lines(report: Report) -> Iterator[str]:
    width = min(max(shutil.get_terminal_size((_WIDEST, 0)).columns, _NARROWEST), _WIDEST)
    headings, *rows = report.rows
    yield from (
        str(report.case),
        report.setting,
        "",
        table(headings, rows, markdown=False),
        "",
        textwrap.fill(CAVEAT, width),
    )
    for section in report.sections:
        if section.estimate.first.choice is None and "conflicts" not in section.facts:
            continue  # Its row says it all.
        yield f"\n{section.estimate.first.kernel}"
        for name, lines in section.facts.items():
            for number, line in enumerate(lines):
                label = f"  {'' if number else name}".ljust(_INDENT)
                yield textwrap.fill(line, width, initial_indent=label, subsequent_indent=" " * (_INDENT + 2))
