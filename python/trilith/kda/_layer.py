"""An attention layer around KDA, with the parameters of flash-linear-attention's."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trilith._torch.calls import invoke
from trilith._torch.checks import finite_number, integer, mismatch
from trilith._torch.layers import check_inputs, token_positions, without_padding
from trilith._torch.operator import as_tuple
from trilith._torch.precision import widen
from trilith.kda._arguments import beta_form, gate, splits
from trilith.kda._operators import CHUNK


class KimiDeltaAttention(nn.Module):
    """Projections, short convolutions, `chunk_kda` and a gated norm. It loads the state dict of FLA's layer.

    The arguments are FLA's. `mode` and `layer_idx` are only kept, since this layer has one kernel and no cache.
    """

    def __init__(
        self,
        hidden_size: int = 2048,
        expand_v: float = 1,
        head_dim: int = 128,
        num_heads: int = 16,
        num_v_heads: int | None = None,
        mode: str = "chunk",
        use_short_conv: bool = True,
        allow_neg_eigval: bool = False,
        safe_gate: bool = False,
        lower_bound: float | None = None,
        conv_size: int = 4,
        conv_bias: bool = False,
        layer_idx: int | None = None,
        norm_eps: float = 1e-5,
    ) -> None:
        super().__init__()
        self.hidden_size = integer("hidden_size", hidden_size, 1)
        self.head_dim = integer("head_dim", head_dim, 1)
        self.num_heads = integer("num_heads", num_heads, 1)
        self.num_v_heads = num_heads if num_v_heads is None else integer("num_v_heads", num_v_heads, 1)
        self.head_v_dim = round(head_dim * finite_number("expand_v", expand_v))
        self.allow_neg_eigval, self.safe_gate, self.lower_bound = allow_neg_eigval, safe_gate, lower_bound
        self.use_short_conv, self.mode, self.layer_idx = use_short_conv, mode, layer_idx
        if self.num_v_heads % num_heads:
            raise ValueError(mismatch("num_v_heads", num_v_heads, f"a multiple of the {num_heads} of num_heads"))
        if self.head_v_dim < 1 or not math.isclose(self.head_v_dim, head_dim * expand_v, rel_tol=1e-5):
            raise ValueError(mismatch("expand_v", expand_v, f"a factor that makes a whole width of {head_dim}"))

        keys, values, gates = num_heads * head_dim, self.num_v_heads * self.head_v_dim, self.num_v_heads * head_dim
        widths = keys, keys, values
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(hidden_size, width, bias=False) for width in widths)
        if use_short_conv:
            taps = integer("conv_size", conv_size, 1)
            self.q_conv1d, self.k_conv1d, self.v_conv1d = (_ShortConvolution(each, taps, conv_bias) for each in widths)
        self.f_proj = _low_rank(hidden_size, self.head_v_dim, gates, bias=False)
        self.b_proj = nn.Linear(hidden_size, self.num_v_heads, bias=False)
        rates = torch.empty(self.num_v_heads, dtype=torch.float32).uniform_(1, 16)
        steps = torch.empty(gates, dtype=torch.float32).uniform_(math.log(0.001), math.log(0.1)).exp()
        self.A_log = nn.Parameter(torch.zeros_like(rates) if safe_gate else rates.log())
        self.dt_bias = nn.Parameter(steps.expm1().log())  # the inverse of softplus
        for parameter in (self.A_log, self.dt_bias):
            vars(parameter)["_no_weight_decay"] = True  # as FLA marks them, for the trainers that look
        self.g_proj = _low_rank(hidden_size, self.head_v_dim, values, bias=True)
        self.o_norm = nn.RMSNorm(self.head_v_dim, eps=norm_eps)
        self.o_proj = nn.Linear(values, hidden_size, bias=False)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        past_key_values: None = None,
        use_cache: bool = False,
        output_attentions: bool = False,
        *,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, None, None]:
        """Takes [B, T, hidden_size], and returns the like first in FLA's triple of output, weights and cache.

        `attention_mask` is [B, T] with 0 for padding, which may stand anywhere and gives rows of zeros.
        """
        if past_key_values is not None:
            raise TypeError(mismatch("past_key_values", "a cache", "None: this layer keeps no cache"))
        check_inputs(hidden_states, self.hidden_size, attention_mask, past_key_values, cu_seqlens)
        return without_padding(self._transform, hidden_states, attention_mask, cu_seqlens), None, None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor | None) -> Tensor:
        """The op alone, on raw inputs, for a subclass to replace."""
        fields = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "cu_seqlens": cu_seqlens, "split": splits(None, v)}
        options = {"normalize": True, "beta_form": beta_form(True, self.allow_neg_eigval), "safe_gate": self.safe_gate}
        raw_gate = gate(True, self.A_log, self.dt_bias, self.lower_bound)
        return as_tuple(invoke(CHUNK, {**fields, **raw_gate, **options, "state_v_first": True}))[0]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any, **options: Any) -> None:
        """`A_log` and `dt_bias` may come in any shape. `state_dict` is torch's copy of the caller's."""
        for name, own in (("A_log", self.A_log), ("dt_bias", self.dt_bias)):
            given = state_dict.get(prefix + name)
            if isinstance(given, Tensor) and given.shape != own.shape and given.numel() == own.numel():
                state_dict[prefix + name] = given.reshape(own.shape)
        super()._load_from_state_dict(state_dict, prefix, *rest, **options)

    def _transform(self, x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
        q, k, v = (each(x) for each in (self.q_proj, self.k_proj, self.v_proj))
        if self.use_short_conv:
            positions = token_positions(x, cu_seqlens)
            q, k, v = self.q_conv1d(q, positions), self.k_conv1d(k, positions), self.v_conv1d(v, positions)
        q, k, v = map(functional.silu, (q, k, v))
        q, k, g = (each.unflatten(2, (-1, self.head_dim)) for each in (q, k, self.f_proj(x)))
        v, gate = (each.unflatten(2, (-1, self.head_v_dim)) for each in (v, self.g_proj(x)))
        found = widen(self.attend(q, k, v, g, self.b_proj(x), cu_seqlens))
        normed = functional.rms_norm(found, [self.head_v_dim], self.o_norm.weight.to(found.dtype), self.o_norm.eps)
        output: Tensor = self.o_proj((normed * widen(gate).sigmoid()).to(v.dtype).flatten(2))
        return output


class _ShortConvolution(nn.Conv1d):
    """Causal, channel by channel, and never across the start of a packed sequence."""

    def __init__(self, width: int, taps: int, bias: bool) -> None:
        super().__init__(width, width, taps, groups=width, bias=bias)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:  # type: ignore[override]
        total = widen(x) * self.weight[:, 0, -1]
        for back in range(1, self.kernel_size[0]):
            earlier = x.roll(back, 1).masked_fill(positions[:, None] < back, 0)
            total = total + widen(earlier) * self.weight[:, 0, -1 - back]
        return (total if self.bias is None else total + self.bias).to(x.dtype)


def _low_rank(width: int, rank: int, result: int, bias: bool) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, result, bias=bias))
