"""The forward pass that the models' layers share: convolution, recurrence and gated norm, on transformers' cache."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from trilith import kda
from trilith._integrations.transformers import packing
from trilith._integrations.transformers.models import Parts, Projections
from trilith._integrations.transformers.submodules import Forwards, is_plain, with_weights
from trilith._runtime import current_target
from trilith.dialect.kda import SAFE_GATE

_SILU = ("silu", "swish")


def delta_forward(parts: Parts, forwards: Forwards, original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def forward(
        layer: Any, hidden_states: Tensor, cache: Any = None, attention_mask: Tensor | None = None, **kwargs: Any
    ) -> Tensor:
        cu_seqlens = packing.boundaries(hidden_states, kwargs)
        # transformers' own code would let packed sequences run into each other, or refuse them.
        if cu_seqlens is None and not may_run_kernels(hidden_states.device):
            return original(layer, hidden_states, cache, attention_mask, **kwargs)
        if attention_mask is not None:
            hidden_states = (hidden_states * attention_mask[:, :, None]).to(hidden_states.dtype)
        x, norm = _project(parts, layer, hidden_states, forwards), getattr(layer, parts.norm)
        fuses_norm = is_plain(norm, forwards) and norm.activation in (*_SILU, "sigmoid")
        if cache is not None and _is_step(layer, x, cache):
            o = _step(layer, x, cache, norm if fuses_norm else None)
            y = o if fuses_norm else _call_norm(norm, o.view(*x.beta.shape, -1), x)
        else:
            o = _sequences(layer, x, cache, cu_seqlens)
            y = _norm(norm, o, x) if fuses_norm else _call_norm(norm, o, x)
        output: Tensor = getattr(layer, parts.output)(y)
        return output

    return forward


def may_run_kernels(device: torch.device) -> bool:
    """On the CPU, transformers' code is faster than the references. But a trace may be run inside `emulate` later."""
    if device.type == "cpu":
        return torch.compiler.is_compiling() or current_target(device) is not None
    return device.type in ("cuda", "meta")


def _project(parts: Parts, layer: Any, hidden_states: Tensor, forwards: Forwards) -> Projections:
    """What a hook or a wrapper makes of the gate need not keep the model's bound."""
    gate = getattr(layer, "forget_gate", None)
    if gate is not None and is_plain(gate, forwards):
        return with_weights(gate, parts.project, layer, hidden_states)
    return parts.project(None, layer, hidden_states)


def _is_step(layer: Any, x: Projections, cache: Any) -> bool:
    """Whether one token goes on from states that can be updated where they lie. A rollback leaves views of others."""
    index = layer.layer_idx
    if x.z.shape[1] != 1 or torch.is_grad_enabled() or cache.is_recording_past(index) or layer.activation not in _SILU:
        return False
    inputs, state = cache.get_conv_state(index), cache.get_recurrent_state(index)
    if inputs is None or inputs.shape[2] != layer.conv_kernel_size:
        return False
    return bool(inputs.is_contiguous() and state.is_contiguous())


def _step(layer: Any, x: Projections, cache: Any, norm: Any) -> Tensor:
    options = _options(x)
    if norm is not None:
        options["norm_weight"], options["norm_gate"] = with_weights(norm, getattr, "weight"), x.z
        options["norm_activation"], options["norm_eps"] = norm.activation, norm.variance_epsilon
    cache.increase_count(layer.layer_idx, 0)
    q, k, v = _apart(layer, x.qkv)
    return kda.decode_step(
        *(q, k, v, x.gate.g.flatten(2), x.beta, cache.get_recurrent_state(layer.layer_idx)),
        conv_weight=layer.conv1d.weight.squeeze(1),
        conv_bias=layer.conv1d.bias,
        conv_state=cache.get_conv_state(layer.layer_idx),
        **options,
    )


def _sequences(layer: Any, x: Projections, cache: Any, cu_seqlens: Tensor | None) -> Tensor:
    """The recurrence's output, [B, T, HV, V]."""
    (batch, length, heads), index = x.beta.shape, layer.layer_idx
    inputs = state = None
    if cache is not None:
        if cu_seqlens is not None:
            packing.check_cache(cache, index, cu_seqlens, batch)
        if (inputs := cache.get_conv_state(index)) is not None:
            # Copies, since the cache overwrites what the backward pass needs. One that records has any count of inputs.
            inputs = pad(inputs, (layer.conv_kernel_size - inputs.shape[2], 0))
            state = cache.get_recurrent_state(index).clone()

    def rows(tokens: Tensor) -> Tensor:
        return tokens if cu_seqlens is None or batch == 1 else tokens.flatten(0, 1)[None]

    qkv, inputs = _convolve(layer, [rows(each) for each in x.qkv], inputs, cache is not None, cu_seqlens)
    q, k, v = _apart(layer, qkv)
    width = layer.head_dim if x.gate.is_by_channel else layer.head_k_dim
    q, k = (torch.unflatten(each, 2, (-1, width)) for each in (q, k))
    tokens = {"q": q, "k": k, "v": torch.unflatten(v, 2, (heads, -1)), "g": rows(x.gate.g), "beta": rows(x.beta)}
    if cache is not None and cache.is_recording_past(index):
        o, states = _with_last_states(x, tokens, state, min(cache.get_recurrent_states_to_keep(index), length))
        cache.update_conv_state(_joined(x.qkv, 2).mT, index, conv_kernel_size=layer.conv_kernel_size)
        cache.update_recurrent_state(states, index)
        return o
    o, state = _recur(x, tokens, initial_state=state, output_final_state=cache is not None, cu_seqlens=cu_seqlens)
    if cache is not None:
        assert inputs is not None
        if cu_seqlens is not None:
            last = packing.last_sequences(cu_seqlens, batch, length)
            inputs, state = inputs[last], state[last]
        cache.update_conv_state(inputs, index, conv_kernel_size=layer.conv_kernel_size)
        cache.layers[index].cumulative_length_linear.add_(length - inputs.shape[2])  # It has counted only those.
        cache.update_recurrent_state(state, index)
    return o.view(batch, length, heads, -1)


