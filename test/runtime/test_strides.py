"""The launcher finds a strided argument's strides and offset as Python does, and saved programs keep them."""

import pytest
import torch

import trilith
from test import slices
from test.backends import misaligned, permuted, strided
from test.runtime.stand_in_gpu import OnFirstGpu
from trilith._driver.updating import UpdatingCall
from trilith._runtime import program_from_ir
from trilith._torch.call_guard import CallGuard
from trilith.kda._drafts import TREE_PARENTS

LAYOUTS = (
    *(torch.clone, misaligned, permuted, strided),
    *(slices.projected, slices.windowed, slices.interleaved, slices.time_major, slices.head_major, slices.expanded),
)


def normalizing(marks):
    rows = "tensor<?x?x2x8xf16>"
    text = f"""func.func @main(%x: {rows} {{trilith.name = "x", {marks}}}) -> {rows} {{
      %y = "kda.normalize"(%x) : ({rows}) -> {rows}
      return %y : {rows}
    }}"""
    return program_from_ir(text, "sm_80")


@pytest.mark.parametrize(
    ("marks", "taken"),
    [
        ("trilith.strided = array<i64: 1>", "clone projected expanded"),
        ("trilith.strided = array<i64: 0, 1>", "clone projected windowed time_major expanded"),
        ("trilith.strided = array<i64: 0, 1, 2, 3>, trilith.unaligned", " ".join(each.__name__ for each in LAYOUTS)),
    ],
)
def test_the_launcher_passes_what_the_plan_says(machine, marks, taken):
    program = machine.expect(normalizing(marks))
    program(torch.zeros(1, 1, 2, 8).half().as_subclass(OnFirstGpu))
    [launcher], accepted = program._ready, {}
    for batch, length in [(1, 1), (3, 1), (1, 3), (2, 3)]:
        for layout in LAYOUTS:
            x = layout(torch.zeros(batch, length, 2, 8).half())
            with slices.copies() as copied:
                program(x)
            accepted[layout.__name__] = launcher(x.as_subclass(OnFirstGpu)) is not None
            assert accepted[layout.__name__] == (not copied)
            if not copied:
                pairs = list(zip(program.launches(x)[0].arguments, machine.seen[-1].parameters, strict=True))
                assert all(planned == found for planned, found in pairs if isinstance(planned, int))
                assert dict(pairs)["x"] == x.data_ptr() // 16 * 16
                launcher.specialized(x.as_subclass(OnFirstGpu))(x.as_subclass(OnFirstGpu))
                again = zip(pairs, machine.seen[-1].parameters, strict=True)
                assert all(found == same for (planned, found), same in again if planned != "result 0")
    assert " ".join(name for name, is_taken in accepted.items() if is_taken) == taken


def test_a_specialized_launcher_declines_another_offset(machine):
    program = normalizing("trilith.strided = array<i64: 0, 1, 2, 3>, trilith.unaligned")
    x = torch.zeros(2, 3, 2, 8).half().as_subclass(OnFirstGpu)
    program(x)
    for example, other in [(x, misaligned(x)), (misaligned(x), x)]:
        assert program._specialized([example])(other) is None


def test_a_repeated_call_copies_an_input_that_has_come_to_share_memory_with_out(machine):
    rows = torch.zeros(8, 2, 4, dtype=torch.int32).as_subclass(OnFirstGpu)
    links, between, apart, shifted = rows[1:3, 0], rows[1:3, 1], rows[5:7, 1], rows[2:4, 0]
    call = machine.expect(UpdatingCall(TREE_PARENTS, dict(first_child=links, next_sibling=links, out=between), "sm_80"))
    guard = CallGuard((links, links, between), "sm_80", call)
    for out in (between, between, apart, links, apart, shifted, between):
        guard.run((links, links, out))
        assert (machine.seen[-1].parameters[0] == links.data_ptr()) == (out is between or out is apart)
    guard._program = None  # Those that lie as before, or far apart, keep the short way.
    for out in (between, apart):
        guard.run((links, links, out))


def test_a_saved_program_reads_in_place(tmp_path):
    normalizing("trilith.strided = array<i64: 0, 1>").save(tmp_path / "program")
    x = slices.windowed(torch.randn(2, 3, 2, 8).half())
    with slices.copies() as copied:
        found = trilith.load(tmp_path / "program")(x)
    assert copied == []
    torch.testing.assert_close(found, torch.nn.functional.normalize(x.float(), dim=3).half())


@pytest.mark.parametrize(
    ("marks", "message"),
    [
        ("trilith.strided = array<i64: 1, 0>", "needs ascending axes"),
        ("trilith.strided = array<i64: 4>", "needs ascending axes"),
        ("trilith.strided = 1", "needs ascending axes"),
        ("trilith.strided = array<i64: 3>", "needs 'trilith.unaligned' where the last axis has a stride"),
        ("trilith.unaligned", "needs 'trilith.strided' beside"),
    ],
)
def test_bad_marks_are_refused(marks, message):
    with pytest.raises(trilith.CompileError, match=message):
        normalizing(marks)
