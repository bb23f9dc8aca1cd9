"""A decoding layer that is finished with a kernel of the user's own: a running state, a norm and a gate.

    state = decay * state + (1 - decay) * x        in place, with decay = exp(-|rate|)
    y = state / rms(state) * gate * sigmoid(gate)

The kernel follows one of trilith's ops, and runs eagerly, under torch.compile and inside trilith.compile.
"""

import torch

import trilith
from trilith import nsa, tile

HEADS, WIDTH, EPSILON = 4, 64, 1e-6


def update_and_norm(host, x, gate, rate, state):
    out = host.empty(x.shape, x.dtype)
    with host.kernel("update_and_norm", grid=[x.shape[0]], warps=2) as (request,):

        def heads(tensor):
            return tensor.box([request, 0, 0, 0], [1, 1, HEADS, WIDTH])

        new, opening = (tile.cast(heads(each).load(), torch.float32) for each in (x, gate))
        decay = tile.exp(-tile.abs(rate.box([0, 0], [HEADS, 1]).load()))
        mixed = decay * heads(state).load() + (1.0 - decay) * new
        heads(state).store(mixed)
        scale = tile.rsqrt(tile.reduce(mixed * mixed, "sum") / WIDTH + EPSILON)
        heads(out).store(mixed * scale * opening * tile.sigmoid(opening))
    return out


def build(dtype, target=None):
    token, state = (tile.TensorType(each, ["batch", 1, HEADS, WIDTH]) for each in (dtype, torch.float32))
    return tile.compile(update_and_norm, token, token, tile.TensorType(torch.float32, [HEADS, 1]), state, target=target)


def reference(x, gate, rate, state):
    state.lerp_(x.float(), 1 - (-rate.abs()).exp())
    return torch.nn.functional.rms_norm(state, [WIDTH], eps=EPSILON) * torch.nn.functional.silu(gate.float())


def main():
    device, target = ("cuda", None) if torch.cuda.is_available() else ("cpu", "sm_90a")
    finish = build(torch.float16, target)

    def step(x, gate, rate, state, lengths, finish=finish):
        return finish(nsa.rotate(x, offsets=lengths), gate, rate, state)

    x, gate, first_state = torch.randn(3, 2, 1, HEADS, WIDTH, device=device)
    inputs = x.half(), gate.half(), torch.randn(HEADS, 1, device=device)
    lengths = torch.tensor([7, 900], device=device)
    expected = step(*inputs, expected_state := first_state.clone(), lengths, reference)
    routes = {
        "eager": step,
        "torch.compile": torch.compile(step, fullgraph=True, backend="aot_eager"),
        "trilith.compile": trilith.compile(step, *inputs, first_state, lengths, target=target),
    }
    for name, route in routes.items():
        found = route(*inputs, state := first_state.clone(), lengths)
        torch.testing.assert_close((found.float(), state), (expected, expected_state), rtol=5e-3, atol=5e-3)
        print(f"{name}: the output and the state match the reference")


if __name__ == "__main__":
    main()
