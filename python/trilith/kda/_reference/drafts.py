"""Verifying drafts in plain PyTorch: one walk through the trees, with the recurrence's step or the convolution's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trilith._runtime.arguments import set_apart
from trilith._torch.precision import wide_type, widen
from trilith.kda._reference.convolution import outputs_of, sequences_of
from trilith.kda._reference.forward import step, transformed
from trilith.kda._reference.slots import slot_in


def _walk(
    advance: Callable[[Tensor, tuple[int, int]], tuple[Tensor, Tensor]],
    pool: Tensor,
    slots: Tensor | None,
    states: Tensor,
    like: Tensor,
    out: Tensor | None,
    intermediate_state_indices: Tensor | None,
    parents: Tensor | None,
    cu_seqlens: Tensor | None,
    null_slot: int,
) -> Tensor:
    """Gives the output. `advance` gives that of the token at a place in the batch and the length, and its state."""
    output = like.new_zeros(like.shape)
    given = [pool, states, output if out is None else out]
    pool = set_apart(["the pool", "intermediate_states", "out"], given, [1, 2])[0]
    for number, (batch, span) in enumerate(sequences_of(like, cu_seqlens)):
        slot, row = slot_in(pool, slots, number, null_slot), slot_in(states, intermediate_state_indices, number, -1)
        if slot is None or row is None:
            continue
        links, after = [] if parents is None else parents[number].tolist(), list[Tensor]()
        for token, place in enumerate(range(span.start, span.stop)):
            parent = links[token] if token < len(links) else token - 1
            output[batch, place], state = advance(after[parent] if 0 <= parent < token else pool[slot], (batch, place))
            after.append(state.to(states.dtype))
        for token, state in enumerate(after[: states.shape[1]]):
            states[row, token] = state
    return output if out is None else out.copy_(output)


_WALK = "out", "intermediate_state_indices", "parents", "cu_seqlens", "null_slot"


@torch.no_grad()
def recurrent(
    initial_state: Tensor,
    ssm_state_indices: Tensor | None,
    intermediate_states: Tensor,
    state_v_first: bool,
    **fields: Any,
) -> tuple[Tensor, Tensor]:
    walk = {name: fields.pop(name) for name in _WALK}
    tokens = [each.clone() for each in transformed(**fields)]
    pool, states = (each.mT if state_v_first else each for each in (initial_state, intermediate_states))

    def advance(state: Tensor, place: tuple[int, int]) -> tuple[Tensor, Tensor]:
        return step(state.to(tokens[0].dtype), *(each[place] for each in tokens))

    return _walk(advance, pool, ssm_state_indices, states, fields["v"], **walk), intermediate_states


@torch.no_grad()
def convolve(
    x: Tensor,
    cache: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    conv_state_indices: Tensor | None,
    intermediate_states: Tensor,
    form: str,
    silu: bool,
    **walk: Any,
) -> tuple[Tensor, Tensor]:
    tokens, addends = widen(x).clone(), None if residual is None else widen(residual).clone()
    states = intermediate_states.mT if form == "channels_last" else intermediate_states
    if form == "sliding":
        states = states[:, 0].unfold(2, cache.shape[2], 1).transpose(1, 2)

    def advance(state: Tensor, place: tuple[int, int]) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([state.T.to(wide_type(x)), tokens[place][None]])
        [y] = outputs_of(inputs[-weight.shape[1] :], weight, bias, silu)
        return y if addends is None else y + addends[place], inputs[1:].T

    return _walk(advance, cache, conv_state_indices, states, x, **walk), intermediate_states


def tree_parents(first_child: Tensor, next_sibling: Tensor, out: Tensor | None) -> Tensor:
    out = first_child.new_empty(first_child.shape) if out is None else out
    for number, links in enumerate(torch.stack([first_child, next_sibling], 2).tolist()):
        parents = [-1] * len(links)
        for token, (child, sibling) in enumerate(links):
            for later, parent in (child, token), (sibling, parents[token]):
                if token < later < len(links):
                    parents[later] = parent
        out[number] = torch.tensor(parents)
    return out
