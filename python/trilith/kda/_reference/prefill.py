"""Prefill on a pool, with snapshots, in plain PyTorch: a sequence at a time, and token by token."""

from typing import Any

import torch
from torch import Tensor

from trilith._runtime.arguments import set_apart
from trilith.dialect.kda import CHUNK
from trilith.kda._reference import convolution
from trilith.kda._reference.forward import step, transformed
from trilith.kda._reference.slots import rows_of, slot_in


@torch.no_grad()
def prefill(
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    ssm_state_indices: Tensor | None,
    has_initial_state: Tensor | None,
    snapshot_offsets: Tensor | None,
    snapshot_indices: Tensor | None,
    snapshots: Tensor | None,
    out: Tensor | None,
    state_v_first: bool,
    null_slot: int,
    return_intermediate_states: bool,
    safe_gate: bool,
    split: bool,
    output_final_state: bool = False,
    **inputs: Any,
) -> list[Tensor]:
    """The results that the call asks for, and then the tensors that it updates."""
    v, tokens = inputs["v"], [each.flatten(0, 1).clone() for each in transformed(**inputs)]
    (batch, length, heads, width), key_width = v.shape, inputs["k"].shape[3]
    sequences, pool = rows_of(v, cu_seqlens), None if ssm_state_indices is None else initial_state
    named = (("initial_state", pool), ("snapshots", snapshots), ("out", out))
    updated = {name: each for name, each in named if each is not None}
    set_apart(list(updated), list(updated.values()), range(len(updated)))
    shape, count = (heads, *((width, key_width) if state_v_first else (key_width, width))), len(sequences)
    most_chunks = -(-length // CHUNK) + (0 if cu_seqlens is None else max(count - 1, 0))
    output, listed = v.new_zeros(v.shape), v.new_zeros(batch, most_chunks * return_intermediate_states, *shape)
    is_pooled, rows_to_list = pool is not None, iter(listed.flatten(0, 1))
    finals = tokens[0].new_zeros(count, *shape) if pool is None else pool
    sources = initial_state if is_pooled or initial_state is None else initial_state.clone()
    kept = finals if snapshots is None else snapshots

    def stored(state: Tensor) -> Tensor:
        return state.mT if state_v_first else state

    for number, (start, stop) in enumerate(sequences):
        slot = slot_in(finals, ssm_state_indices, number, null_slot)
        state = tokens[0].new_zeros(heads, key_width, width)
        if slot is not None and sources is not None and (has_initial_state is None or has_initial_state[number]):
            state = stored(sources[slot]).to(state.dtype, copy=True)
        states = {0: state}
        for row in range(start, stop):
            if (row - start) % CHUNK == 0 and (place := next(rows_to_list, None)) is not None:
                place.copy_(stored(state))
            if slot is not None:
                output.flatten(0, 1)[row], state = step(state, *(each[row] for each in tokens))
            if (row + 1 - start) % CHUNK == 0:
                states[row + 1 - start] = state
        if slot is None:
            continue
        if snapshot_offsets is not None and (snapshot := states.get(int(snapshot_offsets[number]))) is not None:
            target = slot_in(kept, snapshot_indices, number, null_slot)
            if target is not None and (snapshots is not None or target != slot):
                kept[target] = stored(snapshot)
        if start < stop or not is_pooled:
            finals[slot] = stored(state)
    results = [output] * (out is None) + [listed] * return_intermediate_states
    results += [finals] * (is_pooled or output_final_state)
    return results + [each for each in (snapshots, out if out is None else out.copy_(output)) if each is not None]


@torch.no_grad()
def convolve(
    x: Tensor,
    residual: Tensor | None,
    initial_state: Tensor,
    cu_seqlens: Tensor | None,
    conv_state_indices: Tensor,
    has_initial_state: Tensor | None,
    snapshot_offsets: Tensor | None,
    snapshot_indices: Tensor | None,
    null_slot: int,
    **taps: Any,
) -> tuple[Tensor, Tensor]:
    """The output, and the pool `initial_state`, which is updated in place."""
    y, pool, held = x.new_zeros(x.shape), initial_state, initial_state.shape[2]
    x, residual = x.clone(), None if residual is None else residual.clone()  # They may lie in the pool.
    for number, (start, stop) in enumerate(rows_of(x, cu_seqlens)):
        if (slot := slot_in(pool, conv_state_indices, number, null_slot)) is None:
            continue
        tokens, added = (each if each is None else each.flatten(0, 1)[None, start:stop] for each in (x, residual))
        resumes = has_initial_state is None or has_initial_state[number]
        state = pool[slot].clone() if resumes else torch.zeros_like(pool[slot])
        assert tokens is not None
        y.flatten(0, 1)[start:stop] = convolution.convolve(tokens, residual=added, initial_state=state[None], **taps)[0]
        inputs = torch.cat([state, tokens[0].T], 1)
        if snapshot_offsets is not None and 0 <= (offset := int(snapshot_offsets[number])) <= stop - start:
            target = slot_in(pool, snapshot_indices, number, null_slot)
            if target not in (None, slot):
                pool[target] = inputs[:, offset : offset + held]
        if start < stop:
            pool[slot] = inputs[:, stop - start :]
    return y, pool
