"""Programs on the emulator and on a GPU, and what they say about themselves."""

import copy
import pickle
import threading

import pytest
import torch

import trilith
from test.runtime import simt_programs as programs
from trilith._runtime import current_target, program_from_ir
from trilith.dspark import markov_logits
from trilith.lowering.nvidia.ptxas import find_ptxas

TARGETS = ["sm_90a", "sm_80", "sm_75", "gfx950"]
CPU = torch.device("cpu")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


def native(device):
    return current_target(device) or "sm_90a"


def pair(count, device="cpu"):
    return torch.randn(2, count, 4, device=device).unbind()


@pytest.mark.parametrize("count", [0, 1, 64, 130])
def test_runs_every_launch_of_its_plan(device, count):
    program = program_from_ir(programs.add_twice(native(device)))
    x, y = pair(count, device)
    for _ in ("first call", "warm call"):
        assert torch.equal(program(x, y), x + y + y)


def test_takes_any_layout_and_changes_no_input(device):
    program = program_from_ir(programs.add_twice(native(device)))
    flat = torch.randn(100, device=device)
    before, y = flat.clone(), flat[:24].view(6, 4)
    for x in (y, flat[1:25].view(6, 4), flat[:24].view(4, 6).T, flat[:4].expand(6, 4), y.clone().requires_grad_()):
        assert torch.equal(program(x, y), x + y + y)
    assert torch.equal(flat, before)


def test_copies_through_a_tensor_map(device):
    if native(device) != "sm_90a":
        pytest.skip("needs a Hopper GPU")
    x = torch.randn(21, 32, device=device).half()
    assert torch.equal(program_from_ir(programs.drop_last_row())(x), torch.cat([x[:-1], torch.zeros_like(x[:4])]))


def test_gives_several_results(device):
    x, y = pair(5, device)
    flat, paired, same, _ = program_from_ir(programs.several_results().replace("sm_80", native(device)))(x, y)
    assert torch.equal(flat, (x + y).view(20))
    assert torch.equal(paired, (x + y).view(10, 2))
    assert torch.equal(same, x)
    assert not flat._is_view()


def test_the_emulator_poisons_what_no_kernel_writes():
    x, y = pair(5)
    result = program_from_ir(programs.with_grid(count="%c2"))(x, y)
    assert torch.equal(result[:2], (x + y)[:2])
    assert result[2:].isnan().all()
    assert program_from_ir(programs.several_results())(x, y)[3].tolist() == [2**31 - 1] * 3


@pytest.mark.gpu
def test_a_graph_captures_even_the_first_call():
    program = program_from_ir(programs.add_twice(native(torch.device("cuda"))))
    x, y = pair(200, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = program(x, y)
    del program
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert torch.equal(result, x + y + y)


@pytest.mark.gpu
def test_follows_the_current_stream_on_a_new_thread():
    program = program_from_ir(programs.add_twice(native(torch.device("cuda"))))
    x, y = pair(200, "cuda")
    program(x, y)
    stream, results = torch.cuda.Stream(), []
    torch.cuda.synchronize()

    def work():
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)  # A launch on any other stream would read x too early.
            x.fill_(3.0)
            results.append(program(x, y))

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    stream.synchronize()
    assert torch.equal(results[0], 3.0 + y + y)


@pytest.mark.parametrize("name", TARGETS)
def test_emulate_counts_the_calls_inside_it(name):
    program, (x, y) = program_from_ir(programs.add_twice(name)), pair(64)
    with trilith.emulate(name) as run:
        assert current_target(CPU) == name
        assert torch.equal(program(x, y), x + y + y)
    program(x, y)
    assert current_target(CPU) is None
    assert (run.bytes_loaded, run.bytes_stored) == (4 * x.nbytes, 2 * x.nbytes)
    assert run.instructions.total() > 0


def test_blocks_nest_unwind_and_stay_on_their_thread():
    elsewhere = []
    with trilith.emulate("sm_75"), trilith.target("sm_80"):
        with pytest.raises(KeyError), trilith.emulate("gfx950"):
            assert current_target(CPU) == "gfx950"
            raise KeyError
        thread = threading.Thread(target=lambda: elsewhere.append(current_target(CPU)))
        thread.start()
        thread.join()
        assert (current_target(CPU), elsewhere) == ("sm_75", [None])
    assert torch.autograd.is_multithreading_enabled()


def test_a_block_reaches_a_backward_pass(device):
    seen = []
    x = torch.ones(1, device=device, requires_grad=True)
    x.register_hook(lambda gradient: seen.append(current_target(CPU)))
    loss = (x * 2).sum()
    with trilith.emulate("gfx950"):
        loss.backward()
    assert seen == ["gfx950"]


@pytest.mark.parametrize("block", ["target", "emulate"])
def test_a_block_refuses_an_unknown_target(block):
    with pytest.raises(ValueError, match="target: found 'sm_70', expected one of sm_90a, sm_80, sm_75, gfx950"):
        getattr(trilith, block)("sm_70")


def test_lists_its_launches():
    x = torch.empty(130, 4, device="meta")
    first, second = program_from_ir(programs.add_twice()).launches(x, x)
    assert first == ("add", (3, 1, 1), (64, 1, 1), 0, ("x", "y", "workspace 0", 130))
    assert second.arguments == ("workspace 0", "y", "result 0", 130)
    assert program_from_ir(programs.add_twice()).launches(x[:0], x[:0]) == ()
    [copy] = program_from_ir(programs.drop_last_row()).launches(torch.empty(10, 32, dtype=torch.float16))
    assert copy.arguments == (("x", (32, 9), (64,), (32, 8), 0), "result 0")


