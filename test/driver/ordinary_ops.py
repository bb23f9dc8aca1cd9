"""Ordinary ops for the differential test. Each takes two matrices of one shape, and an index for each of their rows."""

import math

import torch
from torch.nn import functional

_UNARY = """abs acos asinh atan ceil cos cosh erf erfc exp exp2 expm1 floor frac isfinite isinf isnan lgamma log log1p
log2 logical_not nan_to_num neg reciprocal relu round rsqrt sigmoid sign signbit sin sinh sqrt square tan tanh trunc"""
_ACTIVATIONS = "celu elu gelu hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish selu silu softplus softsign"
_BINARY = """add atan2 copysign div eq floor_divide fmax fmin fmod ge hypot logaddexp lt maximum minimum mul ne pow
remainder sub xlogy"""
_ALONG_ROWS = """all amax amin any argmax argmin cummax cumprod cumsum log_softmax logcumsumexp logsumexp max mean
median min nansum prod softmax std sum var"""

OPS = {name: lambda x, y, i, name=name: getattr(torch, name)(x) for name in _UNARY.split()}
OPS |= {name: lambda x, y, i, name=name: getattr(functional, name)(x) for name in _ACTIVATIONS.split()}
OPS |= {name: lambda x, y, i, name=name: getattr(torch, name)(x, y) for name in _BINARY.split()}
OPS |= {name: lambda x, y, i, name=name: getattr(torch, name)(x, 1) for name in _ALONG_ROWS.split()}


def _written(x, y, i):
    copy = x.clone()
    copy[:, 1:3] = y[:, :2]
    copy[i] = 1.5
    copy[:, 0].mul_(3)
    return copy


OPS |= {
    "clamp": lambda x, y, i: x.clamp(-1, 1),
    "where": lambda x, y, i: torch.where(x > y, x, -math.inf),
    "masked_fill": lambda x, y, i: x.masked_fill(y < 0, math.nan),
    "lerp": lambda x, y, i: torch.lerp(x, y, 0.3),
    "addcmul": lambda x, y, i: torch.addcmul(x, x, y, value=0.1),
    "numbers": lambda x, y, i: (1 - x, x.double() * 0.1, 2 / x, i // 2, i + 0.5, x.add(y, alpha=3), 2**x),
    "rounded division": lambda x, y, i: x.double().div(0.1, rounding_mode="floor"),
    "sizes as numbers": lambda x, y, i: (x * x.shape[0], x + x.shape[0] % 3, x / (x.shape[0] + 1) ** 0.5),
    "casts": lambda x, y, i: (x.half(), x.bfloat16(), x.bool(), i.int(), i.to(x)),
    "factories": lambda x, y, i: (x.new_ones(x.shape), torch.zeros_like(i), torch.arange(x.shape[0], device=x.device)),
    "full": lambda x, y, i: torch.full(x.shape, True, device=x.device),
    "literal": lambda x, y, i: x * torch.tensor([1.0, 2, 3, 4, 5, 6], device=x.device) + torch.tensor(2.0),
    "bits": lambda x, y, i: (i & 3, i << 1, ~i),
    "matmul": lambda x, y, i: x @ y.t(),
    "linear": lambda x, y, i: functional.linear(x, y.t() @ y, y.sum(0)),
    "einsum": lambda x, y, i: torch.einsum("ab,ac->bc", x, y),
    "rms_norm": lambda x, y, i: functional.rms_norm(x, [6], eps=1e-5),
    "layer_norm": lambda x, y, i: functional.layer_norm(x, [6]),
    "normalize": lambda x, y, i: functional.normalize(x),
    "attention": lambda x, y, i: functional.scaled_dot_product_attention(*(each[None, None] for each in (x, y, y))),
    "conv1d": lambda x, y, i: functional.conv1d(x[:, None], x.new_ones(2, 1, 3), padding=1),
    "pools": lambda x, y, i: (functional.avg_pool1d(x[:, None], 2), functional.max_pool1d(x[:, None], 2)),
    "pad": lambda x, y, i: functional.pad(x, (1, 2), value=7),
    "cat": lambda x, y, i: (torch.cat([x, y, x]), torch.stack([x, y], 2)),
    "split": lambda x, y, i: (*x.split(4, 1), *x.chunk(3, 1), *y.unbind(1)),
    "views": lambda x, y, i: (x.t(), x.t().flatten(), x.unflatten(1, (2, 3)), x[:, ::2], x[None].expand(2, -1, -1)),
    "squeeze": lambda x, y, i: x[None].squeeze(0),
    "repeat": lambda x, y, i: (x.repeat(2, 1), x.repeat_interleave(2, 1)),
    "reorder": lambda x, y, i: (x.flip(0), x.roll(2, 1)),
    "triangles": lambda x, y, i: (x.tril(), x.triu(1)),
    "sort": lambda x, y, i: x.sort(stable=True, dim=1),
    "topk": lambda x, y, i: x.topk(2, 1).values,
    "index": lambda x, y, i: (x[i], x[-1 - i]),
    "index_select": lambda x, y, i: x.index_select(0, i),
    "embedding": lambda x, y, i: functional.embedding(i, x),
    "gather": lambda x, y, i: x.gather(0, i[:, None].expand(-1, 6)),
    "scatter": lambda x, y, i: x.scatter(0, i[:, None].expand(-1, 6), x),
    "scatter_add": lambda x, y, i: x.scatter_add(0, i[:, None].expand(-1, 6), y),
    "index_copy": lambda x, y, i: x.index_copy(0, i, x),
    "index_add": lambda x, y, i: x.index_add(0, i, y),
    "index_put": lambda x, y, i: x.index_put((i,), y),
    "writes": _written,
    "one_hot": lambda x, y, i: functional.one_hot(i % 4, 4),
}

# torch-mlir's own importer cannot write these.
ONLY_FROM_TORCH = {
    "nonzero": lambda x, y, i: (x > 0).nonzero(),
    "boolean index": lambda x, y, i: x[y > 0],
    "item": lambda x, y, i: x * i.sum().item(),
    "complex": lambda x, y, i: torch.view_as_real(torch.complex(x, y) * (1 + 2j)),
    "first rows": lambda x, y, i: x[:2].flatten() * x[:2].shape[0],
}
