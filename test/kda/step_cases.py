"""Inputs for `decode_step`, and its check."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from test.backends import assert_close, in_float64
from trilith.kda import decode_step


def draw_step(
    convolution="separate",
    batch=3,
    heads=(2, 2),
    widths=(32, 32),
    head_gate=False,
    norm="gated",
    slots=None,
    taps=4,
    dtype=torch.float16,
    state_dtype=torch.float32,
    bias=False,
    device="cpu",
    **options,
):
    """The arguments of one call, by name. `slots` lists the sequences' places in pools of 5 states."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape, dtype=dtype, scale=1.0, mean=0.0):
        return (torch.randn(shape, generator=generator) * scale + mean).to(device, dtype)

    keys, values, states = heads[0] * widths[0], heads[1] * widths[1], batch if slots is None else 5
    gates = heads[1] * (1 if head_gate else widths[0])
    channels = {"q": keys, "k": keys, "v": values, "g": gates, "beta": heads[1]}
    given = {name: draw(batch, 1, count) for name, count in channels.items()}
    given["state"] = draw(states, heads[1], *widths[:: -1 if options.get("state_v_first") else 1], dtype=state_dtype)
    given["A_log"] = draw(heads[1], dtype=torch.float32, scale=0.25)
    given["dt_bias"] = draw(gates, dtype=torch.float32, mean=-2.0)
    if convolution:
        counts = (keys, keys, values) if convolution == "separate" else (2 * keys + values,)
        drawn = {
            "conv_weight": tuple(draw(count, taps, scale=0.5) for count in counts),
            "conv_state": tuple(draw(states, count, taps) for count in counts),
            **({"conv_bias": tuple(map(draw, counts))} if bias else {}),
        }
        given |= {name: each if convolution == "separate" else each[0] for name, each in drawn.items()}
    if norm:
        given["norm_weight"] = draw(widths[1], scale=0.25, mean=1.0)
    if norm == "gated":
        given["norm_gate"] = draw(batch, 1, values)
    if slots is not None:
        given["state_indices"] = torch.tensor(slots, dtype=torch.int32, device=device)
    return given | options


def cloned(given):
    return tree_map_only(torch.Tensor, torch.clone, given)


def states_of(given):
    return tree_leaves([given["state"], given.get("conv_state", [])])


def assert_step(output, after, before):
    """`after` holds the states that the step has updated, and `before` the arguments that it was given."""
    exact, dtype = in_float64(cloned(before)), before["q"].dtype
    assert_close(output, decode_step(**exact))
    (state, *caches), (exact_state, *exact_caches) = states_of(after), states_of(exact)
    assert_close(state, exact_state, dtype)
    assert all(torch.equal(each.cpu().double(), right) for each, right in zip(caches, exact_caches, strict=True))


def check(backend, given, function=decode_step):
    before, placed = cloned(given), backend.place(given)
    with backend.selected():
        output = function(**placed)
    assert_step(output, placed, before)
