"""Reading IR from outside the compiler, and turning MLIR's diagnostics into a CompileError."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, NoReturn

from trilith.dialect.context import DIALECTS
from trilith.dialect.definition import Op, trusting
from trilith.dialect.errors import CompileError, Diagnostic, diagnostics_of
from trilith.dialect.formats import BYTECODE_MAGIC
from trilith.dialect.mlir import ir
from trilith.dialect.naming import name_as_written
from trilith.dialect.structure import name_of, ops_of, walk

# MLIR's parser and printer recurse without a limit, and our own walks have Python's.
MAX_NESTING = 200
# A model's graph has some hundreds of ops for each layer, and the simt stage of the largest op takes under 2 MB.
MAX_OPS = 500_000
MAX_CHARACTERS = 64 << 20
_TOO_DEEP = f"nested too deeply, expected at most {MAX_NESTING} levels"
_TOO_MANY_OPS = "the IR is too large, expected at most {:,} ops"
_MAX_NOTE_LINES = 8
_UNNAMED = "-"  # the file name that Module.parse gives its input
_OPENERS = {")": "(", "]": "[", "}": "{", ">": "<"}
_WEIGHTS = re.compile(r'"0x[0-9A-Fa-f]{1024,}+"')
_DEFINITION = re.compile(r"%[\w$.:-]++\s*+=")
_UNQUOTED_OP = re.compile(
    rf"^[ \t]*+(?:%[^=\n]*+= *+)?((?:{'|'.join(each.name for each in DIALECTS)})\.\w+)(?![\w.]* =)", re.MULTILINE
)
_TOKEN = re.compile(
    r"""
    "(?:[^"\\\n]++|\\.)*+"? | //[^\n\r]* | -> | [<>]=
    | (?P<alias>[#!][\w$.-]+) (?P<defined>\s*=)?
    | (?P<open>[(\[{<]) | (?P<close>[)\]}>]) | (?P<comma>,)
    | (?P<operator>[-+*]|(?:floordiv|ceildiv|mod)\b)
    """,
    re.VERBOSE,
)


def parse_module(source: str | bytes, filename: str = "<input>") -> ir.Operation:
    """Parses and verifies a module's text or bytecode, inside `mlir_context()`. Any fault raises a CompileError."""
    module = _parse(source, filename.encode(errors="replace").decode())
    for op in ops_of(module, Op):
        op.drop_defaults()
    return module


def _parse(source: str | bytes, filename: str) -> ir.Operation:
    if isinstance(source, bytes) and source.startswith(BYTECODE_MAGIC):
        module = _parse_bytecode(source, filename)
        _check_parsed(module, filename)
        return module
    text = decode(source, filename)
    _check_size(text, filename)
    _check_escapes(text, filename)
    _check_nesting(text, filename)
    module = _parse_text(text, filename)
    if "!torch." not in text:  # That dialect names its own values, and IREE's lowering names their locations.
        name_as_written(module, text, (filename, _UNNAMED))
    return module


def _parse_text(text: str, filename: str) -> ir.Operation:
    with located_errors():
        try:
            parsed = ir.Operation.parse(text, source_name=filename)
            if name_of(parsed) == "builtin.module":
                return parsed.operation
        except ir.MLIRError as error:
            if not error.error_diagnostics and (op := _UNQUOTED_OP.search(text)):  # MLIR gives no reason for this.
                expected = f'the generic form "{op[1]}"(...). What --pretty prints does not parse'
                _fail(text, op.start(1), filename, f"found {op[1]} without quotes, expected {expected}")
            if "single top-level operation" not in str(error):
                raise
        return _parse_implicit_module(text, filename)


def parse_verified(printed: str) -> ir.Operation:
    """Parses the compiler's own print of a verified module, which needs none of `parse_module`'s precautions."""
    with located_errors(), trusting():
        return ir.Operation.parse(printed).operation


def decode(source: str | bytes, filename: str) -> str:
    """The source as text, without a byte order mark."""
    data = source.encode(errors="surrogatepass") if isinstance(source, str) else source
    try:
        return data.decode().removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        before = data[: error.start].decode()
        _fail(before, len(before), filename, f"found the byte {data[error.start]:#04x}, expected UTF-8 text")


@contextmanager
def located_errors() -> Iterator[None]:
    """Raises a CompileError in place of an MLIRError."""
    try:
        yield
    except ir.MLIRError as error:
        diagnostics = [_convert(each) for each in error.error_diagnostics]
        raise CompileError(*diagnostics or [Diagnostic(str(error))]) from None


def diagnostic_at(location: ir.Location, message: str) -> Diagnostic:
    place = _file_location(location)
    if place is None:
        return Diagnostic(message)
    return Diagnostic(message, place.filename, place.start_line, place.start_col)


def _convert(diagnostic: Any) -> Diagnostic:
    notes = tuple(diagnostic_at(note.location, _shorten(note.message)) for note in diagnostic.notes)
    return diagnostic_at(diagnostic.location, diagnostic.message)._replace(notes=notes)


def _shorten(note: str) -> str:
    """A note may quote a whole function."""
    lines = note.splitlines()
    return note if len(lines) <= _MAX_NOTE_LINES else "\n".join([*lines[:_MAX_NOTE_LINES], "..."])


def _file_location(location: ir.Location) -> Any:
    """The innermost file, line and column in a location; None if it has none."""
    location = ir.Location.from_attr(location.attr)  # Only some accessors hand back the specific class.
    if isinstance(location, ir.FileLineColLoc):
        return location
    if isinstance(location, ir.NameLoc):
        return _file_location(location.child_loc)
    if isinstance(location, ir.CallSiteLoc):
        return _file_location(location.callee) or _file_location(location.caller)
    if isinstance(location, ir.FusedLoc):
        return next(filter(None, map(_file_location, location.locations)), None)
    return None


def _parse_bytecode(data: bytes, filename: str) -> ir.Operation:
    """A fault in the encoding has no line, and is reported at the start of the file."""
    try:
        with located_errors():
            return ir.Module.parse(data).operation
    except CompileError as error:
        first, *_ = diagnostics_of(error)
        if first.filename not in ("", _UNNAMED):
            raise
        _fail("", 0, filename, f"invalid bytecode: {first.message}")


def _parse_implicit_module(text: str, filename: str) -> ir.Operation:
    """Only Module.parse takes ops with no module around them, and it cannot be told the file's name."""
    module = ir.Module.parse(text).operation
    for op in walk(module):
        place = _file_location(op.location)
        if place is not None and place.filename == _UNNAMED:
            op.location = ir.Location.file(filename, place.start_line, place.start_col)
    first = next(walk(module), None)
    module.location = ir.Location.file(filename, 1, 1) if first is None else first.location
    return module


def _check_size(text: str, filename: str) -> None:
    """Refuses in a moment what would take minutes to parse. Ops are counted by the results that they name."""
    if len(text) > MAX_CHARACTERS:
        found = len(text) - sum(blob.end() - blob.start() for blob in _WEIGHTS.finditer(text))
        if found > MAX_CHARACTERS:
            expected = f"at most {MAX_CHARACTERS:,} besides weights in hexadecimal"
            _fail(text, 0, filename, f"the IR is too large: found {found:,} characters, expected {expected}")
    if text.count("%") > MAX_OPS and (excess := next(islice(_DEFINITION.finditer(text), MAX_OPS, None), None)):
        _fail(text, excess.start(), filename, _TOO_MANY_OPS.format(MAX_OPS))


def _check_parsed(module: ir.Operation, filename: str) -> None:
    """The limits on ops and on regions, for bytecode, which shows neither until it has been read."""
    level, count = [module], 0
    for _ in range(MAX_NESTING + 1):
        inner = (op for outer in level for region in outer.regions for block in region for op in block.operations)
        level = list(islice(inner, MAX_OPS - count + 1))
        if (count := count + len(level)) > MAX_OPS:
            _fail("", 0, filename, _TOO_MANY_OPS.format(MAX_OPS))
        if not level:
            return
    _fail("", 0, filename, _TOO_DEEP)


def _check_escapes(text: str, filename: str) -> None:
    """The bindings fail on a string, or a message quoting one, whose escapes spell something other than UTF-8."""
    for run in re.finditer(r"\\\\|((?:\\[89a-fA-F][0-9a-fA-F])+)", text):
        try:
            bytes.fromhex((run[1] or "").replace("\\", "")).decode()
        except UnicodeDecodeError:
            _fail(text, run.start(), filename, f"found the escape {run[1]}, expected UTF-8 text")


@dataclass
class _Bracket:
    opener: str
    start: int  # the depth just inside it
    depth: int  # which grows along an affine expression, since each operator is a level of its tree


def _check_nesting(text: str, filename: str) -> None:
    """Bounds the depth of brackets, of affine expressions, and of aliases defined through other aliases."""
    brackets = [_Bracket("", 0, 0)]
    alias_depths: dict[str, int] = {}
    defining = ""  # The latest alias also takes the depth of the ops after it, which errs on the safe side.
    for token in _TOKEN.finditer(text):
        kind, inner = token.lastgroup, brackets[-1]
        depth = inner.depth
        if kind == "open":
            depth += 1
            brackets.append(_Bracket(token[0], depth, depth))
        elif kind == "close" and inner.opener == _OPENERS[token[0]]:
            brackets.pop()
        elif kind == "comma":
            inner.depth = inner.start
        elif kind == "operator" and inner.opener in ("(", "["):
            inner.depth += 1
        elif kind == "alias" and token["alias"] != defining:
            depth += alias_depths.get(token["alias"], 0)
        elif kind == "defined":
            defining = token["alias"]
        if depth > MAX_NESTING:
            _fail(text, token.start(), filename, _TOO_DEEP)
        if defining and depth > alias_depths.get(defining, 0):
            alias_depths[defining] = depth


def _fail(text: str, position: int, filename: str, message: str) -> NoReturn:
    line = text.count("\n", 0, position) + 1
    column = position - text.rfind("\n", 0, position)
    raise CompileError(Diagnostic(message, filename, line, column)) from None
