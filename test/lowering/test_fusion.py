"""`tile-fuse` on pairs for which nobody wrote a kernel. test/lit/tile/fuse.mlir has its rules, one by one."""

from functools import partial

import pytest
import torch

import trilith
from test.backends import EMULATORS, GPUS, assert_close, in_float64, on
from test.kda import cases as kda_cases
from trilith import kda, tile

HOPPER, AMPERE, TURING, CDNA = EMULATORS
F16, F32 = torch.float16, torch.float32


def draw(*shape, dtype=F16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def fused(backend, function, *inputs, launches=1):
    inputs = backend.place(inputs)
    program = trilith.compile(function, *inputs, target=backend.target)
    assert len(program.launches(*inputs)) == launches
    return program(*inputs)


@on(TURING, GPUS[0])
def test_the_gate_and_the_norm(backend):
    """The gates are returned too, so they must still be written."""

    def function(g, A_log, weight):
        gates = kda.fused_kda_gate(g, A_log)
        return gates, kda.rms_norm_gated(gates, g, weight)

    inputs = draw(2, 19, 3, 24), draw(3, dtype=F32), draw(24)
    for found, expected in zip(fused(backend, function, *inputs), function(*in_float64(inputs)), strict=True):
        assert_close(found, expected)


@on(CDNA, GPUS[0])
def test_the_norm_follows_each_token_of_packed_sequences(backend):
    given = kda_cases.Case("", (1, 0, 3), True, 1, 2, 24, 40, F16, "softplus", fused=True).inputs()
    given["cu_seqlens"] = given["cu_seqlens"].clamp(
        max=3
    )  # The last token is in no sequence, and has zeros for output.
    names = [name for name, each in given.items() if isinstance(each, torch.Tensor)]

    def function(bias, *tensors):
        output, _ = kda.fused_recurrent_kda(**given | dict(zip(names, tensors, strict=True)))
        return kda.rms_norm_gated(output, tensors[names.index("v")], bias=bias)

    inputs = draw(40), *map(given.get, names)
    assert_close(fused(backend, function, *inputs), function(*in_float64(inputs)))


def across_heads(tokens, host, x):
    """It sums over its whole box, so whatever lies outside the tensor must read as zeros."""
    out = host.empty(x.shape, F32)
    with host.kernel("across_heads", [x.shape[0], tile.ceil_div(x.shape[1], tokens)], warps=1) as (sequence, block):
        given, result = (each.box([sequence, block * tokens, 0, 0], [1, tokens, 4, 32]) for each in (x, out))
        result.store(tile.exp(given.load()) + tile.reduce(given.load(), "sum", 0))
    return out


@on(AMPERE, GPUS[0])
@pytest.mark.parametrize(("tokens", "norm_first"), [(1, False), (2, True)])
def test_the_norm_takes_several_heads_at_once_from_a_users_kernel(backend, tokens, norm_first):
    type_ = tile.TensorType(F32, ["batch", "length", 3, 24])
    own = tile.compile(partial(across_heads, tokens), type_, target=backend.target)

    def function(x, g, bias):
        norm = partial(kda.rms_norm_gated, g=g, bias=bias)
        return own(norm(x)) if norm_first else norm(own(x))

    x, g, bias = backend.place((*draw(2, 2, 3, 3, 24, dtype=F32), draw(24, dtype=F32)))
    torch.testing.assert_close(fused(backend, function, x, g, bias), function(x, g, bias), rtol=1e-4, atol=1e-5)


def project(host, x, w):
    out = host.empty([x.shape[0], 48], F16)
    with host.kernel("project", grid=[tile.ceil_div(x.shape[0], 64)]) as (block,):
        product = tile.dot(x.box([block * 64, 0], [64, 32]).load(), w.box([0, 0], [32, 64]).load())
        out.box([block * 64, 0], [64, 64]).store(product + 1.0)  # so that the padding is not zeros
    return out


def centre(host, x):
    out = host.empty(x.shape, F32)
    with host.kernel("centre", grid=[tile.ceil_div(x.shape[0], 2)], warps=1) as (block,):
        rows = tile.cast(x.box([block * 2, 0], [2, 64]).load(), F32)
        out.box([block * 2, 0], [2, 64]).store(rows - tile.reduce(rows, "sum") / 48)
    return out


def accumulate(host, x, total):
    """Elementwise, in place, and in tiles that are like no other kernel's."""
    out = host.empty(x.shape, F16)
    with host.kernel("accumulate", grid=[tile.ceil_div(x.shape[0], 8), 2], warps=2) as (row, column):
        new, held, result = (each.box([row * 8, column * 16], [8, 16]) for each in (x, total, out))
        held.store(held.load() + new.load())
        result.store(held.load())
    return out


@on(HOPPER, GPUS[0])
def test_three_programs_of_a_user(backend):
    """An update in place becomes the prologue of a product, and a row-wise kernel its epilogue."""
    rows = lambda dtype, width: tile.TensorType(dtype, ["rows", width])  # noqa: E731
    first, second, third = (
        tile.compile(function, *types, target=backend.target)
        for function, *types in (
            (accumulate, rows(F32, 32), rows(F32, 32)),
            (project, rows(F16, 32), tile.TensorType(F16, [32, 48])),
            (centre, rows(F16, 48)),
        )
    )

    def function(x, total, w):
        return third(second(first(x, total), w))

    x, total, w = backend.place((draw(70, 32, dtype=F32), draw(70, 32, dtype=F32).flip(0), draw(32, 48)))
    apart, expected_total = function(x, total.clone(), w), total + x
    torch.testing.assert_close(fused(backend, function, x, total, w), apart)  # A lost rounding would show.
    assert torch.equal(total, expected_total)


def repeat(host, x):
    """Two workgroups read each element."""
    out = host.empty([x.shape[0], 2, 32], F16)
    with host.kernel("repeat", grid=[x.shape[0], 2], warps=1) as (row, copy):
        out.box([row, copy, 0], [1, 1, 32]).store(x.box([row, 0], [1, 32]).load())
    return out


def shift(host, x):
    """The first row is never read."""
    out = host.empty(x.shape, F16)
    with host.kernel("shift", grid=[x.shape[0]], warps=1) as (row,):
        out.box([row, 0], [1, 32]).store(x.box([row + 1, 0], [1, 32]).load())
    return out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reader", "reference"),
    [(repeat, lambda x: x[:, None].repeat(1, 2, 1)), (shift, partial(torch.nn.functional.pad, pad=(0, 0, -1, 1)))],
)
def test_an_update_stays_apart_unless_it_would_happen_exactly_once(reader, reference):
    rows = tile.TensorType(F32, ["rows", 32])
    program = tile.compile(lambda host, x, total: reader(host, accumulate(host, x, total)), rows, rows, target="sm_80")
    x, total = draw(2, 11, 32, dtype=F32)
    expected = total + x
    assert len(program.launches(x, total)) == 2
    assert torch.equal(program(x, total), reference(expected.half()))
    assert torch.equal(total, expected)


