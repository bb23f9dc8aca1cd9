"""Graphs in which ordinary ops surround trilith's."""

import copy
import io
import itertools
import re
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch_mlir import fx

import trilith
from trilith import kda, nsa
from trilith._cli.main import main
from trilith._runtime import archive
from trilith._torch.accuracy import TOLERANCES, relative_error
from trilith._torch.registration import OPERATORS
from trilith._torch.tile_operator import TILE_OPERATORS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::FutureWarning")]

TARGET = "sm_80"
RELU = """!x = !torch.vtensor<[4],f32>
func.func @main(%x: !x) -> !x {
  %0 = torch.operator "torch.aten.relu"(%x) : (!x) -> !x
  return %0 : !x
}"""


def half(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).half()


def assert_close(found, expected):
    assert relative_error(found, expected) <= TOLERANCES[torch.float16]


def launched(program, *inputs):
    return [launch.kernel for launch in program.launches(*inputs)]


class Pooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(half(16, 16))

    def forward(self, x):
        return nsa.compress((x @ self.weight).unflatten(2, (2, 8)), 4)


@pytest.fixture(scope="module")
def pooling():
    module, sizes = Pooling(), {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
    return module, torch.export.export(module, (half(2, 12, 16),), dynamic_shapes=[sizes])


@pytest.fixture(scope="module")
def bytecode(pooling):
    fx.export_and_import(pooling[1]).operation.write_bytecode(file := io.BytesIO())
    return file.getvalue()


def test_an_exported_program_keeps_its_weights_by_reference(pooling):
    module, exported = pooling
    program, x = trilith.compile(exported, target=TARGET), half(3, 9, 16)
    assert_close(program(x), module(x))
    assert_close(copy.deepcopy(program)(x), module(x))
    assert launched(program, x.to("meta")) == ["nsa_pool"]
    assert '"nsa.compress"' in program.ir("composite") and "simt.kernel" in program.ir("simt")
    before = program(x)
    module.weight.data.neg_()
    assert torch.equal(program(x), -before)
    module.weight.data.neg_()
    with pytest.raises(ValueError, match=r"traced for sizes such that x.size\(0\) >= 2"):
        program(half(1, 9, 16))
    with pytest.raises(ValueError, match=r"x: found shape \[3, 9, 8\], expected \[any, any, 16\]"):
        program(half(3, 9, 8))


def test_the_text_and_bytecode_of_torch_mlir(pooling, bytecode):
    module, exported = pooling
    for source in bytecode, str(fx.export_and_import(exported)):
        assert_close(trilith.compile(source, target=TARGET)(x := half(1, 20, 16)), module(x))
    with pytest.raises(trilith.CompileError):
        trilith.compile(bytecode[:100], target=TARGET)


def test_the_command(pooling, bytecode, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    Path("model.mlirbc").write_bytes(bytecode)
    assert main(["compile", "model.mlirbc", f"--target={TARGET}", "--emit=composite", "-o", "raised.mlir"]) == 0
    assert '"nsa.compress"' in Path("raised.mlir").read_text()
    assert main(["compile", "raised.mlir", f"--target={TARGET}"]) == 0
    assert ".entry nsa_pool" in capfd.readouterr().out
    assert main(["compile", "raised.mlir", f"--target={TARGET}", "--emit=program", "-o", "model.trilith"]) == 0
    assert_close(trilith.load("model.trilith", target=TARGET)(x := half(2, 7, 16)), pooling[0](x))


class Decoding(nn.Module):
    def forward(self, x, g, beta, pool, slots):
        return kda.fused_recurrent_kda(x, x, x, g, beta, initial_state=pool, ssm_state_indices=slots)[0]


def test_a_pool_is_updated_in_place_only_if_the_graph_says_so(monkeypatch):
    x, pool = half(2, 1, 1, 16) / 4, half(3, 1, 16, 16).float()
    inputs, slots = (x, -x.abs(), half(2, 1, 1).sigmoid()), torch.tensor([2, 0])
    updated = pool.clone()
    expected = Decoding()(*inputs, updated, slots)

    functional_form = trilith.compile(str(fx.export_and_import(Decoding(), *inputs, pool, slots)), target=TARGET)
    new_pool, output = functional_form(*inputs, pool, slots)
    assert_close(output, expected)
    assert_close(new_pool, updated)
    assert torch.equal(pool, half(3, 1, 16, 16).float())

    exported = torch.export.export(Decoding(), (*inputs, pool, slots))
    assert torch.equal(exported.run_decompositions().module()(*inputs, pool.clone(), slots), expected)
    in_place = trilith.compile(exported, target=TARGET)
    for copying in ("clone", "copy_"):
        monkeypatch.setattr(torch.Tensor, copying, None)
    assert_close(in_place(*inputs, pool, slots), expected)
    assert_close(pool, updated)


class Verifying(nn.Module):
    def forward(self, x, cache, weight, states, out):
        return 2 * kda.causal_conv1d_update(x, cache, None, weight, intermediate_states=states, out=out)[0]


def test_a_graph_tells_apart_the_tensors_that_one_op_overwrites():
    """The op gives `out` first, and takes it last."""
    inputs = half(2, 2, 8), half(2, 8, 1), half(8, 2), half(2, 2, 8, 1), half(2, 2, 8)
    program = trilith.compile(torch.export.export(Verifying(), inputs), target=TARGET)
    exact = [each.clone() for each in inputs]
    for found, expected in zip([program(*inputs), *inputs], [Verifying()(*exact), *exact], strict=True):
        assert_close(found, expected)


def test_these_are_all_the_ops_that_update_in_place():
    """A graph's parts must know which operands each of them overwrites."""
    assert {each.name for each in OPERATORS.values() if each.updated} - TILE_OPERATORS.keys() == {
        "kda_pooled",
        "gdn_pooled",
        "kda_convolve_update",
        "kda_recurrent_drafts",
        "gdn_recurrent_drafts",
        "kda_convolve_drafts",
        "kda_tree_parents",
        "kda_prefill",
        "gdn_prefill",
        "kda_pooled_prefill",
        "gdn_pooled_prefill",
        "kda_convolve_prefill",
        "kda_step",
        "kda_separate_step",
        "kda_joined_step",
        "nsa_append",
        "nsa_general_append",
    }


def test_a_graph_appends_to_each_of_the_general_pages():
    class Appending(nn.Module):
        def forward(self, new, *cache):
            nsa.append_to_general_pages(*(new + 1), *cache, entry_length=2, stride=2)
            return cache[2] * 2

    pages = (half(1, rows, 1, 8) for rows in (4, 4, 2, 2, 4, 4))
    inputs = half(6, 1, 2, 1, 8), *pages, torch.zeros(1, 1, dtype=torch.int32), torch.tensor([2], dtype=torch.int32)
    program, exact = trilith.compile(Appending(), *inputs, target=TARGET), [each.clone() for each in inputs]
    torch.testing.assert_close([program(*inputs), *inputs], [Appending()(*exact), *exact], rtol=0, atol=0)
    assert torch.equal(inputs[3][0, 0], inputs[0][2, 0, 0] + 1)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, y):
        self.calls += 1
        return (x + y).sum(0) if x.shape[0] > 2 else x


def test_buffers_and_what_was_assumed_of_the_sizes():
    module = Counting()
    program = trilith.compile(module, half(4, 2), half(4, 2), target=TARGET)
    x = half(9, 2)
    assert torch.equal(program(x, x), (x + x).sum(0)) and module.calls == 1
    with pytest.raises(ValueError, match=r"traced for sizes such that x.size\(0\) >= 3"):
        program(half(2, 2), half(2, 2))
    with pytest.raises(ValueError, match=r"traced for sizes such that y.size\(0\) == x.size\(0\)"):
        program(half(4, 2), half(5, 2))
    assert module.calls == 1
    assert torch.equal(program(x, x[:1]), (x + x[:1]).sum(0)) and module.calls == 2


def test_sizes_of_0_and_1_are_traced_again(tmp_path):
    def step(x):
        return (x + 1) * (2 if x.shape[1] > 1 else 3), x.sum() + (x.shape[0] == 0)

    program = trilith.compile(step, half(2, 8, 4), target=TARGET)
    assert program.launches(half(0, 8, 4)) == ()
    torch.testing.assert_close(program(x := half(2, 1, 4)), step(x), rtol=0, atol=0)
    program.save(tmp_path / "step")
    for each in program, trilith.load(tmp_path / "step", target=TARGET), copy.deepcopy(program):
        for batch, length in itertools.product((0, 1, 3), repeat=2):
            torch.testing.assert_close(each(x := half(batch, length, 4)), step(x), rtol=0, atol=0)


def test_an_exported_program_takes_a_size_of_1_only_if_its_branches_were_recorded():
    class Branching(nn.Module):
        def forward(self, x):
            return x * (2 if x.shape[0] > 1 else 3)

    def export(module, size):
        return torch.export.export(module, (torch.ones(4),), dynamic_shapes=[{0: size}])

    torch.export.save(exported := export(Branching(), torch.export.Dim("n")), file := io.BytesIO())
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):
        recorded, plain = (export(each, torch.export.Dim.AUTO) for each in (Branching(), nn.ReLU()))
    for each in exported, torch.export.load(io.BytesIO(file.getvalue())), recorded:
        with pytest.raises(ValueError, match=r"x.size\(0\) >= 2"):
            trilith.compile(each, target=TARGET)(torch.ones(1))
    assert trilith.compile(plain, target=TARGET)(-torch.ones(1)).tolist() == [0]