def _convolve(
    layer: Any, parts: list[Tensor], inputs: Tensor | None, keeps_inputs: bool, cu_seqlens: Tensor | None
) -> tuple[tuple[Tensor, ...], Tensor | None]:
    """Each part goes alone, with its channels of the weights, so that they are never joined."""
    sizes, is_silu = [each.shape[2] for each in parts], layer.activation in _SILU

    def shares(whole: Any, axis: int) -> Any:
        return [whole] * len(sizes) if whole is None or len(sizes) == 1 else whole.split(sizes, axis)

    weights, biases = shares(layer.conv1d.weight.squeeze(1), 0), shares(layer.conv1d.bias, 0)
    results: list[Any] = [
        kda.causal_conv1d(
            x, weight, bias, None, state, keeps_inputs, "silu" if is_silu else None, cu_seqlens=cu_seqlens
        )
        for x, weight, bias, state in zip(parts, weights, biases, shares(inputs, 1), strict=True)
    ]
    outputs = tuple(y if is_silu else _activate(layer.activation, y) for y, _ in results)
    return outputs, _joined(tuple(state for _, state in results), 1) if keeps_inputs else None


def _activate(name: str, x: Tensor) -> Any:
    from transformers.activations import ACT2FN  # trilith imports without transformers

    return ACT2FN[name](x)


def _with_last_states(
    x: Projections, tokens: dict[str, Tensor], state: Tensor | None, count: int
) -> tuple[Tensor, list[Tensor]]:
    """For a cache that may take back the last `count` tokens: the state before those, if it is new, and after each."""
    length = x.beta.shape[1]
    start, outputs, states = 0, [], []
    for end in range(max(length - count, 1), length + 1):
        run = {name: each[:, start:end] for name, each in tokens.items()}
        o, state = _recur(x, run, initial_state=state, output_final_state=True)
        outputs.append(o)
        states.append(state)
        start = end
    return _joined(tuple(outputs), 1), states


def _recur(x: Projections, tokens: dict[str, Tensor], **states: Any) -> tuple[Tensor, Any]:
    gate, arguments = x.gate, {**tokens, **_options(x), **states}
    if tokens["q"].shape[1] == 1 and not torch.is_grad_enabled():
        return (kda.fused_recurrent_kda if gate.is_by_channel else kda.fused_recurrent_gated_delta_rule)(**arguments)
    if not gate.is_by_channel:
        return kda.chunk_gated_delta_rule(**arguments)
    return kda.chunk_kda(**arguments, safe_gate=gate.lower_bound is not None and gate.lower_bound >= SAFE_GATE)


def _options(x: Projections) -> dict[str, Any]:
    return {
        "use_qk_l2norm_in_kernel": True,
        "use_beta_sigmoid_in_kernel": True,
        "allow_neg_eigval": x.allow_neg_eigval,
        "use_gate_in_kernel": x.gate.A_log is not None,
        "A_log": x.gate.A_log,
        "dt_bias": x.gate.dt_bias,
        **({} if x.gate.lower_bound is None else {"lower_bound": x.gate.lower_bound}),
    }


def _norm(norm: Any, o: Tensor, x: Projections) -> Tensor:
    weight = with_weights(norm, getattr, "weight")
    y = kda.rms_norm_gated(o, x.z.view(o.shape), weight, None, norm.activation, eps=norm.variance_epsilon)
    assert isinstance(y, Tensor)
    return y.flatten(2)


def _call_norm(norm: Any, o: Tensor, x: Projections) -> Tensor:
    """With the shapes that its hooks see in transformers."""
    shape = o.shape if x.gate.is_by_channel else (-1, o.shape[3])
    y: Tensor = norm(o.reshape(shape), x.z.reshape(shape))
    return y.reshape(x.z.shape)


def _apart(layer: Any, qkv: tuple[Any, ...]) -> tuple[Tensor, ...]:
    return qkv if len(qkv) == 3 else tuple(qkv[0].split([layer.key_dim, layer.key_dim, layer.value_dim], 2))


def _joined(parts: tuple[Tensor, ...], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)
