"""An attention variant that trilith does not have, written with `trilith.tile`.

It is causal, with grouped keys, ALiBi's penalty on distance, and a soft cap on the logits:

    logit[i, j] = cap * tanh(q[i] . k[j] / sqrt(width) / cap) - slope[head] * (i - j)

`python examples/alibi_attention.py` checks it on the emulator for all four targets, and on the GPU if there is one.
"""

import math

import torch

import trilith
from trilith import tile

ROWS, KEYS = 64, 32  # a workgroup's queries, 16 for each of 4 warps, and the keys that it takes at a time
CAP = 30.0


def alibi_attention(host, q, k, v, slopes):
    batch, length, heads, width = q.shape
    group_size = heads // k.shape[2]
    output = host.empty(q.shape, q.dtype)

    with host.kernel("alibi_attention", grid=(batch, heads, tile.ceil_div(length, ROWS))) as (sequence, head, block):
        first, slope = block * ROWS, slopes.read(head)

        def tokens(tensor, start, count, head):
            return tensor.box([sequence, start, head, 0], [1, count, 1, width])

        queries = tokens(q, first, ROWS, head).load()
        peak = tile.Variable(tile.full((ROWS, 1), -math.inf))
        total = tile.Variable(tile.full((ROWS, 1), 0.0))
        weighted = tile.Variable(tile.full((ROWS, width), 0.0))

        with tile.loop(0, tile.minimum(first + ROWS, k.shape[1]), KEYS, carry=[peak, total, weighted]) as start:
            with tile.staged(tokens(k, start, KEYS, head // group_size)) as keys:
                products = tile.dot(queries, keys.T)
            distance = (first + tile.iota((ROWS, KEYS), 0)) - (start + tile.iota((ROWS, KEYS), 1))
            logits = CAP * tile.tanh(products * (width**-0.5 / CAP)) - slope * tile.cast(distance, torch.float32)
            logits = tile.where(distance >= 0, logits, -math.inf)

            # The online softmax. Every row sees key 0, so its peak is finite from the first turn on.
            higher = tile.maximum(peak, tile.reduce(logits, "max"))
            weights, decay = tile.exp(logits - higher), tile.exp(peak - higher)
            peak.set(higher)
            total.set(total * decay + tile.reduce(weights, "sum"))
            with tile.staged(tokens(v, start, KEYS, head // group_size)) as values:
                weighted.set(tile.dot(tile.cast(weights, v.dtype), values, weighted * decay))

        tokens(output, first, ROWS, head).store(weighted / total)
    return output


def build(dtype, heads, key_heads, width, target=None):
    """One program for every batch size and length. The width is a power of two, from 32."""
    q, k = (tile.TensorType(dtype, ["batch", "length", count, width]) for count in (heads, key_heads))
    return tile.compile(alibi_attention, q, k, k, tile.TensorType(torch.float32, [heads]), target=target)


def reference(q, k, v, slopes):
    q, k, v = (each.double().repeat_interleave(q.shape[2] // each.shape[2], 2).transpose(1, 2) for each in (q, k, v))
    positions = torch.arange(q.shape[2], device=q.device)
    distance = positions[:, None] - positions
    logits = CAP * torch.tanh(q @ k.mT * q.shape[3] ** -0.5 / CAP) - slopes[:, None, None] * distance
    return (logits.masked_fill(distance < 0, -math.inf).softmax(-1) @ v).transpose(1, 2)


def main():
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(2, 100, heads, 64, generator=generator).half() for heads in (4, 2, 2))
    inputs = q, k, v, 2.0 ** -torch.arange(2, 10, 2)
    expected = reference(*inputs)

    def report(place, found):
        error = float((found.cpu() - expected).norm() / expected.norm())
        print(f"{place}: relative error {error:.1e}")
        assert error < 1e-3

    for target in ("sm_90a", "sm_80", "sm_75", "gfx950"):
        with trilith.emulate(target):
            report(f"{target} on the emulator", build(torch.float16, 4, 2, 64)(*inputs))
    if torch.cuda.is_available():
        report(torch.cuda.get_device_name(), build(torch.float16, 4, 2, 64)(*(each.cuda() for each in inputs)))


if __name__ == "__main__":
    main()