def test_an_updated_input_may_share_no_memory():
    def step(x, y):
        x.add_(1)
        return y * 2

    program, both = trilith.compile(step, half(3, 4), half(3, 4), target=TARGET), torch.zeros(3, 2, 4).half()
    assert not program(*both.unbind(1)).any() and both[:, :, 0].tolist() == [[1, 0]] * 3
    with pytest.raises(ValueError, match="x: found memory that y shares"):
        program(both[:2, 0], both[1:, 0])


def test_a_kernel_does_not_update_a_view_of_what_is_still_needed():
    x, pools, slots = half(2, 1, 1, 16) / 4, half(2, 3, 1, 16, 16).float(), torch.tensor([2, 0])
    inputs, expected = (x, -x.abs(), half(2, 1, 1).sigmoid()), pools.clone()

    def step(x, g, beta, pools, slots):
        before = pools[1] + 0
        return Decoding()(x, g, beta, pools[1], slots), pools[1] - before

    found = trilith.compile(step, *inputs, pools, slots, target=TARGET)(*inputs, pools, slots)
    for each, right in zip((*found, pools), (*step(*inputs, expected, slots), expected), strict=True):
        assert_close(each, right)


def test_random_ops_draw_from_the_generator_in_the_order_of_the_source():
    def noisy(x):
        first = nsa.compress(x, 1)
        return first + torch.randn_like(first), nsa.compress(torch.rand_like(x), 1)

    program, x = trilith.compile(noisy, half(2, 3, 1, 8), target=TARGET), half(2, 3, 1, 8)
    results = [(torch.manual_seed(1), each(x), each(x))[1:] for each in (program, noisy)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_tensor_is_freed_after_its_last_use():
    program = trilith.compile(lambda x: x.sin().cos().exp().tanh().neg(), torch.ones(4), target=TARGET)
    made, most = [], []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments, keywords=None):
            most.append(sum(each() is not None for each in made))
            made.append(weakref.ref(result := op(*arguments, **keywords or {})))
            return result

    x = torch.ones(4)
    with Watching():
        program(x)
    assert most == [0, 1, 1, 1, 1]


