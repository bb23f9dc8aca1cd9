"""rms_norm_gated, in both directions."""

import math
from dataclasses import dataclass

import pytest
import torch
from torch.nn import functional

import trilith
from test.backends import EMULATORS, GPUS, REFERENCE, assert_close, bits, in_float64, misaligned, on, over, permuted
from trilith._runtime.overrides import overriding
from trilith.kda import rms_norm_gated

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
EVERYTHING = "weight", "bias", "g_bias", "residual"


def inputs(shape, dtype, *optional):
    """The optional operands are float32 or wider."""
    torch.manual_seed(0)
    gates = shape[-2:] if len(shape) >= 4 else shape[-1:]
    shapes = {"weight": shape[-1:], "bias": shape[-1:], "g_bias": (math.prod(gates),), "residual": shape}
    found = {name: torch.randn(shapes[name], dtype=torch.promote_types(dtype, F32)) for name in optional}
    return {"x": torch.randn(shape).to(dtype), "g": (3 * torch.randn(shape)).to(dtype)} | found


def by_formula(x, g, weight=1, bias=0, g_bias=None, residual=0, activation="swish", eps=1e-6, prenorm=False, **_):
    y = functional.rms_norm(x + residual, x.shape[-1:], eps=eps) * weight + bias
    if g is not None:
        g = g if g_bias is None else g + g_bias.view(g.shape[-2:] if g.dim() >= 4 else -1)
        y = y * g.sigmoid() * (1 if activation == "sigmoid" else g)
    return (y, x + residual) if prenorm else y


def train(function, given):
    """The results, and then the gradient of each tensor."""
    leaves = {name: each.detach().requires_grad_() for name, each in given.items() if isinstance(each, torch.Tensor)}
    results = function(**given | leaves)
    results = results if given.get("prenorm") else (results,)
    random = torch.Generator().manual_seed(1)
    upstream = [torch.randint(-8, 9, each.shape, generator=random).to(each) / 4 for each in results]
    return [each.detach() for each in (*results, *torch.autograd.grad(results, list(leaves.values()), upstream))]


def check(backend, given):
    found = backend.run(train, rms_norm_gated, given)
    for ours, right in zip(found, train(by_formula, in_float64(given)), strict=True):
        assert_close(ours, right)
    return found


@dataclass(frozen=True)
class Case:
    shape: tuple[int, ...]
    dtype: torch.dtype
    optional: tuple[str, ...] = ("weight",)
    options: tuple[tuple[str, object], ...] = ()
    tier: str = "single"

    def __str__(self):
        return "x".join(map(str, self.shape))


SIGMOID, PRENORM = ("activation", "sigmoid"), ("prenorm", True)
CASES = [
    Case((2, 19, 3, 128), BF16, ("weight", "g_bias"), (SIGMOID,)),
    Case((2, 9, 3, 51), F16, EVERYTHING, (PRENORM,)),
    Case((3, 2304), F16, ("weight", "bias"), (PRENORM, ("residual_in_fp32", True))),
    Case((2, 2, 3, 2, 192), F32, EVERYTHING, (SIGMOID, ("eps", 0.5))),
    Case((3,), F32, ()),
    Case((1, 2, 16384), BF16, ("weight", "residual")),
    Case((2, 70, 1), F32, options=(("g", None), ("eps", 1.0))),
    Case((2, 2100, 32, 128), BF16, ("weight", "g_bias"), (SIGMOID,), "full"),
    Case((1100, 4096), F16, EVERYTHING, (PRENORM,), "full"),
]


@over(CASES)
def test_results_and_gradients_follow_the_formula(backend, case):
    check(backend, inputs(case.shape, case.dtype, *case.optional) | dict(case.options))


@on(EMULATORS[1], GPUS[0])
def test_a_workgroup_sums_over_several_tiles_in_the_same_order_each_time(backend):
    given = inputs((1, 150, 2, 64), F16, "weight", "bias", "g_bias")
    with overriding({"kda.backward.for_gated_norm_backward": {"total_warps": 16}}):
        first, second = (check(backend, given) for _ in range(2))
    assert all(torch.equal(bits(one), bits(other)) for one, other in zip(first, second, strict=True))


