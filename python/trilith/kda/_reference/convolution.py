"""The short causal convolution in plain PyTorch, a sequence at a time."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from trilith._torch.precision import wide_type, widen
from trilith.kda._reference.slots import slot_in


def outputs_of(inputs: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    """For [..., inputs, channels], the output at each input that has enough others before it."""
    taps = weight.to(inputs.dtype).unbind(1)
    count = inputs.shape[-2] - len(taps) + 1
    y = torch.stack([tap * inputs.narrow(-2, number, count) for number, tap in enumerate(taps)]).sum(0)
    y = y if bias is None else y + bias.to(y.dtype)
    return functional.silu(y) if silu else y


def _edges(x: Tensor, cu_seqlens: Tensor | None) -> list[int]:
    return [0, x.shape[1]] if cu_seqlens is None else cu_seqlens.clamp(0, x.shape[1]).cummax(0).values.tolist()


def sequences_of(x: Tensor, cu_seqlens: Tensor | None) -> list[tuple[int, slice]]:
    """Where each lies in the batch and the length."""
    return [(row, slice(*ends)) for row in range(len(x)) for ends in pairwise(_edges(x, cu_seqlens))]


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    silu: bool = False,
    output_final_state: bool = True,
) -> list[Tensor]:
    """The output, and if asked for the final state."""
    (batch, length, channels), taps, edges = x.shape, weight.shape[1], _edges(x, cu_seqlens)
    states = x.new_zeros(batch * (len(edges) - 1), channels, taps) if initial_state is None else initial_state
    held, states = states.shape[2], states.to(wide_type(x)).mT
    before, *sequences, after = widen(x).split_with_sizes([b - a for a, b in pairwise([0, *edges, length])], 1)
    outputs, finals = [torch.zeros_like(before)], [states[:0]]
    firsts = states.reshape(len(sequences), batch, held, channels).unbind()
    for state, tokens, (start, stop) in zip(firsts, sequences, pairwise(edges), strict=True):
        inputs = torch.cat([state, tokens], 1)
        y = outputs_of(inputs[:, held - taps + 1 :], weight, bias, silu)
        outputs.append(y if residual is None else y + residual[:, start:stop].to(y.dtype))
        finals.append(inputs[:, stop - start :])
    results = torch.cat([*outputs, torch.zeros_like(after)], 1), torch.cat(finals).mT
    return [each.to(x.dtype).contiguous() for each in results[: 1 + output_final_state]]


@torch.no_grad()
def convolve_update(
    x: Tensor,
    cache: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    silu: bool = False,
    null_slot: int = -1,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output, and `cache`, which is updated in place."""
    y, taps, room = x.new_zeros(x.shape), weight.shape[1], cache.shape[2]
    x, residual = x.clone(), None if residual is None else residual.clone()  # They may lie in the cache.
    for number, place in enumerate(sequences_of(x, cu_seqlens)):
        slot = slot_in(cache, conv_state_indices, number, null_slot)
        if slot is None or not len(tokens := widen(x[place])):
            continue
        dropped, held = len(tokens), room
        if num_accepted_tokens is not None:
            dropped = min(max(int(num_accepted_tokens[number]), 1), room - taps + 2)
            held = dropped + taps - 2
        inputs = torch.cat([cache[slot, :, :held].T.to(tokens.dtype), tokens])
        result = outputs_of(inputs[held - taps + 1 :], weight, bias, silu)
        y[place] = result if residual is None else result + residual[place].to(result.dtype)
        kept = inputs[dropped : dropped + room]
        cache[slot, :, : len(kept)] = kept.T
    return y if out is None else out.copy_(y), cache
