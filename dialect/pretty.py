"""A view of printed IR for people to read. MLIR's bindings let a dialect define no syntax, so it does not parse.

%sum = "tile.mma"(%q, %k) {instruction = "m16n8k16", operandSegmentSizes = array<i32: 1, 1, 0>} : (...) -> tensor<...>
%sum = tile.mma a=%q, b=%k, instruction="m16n8k16" : tensor<...>
"""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice

from trilith.dialect.definition import Op, Symbol, Value
from trilith.dialect.mlir import ir
from trilith.dialect.structure import name_of, ops_of
from trilith.dialect.variadic import SEGMENTS

_GENERIC = re.compile(r'(?P<indent> *)(?P<results>%[^="]* = )?"(?P<name>[\w.]+)"\((?P<operands>[^)]*)\)')
_TYPES = re.compile(r'.* : \([^"]*?\) -> (?P<results>[^"]*?)(?P<location> loc\(.*)?')
_BLOCK = re.compile(r" *\^bb0(\(.*\))?:")
_TOKEN = re.compile(r'"[^"]*"|->|[<>(\[{)\]}]|, | (?=-> |: |loc\(|attributes |iter_args)')


def with_named_operands(module: ir.Operation, text: str) -> str:
    """Rewrites the lines of trilith's ops in `text`, which is a print of `module`."""
    lines, ops = text.split("\n"), iter(ops_of(module, Op))
    op, dropped = next(ops, None), set()
    for number, line in enumerate(lines):
        if op is None or (found := _GENERIC.match(line)) is None or found["name"] != name_of(op):
            continue
        arguments, last = "", number
        if len(op.regions):
            last = next(each for each in range(number, len(lines)) if lines[each].startswith(found["indent"] + "})"))
            if block := _BLOCK.fullmatch(lines[number + 1]):
                arguments = block[1] or ""
                dropped.add(number + 1)
        types = _TYPES.fullmatch(lines[last])
        assert types is not None
        fields = ", ".join((*_operands(op, found["operands"].split(", ")), *_attributes(op)))
        words = filter(None, (name_of(op), _symbol(op) + arguments, fields))
        lines[number] = f"{found['indent']}{found['results'] or ''}{' '.join(words)}"
        if last != number:
            lines[number], lines[last] = lines[number] + " {", found["indent"] + "}"
        if len(op.results):
            lines[last] += f" : {types['results'][1:-1] if len(op.results) > 1 else types['results']}"
        lines[last] += types["location"] or ""
        op = next(ops, None)
    return "\n".join(line for number, line in enumerate(lines) if number not in dropped)


def _is_symbol(op: Op, name: str) -> bool:
    return name == "sym_name" or op.declared.get(name) is Symbol


def _symbol(op: Op) -> str:
    """The kernel that the op defines or launches."""
    return "".join(f"@{getattr(op, name)}" for name in op.declared if _is_symbol(op, name))


def _operands(op: Op, printed: Sequence[str]) -> Iterator[str]:
    rest = iter(printed)
    for name, hint in op.declared.items():
        if hint in (Value, Value | None) and getattr(op, name) is not None:
            yield f"{name}={next(rest)}"
        elif hint == Sequence[Value] and (length := len(getattr(op, name))):
            yield f"{name}=[{', '.join(islice(rest, length))}]"


def _attributes(op: Op) -> Iterator[str]:
    """In the order of their declaration, and then those that passes have added."""
    for name in dict.fromkeys((*op.declared, *op.attributes)):
        if name in op.attributes and name not in SEGMENTS and not _is_symbol(op, name):
            attribute = op.attributes[name]
            yield name if isinstance(attribute, ir.UnitAttr) else f"{name}={_literal(attribute)}"


def _literal(attribute: ir.Attribute) -> str:
    if isinstance(attribute, ir.DictAttr):
        return f"{{{', '.join(f'{each.name}={_literal(each.attr)}' for each in attribute)}}}"
    if isinstance(attribute, ir.DenseI64ArrayAttr | ir.DenseF64ArrayAttr):
        return json.dumps(list(attribute))
    return json.dumps(attribute.value) if isinstance(attribute, ir.IntegerAttr | ir.FloatAttr) else str(attribute)


def wrapped(text: str, width: int) -> str:
    return "\n".join(part for line in text.split("\n") for part in _parts(line, width))


def _parts(line: str, width: int) -> Iterator[str]:
    """Each break is the cheapest in the second half of the width."""
    if not 0 < width < len(line):
        yield line
        return
    indent = margin = line[: len(line) - len(line.lstrip())]
    start = len(indent)
    breaks = _breaks(line)
    while len(margin) + len(line) - start > width and (later := [each for each in breaks if each[1] > start]):
        fitting = [each for each in later if len(margin) + each[1] - start <= width] or later[:1]
        late = [each for each in fitting if len(margin) + each[1] - start > width // 2] or fitting[-1:]
        _, end = min(reversed(late), key=lambda each: each[0])
        yield margin + line[start:end].rstrip()
        start, margin = end, indent + "    "
    yield margin + line[start:]


def _breaks(line: str) -> list[tuple[int, int]]:
    """The cost and the position of each place where a line may break. Nesting costs most."""
    found, depth, angles = [], 0, 0
    for token in _TOKEN.finditer(line):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        angles += (token[0] == "<") - (token[0] == ">")
        if token[0].endswith(" "):
            found.append((2 * depth + 8 * angles + (token[0] == ", "), token.end()))
    return found
