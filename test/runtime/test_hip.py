"""The launcher's HIP path, on a stand-in runtime that reads arguments as each code object declares them."""

import mmap
import shutil
import subprocess
from dataclasses import replace

import pytest
import torch

import trilith
from test.runtime import simt_programs as programs
from test.runtime import stand_in_gpu
from test.runtime.stand_in_gpu import OnFirstGpu, OnSecondGpu
from trilith._runtime import current_target, program_from_ir
from trilith.dspark import draft

pytestmark = pytest.mark.iree


@pytest.fixture
def machine(machine):
    machine.become_amd()
    return machine


@pytest.mark.slow
def test_every_argument_of_a_real_program_arrives_where_its_kernel_looks(machine):
    shapes = (5, 2, 96), (96, 32), (32, 96)
    base, embedding, projection = (torch.zeros(shape, dtype=torch.bfloat16) for shape in shapes)
    inputs = [each.as_subclass(OnFirstGpu) for each in (base, torch.arange(5), embedding, projection)]

    def drafting(base, anchors, embedding, projection):
        return draft(base, anchors, embedding, projection).tokens

    program = trilith.compile(drafting, base, torch.arange(5), embedding, projection, target="gfx950")
    tokens = program(*inputs)
    addresses = dict(zip(("base", "anchors", "embedding", "projection"), (x.data_ptr() for x in inputs), strict=True))
    addresses["result 0"] = tokens.data_ptr()
    launches = program.launches(*inputs)
    assert len(launches) > 2 and any(launch.shared_bytes for launch in launches)
    for launch, seen in zip(launches, machine.seen, strict=True):
        assert seen[:5] == (launch.kernel, launch.grid[0], launch.block[0], 0, machine.streams[0])
        for planned, found in zip(launch.arguments, seen.parameters, strict=True):
            assert found == (planned if isinstance(planned, int) else addresses.setdefault(planned, found))
    assert len(set(addresses.values())) == len(addresses) > 5


def test_each_device_gets_its_own_module_and_stream(machine):
    program = program_from_ir(programs.add_twice("gfx950"))
    for kind in (OnSecondGpu, OnFirstGpu, OnSecondGpu):
        program(*torch.zeros(2, 3, 4).as_subclass(kind))
    assert [seen.stream for seen in machine.seen[::2]] == [machine.streams[index] for index in (1, 0, 1)]


def test_reports_the_runtimes_errors(machine):
    from trilith._runtime.gpu import open_gpu

    program = program_from_ir(programs.add_twice("gfx950"))
    with pytest.raises(RuntimeError, match="could not load the kernel add: device kernel image is invalid"):
        open_gpu("gfx950", 0).driver.load(b".version 7.0", "add", 0)
    with pytest.raises(RuntimeError, match="could not load the kernel absent: named symbol not found"):
        open_gpu("gfx950", 0).driver.load(program.kernels[0].binary, "absent", 0)
    machine.launch_error = 1
    with pytest.raises(RuntimeError, match="could not launch a kernel: invalid argument"):
        program(*torch.zeros(2, 3, 4).as_subclass(OnFirstGpu))


def test_saved_code_with_a_race_is_not_launched(machine):
    program = program_from_ir(programs.add_twice("gfx950"))
    lines = "ds_read_b32 v4, v4", "global_load_lds_dwordx4 v[2:3], off", "s_waitcnt lgkmcnt(1)", "v_mov_b32_e32 v5, v4"
    program.kernels = (replace(program.kernels[0], assembly="\n".join(lines)),)
    x = torch.ones(2, 3, 4)
    with pytest.raises(ValueError, match=r"code for add that uses a load before it arrives.*compile the program again"):
        program(*x.as_subclass(OnFirstGpu))
    assert machine.seen == []
    assert torch.equal(program(*x), 3 * x[0])


def test_the_portable_code_runs_only_when_it_is_chosen(machine):
    assert current_target(OnFirstGpu.device) == "gfx950"
    with trilith.target("gfx950-portable"):
        assert current_target(OnFirstGpu.device) == "gfx950-portable"
    program_from_ir(programs.add_twice("gfx950-portable"))(*torch.zeros(2, 3, 4).as_subclass(OnFirstGpu))
    assert len(machine.seen) == 2


@pytest.mark.skipif(bool(torch.version.hip), reason="this torch has loaded a runtime of its own")
def test_takes_the_runtime_that_the_process_has_mapped(library, tmp_path):
    from trilith._runtime.gpu import _loaded_hip_library

    path = tmp_path / "a wheel" / "libamdhip64.so.7"
    path.parent.mkdir()
    path.write_bytes(b"\0")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ):
        assert _loaded_hip_library() == str(path.resolve())
    assert _loaded_hip_library() == "libamdhip64.so"


def test_an_entry_point_that_departs_from_the_headers_does_not_compile(tmp_path, monkeypatch, capfd):
    header = shutil.copytree(stand_in_gpu.SOURCES, tmp_path / "launcher") / "driver.h"
    header.write_text(header.read_text().replace("unsigned grid_x", "size_t grid_x"))
    monkeypatch.setattr(stand_in_gpu, "SOURCES", header.parent)
    with pytest.raises(subprocess.CalledProcessError):
        stand_in_gpu.build_hip_runtime(tmp_path)
    assert "cast-function-type" in capfd.readouterr().err
