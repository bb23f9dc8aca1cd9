"""Ordinary ops that IREE compiles, on request."""

import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional

import trilith
from test.driver.test_mixed_programs import TARGET, Pooling, assert_close, half
from trilith._cli.main import main
from trilith._runtime import archive, iree_program

pytestmark = [pytest.mark.slow, pytest.mark.iree, pytest.mark.filterwarnings("ignore::FutureWarning")]


def compiled(source, *examples, target=TARGET):
    return trilith.compile(source, *examples, target=target, ordinary="iree")


def static(function, *examples):
    module = type("Static", (nn.Module,), {"forward": lambda self, *inputs: function(*inputs)})
    return torch.export.export(module(), examples)


def test_the_command_saves_code_for_the_target_and_the_cpu(tmp_path):
    module, path = Pooling(), tmp_path / "pooling"
    path.write_text(compiled(module, half(2, 12, 16)).ir("composite"))
    assert main(["compile", str(path), "--target=gfx950", "--ordinary=iree", "--emit=program", "-o", str(path)]) == 0
    x = half(1, 9, 16)
    assert_close(trilith.load(path, target="gfx950")(x, module.weight.detach()), module(x))
    with archive.reading(path) as reader:
        ordinary, _ = reader.index["programs"]["gfx950"]["program"]["parts"]
        assert re.search(rb"amdhsa-\w*-gfx950", reader.bytes(ordinary["modules"]["gfx950"]))


def test_writes_to_a_copy_leave_the_inputs_alone():
    def write(x, y, z, rows, values):
        sliced, indexed = x.clone(), y.clone()
        sliced[1:3], indexed[rows] = values, values
        return sliced, indexed, z.scatter_add(-1, rows.abs()[None], values[:1, :2])

    def inputs():
        return half(5, 4), half(6, 4), half(7, 4), torch.tensor([0, -2]), half(2, 4)

    program, given = compiled(write, *inputs()), inputs()
    torch.testing.assert_close(program(*given), write(*inputs()))
    assert all(map(torch.equal, given, inputs()))
    assert program.launches(half(4, 5).t(), *given[1:]) == ()
    with pytest.raises(ValueError, match="an indexed write needs a value for each index"):
        program(*given[:3], given[3][:1], given[4])


def test_a_scatter_does_not_read_its_own_writes():
    def shift(x, y, z, rows, order):
        doubled, sliced = y * 2, z.clone()
        sliced[1:] = z[:-1]
        return (
            x.index_copy(0, rows, x[:3]),
            doubled.index_put((rows,), doubled[:3]),
            sliced,
            order.scatter(0, order, order * 2),
        )

    inputs = half(6, 2), half(7, 2), half(8, 2), torch.tensor([1, 2, 3]), torch.tensor([1, 2, 3, 0])
    torch.testing.assert_close(compiled(static(shift, *inputs))(*inputs), shift(*inputs))


def test_sums_pools_and_moments_are_in_float32():
    def moments(x):
        return x.sum(2), functional.avg_pool1d(x, 4096), *torch.var_mean(x, 2)

    x = half(1, 1, 4096) + 2
    torch.testing.assert_close(compiled(moments, x)(x), moments(x), rtol=1e-3, atol=0)


def test_a_product_of_static_sizes_compiles_for_the_t4(tmp_path):
    compiled(torch.export.export(nn.Linear(64, 64).half(), (half(32, 64),)), target="sm_75").save(tmp_path / "linear")
    assert b".entry" in (tmp_path / "linear").read_bytes()


def test_it_opens_the_hip_library_that_torch_has_loaded(monkeypatch):
    library, seen = "/wheel/lib/libamdhip64.so.7", []
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr("trilith._runtime.gpu._loaded_hip_library", lambda: library)

    def get_driver(name):
        seen.append((name, iree_program.os.environ["IREE_HIP_DYLIB_PATH"]))
        return mock.MagicMock()

    monkeypatch.setattr(iree_program, "_runtime", lambda: SimpleNamespace(get_driver=get_driver))
    with mock.patch.dict("os.environ", clear=True):
        iree_program._open.__wrapped__(torch.device("cuda", 0))
    assert seen == [("hip", f"file:{library}")]


def singular_values(x):
    return torch.linalg.svdvals(x.float())


def noise(x):
    return x + torch.randn_like(x)


def nonzero(x):
    return x.nonzero()


def positives(x):
    return x[x > 0]


def matrix_of_indices(x):
    return x.flatten().index_put((x.long(),), x)


def indices_apart(x):
    return torch.ops.aten.index_put(x[:, None], [x[0].long(), None, x[1].long()], x[0, :, None])


REFUSED = {singular_values: "_linalg_svd", noise: "randn_like", nonzero: "nonzero", positives: "index.Tensor"}
REFUSED |= {matrix_of_indices: "index_put", indices_apart: "index_put"}


@pytest.mark.parametrize(("function", "name"), REFUSED.items())
def test_an_op_that_neither_takes_is_named_and_located(function, name):
    place = rf"test_iree.py:{function.__code__.co_firstlineno + 1}:0"
    with pytest.raises(trilith.CompileError, match=f"{place}: error: 'torch.aten.{name}' can be compiled by neither"):
        compiled(function, half(3, 4))


def test_an_op_that_fails_only_within_iree():
    def sine(x):
        return x.sin()  # Its code for the CPU has no library to call for float64.

    x, place = torch.ones(3, dtype=torch.float64), f"test_iree.py:{sine.__code__.co_firstlineno + 1}:0"
    with pytest.raises(trilith.CompileError, match=f"{place}: error: 'torch.aten.sin', .* neither .* symbol: sin"):
        compiled(sine, x)(x)
