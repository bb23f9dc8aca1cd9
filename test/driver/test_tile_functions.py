"""The special functions of `trilith.tile`, over the whole range of each dtype."""

import pytest
import torch

from test.backends import EMULATORS, GPUS, parameter
from trilith import tile

NAMES = ["exp", "sqrt", "rsqrt", "sigmoid", "tanh", "abs"]
DTYPES = [torch.bfloat16, torch.float32, torch.float16, torch.float32]


def every_function(host, x):
    out = host.empty([len(NAMES), x.shape[0]], x.dtype)
    with host.kernel("functions", [tile.ceil_div(x.shape[0], 128)]) as (block,):
        values = x.box([block * 128], [128]).load()
        for row, name in enumerate(NAMES):
            out.box([row, block * 128], [1, 128]).store(getattr(tile, name)(values))
    return out


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        *(parameter(backend, dtype, quick=True) for backend, dtype in zip(EMULATORS, DTYPES, strict=True)),
        *(parameter(backend, torch.float32) for backend in GPUS),
    ],
)
def test_functions_match_torch_from_subnormals_to_infinity(backend, dtype):
    sizes = [torch.logspace(-44, 38, 200), torch.linspace(0, 0.2, 50), torch.linspace(0, 100, 50)]
    x = torch.cat([*sizes, torch.tensor([torch.inf, torch.nan])])
    x = torch.cat([x, -x]).to(dtype)
    with backend.selected():
        program = tile.compile(every_function, tile.TensorType(dtype, ["count"]))
    info = torch.finfo(dtype)
    for name, found in zip(NAMES, program(x.to(backend.device)).cpu(), strict=True):
        expected = getattr(torch, name)(x.double()).to(dtype)
        flushed = 2.0**-126 if name in ("exp", "sigmoid") else 0
        atol = max(flushed, info.tiny * info.eps)
        torch.testing.assert_close(found, expected, rtol=max(info.eps, 1e-5), atol=atol, equal_nan=True)


def test_functions_take_plain_numbers_such_as_static_sizes():
    def scale(host, x):
        with host.kernel("scale", [1]):
            x.box([0], [4]).store(tile.rsqrt(x.shape[0]) * tile.abs(-3.0))

    tile.compile(scale, tile.TensorType(torch.float32, [4]), target="sm_80")(x := torch.zeros(4))
    assert x.tolist() == [1.5] * 4
