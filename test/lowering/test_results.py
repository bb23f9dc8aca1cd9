"""The hand-written kernels give the right answers, on the emulator and on a GPU that can run their code."""

import pytest
import torch

import trilith
from test.lowering.warp_kernels import warp_gemm
from test.lowering.warpgroup_kernels import warpgroup_attention, warpgroup_gemm
from trilith._torch.accuracy import TOLERANCES, relative_error

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def runs_on_gpu(target):
    if torch.version.hip:
        return torch.cuda.get_device_properties().gcnArchName.startswith(target)
    major, minor = torch.cuda.get_device_capability()
    return {"sm_75": (major, minor) >= (7, 5), "sm_80": major >= 8, "sm_90a": major == 9}.get(target, False)


def check(source, target, device, dtype, shapes, reference):
    if device == "cuda" and not runs_on_gpu(target):
        pytest.skip(f"this GPU cannot run {target} code")
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
    found = trilith.compile(source, target=target)(*(tensor.to(device) for tensor in inputs))
    assert relative_error(found.cpu(), reference(*(tensor.double() for tensor in inputs))) < TOLERANCES[dtype]


def product(a, b):
    return a @ b.T


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("target", ["sm_90a", "sm_80", "sm_75", pytest.param("gfx950", marks=pytest.mark.iree)])
def test_warp_gemm(target, device):
    check(warp_gemm(target, "f16"), target, device, torch.float16, [(256, 128), (128, 128)], product)


@pytest.mark.parametrize("device", DEVICES)
def test_warpgroup_gemm(device):
    check(warpgroup_gemm(), "sm_90a", device, torch.bfloat16, [(256, 384)] * 2, product)


@pytest.mark.parametrize("device", DEVICES)
def test_warpgroup_attention(device):
    def attention(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    check(warpgroup_attention(), "sm_90a", device, torch.bfloat16, [(384, 64)] * 3, attention)
