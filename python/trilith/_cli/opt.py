"""Runs passes on MLIR text, like mlir-opt, with trilith's dialects loaded."""

import argparse
import re
import sys
from collections.abc import Iterator, Sequence

from trilith import __version__
from trilith._cli.expectations import mismatches
from trilith._cli.files import read_input, write_output
from trilith._cli.pass_names import UsageError, describe_passes, parse_pass
from trilith.dialect.context import mlir_context
from trilith.dialect.errors import CompileError, Diagnostic, diagnostics_of
from trilith.dialect.parsing import decode, located_errors, parse_module
from trilith.passes.base import Pass, run_passes

_SEPARATOR = "// -----"
_ONE_DASH = re.compile(r"^-(?=[a-np-z][a-z])")  # mlir-opt takes -cse for --cse. -oFILE names the output.
_FLAGS = {
    "--split-input-file": f"treat the parts between '{_SEPARATOR}' lines as separate modules",
    "--verify-diagnostics": "succeed only if the errors are those that 'expected-error' comments name",
    "--print-locations": "print each op's location",
    "--version": "show the version",
    "--help": "show this text",
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    words = [_ONE_DASH.sub("--", word) for word in (sys.argv[1:] if argv is None else argv)]
    pass_words = [word for word in words if word.startswith("--") and word not in _FLAGS]
    arguments = parser.parse_args([word for word in words if word not in pass_words])
    if arguments.help:
        print(parser.format_help(), describe_passes(), sep="\n")
        return 0
    if arguments.version:
        print(f"trilith {__version__}")
        return 0
    try:
        return _run(arguments, [parse_pass(word) for word in pass_words])
    except (UsageError, OSError) as error:
        parser.exit(2, f"trilith-opt: error: {error}\n")
    except CompileError as error:
        print(error, file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    usage = '%(prog)s [FILE] [--PASS | --PASS="option=value ..."]... [options]'
    parser = argparse.ArgumentParser("trilith-opt", usage, __doc__, add_help=False)
    parser.add_argument("file", nargs="?", default="-", metavar="FILE", help="the input (default: standard input)")
    parser.add_argument("-o", dest="output", default="-", metavar="FILE", help="the output (default: standard output)")
    for flag, description in _FLAGS.items():
        parser.add_argument(flag, action="store_true", help=description)
    parser.add_argument("-h", dest="help", action="store_true", help=argparse.SUPPRESS)
    return parser


def _run(arguments: argparse.Namespace, passes: Sequence[Pass | str]) -> int:
    data, filename = read_input(arguments.file)
    source = decode(data, filename)
    outputs = []
    failed = False
    for part in _split(source) if arguments.split_input_file else [source]:
        errors: list[Diagnostic] = []
        try:
            outputs.append(_transform(part, filename, passes, arguments.print_locations))
        except CompileError as error:
            errors = list(diagnostics_of(error))
        if arguments.verify_diagnostics:
            errors = mismatches(part, filename, errors)
        for diagnostic in errors:
            print(diagnostic.render(), file=sys.stderr)
            failed = True
    if not failed or arguments.output == "-":  # A failed run leaves an output file as it was.
        write_output(arguments.output, f"{_SEPARATOR}\n".join(outputs))
    return int(failed)


def _split(source: str) -> Iterator[str]:
    """Blank lines stand in for the parts before, so that each part keeps its line numbers."""
    lines_before = 0
    for part in re.split(rf"(?m)^{_SEPARATOR}[ \t\r]*$", source):
        yield "\n" * lines_before + part
        lines_before += part.count("\n")


def _transform(source: str, filename: str, passes: Sequence[Pass | str], locations: bool) -> str:
    with mlir_context(), located_errors():
        module = parse_module(source, filename)
        run_passes(module, passes)
        text: str = module.get_asm(enable_debug_info=locations, use_local_scope=locations, assume_verified=True)
    return text.rstrip("\n") + "\n"


if __name__ == "__main__":
    sys.exit(main())
