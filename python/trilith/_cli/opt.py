"""Runs passes on MLIR text, like mlir-opt, with trilith's dialects loaded."""

import argparse
import re
import sys
from collections.abc import Iterator, Sequence
from functools import partial

from trilith import __version__
from trilith._cli.expectations import mismatches
from trilith._cli.files import read_input, write_output
from trilith._cli.pass_names import UsageError, describe_passes, parse_pass, parse_pipeline
from trilith.dialect.context import mlir_context
from trilith.dialect.errors import CompileError, Diagnostic, diagnostics_of
from trilith.dialect.parsing import decode, located_errors, parse_module
from trilith.dialect.printing import WIDTH, print_module
from trilith.passes.base import Pass, run_passes

_SEPARATOR = "// -----"
_ONE_DASH = re.compile(r"^-(?=[a-np-z][a-z])")  # mlir-opt takes -cse for --cse. -oFILE names the output.
_PIPELINE, _WIDTH = "--pass-pipeline", "--width"
_FLAGS = {
    "--split-input-file": f"treat the parts between '{_SEPARATOR}' lines as separate modules",
    "--verify-diagnostics": "succeed only if the errors are those that 'expected-error' comments name",
    "--print-locations": "print each op's location",
    "--pretty": "print named operands and short lines, as a view that does not parse",
    "--mlir-print-ir-after-all": "print the IR to standard error after each pass",
    "--version": "show the version",
    "--help": "show this text",
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    words = [_ONE_DASH.sub("--", word) for word in (sys.argv[1:] if argv is None else argv)]
    pass_words = [word for word in words if word.startswith("--") and not _is_option(word)]
    arguments = parser.parse_args([word for word in words if word not in pass_words])
    if arguments.help:
        print(parser.format_help(), describe_passes(), sep="\n")
        return 0
    if arguments.version:
        print(f"trilith {__version__}")
        return 0
    try:
        if arguments.pass_pipeline is None:
            return _run(arguments, [parse_pass(word) for word in pass_words])
        if pass_words:
            raise UsageError(f"{_PIPELINE}: found {pass_words[0]} beside it, expected every pass in the pipeline")
        return _run(arguments, parse_pipeline(arguments.pass_pipeline))
    except (UsageError, OSError) as error:
        parser.exit(2, f"trilith-opt: error: {error}\n")
    except CompileError as error:
        print(error, file=sys.stderr)
        return 1


def _is_option(word: str) -> bool:
    return word in _FLAGS or word.partition("=")[0] in (_PIPELINE, _WIDTH)


def _parser() -> argparse.ArgumentParser:
    usage = '%(prog)s [FILE] [--PASS | --PASS="option=value ..."]... [options]'
    parser = argparse.ArgumentParser("trilith-opt", usage, __doc__, add_help=False)
    parser.add_argument("file", nargs="?", default="-", metavar="FILE", help="the input (default: standard input)")
    parser.add_argument("-o", dest="output", default="-", metavar="FILE", help="the output (default: standard output)")
    parser.add_argument(_PIPELINE, metavar="TEXT", help="the passes, as in builtin.module(a,b{option=value})")
    parser.add_argument(_WIDTH, type=int, default=WIDTH, metavar="N", help="where --pretty breaks lines; 0 for never")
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
            outputs.append(_transform(part, filename, passes, arguments))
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


def _transform(source: str, filename: str, passes: Sequence[Pass | str], arguments: argparse.Namespace) -> str:
    printed = partial(print_module, locations=arguments.print_locations, pretty=arguments.pretty, width=arguments.width)
    with mlir_context(), located_errors():
        module = parse_module(source, filename)
        for step in passes:
            run_passes(module, [step])
            if arguments.mlir_print_ir_after_all:
                name = step if isinstance(step, str) else step.name
                print(f"// -----// IR Dump After {name} //----- //", printed(module), sep="\n", file=sys.stderr)
        return printed(module)


if __name__ == "__main__":
    sys.exit(main())
