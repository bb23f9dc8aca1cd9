"""An attention layer around KDA, with the parameters of flash-linear-attention's."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from trilith._frontend.calls import call
from trilith._frontend.checks import finite_number, integer, mismatch, tensor
from trilith._frontend.kda import CHUNK
from trilith._frontend.kda_arguments import beta_factor, splits
from trilith._frontend.operator import as_tuple
from trilith._reference.precision import widen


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
        self._check(hidden_states, attention_mask, past_key_values, cu_seqlens)
        if attention_mask is None:
            return self._transform(hidden_states, cu_seqlens), None, None
        # Padding that follows its sequence is never seen, so a stable sort takes the place of a mask.
        padding = (attention_mask == 0)[..., None]
        order = padding.to(torch.uint8).argsort(dim=1, stable=True)
        output = self._transform(hidden_states.masked_fill(padding, 0).take_along_dim(order, 1), None)
        return output.take_along_dim(order.argsort(dim=1), 1).masked_fill(padding, 0), None, None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor | None) -> Tensor:
        """The op alone, on raw inputs, for a subclass to replace."""
        tensors = q, k, v, g, beta, self.A_log, self.dt_bias, None, cu_seqlens
        transforms = None, True, True, self.lower_bound, beta_factor(True, self.allow_neg_eigval)
        return as_tuple(call(CHUNK, *tensors, *transforms, True, False, self.safe_gate, splits(None, v)))[0]

    def _transform(self, x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
        q, k, v = (each(x) for each in (self.q_proj, self.k_proj, self.v_proj))
        if self.use_short_conv:
            positions = _positions(x, cu_seqlens)
            q, k, v = self.q_conv1d(q, positions), self.k_conv1d(k, positions), self.v_conv1d(v, positions)
        q, k, v = map(functional.silu, (q, k, v))
        q, k, g = (each.unflatten(2, (-1, self.head_dim)) for each in (q, k, self.f_proj(x)))
        v, gate = (each.unflatten(2, (-1, self.head_v_dim)) for each in (v, self.g_proj(x)))
        found = widen(self.attend(q, k, v, g, self.b_proj(x), cu_seqlens))
        normed = functional.rms_norm(found, [self.head_v_dim], self.o_norm.weight.to(found.dtype), self.o_norm.eps)
        output: Tensor = self.o_proj((normed * widen(gate).sigmoid()).to(v.dtype).flatten(2))
        return output

    def _check(self, x: Tensor, mask: Tensor | None, cache: object, cu_seqlens: Tensor | None) -> None:
        if tensor("hidden_states", x).dim() != 3 or x.shape[2] != self.hidden_size:
            expected = f"[batch, length, {self.hidden_size}]"
            raise ValueError(mismatch("hidden_states", f"shape {list(x.shape)}", expected))
        if cache is not None:
            raise TypeError(mismatch("past_key_values", type(cache).__name__, "None: this layer keeps no cache"))
        if mask is not None and tensor("attention_mask", mask).shape != x.shape[:2]:
            raise ValueError(mismatch("attention_mask", f"shape {list(mask.shape)}", list(x.shape[:2])))
        if cu_seqlens is not None and tensor("cu_seqlens", cu_seqlens).dim() != 1:
            raise ValueError(mismatch("cu_seqlens", f"shape {list(cu_seqlens.shape)}", "[boundary count]"))
        if mask is not None and cu_seqlens is not None:
            raise ValueError(mismatch("attention_mask", "a tensor", "None, since packed sequences have no padding"))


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


def _positions(x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    tokens = torch.arange(x.shape[1], device=x.device)
    return tokens if cu_seqlens is None else tokens - cu_seqlens[torch.bucketize(tokens, cu_seqlens, right=True) - 1]
