"""Ops read slices of larger tensors where they lie, and give the bits of a contiguous call."""

from dataclasses import replace

import pytest
import torch

from test.backends import EMULATORS, GPUS, bits, misaligned, on, parameter, permuted, strided
from test.kda.cases import Case
from test.slices import (
    assert_read_in_place,
    copies,
    expanded,
    head_major,
    interleaved,
    projected,
    time_major,
    windowed,
)
from trilith import kda, nsa
from trilith._runtime.program import programs_in_use

HOPPER, AMPERE, TURING, MI350 = EMULATORS
LAYOUTS = projected, windowed, interleaved, time_major, head_major, expanded
TOKENS = "q", "k", "v", "g", "beta"
KDA = Case("", (70, 70), value_heads=2, gate="softplus", fused=True)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).half()


def layouts(emulated, on_gpus):
    pairs = [*emulated, *on_gpus]
    return pytest.mark.parametrize(
        ("backend", "layout"),
        [pytest.param(*pair, marks=parameter(pair[0]).marks, id=f"{pair[1].__name__}-{pair[0]}") for pair in pairs],
    )


def on_hopper(*chosen):
    return [(GPUS[0], layout) for layout in chosen]


@layouts([(HOPPER, windowed)], [*on_hopper(*LAYOUTS), (GPUS[1], windowed), (GPUS[2], projected)])
def test_chunk_kda(backend, layout):
    case = KDA if backend.kind == "emulator" else replace(KDA, heads=2, key_width=128, value_width=128)
    assert_read_in_place(backend, kda.chunk_kda, case.inputs(), layout, TOKENS)


@layouts([(MI350, interleaved)], on_hopper(interleaved, windowed))
def test_the_gated_delta_rule(backend, layout):
    """Direct-to-LDS loads are the same in both directions, so the emulator takes one."""
    inputs = replace(KDA, heads=2, head_gate=True, packed=layout is interleaved).inputs()
    assert_read_in_place(backend, kda.chunk_gated_delta_rule, inputs, layout, TOKENS, trained=backend.kind == "gpu")


@layouts(zip((AMPERE, TURING, MI350), (projected, windowed, time_major), strict=True), on_hopper(projected, windowed))
def test_the_convolution(backend, layout):
    inputs = {"x": normal(2, 21, 24), "weight": normal(24, 4), "activation": "silu", "output_final_state": True}
    assert_read_in_place(backend, kda.causal_conv1d, inputs, layout, ["x"])


@layouts(zip(EMULATORS, LAYOUTS[2:], strict=True), on_hopper(interleaved, windowed))
@pytest.mark.parametrize("width", [24, 5])
def test_the_norm(backend, layout, width):
    """Its tiles reach from one sequence into the next, and past the end of each row."""
    x, g = normal(2, 3, 7, 2, width)
    assert_read_in_place(backend, kda.rms_norm_gated, {"x": x, "g": g, "weight": normal(width)}, layout, "xg")


@layouts([(AMPERE, interleaved)], on_hopper(projected, interleaved))
def test_nsa(backend, layout):
    inputs = {"q": normal(2, 70, 32, 32), **dict(zip("kv", normal(2, 2, 70, 2, 32), strict=True)), "window_size": 32}
    if backend.kind == "emulator":
        assert_read_in_place(backend, nsa.window_attention, inputs, layout, "qkv", trained=False)
    else:
        gates = dict(zip(("g_cmp", "g_slc", "g_swa"), normal(3, 2, 70, 32), strict=True))
        assert_read_in_place(backend, nsa.parallel_nsa, inputs | gates | {"block_size": 16}, layout, "qkv")


@on(AMPERE, GPUS[0])
def test_the_convolution_updates_a_transposed_pool(backend):
    x, weight, pages = backend.place([normal(2, 1, 24), normal(24, 4), normal(3, 5, 24)])
    slots, before = torch.tensor([[2, 9], [0, 9]], device=backend.device)[:, 0], pages.clone()
    pool, dense = pages[:, 1:4].mT, pages[:, 1:4].mT.contiguous()
    with backend.selected():
        expected, _ = kda.causal_conv1d_update(x, dense, None, weight, conv_state_indices=slots.contiguous())
        with copies() as copied:
            found, returned = kda.causal_conv1d_update(strided(x), pool, None, weight, conv_state_indices=slots)
        with pytest.raises(ValueError, match=r"cache: found strides \[0, 1, 24\].* updated in place"):
            kda.causal_conv1d_update(x, pool[:1].expand_as(pool), None, weight, conv_state_indices=slots)
    assert returned is pool and copied == []
    assert torch.equal(found, expected) and torch.equal(pool, dense) and torch.equal(pages[:, ::4], before[:, ::4])


@on(AMPERE, GPUS[0])
def test_what_cannot_be_read_in_place_is_copied(backend):
    """The first two have the same strides, so the misaligned one meets the other's program."""
    x, wide = backend.place([normal(2, 7, 2, 24), normal(2, 7, 2, 32)])
    gates = wide[..., 8:], wide[..., 1:25], strided(x), permuted(x), misaligned(x), wide.new_ones(2, 7, 2, 25)[..., :24]
    for number, g in enumerate(gates):
        with backend.selected(), copies() as copied:
            assert torch.equal(kda.rms_norm_gated(x, g), kda.rms_norm_gated(x, g.clone().contiguous()))
        assert copied == ["g"] * (number > 0)


@on(AMPERE, GPUS[0])
def test_other_lengths_and_projections_compile_nothing(backend):
    counts = []
    for batch, length, width in [(2, 7, 64), (1, 9, 96), (3, 1, 56)]:
        g = normal(batch, length, width).to(backend.device)[..., 8:56].view(batch, length, 2, 24)
        with backend.selected(), copies() as copied:
            assert torch.equal(kda.rms_norm_gated(g.contiguous(), g), kda.rms_norm_gated(*[g.contiguous()] * 2))
        counts.append(len(programs_in_use()))
        assert copied == []
    assert len(set(counts)) == 1


@on(AMPERE, GPUS[0])
def test_a_compiled_function_passes_its_slices_on(backend):
    def function(projection):
        x, g = (each.unflatten(2, (2, 24)) for each in projection.split(48, 2))
        return kda.rms_norm_gated(x, g)

    def run(function):
        y = function(projection)
        return [bits(each) for each in (y, *torch.autograd.grad(y, projection, y))]

    projection = normal(2, 7, 96).to(backend.device).requires_grad_()
    compiler = "inductor" if backend.kind == "gpu" else "aot_eager"
    with backend.selected(), copies() as copied:
        found, expected = run(torch.compile(function, fullgraph=True, backend=compiler)), run(function)
    assert copied == [] and all(map(torch.equal, found, expected))


@pytest.mark.gpu
@pytest.mark.gpu_memory(12)
def test_sequences_that_lie_more_than_32_bits_apart():
    inputs = GPUS[0].place(replace(KDA, lengths=(70,) * 3, heads=2, key_width=128, value_width=128).inputs())
    storage = torch.empty(3, 2**30 + 2**28, dtype=torch.float16, device="cuda")
    parts = storage[:, : 70 * 1024].view(3, 70, 4, 2, 128).unbind(2)
    spread = {name: part.copy_(inputs[name]) for name, part in zip("qkvg", parts, strict=True)}
    with GPUS[0].selected(), copies() as copied:
        assert all(map(torch.equal, kda.chunk_kda(**inputs | spread), kda.chunk_kda(**inputs)))
    assert copied == []
