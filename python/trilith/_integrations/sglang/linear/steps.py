"""The three steps of a layer whose states lie in an engine's pools. None reads a tensor on the host."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trilith import kda

NULL_SLOT = 0  # No request holds it. The engine pads a batch with this slot, or with -1.


class Tokens(NamedTuple):
    """What the layer's projections give. Each is [tokens, width], and may be a slice of a wider projection."""

    qkv: Tensor
    gate: Tensor
    beta: Tensor


class States(NamedTuple):
    """Pools have one leading axis, of slots. The states of drafts have two: requests, and their tokens."""

    convolution: Tensor  # [..., channels, taps - 1]
    recurrence: Tensor  # [..., value heads, V, K]


class Norm(NamedTuple):
    """KDA's norm of the output, under the names that `decode_step` gives its parts."""

    norm_gate: Tensor
    norm_weight: Tensor
    norm_eps: float


@dataclass(frozen=True)
class Layer:
    is_kda: bool  # or else the gated delta rule, with one gate for each head
    conv_weight: Tensor
    conv_bias: Tensor | None
    activation: str
    A_log: Tensor
    dt_bias: Tensor
    lower_bound: float | None
    pools: States

    def split(self, qkv: Tensor) -> tuple[Tensor, ...]:
        heads, value_width = self.pools.recurrence.shape[1:3]
        values = heads * value_width
        keys = (qkv.shape[-1] - values) // 2
        return qkv.tensor_split((keys, 2 * keys), -1)

    def convolution(self, slots: Tensor, boundaries: Tensor) -> dict[str, Any]:
        """The arguments that prefill and verification both give the convolution."""
        return {
            "weight": self.conv_weight,
            "bias": self.conv_bias,
            "activation": self.activation,
            "cu_seqlens": boundaries,
            "conv_state_indices": slots,
            "null_slot": NULL_SLOT,
        }

    def recurrence(self, tokens: Tokens, slots: Tensor, boundaries: Tensor) -> dict[str, Any]:
        """The same for the recurrence, of tokens that have been through the convolution."""
        value_width, key_width = self.pools.recurrence.shape[2:]
        qkv, gate, beta = (each[None] for each in tokens)
        q, k, v = self.split(qkv)
        gates = (
            {"g": torch.unflatten(gate, 2, (-1, key_width)), "lower_bound": self.lower_bound}
            if self.is_kda
            else {"g": gate}
        )
        return gates | {
            "q": torch.unflatten(q, 2, (-1, key_width)),
            "k": torch.unflatten(k, 2, (-1, key_width)),
            "v": torch.unflatten(v, 2, (-1, value_width)),
            "beta": beta,
            "A_log": self.A_log,
            "dt_bias": self.dt_bias,
            "use_qk_l2norm_in_kernel": True,
            "use_gate_in_kernel": True,
            "use_beta_sigmoid_in_kernel": True,
            "initial_state": self.pools.recurrence,
            "state_v_first": True,
            "cu_seqlens": boundaries,
            "ssm_state_indices": slots,
            "null_slot": NULL_SLOT,
        }


class Prefill(NamedTuple):
    """Any number of tokens for each request, from the state in its slot. The engine has zeroed a new request's."""

    slots: Tensor
    boundaries: Tensor
    snapshot_offsets: Tensor | None = None  # after how many of a request's tokens the prefix cache wants its states
    snapshot_slots: Tensor | None = None  # and where

    def run(self, layer: Layer, tokens: Tokens, out: Tensor | None = None, split: bool | None = None) -> Tensor:
        """Like the other steps, it returns [1, tokens, value heads, V]."""
        snapshots: dict[str, Any] = {"snapshot_offsets": self.snapshot_offsets, "snapshot_indices": self.snapshot_slots}
        arguments = layer.convolution(self.slots, self.boundaries) | snapshots
        qkv = kda.causal_conv1d(tokens.qkv[None], initial_state=layer.pools.convolution, **arguments)[0][0]
        arguments = layer.recurrence(tokens._replace(qkv=qkv), self.slots, self.boundaries) | snapshots
        if out is None:  # The engine gives one only at times, and a call without it would be another program.
            out = qkv.new_empty(arguments["v"].shape)
        (kda.chunk_kda if layer.is_kda else kda.chunk_gated_delta_rule)(**arguments, out=out, split_sequences=split)
        return out


class Decode(NamedTuple):
    """One token for each request, in one launch."""

    slots: Tensor

    def run(self, layer: Layer, tokens: Tokens, norm: Norm | None = None) -> Tensor:
        qkv, gate, beta = (each[:, None] for each in tokens)
        q, k, v = layer.split(qkv)
        output = kda.decode_step(
            q,
            k,
            v,
            gate,
            beta,
            layer.pools.recurrence,
            conv_weight=layer.conv_weight,
            conv_bias=layer.conv_bias,
            conv_state=layer.pools.convolution,
            activation=layer.activation,
            A_log=layer.A_log,
            dt_bias=layer.dt_bias,
            lower_bound=layer.lower_bound,
            state_v_first=True,
            state_indices=self.slots,
            null_slot=NULL_SLOT,
            norm_activation="sigmoid",
            **(norm._replace(norm_gate=norm.norm_gate[:, None])._asdict() if norm else {}),
        )
        return output.view(1, len(qkv), *layer.pools.recurrence.shape[1:3])


class Verify(NamedTuple):
    """A chain or a tree of drafts for each request. The pools stay as they are, until the engine commits a draft."""

    slots: Tensor
    boundaries: Tensor
    rows: Tensor  # of the drafts' states
    parents: Tensor | None = None

    def run(self, layer: Layer, tokens: Tokens, drafts: States) -> Tensor:
        tree: dict[str, Any] = {"intermediate_state_indices": self.rows, "parents": self.parents}
        arguments = layer.convolution(self.slots, self.boundaries) | tree
        qkv, _ = kda.causal_conv1d_update(
            tokens.qkv, layer.pools.convolution, intermediate_states=drafts.convolution, **arguments
        )
        arguments = layer.recurrence(tokens._replace(qkv=qkv), self.slots, self.boundaries) | tree
        recur = kda.fused_recurrent_kda if layer.is_kda else kda.fused_recurrent_gated_delta_rule
        return recur(**arguments, intermediate_states=drafts.recurrence)[0]
