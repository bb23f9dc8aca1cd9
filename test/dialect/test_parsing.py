import io

import pytest

from trilith.dialect import parsing
from trilith.dialect.context import mlir_context
from trilith.dialect.errors import CompileError
from trilith.dialect.mlir import ir
from trilith.dialect.parsing import MAX_CHARACTERS, MAX_NESTING, MAX_OPS, parse_module

DEEP = 30_000


def printed(source):
    with mlir_context():
        return parse_module(source, "in.mlir").get_asm(enable_debug_info=True, use_local_scope=True)


def with_attribute(attribute):
    return f"module attributes {{a.b = {attribute}}} {{}}"


def alias_chain(first, step):
    return "\n".join([first, *(step.format(index + 1, index) for index in range(DEEP))])


@pytest.mark.parametrize(
    "source",
    [
        "module {\n  func.func private @f()\n}",
        "\n  func.func private @f()",
        "func.func private @g()\n  func.func private @f()",
        'func.func private @"caf\\C3\\A9"()\n  func.func private @f()',
        b"\xef\xbb\xbf\n  func.func private @f() // caf\xc3\xa9",
    ],
)
def test_locations_name_the_file_with_or_without_a_module(source):
    assert '@f() loc("in.mlir":2:3)' in printed(source)


def test_empty_input_is_an_empty_module():
    assert printed("").startswith("module {\n}")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("func.func @f() {\n  nonsense\n}", "in.mlir:2:3: error: custom op 'nonsense' is unknown"),
        ("func.func @f() {\n  %y = nsa.compress x=%x\n}", "in.mlir:2:8: error: found nsa.compress without quotes"),
        ("func.func private @f()\ntile.kernel @k() {}", "in.mlir:2:1: error: found tile.kernel without quotes"),
        ("func.func @f() {\n  return", "in.mlir:2:8: error: "),
        (b"module {\n  \xff }", "in.mlir:2:3: error: found the byte 0xff, expected UTF-8"),
        ("module {\n  \ud800 }", "in.mlir:2:3: error: found the byte 0xed, expected UTF-8"),
        (b"ML\xefR\x0d", "in.mlir:1:1: error: invalid bytecode"),
        ('"\\FF.b"() : () -> ()', "in.mlir:1:"),
        ('func.func private @"\\FF"()\nfunc.func private @"\\FF"()', "in.mlir:1:21: error: found the escape"),
        ('%0 = "plan.multiprocessors"() : () -> i1 loc(callsite("n"("body.py":7:1) at "b":1:1))', "body.py:7:1: error"),
        ('%0 = "plan.multiprocessors"() : () -> i1 loc(fused[unknown, "body.py":7:1, "b":1:1])', "body.py:7:1: error"),
    ],
)
def test_faults_have_a_location(source, message):
    with pytest.raises(CompileError) as raised:
        printed(source)
    assert str(raised.value).startswith(message)


TOO_DEEP = {
    "regions": "module {" * DEEP + "}" * DEEP,
    "arrays": with_attribute("[" * DEEP + "]" * DEEP),
    "types": with_attribute("tuple<" * DEEP + ">" * DEEP),
    "function types": with_attribute("tuple<() -> " * DEEP + "i1" + ">" * DEEP),
    "brackets in strings": with_attribute('["]", ' * DEEP),
    "brackets in comments": with_attribute("[ // ]\n" * DEEP),
    "negations": with_attribute("affine_map<(d) -> (" + "- " * DEEP + "d)>"),
    "sums": with_attribute("affine_map<(d, e) -> (" + "d + e + " * DEEP + "d)>"),
    "type aliases": alias_chain("!t0 = i1", "!t{} = tuple<!t{}>"),
    "result aliases": alias_chain("!t0 = i1", "!t{} = () -> (!t{})"),
    "location aliases": alias_chain('#l0 = loc("a")', '#l{} = loc("a"(#l{}))'),
}


@pytest.mark.parametrize("name", TOO_DEEP)
def test_deep_nesting_is_refused(name):
    with pytest.raises(CompileError, match=r"in\.mlir:\d+:\d+: error: nested too deeply"):
        printed(TOO_DEEP[name])


def test_nesting_up_to_the_limit_and_long_flat_text_are_accepted():
    assert printed("module {" * MAX_NESTING + "}" * MAX_NESTING).count("module") == MAX_NESTING
    assert printed(with_attribute("[" + "-1, " * DEEP + '"' + "(" * DEEP + '"]')).count("-1") == DEEP


def constants(count):
    return "".join(f"%c{number} = arith.constant 0 : i1\n" for number in range(count))


def test_ir_past_a_limit_of_size_never_reaches_the_parser(monkeypatch):
    monkeypatch.setattr(parsing, "_check_nesting", lambda *_: pytest.fail("read on"))
    with pytest.raises(CompileError, match=f"in.mlir:{MAX_OPS + 1}:1: error: the IR is too large.* 500,000 ops"):
        printed(constants(MAX_OPS + 1))
    with pytest.raises(CompileError, match="too large: found 67,108,865 characters, expected at most 67,108,864"):
        printed(" " * (MAX_CHARACTERS + 1))


def test_ir_up_to_the_limits_is_accepted_and_weights_do_not_count(monkeypatch):
    monkeypatch.setattr(parsing, "MAX_OPS", 4)
    monkeypatch.setattr(parsing, "MAX_CHARACTERS", 300)
    weights = f'%w = arith.constant dense<"0x{"0102" * 512}"> : tensor<1024xi8>\n'
    assert printed(constants(2) + weights + "%sum = arith.addi %w, %w : tensor<1024xi8>").count("arith.") == 4


def test_a_line_of_unclosed_strings_is_read_once():
    with pytest.raises(CompileError, match=r"in\.mlir:1:"):
        printed('"' + '\\"' * 300_000)


def bytecode(text):
    with mlir_context():
        ir.Module.parse(text).operation.write_bytecode(file := io.BytesIO())
    return file.getvalue()


def test_bytecode_has_the_same_limits(monkeypatch):
    assert printed(bytecode("module {" * MAX_NESTING + "}" * MAX_NESTING)).count("module") == MAX_NESTING
    with pytest.raises(CompileError, match=r"in\.mlir:1:1: error: nested too deeply"):
        printed(bytecode("module {" * 1000 + "}" * 1000))
    monkeypatch.setattr(parsing, "MAX_OPS", 4)
    assert printed(bytecode(constants(4))).count("arith.") == 4
    with pytest.raises(CompileError, match="the IR is too large, expected at most 4 ops"):
        printed(bytecode(constants(5)))
