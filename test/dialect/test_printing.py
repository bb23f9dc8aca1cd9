"""Printed IR: its names, aliases and paths, and the pretty view."""

import json
import re
import zlib
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import trilith
from test.lowering.headline import programs
from trilith import nsa, tile
from trilith._runtime import archive
from trilith.dialect.context import mlir_context
from trilith.dialect.parsing import parse_module, parse_verified
from trilith.dialect.printing import print_module

HERE = Path(__file__)
STAGES = ("tile", "scheduled", "simt")


def squares(host, x):
    out = host.empty([16, 1], torch.float32)
    with host.kernel("squares", [1], warps=1):
        total = tile.Variable(tile.full((16, 1), 0.0))
        with tile.loop(0, 4, carry=[total]) as step:
            rows = x.box([0, step * 32], [16, 32]).load()
            squared = rows * rows
            total.set(total + tile.reduce(squared, "sum"))
        out.box([0, 0], [16, 1]).store(total)
    return out


def compile_squares():
    return tile.compile(squares, tile.TensorType(torch.float32, [16, 128]), target="sm_80")


def reprinted(text, **options):
    with mlir_context():
        return print_module(parse_module(text), locations=False, **options)


@pytest.mark.parametrize("stage", STAGES)
def test_values_keep_the_names_of_their_variables(stage):
    text = compile_squares().ir(stage)
    assert re.search(r"%squared = arith.mulf %rows\w*, %rows", text)
    assert re.search(r"= scf.for %step = .* iter_args\(%total\w* = ", text)
    assert "%squared = " in reprinted(reprinted(text))  # The second text has names and no locations.


def test_composite_values_are_named_after_arguments_and_result_fields():
    q = torch.empty(1, 64, 2, 32, dtype=torch.float16)
    program = trilith.compile(lambda queries, keys: nsa.window_attention(queries, keys, keys, 8), q, q, target="sm_80")
    text = program.ir("composite")
    assert '%output, %lse, %attention = "nsa.window_attention"(%queries, %keys, %keys)' in text
    assert "= nsa.window_attention q=%queries, k=%keys, v=%keys, window=8" in reprinted(text, pretty=True)
    assert "%output = memref.alloc" in program.ir("tile")


def test_odd_names_and_strings_mean_what_they_did():
    source = """func.func @f(%a: i1, %b$c: i1 {trilith.name = "0 $ é"}) -> (i1, i1) {
      %a$b, %_1, %x.y = scf.if %a -> (i1, i1, i1) {
        scf.yield %a, %b$c, %a : i1, i1, i1
      } else {
        scf.yield %b$c, %a, %b$c : i1, i1, i1
      }
      %$ = arith.andi %a$b, %_1 : i1
      cf.assert %$, "%p$q#1 \\"/root/a.py\\":1:1 #tile.offsets<array<i64>>"
      return %x.y, %$ : i1, i1
    }"""
    with mlir_context():
        module = parse_module(source)
        for locations in (False, True):
            assert str(parse_module(print_module(module, locations=locations))) == str(module)


@pytest.mark.parametrize("workload", ["nsa_training", "kda_training"])
def test_scheduled_ir_has_aliases_and_short_lines(workload):
    for program in programs(workload, "sm_90a"):
        text = program.ir("scheduled")
        assert all(line.startswith("#") for line in re.findall(r"(?m)^.*#tile\.(?:registers|offsets)<", text))
        with mlir_context():
            pretty = print_module(parse_verified(text), locations=False, pretty=True)
        assert max(map(len, pretty.splitlines())) <= 160
        assert "SegmentSizes" not in pretty and '"tile.' not in pretty
        assert pretty.count("tile.kernel @") == text.count('"tile.kernel"') > 0


def saved_text(program, path):
    program.save(path)
    members = []
    with archive.reading(path) as reader:
        for offset, length in re.findall(r"\[(\d+), (\d+)\]", index := json.dumps(reader.index)):
            member = reader.bytes((int(offset), int(length)))
            with suppress(zlib.error):
                member = zlib.decompress(member)
            members.append(member.decode(errors="replace"))
    return "".join((index, *members))


@pytest.mark.parametrize("kind", ["kernel", "torch", "iree"])
def test_programs_hold_no_absolute_path(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(HERE.parents[2])
    if kind == "kernel":
        program = compile_squares()
    else:
        if kind == "iree":
            pytest.importorskip("iree.compiler")
        x = torch.ones(1, 8, 2, 16, dtype=torch.float16)
        program = trilith.compile(lambda x: nsa.compress(x.tanh(), 2), x, target="sm_80", ordinary=kind)
    text = saved_text(program, tmp_path / "saved") + "".join(map(program.ir, (*STAGES, "llvm")))
    assert "test/dialect/test_printing.py" in text
    assert kind == "kernel" or '"trilith/lowering/nsa/pool.py"' in text
    for place in (HERE.parents[2], Path(trilith.__file__).parent, Path(torch.__file__).parent):
        assert f"{place}/" not in text


def test_a_file_outside_the_working_directory_goes_by_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inside, outside = f"{tmp_path}/ünder/a.py", "/elsewhere/b.py"
    with mlir_context():
        module = parse_module(f'func.func @f() {{ return loc("{inside}":3:0) }} loc("{outside}":2:0)')
        text = print_module(module)
    assert 'loc("\\C3\\BCnder/a.py":3:0)' in text and 'loc("b.py":2:0)' in text
