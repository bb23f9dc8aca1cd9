"""The path of GPU tensors, from a program's call down to the driver, on a stand-in driver."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import trilith
from test.backends import misaligned
from test.runtime import simt_programs as programs
from test.runtime.stand_in_gpu import MULTIPROCESSORS, OnFirstGpu, OnSecondGpu
from trilith._runtime import current_target, program_from_ir
from trilith._runtime.plan import BINARY_OPERATIONS, Allocation, Plan, Result, Step
from trilith._torch.call_guard import CallGuard


def rows(count, kind=OnFirstGpu):
    return torch.randn(count, 4).as_subclass(kind)


def forbid_slow_path(program):
    program._check_and_run = lambda inputs: pytest.fail("the launcher declined a call in good order")


@pytest.mark.parametrize("target", ["sm_90a", "sm_80", "sm_75", pytest.param("gfx950", marks=pytest.mark.iree)])
def test_one_call_issues_the_whole_plan(machine, target):
    if target == "gfx950":
        machine.become_amd()
    program = machine.expect(program_from_ir(programs.add_twice(target)))
    for count, blocks in [(130, 3), (64, 1), (1000, 16)]:
        machine.seen.clear()
        x, y = rows(count), rows(count)
        result = program(x, y)
        forbid_slow_path(program)

        assert (result.shape, result.stride(), result.dtype) == ((count, 4), (4, 1), torch.float32)
        first, second = machine.seen
        workspace = first.parameters[2]
        assert workspace not in (0, x.data_ptr(), y.data_ptr(), result.data_ptr())
        assert first == ("add", blocks, 64, 0, machine.streams[0], [x.data_ptr(), y.data_ptr(), workspace, count])
        assert second == ("add", blocks, 64, 0, machine.streams[0], [workspace, y.data_ptr(), result.data_ptr(), count])


@pytest.mark.parametrize("count", [0, 1, 3])
def test_launches_that_take_a_turn_run_as_a_loop(machine, count):
    turn = '%turn = "plan.turn"(%rows) : (index) -> index\n%two = arith.constant 2 : index'
    loop = [programs.launch_add(blocks, "%x", "%y", "%sum", "%turn") for blocks in ("%c1", "%c0", "%two")]
    before = "\n".join([turn, f"%sum = memref.alloc(%rows) : {programs.ROWS}", *loop])
    program = machine.expect(program_from_ir(programs.with_grid(blocks="%c1", before=before)))
    program(rows(count), rows(count))
    expected = [*((blocks, turn) for turn in range(count) for blocks in (1, 2)), (1, 0)]
    assert [(launch.blocks, launch.parameters[-1]) for launch in machine.seen] == expected
    assert [(each.grid[0], each.arguments[-1]) for each in program.launches(rows(count), rows(count))] == expected


@pytest.mark.parametrize(("count", "allocations"), [(33, [(33, 4), (2048,)]), (2**19 + 1, [(2**19 + 1, 4)] * 3)])
def test_small_workspaces_share_an_allocation(machine, count, allocations):
    names = "%x", "%a", "%b"
    workspaces = "\n".join(f"{name} = memref.alloc(%rows) : {programs.ROWS}" for name in names[1:])
    before = f"{workspaces}\n{programs.launch_add('%c1', *names, '%c0')}"
    result = machine.expect(program_from_ir(programs.with_grid(before=before)))(rows(count), rows(count))
    assert [sizes for _, sizes in machine.allocated] == allocations
    starts = sorted([*machine.seen[0].parameters[1:3], result.data_ptr()])
    assert all(later - earlier >= result.nbytes and later % 64 == 0 for earlier, later in pairwise(starts))
    assert result.untyped_storage().nbytes() == result.nbytes


def test_a_repeated_call_reads_only_addresses(machine):
    program = machine.expect(program_from_ir(programs.add_twice()))
    guard = CallGuard((rows(130), rows(130)), "sm_80", program)
    guard.run((rows(130), rows(130)))
    launchers, program._ready = program._ready, ()
    x, y = rows(130), rows(130)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(program, "_check_and_run", lambda inputs: pytest.fail("took the long way"))
        result = guard.run((x, y))
    assert machine.seen[-1][:2] == ("add", 3)
    assert (machine.seen[-2].parameters[0], result.shape) == (x.data_ptr(), (130, 4))
    assert machine.seen[-1].parameters[1:] == [y.data_ptr(), result.data_ptr(), 130]

    program._ready = launchers
    guard.run((misaligned(x), y))
    assert machine.seen[-2].parameters[0] % 16 == 0
    machine.current = 1
    guard.run((x, y))
    assert {device for device, _ in machine.allocated} == {0}


@pytest.mark.parametrize(("driver_version", "early_launches"), [(12020, 0), (12030, 1)])
def test_only_a_kernel_that_waits_starts_early(machine, driver_version, early_launches):
    machine.variable("driver_version").value = driver_version
    text, x = programs.drop_last_row(), torch.zeros(21, 32, dtype=torch.float16).as_subclass(OnFirstGpu)
    machine.expect(program_from_ir(text))(x)
    assert machine.variable("early_launches").value == 0

    result = program_from_ir(text.replace("%true =", '"simt.grid_wait"() : () -> ()\n%true ='))(x)
    assert machine.variable("early_launches").value == early_launches
    *launch, (encoded, out) = machine.seen[1]
    assert launch == ["copy", 3, 32, 65536, machine.streams[0]]
    assert (encoded.address, out) == (x.data_ptr(), result.data_ptr())


def test_a_copy_of_a_program_that_has_run_launches_too(machine):
    program = program_from_ir(programs.with_grid())
    program(rows(1), rows(1))
    copy.deepcopy(program)(rows(1), rows(1))
    first, second = machine.seen
    assert first == second


def test_each_call_takes_the_current_stream(machine):
    program = program_from_ir(programs.with_grid())
    for stream in (0x7F0000003000, 0):
        machine.streams[0] = stream
        program(rows(1), rows(1))
    assert [launch.stream for launch in machine.seen] == [0x7F0000003000, None]


def test_runs_on_the_device_of_its_inputs(machine):
    program = program_from_ir(programs.with_grid())
    for kind in (OnFirstGpu, OnSecondGpu, OnSecondGpu, OnFirstGpu):
        program(rows(2, kind), rows(2, kind))
    assert [device for device, _ in machine.allocated] == [0, 1, 1, 0]
    assert [launch.stream for launch in machine.seen] == [machine.streams[device] for device in (0, 1, 1, 0)]
    assert (machine.current, machine.library.context_depth()) == (0, 0)


def test_threads_share_a_program(machine):
    program = machine.expect(program_from_ir(programs.with_grid(count="%rows")))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda count: program(rows(count), rows(count)), range(1, 101)))
    seen = sorted((launch.blocks, *launch.parameters[2:]) for launch in machine.seen)
    assert seen == [(len(result), result.data_ptr(), len(result)) for result in results]


@pytest.mark.parametrize("swizzle", [0, 64, 128])
def test_encodes_tensor_maps_and_raises_the_shared_limit(machine, swizzle):
    program = machine.expect(program_from_ir(programs.drop_last_row(swizzle=swizzle)))
    x = torch.zeros(21, 32, dtype=torch.float16).as_subclass(OnFirstGpu)
    result = program(x)
    [(kernel, blocks, _, shared_bytes, _, (encoded, out))] = machine.seen
    assert (kernel, blocks, shared_bytes, out) == ("copy", 3, 65536, result.data_ptr())
    assert (encoded.address, encoded.rank, encoded.element_bytes) == (x.data_ptr(), 2, 2)
    assert (encoded.sizes[:2], encoded.strides[0], encoded.box[:2]) == ([32, 20], 64, [32, 8])
    assert encoded.swizzle_bytes == swizzle


def test_the_tensor_map_of_an_empty_tensor_has_an_address(machine):
    """TMA faults on a map without one, even for a box that is wholly out of range."""
    text = programs.drop_last_row().replace("arith.subi %all, %c1", "arith.addi %all, %c1")
    machine.expect(program_from_ir(text))(torch.zeros(0, 32).half().as_subclass(OnFirstGpu))
    [(*_, (encoded, _))] = machine.seen
    assert encoded.address != 0


def test_skips_an_empty_grid_and_its_tensor_maps(machine):
    result = program_from_ir(programs.drop_last_row())(torch.zeros(1, 32).half().as_subclass(OnFirstGpu))
    assert (result.shape, machine.seen) == ((0, 32), [])


def test_a_skipped_launch_does_not_disturb_the_next(machine):
    skipped = programs.launch_add("%c0", "%x", "%x", "%x", "%c7")
    program = machine.expect(program_from_ir(programs.with_grid(count="%c1", before=skipped)))
    x, y = rows(5), rows(5)
    result = program(x, y)
    assert [launch.parameters for launch in machine.seen] == [[x.data_ptr(), y.data_ptr(), result.data_ptr(), 1]]


def test_sizes_a_grid_by_the_multiprocessors(machine):
    program = program_from_ir(programs.with_grid("%count", before='%count = "plan.multiprocessors"() : () -> index'))
    program(rows(1), rows(1))
    assert machine.seen[0].blocks == program.launches(rows(1), rows(1))[0].grid[0] == MULTIPROCESSORS


def test_gives_several_results(machine):
    program = program_from_ir(programs.several_results())
    program(rows(1), rows(1))
    x = rows(3)
    flat, paired, same, integers = program(x, rows(3))
    assert (flat.shape, paired.shape, integers.shape, integers.dtype) == ((12,), (6, 2), (3,), torch.int32)
    assert (paired.data_ptr(), same.data_ptr()) == (flat.data_ptr(), x.data_ptr())
    assert not flat._is_view()


@pytest.mark.parametrize("awkward", [lambda: torch.randn(4, 6).T, lambda: torch.randn(25)[1:].view(6, 4)])
def test_copies_strided_and_misaligned_inputs(machine, awkward):
    program = machine.expect(program_from_ir(programs.with_grid()))
    x, y = awkward().as_subclass(OnFirstGpu), rows(6)
    program(y, y)
    program(x, y)
    copy, untouched = machine.seen[1].parameters[:2]
    assert copy != x.data_ptr()
    assert (copy % 16, untouched) == (0, y.data_ptr())


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        (lambda x: (x,), TypeError, r"found 1 arguments, expected 2 \(x, y\)"),
        (lambda x: (x, None), TypeError, "y: found NoneType, expected a tensor"),
        (lambda x: (x, x.half()), TypeError, "y: found torch.float16, expected torch.float32"),
        (lambda x: (x, x.view(6, 2)), ValueError, r"y: found shape \[6, 2\], expected \[any, 4\]"),
        (lambda x: (x, x.view(3, 4, 1)), ValueError, r"y: found shape \[3, 4, 1\]"),
        (lambda x: (x, torch.zeros(3, 4)), ValueError, "y: found device cpu, expected cuda:0 like x"),
        (lambda x: (x, rows(3, OnSecondGpu)), ValueError, "y: found device cuda:1, expected cuda:0 like x"),
        (lambda x: (x, x[:2]), ValueError, r"y: expected as many rows as x .* y has shape \[2, 4\]"),
    ],
)
def test_a_warm_program_refuses_bad_input_before_any_launch(machine, inputs, error, message):
    program, x = program_from_ir(programs.add_twice()), rows(3)
    program(x, x)
    before = len(machine.seen), len(machine.allocated)
    with pytest.raises(error, match=message):
        program(*inputs(x))
    assert (len(machine.seen), len(machine.allocated)) == before


def test_never_wraps_a_grid(machine):
    program = program_from_ir(programs.with_grid("%many", before="%many = arith.muli %rows, %c2147483647 : index"))
    program(rows(1), rows(1))
    with pytest.raises(ValueError, match="grid of add: found 6442450941, expected 0 to 2147483647"):
        program(rows(3), rows(3))
    assert [launch.blocks for launch in machine.seen] == [2**31 - 1]


def test_keeps_no_reference_to_any_tensor(machine):
    program, x, short = program_from_ir(programs.add_twice()), rows(3), rows(2)
    program(x, x)
    before = sys.getrefcount(x), sys.getrefcount(short)
    result, fresh = program(x, x), torch.empty(1)
    assert program._ready[0](x, short) is None
    assert (sys.getrefcount(x), sys.getrefcount(short)) == before
    assert sys.getrefcount(result) == sys.getrefcount(fresh)


def test_loads_a_kernel_once(machine):
    for _ in range(3):
        program_from_ir(programs.add_twice())(rows(1), rows(1))
    assert machine.variable("libraries_loaded").value == 1


def test_reports_the_drivers_errors(machine):
    program = program_from_ir(programs.add_twice())
    machine.variable("refuse_ptx").value = 1
    with pytest.raises(RuntimeError, match="load the kernel add: a PTX JIT compilation failed\nline 1: the assembler"):
        program(rows(1), rows(1))
    machine.variable("refuse_ptx").value = 0
    machine.launch_error = 1
    with pytest.raises(RuntimeError, match="could not launch a kernel: invalid argument"):
        program(rows(1), rows(1))
    assert (len(machine.seen), machine.library.context_depth()) == (1, 0)


def test_reports_a_failed_allocation(machine):
    body = f"%out = memref.alloc(%c4611686018427387904) : {programs.ROWS}\nreturn %out : {programs.ROWS}"
    with pytest.raises(RuntimeError, match="overflow"):
        program_from_ir(programs.with_plan(body))(rows(1), rows(1))


def test_reports_a_missing_or_incomplete_driver(library, tmp_path):
    from trilith._runtime._launcher import Device

    with pytest.raises(RuntimeError, match=r"cannot open the GPU driver: .*absent"):
        Device(str(tmp_path / "absent.so"), False, 0)
    with pytest.raises(RuntimeError, match="has no cuModuleLoadDataEx"):
        Device("libm.so.6", False, 0)


@pytest.mark.parametrize(
    ("capability", "runnable"),
    [
        ((7, 5), ["sm_75"]),
        ((9, 0), ["sm_90a", "sm_80", "sm_75"]),
        *((later, ["sm_80", "sm_75"]) for later in ((8, 0), (8, 6), (8, 9), (10, 0), (10, 3), (12, 0), (12, 1))),
    ],
)
def test_a_gpu_runs_its_best_target_or_a_chosen_one(machine, capability, runnable):
    machine.properties.major, machine.properties.minor = capability
    assert current_target(OnFirstGpu.device) == runnable[0]
    for name in ("sm_90a", "sm_80", "sm_75", "gfx950"):
        with trilith.target(name):
            if name in runnable:
                assert current_target(OnFirstGpu.device) == name
            else:
                with pytest.raises(ValueError, match=f"target: found {name}, expected .* run: {', '.join(runnable)}"):
                    current_target(OnFirstGpu.device)
    with trilith.emulate("gfx950"):
        assert current_target(OnFirstGpu.device) == runnable[0]


def test_refuses_a_gpu_that_cannot_run_the_program(machine):
    machine.properties.major = 8
    with pytest.raises(ValueError, match="target: found sm_90a"):
        program_from_ir(programs.add_twice("sm_90a"))(rows(1), rows(1))
    machine.become_amd("gfx942")
    with pytest.raises(ValueError, match=r"device: found cuda:0 \(Stand-in, gfx942\), expected"):
        current_target(OnFirstGpu.device)


_EDGES = [sign * size for sign in (1, -1) for size in (0, 1, 2, 7, 62, 63, 2**31, 2**62, 2**63 - 1)]
_OPERANDS = st.sampled_from(_EDGES) | st.integers(-100, 100) | st.integers(1 - 2**63, 2**63 - 1)


@pytest.mark.parametrize("operation", [*BINARY_OPERATIONS, "select"])
@settings(max_examples=60, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(a=_OPERANDS, b=_OPERANDS)
def test_c_and_python_agree_on_every_formula(machine, operation, a, b):
    from trilith._runtime._launcher import Launcher
    from trilith._runtime.gpu import _words, open_gpu

    steps = (Step("constant", a), Step("constant", b), Step(operation, 1, 2, 0))
    plan = Plan((), steps, (), (Allocation("int8", (3,)),), (), (Result(0, None),))
    try:
        expected = [(plan.evaluate([], MULTIPROCESSORS)[3],)]
    except ValueError:
        expected = []

    asked = []
    gpu = open_gpu("sm_80", 0)
    words = b"".join(word.to_bytes(8, sys.byteorder, signed=True) for word in _words(plan, {}, gpu))
    hooks = lambda sizes, strides, dtype: asked.append(sizes) or torch.empty(0), gpu.current_device, gpu.current_stream
    Launcher(gpu.driver, gpu.device, words, (torch.int8, torch.uint8), *hooks)()
    assert asked == expected