@pytest.mark.gpu
def test_a_cuda_graph_captures_and_replays_it(tmp_path):
    module, x = Pooling().cuda(), half(2, 12, 16).cuda()
    trilith.compile(module, x).save(tmp_path / "pooling")
    for program in trilith.compile(module, x), trilith.load(tmp_path / "pooling"):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.no_grad():
            with torch.cuda.stream(stream):
                program(x)
            with torch.cuda.graph(graph, stream=stream):
                pooled = program(x)
            x.normal_()
            graph.replay()
            assert torch.equal(pooled, module(x))


def test_a_function_that_reads_a_file_is_refused():
    with pytest.raises(trilith.CompileError, match="'from_file' cannot be part of a program"):
        trilith.compile(lambda x: x * torch.from_file(__file__, size=4), torch.ones(4), target=TARGET)


def test_a_branch_on_a_value_is_located():
    def branch(x):
        return x if x.sum() > 0 else -x

    place = f"test_mixed_programs.py:{branch.__code__.co_firstlineno + 1}"
    with pytest.raises(trilith.CompileError, match=f"{place}:0: error: .* depends on a tensor's values"):
        trilith.compile(branch, half(3, 4), target=TARGET)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("mine.blur", "neither PyTorch's own op nor trilith's"),
        ("aten.from_file", "not a pure function"),
        ("aten.save", "not a pure function"),
        ("aten._print", "not a pure function"),
        ("aten.relu_", "writes to an operand"),
        ("aten.__class__", "has no such op"),
    ],
)
def test_an_op_that_is_not_pure_is_refused_in_ir_and_in_a_file(name, reason, tmp_path, capfd):
    (path := tmp_path / "model.mlir").write_text(RELU.replace("aten.relu", name))
    assert main(["compile", str(path), f"--target={TARGET}"]) == 1
    assert re.search(f"model.mlir:3:8: error: 'torch.{name}' cannot be part .*{reason}", capfd.readouterr().err)
    with archive.writing(path) as writer:
        stored = trilith.compile(RELU, target=TARGET)._store(writer)
        stored["program"]["parts"][0]["name"] = name
        writer.index["programs"] = {TARGET: stored}
    with pytest.raises(ValueError, match=f"'{name}' cannot be part .*{reason}"):
        trilith.load(path, target=TARGET)


def test_a_graph_of_ordinary_ops_has_no_assembly(tmp_path, capfd):
    (path := tmp_path / "model.mlir").write_text(RELU)
    assert main(["compile", str(path), f"--target={TARGET}"]) == 1
    assert "error: found only ordinary ops, which have no assembly" in capfd.readouterr().err