@pytest.mark.skipif(find_ptxas() is None, reason="needs ptxas")
@pytest.mark.parametrize("name", [*TARGETS[:3], pytest.param("gfx950", marks=pytest.mark.iree)])
def test_describes_its_kernels(name):
    [kernel] = program_from_ir(programs.add_twice(name)).kernels
    assert (kernel.name, kernel.spill_bytes, kernel.shared_bytes) == ("add", 0, 0)
    assert name in kernel.assembly
    assert kernel.binary.startswith(b"\x7fELF")
    assert 8 <= kernel.registers <= 64


def test_ptx_needs_no_ptxas(monkeypatch):
    monkeypatch.setattr("trilith._runtime.kernel.find_ptxas", lambda: None)
    [kernel] = program_from_ir(programs.add_twice()).kernels
    assert (kernel.registers, kernel.spill_bytes) == (None, None)
    assert ".entry add(" in kernel.assembly


def test_each_stage_keeps_its_locations_and_compiles_the_rest_of_the_way():
    program = program_from_ir(programs.add_twice(), filename="written.mlir")
    for stage in ("simt", "llvm"):
        again = program_from_ir(program.ir(stage), filename="printed.mlir")
        assert again.kernels[0].assembly == program.kernels[0].assembly
        assert again.launches(*pair(3)) == program.launches(*pair(3))
        assert "written.mlir" in again.ir("llvm")
        assert "printed.mlir" not in again.ir("llvm")
    with pytest.raises(ValueError, match="stage: found 'tile', expected one of simt, llvm"):
        program.ir("tile")
    with pytest.raises(ValueError, match="the emulator cannot run IR of the llvm stage"):
        again(*pair(3))


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        (lambda x: (x, x, x), TypeError, r"found 3 arguments, expected 2 \(x, y\)"),
        (lambda x: (x.tolist(), x), TypeError, "x: found list, expected a tensor"),
        (lambda x: (x, x.to_sparse()), TypeError, "y: found torch.sparse_coo, expected a dense tensor"),
        (lambda x: (x.double(), x), TypeError, "x: found torch.float64, expected torch.float32"),
        (lambda x: (x[0], x), ValueError, r"x: found shape \[4\], expected \[any, 4\]"),
        (lambda x: (x, x.to("meta")), ValueError, "y: found device meta, expected cpu like x"),
        (lambda x: (x.to("meta"),) * 2, ValueError, "x: found device meta, expected a GPU or the CPU"),
        (lambda x: (x, x[:1]), ValueError, r"as x \{sic\} \(x has shape \[3, 4\], y has shape \[1, 4\]\)"),
    ],
)
def test_refuses_bad_input(inputs, error, message):
    with pytest.raises(error, match=message):
        program_from_ir(programs.add_twice())(*inputs(torch.zeros(3, 4)))


def markov_inputs():
    shapes = (2, 32), (4, 16), (16, 32)
    logits, embedding, projection = (torch.randn(shape).half() for shape in shapes)
    return logits, torch.tensor([3, 1]), embedding, projection


def test_the_target_that_ir_names_overrides_that_of_the_examples():
    x, inputs = torch.ones(3, 4), markov_inputs()
    composite = trilith.compile(markov_logits, *inputs, target="sm_80").ir("composite")
    with trilith.emulate("sm_75"):
        assert trilith.compile(programs.add_twice("sm_80"), x, x).target == "sm_80"
        assert trilith.compile(composite, *inputs).target == "sm_75"
    with trilith.emulate("sm_80"):
        assert trilith.compile(composite, *inputs).target == "sm_80"


def test_a_fault_in_edited_composite_ir_is_located_in_that_text():
    text = trilith.compile(markov_logits, *markov_inputs(), target="sm_80").ir("composite").replace("i64", "f32")
    line = text[: text.index("dspark.markov_logits")].count("\n") + 1
    with pytest.raises(trilith.CompileError, match=rf"^<input>:{line}:\d+: error: 'dspark.markov_logits' op"):
        trilith.compile(text, target="sm_80")


def test_a_file_name_is_not_taken_for_mlir(tmp_path):
    (tmp_path / "add").write_text(programs.add_twice())
    for name in ("absent.mlir", str(tmp_path / "add")):
        with pytest.raises(ValueError, match=r"source: found the file name .*, expected MLIR text, or pathlib.Path"):
            trilith.compile(name, target="sm_80")


@pytest.mark.slow
@pytest.mark.iree
def test_a_built_in_function_compiles_though_it_has_no_signature():
    ones = torch.ones(2)
    assert trilith.compile(torch.add, ones, ones, target="sm_80")(ones, ones).tolist() == [2, 2]


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))], ids=["deep", "pickle"]
)
def test_a_program_that_has_run_can_be_copied(clone):
    logits, ids, *weights = markov_inputs()
    program = trilith.compile(lambda logits, ids: markov_logits(logits, ids, *weights), logits, ids, target="sm_80")
    expected = program(logits, ids)
    copied = clone(program)
    weights[0].zero_()
    assert torch.equal(copied(logits, ids), expected)
    assert torch.equal(program(logits, ids), logits)