@pytest.mark.slow
def test_a_grid_that_reaches_past_the_buffer_between_stays_apart():
    def pad(host, x):
        """Its last three workgroups read nothing but zeros."""
        out = host.empty([x.shape[0] + 3, 32], F16)
        with host.kernel("pad", grid=[out.shape[0]], warps=1) as (row,):
            out.box([row, 0], [1, 32]).store(x.box([row, 0], [1, 32]).load() + 1.0)
        return out

    program = tile.compile(lambda host, x: pad(host, shift(host, x)), tile.TensorType(F16, ["n", 32]), target="sm_75")
    x = draw(5, 32)
    assert torch.equal(program(x), torch.nn.functional.pad(x[1:], (0, 0, 0, 4)) + 1)


@pytest.mark.slow
def test_the_kernels_of_one_program_fuse():
    types = tile.TensorType(F16, ["rows", 32]), tile.TensorType(F16, [32, 48])
    program = tile.compile(lambda host, x, w: centre(host, project(host, x, w)), *types, target="sm_80")
    x, w = draw(5, 32), draw(32, 48)
    product = x.double() @ w.double()
    assert [launch.kernel for launch in program.launches(x, w)] == ["project__centre"]
    assert_close(program(x, w), product - product.mean(1, keepdim=True), F16)
