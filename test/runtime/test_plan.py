"""Reading a host function: its formulas, the limits added to it, and the faults that it may have."""

import pytest
import torch

from test.runtime import simt_programs as programs
from trilith import CompileError
from trilith._runtime import program_from_ir
from trilith.dialect.context import mlir_context
from trilith.dialect.parsing import parse_module
from trilith.passes.base import run_passes

ROWS = programs.ROWS


def rows(count):
    return torch.empty(count, 4, device="meta")


def passed_count(formula, x_rows, y_rows):
    program = program_from_ir(programs.with_grid("%c1", "%value", before=formula))
    return program.launches(rows(x_rows), rows(y_rows))[0].arguments[-1]


SIGNED = "%a = arith.subi %rows, %c100 : index\n%b = arith.subi %y_rows, %c100 : index\n"


@pytest.mark.parametrize(
    ("operation", "a", "b", "expected"),
    [
        *[("addi", -7, 2, -5), ("subi", -7, 2, -9), ("muli", -7, 2, -14), ("minsi", -7, 2, -7), ("maxsi", -7, 2, 2)],
        *[("divsi", -7, 2, -3), ("remsi", -7, 2, -1), ("floordivsi", -7, 2, -4), ("ceildivsi", -7, 2, -3)],
        *[("divsi", 7, -2, -3), ("remsi", 7, -2, 1), ("ceildivsi", 7, 2, 4), ("ceildivsi", -7, -2, 4)],
        *[("divui", 7, 2, 3), ("remui", 7, 2, 1), ("ceildivui", 7, 2, 4), ("minui", 7, 2, 2), ("maxui", 7, 2, 7)],
        *[("andi", 6, 3, 2), ("ori", 6, 3, 7), ("xori", 6, 3, 5)],
        *[("shli", -7, 2, -28), ("shrsi", -7, 2, -2), ("shrui", 7, 2, 1)],
    ],
)
def test_arithmetic(operation, a, b, expected):
    assert passed_count(f"{SIGNED}%value = arith.{operation} %a, %b : index", a + 100, b + 100) == expected


@pytest.mark.parametrize(
    ("predicates", "expected"),
    [("eq", "010"), ("ne", "101"), ("slt ult", "100"), ("sle ule", "110"), ("sgt ugt", "001"), ("sge uge", "011")],
)
def test_comparisons(predicates, expected):
    for predicate in predicates.split():
        formula = f"""%true = arith.constant true
        %holds = arith.cmpi {predicate}, %rows, %y_rows : index
        %fails = arith.xori %holds, %true : i1
        %value = arith.select %fails, %c0, %c1 : index"""
        assert "".join(str(passed_count(formula, count, 5)) for count in (4, 5, 6)) == expected


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("%value = arith.divsi %rows, %y_rows : index", r"divsi\(8, 0\), which has no 64-bit value"),
        ("%value = arith.muli %rows, %c4611686018427387904 : index", "which has no 64-bit value"),
        (f"{SIGNED}%value = arith.divui %a, %c2 : index", "an operand of divui: found -92"),
        ("%value = arith.muli %rows, %c268435456 : index", r"parameter 3 of add: found 2147483648, .*x has shape \[8"),
    ],
)
def test_refuses_a_size_that_has_no_value_or_does_not_fit(formula, message):
    with pytest.raises(ValueError, match=message):
        passed_count(formula, 8, 0)


@pytest.mark.parametrize(("target", "most"), [("sm_80", 2**31 - 1), ("gfx950", 2**26 - 1)])
def test_refuses_too_large_a_grid(target, most):
    program = program_from_ir(programs.with_grid(target=target))
    assert program.launches(rows(most), rows(0))[0].grid == (most, 1, 1)
    with pytest.raises(ValueError, match=rf"found {most + 1}, expected 0 to {most} \(x has shape \[{most + 1}, 4\]\)"):
        program.launches(rows(most + 1), rows(0))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (programs.drop_last_row(stride=72), "a stride .* found 72, expected a multiple of 16"),
        (programs.drop_last_row().replace("%c32, %rows", "%c0, %rows"), "a size .* found 0, expected 1 to"),
    ],
    ids=["stride", "size"],
)
def test_refuses_a_tensor_map_that_the_driver_would_unless_its_grid_is_empty(source, message):
    program, x = program_from_ir(source), torch.empty(9, 32, dtype=torch.float16)
    with pytest.raises(ValueError, match=message):
        program(x)
    assert program(x[:1]).shape == (0, 32)


def test_refuses_a_reshape_to_another_number_of_elements():
    with pytest.raises(ValueError, match=r"found shape \[3, 4\], expected as many elements as \[4, 2\]"):
        program_from_ir(programs.several_results()).launches(rows(3), rows(2))


def test_reads_a_canonicalized_plan():
    source = programs.with_plan(f"%out = memref.alloc(%c5) : {ROWS}\nreturn %out : {ROWS}")
    with mlir_context():
        module = parse_module(source)
        run_passes(module, ["canonicalize"])
        source = str(module)
    assert "memref.cast" in source
    assert program_from_ir(source)(torch.zeros(1, 4), torch.zeros(1, 4)).shape == (5, 4)


def before_launch(ops):
    return programs.with_grid(before=ops)


FAULTS = {
    "does not belong in a plan": before_launch(f"memref.copy %x, %y : {ROWS} to {ROWS}"),
    "index and i1 only in a plan, found i32": before_launch("%n = arith.constant 1 : i32"),
    "needs operands of type index": before_launch("%t = arith.constant true\n%n = arith.addi %t, %t : i1"),
    "needs a constant axis below 2": before_launch(f"%n = memref.dim %x, %rows : {ROWS}"),
    "no layout or memory space": before_launch("%m = memref.alloc() : memref<4xf32, 3>"),
    "needs elements of one of the types": before_launch("%m = memref.alloc() : memref<4xf64>"),
    "may return memrefs only": programs.with_plan("return %rows : index", "index"),
    "needs a string for 'trilith.name'": programs.add_twice().replace('trilith.name = "x"', "trilith.name = 1"),
    "names the kernel @sub": programs.add_twice().replace("@add", "@sub"),
    "but @add takes": programs.add_twice().replace("%count: i32)", "%count: i32, %more: i32)"),
    r"threads and shared bytes \(32, 0\)": programs.add_twice().replace("@add, threads = 64", "@add, threads = 32"),
    "but sm_90a has 232448": programs.drop_last_row().replace("65536, operand", "300000, operand"),
    "needs one 'func.func', its plan, found 0": programs.module("sm_80"),
    "needs a body of one block": programs.module("sm_80", "func.func private @main()"),
    "'trilith.stage': found \"late\"": programs.add_twice().replace('stage = "simt"', 'stage = "late"'),
    "'trilith.target': found \"sm_70\"": programs.module("sm_70"),
    "needs the attribute 'trilith.target'": 'module attributes {trilith.stage = "simt"} {}',
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_plan_gets_a_located_diagnostic(message):
    with pytest.raises(CompileError, match=rf"^plan.mlir:\d+:\d+: error: .*{message}"):
        program_from_ir(FAULTS[message], filename="plan.mlir")


def test_refuses_another_target_than_the_irs_own():
    with pytest.raises(CompileError, match="target: found sm_75, expected sm_80"):
        program_from_ir(programs.add_twice("sm_80"), "sm_75")
