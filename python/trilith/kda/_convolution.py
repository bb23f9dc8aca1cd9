"""The short causal convolution, with the arguments of flash-linear-attention 0.6.2. docs/convolution.md defines it."""

import math
from itertools import pairwise
from typing import Any

from torch import Tensor

from trilith._driver.operators import declare
from trilith._driver.updating import UpdatingCall
from trilith._torch.calls import invoke
from trilith._torch.checks import mismatch, tensor
from trilith._torch.updates import update
from trilith.dialect import kda
from trilith.kda import _drafts, _prefill
from trilith.kda._arguments import output_and_state, wants_state

CONVOLVE = declare(kda.Convolve)
CONVOLVE_PREFILL = declare(kda.ConvolvePrefill, UpdatingCall)
CONVOLVE_UPDATE = declare(kda.ConvolveUpdate, UpdatingCall)
CONVOLVE_DRAFTS = declare(kda.ConvolveDrafts, UpdatingCall)

_BACKENDS = ("triton", "cuda", "mix", None)


def causal_conv1d(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool | None = False,
    activation: str | None = None,
    backend: str | None = "triton",
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: None = None,
    *,
    conv_state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    null_slot: int = -1,
    snapshot_offsets: Tensor | None = None,
    snapshot_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Convolves each channel along whole sequences. Gives the output, and the final state or None.

    x and `residual` are [B, T, D], `weight` is [D, W] and `bias` is [D]. `activation` is None, "silu" or "swish".
    States are [N, D, S], and hold each sequence's last S inputs, oldest first. S is W - 1 or more, and by default W.
    `backend`, `cu_seqlens_cpu` and `chunk_indices` steer FLA's kernels and change nothing here.

    With `conv_state_indices`, `initial_state` is a pool that is updated in place, and is the second result. The other
    keywords then act as those of `chunk_kda` do, and there is no backward pass: see docs/serving.md.
    """
    if backend not in _BACKENDS:
        raise ValueError(mismatch("backend", repr(backend), f"one of {', '.join(map(repr, _BACKENDS))}"))
    if cp_context is not None:
        raise NotImplementedError(mismatch("cp_context", type(cp_context).__name__, "None: pass DTensors instead"))
    tokens = _with_channels(tensor("x", x), weight)
    fields: dict[str, Any] = {
        "x": tokens,
        "weight": weight,
        "bias": bias,
        "residual": _shaped_alike(residual, x, tokens),
        "initial_state": initial_state,
        "cu_seqlens": cu_seqlens,
        "silu": is_silu(activation),
    }
    serving = {
        "conv_state_indices": conv_state_indices,
        "has_initial_state": has_initial_state,
        "snapshot_offsets": snapshot_offsets,
        "snapshot_indices": snapshot_indices,
    }
    if _prefill.is_asked(serving):
        fields = {**CONVOLVE_PREFILL.defaults, **fields, **serving, "null_slot": null_slot}
        y, final_state = update(CONVOLVE_PREFILL, *fields.values()), initial_state
    else:
        fields["output_final_state"] = wants_state(output_final_state)
        y, final_state = output_and_state(invoke(CONVOLVE, fields))
    return y if tokens is x else y.view(x.shape), final_state


def causal_conv1d_update(
    x: Tensor,
    cache: Tensor,
    residual: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    null_slot: int = -1,
    intermediate_states: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    parents: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`causal_conv1d` for decoding. Gives the output and `cache`, which is updated in place. It has no backward pass.

    x is [N, T, D]. One token of each sequence may also come as [N, D] or [1, N, D], and packed ones as [T, D].

    With `conv_state_indices`, `cache` is a pool, and sequence n has the slot at [n]. `null_slot` and negative slots are
    never written, and give the output zero. With `num_accepted_tokens`, the states keep each draft token, and a
    sequence goes on from the drafts of the previous call that were accepted.

    With `intermediate_states` [R, W, D, S], `cache` is only read, and the state after token t of sequence n goes to
    [intermediate_state_indices[n], t] there. `parents` [N, W] makes the tokens a tree. `out` receives the output.
    """
    tokens = _with_channels(tensor("x", x), weight)
    if tokens.dim() == 2:
        tokens = tokens.unsqueeze(1 if cu_seqlens is None else 0)
    elif cu_seqlens is None and _lies_across(tokens, cache if conv_state_indices is None else conv_state_indices):
        tokens = tokens.view(tokens.shape[1], 1, tokens.shape[2])
    fields = {
        "x": tokens,
        "cache": cache,
        "weight": weight,
        "bias": bias,
        "residual": _shaped_alike(residual, x, tokens),
        "cu_seqlens": cu_seqlens,
        "conv_state_indices": conv_state_indices,
        "num_accepted_tokens": num_accepted_tokens,
        "silu": is_silu(activation),
        "null_slot": null_slot,
        "out": _viewed_alike(out, x, tokens),
    }
    drafts = _drafts.fields(intermediate_states, intermediate_state_indices, parents, num_accepted_tokens)
    if drafts:
        del fields["num_accepted_tokens"]
        fields.update(_drafts.with_window_form(drafts, cache))
    operator = CONVOLVE_DRAFTS if drafts else CONVOLVE_UPDATE
    y: Tensor = update(operator, *{**operator.defaults, **fields}.values())
    return out if out is not None else y if tokens is x else y.view(x.shape), cache


def is_silu(activation: str | None) -> bool:
    if activation not in (None, "silu", "swish"):
        raise ValueError(mismatch("activation", repr(activation), "None, 'silu' or 'swish'"))
    return activation is not None


def _with_channels(x: Tensor, weight: object) -> Tensor:
    """The channels may come split into heads. If they are not those of `weight`, either may be at fault."""
    tokens = x.reshape(*x.shape[:2], math.prod(x.shape[2:])) if x.dim() > 3 else x
    if isinstance(weight, Tensor) and weight.dim() == 2 and x.dim() > 1 and tokens.shape[-1] != weight.shape[0]:
        found = f"shapes {list(x.shape)} and {list(weight.shape)}"
        raise ValueError(mismatch("x and weight", found, "[B, T, D] and [D, W]: the channels of x come last"))
    return tokens


def _shaped_alike(residual: Tensor | None, x: Tensor, tokens: Tensor) -> Tensor | None:
    if residual is None or tokens is x:
        return residual
    if tensor("residual", residual).shape != x.shape:
        raise ValueError(mismatch("residual", f"shape {list(residual.shape)}", f"{list(x.shape)} like x"))
    return residual.reshape(tokens.shape)


def _viewed_alike(out: Tensor | None, x: Tensor, tokens: Tensor) -> Tensor | None:
    if out is None or tokens is x:
        return out
    if tensor("out", out).shape != x.shape:
        raise ValueError(mismatch("out", f"shape {list(out.shape)}", f"{list(x.shape)} like x"))
    axes = [(size, stride) for size, stride in zip(out.shape[2:], out.stride()[2:], strict=True) if size != 1]
    if any(outer != size * stride for (_, outer), (size, stride) in pairwise(axes)):
        raise ValueError(mismatch("out", f"strides {list(out.stride())}", "one stride through all heads' channels"))
    return out.view(tokens.shape)


def _lies_across(x: Tensor, by_sequence: object) -> bool:
    """Whether x is [1, N, D] for N sequences. A trace of the usual form must not come to depend on the batch."""
    if x.dim() != 3 or not isinstance(by_sequence, Tensor) or by_sequence.dim() == 0:  # The op names the fault.
        return False
    count = by_sequence.shape[0]
    return _example(x.shape[0]) != _example(count) and x.shape[0] == 1 and x.shape[1] == count


def _example(size: Any) -> object:
    return size if type(size) is int else size.node.hint