@on(REFERENCE, EMULATORS[0], GPUS[0])
@pytest.mark.parametrize("eps", [1e-6, 0.0])
def test_rows_whose_squares_leave_float32(backend, eps):
    given = inputs((5, 48), BF16, "weight") | {"eps": eps}
    given["x"] *= torch.tensor([1e37, 1e20, 1.0, 1e-20, 1e-30])[:, None]
    found, expected = backend.run(train, rms_norm_gated, given), train(by_formula, in_float64(given))
    assert_close(found[3], expected[3])
    for ours, right in zip(found[:3], expected, strict=False):
        for row in range(5):
            assert_close(ours[row].double() / right[row].norm(), right[row] / right[row].norm(), BF16)
    given["x"][0] = torch.finfo(BF16).max
    assert_close(backend.run(train, rms_norm_gated, given)[0], by_formula(**in_float64(given)))


@on(REFERENCE, EMULATORS[0], GPUS[0])
def test_a_bad_row_spoils_no_other_and_extreme_gates_saturate(backend):
    given = inputs((5, 48), BF16, "weight") | {"eps": 1e-6}
    given["x"][0, 3], given["x"][1], given["g"][2], given["g"][3] = torch.nan, 0, -1e30, 200
    for ours, right in zip(
        backend.run(train, rms_norm_gated, given)[:3], train(by_formula, in_float64(given)), strict=False
    ):
        assert ours[0].isnan().all()
        assert_close(ours[1:], right[1:])


@on(REFERENCE, EMULATORS[0], GPUS[0])
def test_no_rows_give_a_weight_the_gradient_zero(backend):
    y, dx, _, d_weight = backend.run(train, rms_norm_gated, inputs((0, 48), BF16, "weight"))
    assert y.shape == dx.shape == (0, 48) and d_weight.tolist() == [0] * 48


@on(EMULATORS[0], GPUS[0])
def test_operands_may_lie_anyhow(backend):
    given = backend.place(inputs((2, 19, 3, 128), BF16, "weight", "g_bias")) | dict([SIGMOID])
    wider = torch.cat([given["g"], given["x"]], 2)
    check(backend, given | {"g": wider[:, :, :3]})
    check(backend, given | {"x": permuted(given["x"]), "weight": misaligned(given["weight"])})


@pytest.mark.parametrize(
    ("given", "residual_in_fp32", "expected"), [(None, False, F16), (None, True, F32), (BF16, True, BF16)]
)
def test_the_sum_has_the_dtype_of_the_residual(given, residual_in_fp32, expected):
    x = torch.ones(2, 4, dtype=F16)
    y, summed = rms_norm_gated(x, x, None, None, "swish", given and x.to(given), True, residual_in_fp32)
    assert (y.dtype, summed.dtype) == (F16, expected)


@pytest.mark.parametrize("shape", [(5, 2, 16), (10, 16), (1, 5, 32), (1, 5, 1, 32)])
def test_the_gate_may_have_its_rows_under_other_axes(shape):
    x, g = inputs((1, 5, 2, 16), F32).values()
    assert torch.equal(rms_norm_gated(x, g.view(shape)), rms_norm_gated(x, g))


@pytest.mark.slow
def test_a_compiled_function_trains():
    given = inputs((2, 5, 2, 16), F32, "weight", "residual")

    def function(x, g, weight, residual):
        return rms_norm_gated(x, g, weight, residual=residual, prenorm=True)

    program = trilith.compile(function, *given.values(), target="gfx950")
    found = train(lambda prenorm, **operands: program(*operands.values()), given | {"prenorm": True})
    for ours, right in zip(found, train(by_formula, in_float64(given) | {"prenorm": True}), strict=True):
        assert_close(ours, right)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"g": torch.ones(2, 5)}, r"g: found shape \[2, 5\], expected \[2, 4\] like x"),
        ({"weight": torch.ones(5)}, "weight: found value width 5"),
        ({"g_bias": torch.ones(5)}, r"g_bias: found shape \[5\], expected \[4\]"),
        ({"g": None, "g_bias": torch.ones(4)}, "g: found None"),
        ({"x": torch.ones(2, 4, dtype=torch.int32)}, "x: found torch.int32"),
        ({"x": torch.ones(())}, r"x: found shape \[\]"),
        (dict.fromkeys("xg", torch.ones(16385)), "x: found width 16385, expected at most 16384"),
        ({"activation": "relu"}, "activation: found 'relu'"),
        ({"eps": -1.0}, "eps: found -1.0"),
        ({"prenorm": 1}, "prenorm: found int"),
    ],
)
def test_a_wrong_argument_is_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        rms_norm_gated(**inputs((2, 4), F32) | changes)
