"""Inputs for `decode_step`."""

import torch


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
