"""The layers of KDA and of the gated delta rule, with the arguments and the parameters of flash-linear-attention's."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trilith._torch.calls import invoke
from trilith._torch.checks import mismatch
from trilith._torch.linears import is_plain, project
from trilith._torch.operator import Fields
from trilith.kda._arguments import beta_form, gate, output_and_state
from trilith.kda._delta_layer import DeltaLayer, GatedNorm, Projected, Recurred
from trilith.kda._gated_delta_rule import chunk_gated_delta_rule
from trilith.kda._operators import CHUNK
from trilith.kda._splitting import splits


class KimiDeltaAttention(DeltaLayer):
    """Projections, short convolutions, `chunk_kda` and a gated norm. It loads the state dict of FLA's layer.

    The arguments are FLA's. `layer_idx` is the layer's place in a cache. `mode` is only kept: the call decides.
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
        sizes = hidden_size, expand_v, head_dim, num_heads, num_v_heads
        super().__init__(*sizes, mode, use_short_conv, allow_neg_eigval, layer_idx)
        self.safe_gate, self.lower_bound, gates = safe_gate, lower_bound, self.num_v_heads * head_dim
        self._add_convolutions(conv_size, conv_bias)
        self.f_proj = _low_rank(hidden_size, self.head_v_dim, gates, bias=False)
        self.b_proj = nn.Linear(hidden_size, self.num_v_heads, bias=False)
        rates = torch.empty(self.num_v_heads, dtype=torch.float32).uniform_(1, 16)
        self._add_decays(torch.zeros_like(rates) if safe_gate else rates.log(), gates)
        self.g_proj = _low_rank(hidden_size, self.head_v_dim, self.value_dim, bias=True)
        self.o_norm = GatedNorm(self.head_v_dim, norm_eps, "sigmoid")
        self.o_proj = nn.Linear(self.value_dim, hidden_size, bias=False)

    def _project(self, x: Tensor) -> Projected:
        (f_down, f_up), (g_down, _) = _stages(self.f_proj), _stages(self.g_proj)
        q, k, v, g, low, beta = project(x, (self.q_proj, self.k_proj, self.v_proj, f_down, g_down, self.b_proj))
        return Projected(q, k, v, g if f_up is None else f_up(g), beta, low)

    def _in_heads(self, g: Tensor) -> Tensor:
        return torch.unflatten(g, 2, (-1, self.head_dim))

    def _recur(self, tokens: Fields, initial_state: Tensor | None = None, output_final_state: bool = False) -> Recurred:
        states = {"initial_state": initial_state, "output_final_state": output_final_state, "state_v_first": True}
        options = {"normalize": True, "beta_form": beta_form(True, self.allow_neg_eigval), "safe_gate": self.safe_gate}
        raw_gate = gate(True, self.A_log, self.dt_bias, self.lower_bound)
        split = splits(None, tokens["k"], tokens["v"], tokens.get("cu_seqlens"))
        fields = {**tokens, **states, **options, **raw_gate, "split": split}
        return output_and_state(invoke(CHUNK, fields))

    def _output_gate(self, projected: Tensor, with_bias: bool) -> tuple[Tensor, Tensor | None]:
        """The norm's backward kernel sums the gradient of the bias, which spares a pass over that of the gate."""
        _, up = _stages(self.g_proj)
        if up is None or with_bias:
            return projected if up is None else up(projected), None
        return functional.linear(projected, up.weight), up.bias


class GatedDeltaNet(DeltaLayer):
    """Projections, short convolutions, `chunk_gated_delta_rule` and a gated norm. It loads FLA's state dict.

    The arguments are FLA's. `layer_idx` is the layer's place in a cache. `mode` is only kept: the call decides.
    """

    def __init__(
        self,
        hidden_size: int = 2048,
        expand_v: float = 2,
        head_dim: int = 256,
        num_heads: int = 6,
        num_v_heads: int | None = None,
        mode: str = "chunk",
        use_gate: bool = True,
        use_short_conv: bool = True,
        allow_neg_eigval: bool = False,
        conv_size: int = 4,
        conv_bias: bool = False,
        layer_idx: int | None = None,
        norm_eps: float = 1e-5,
        output_gate_activation: str = "swish",
    ) -> None:
        sizes = hidden_size, expand_v, head_dim, num_heads, num_v_heads
        super().__init__(*sizes, mode, use_short_conv, allow_neg_eigval, layer_idx)
        if output_gate_activation not in ("swish", "silu", "sigmoid"):
            found = repr(output_gate_activation)
            raise ValueError(mismatch("output_gate_activation", found, "one of swish, silu, sigmoid"))
        self.use_gate = use_gate
        self.a_proj, self.b_proj = (nn.Linear(hidden_size, self.num_v_heads, bias=False) for _ in range(2))
        rates = 16 - torch.empty(self.num_v_heads, dtype=torch.float32).uniform_(0, 16)  # never 0
        self._add_decays(rates.log(), self.num_v_heads)
        self._add_convolutions(conv_size, conv_bias)
        if use_gate:
            self.g_proj = nn.Linear(hidden_size, self.value_dim, bias=False)
        self.o_norm = GatedNorm(self.head_v_dim, norm_eps, output_gate_activation)
        self.o_proj = nn.Linear(self.value_dim, hidden_size, bias=False)

    def _project(self, x: Tensor) -> Projected:
        projections = [self.q_proj, self.k_proj, self.v_proj, self.a_proj, self.b_proj]
        q, k, v, g, beta, *rest = project(x, [*projections, self.g_proj] if self.use_gate else projections)
        return Projected(q, k, v, g, beta, rest[0] if rest else None)

    def _recur(self, tokens: Fields, initial_state: Tensor | None = None, output_final_state: bool = False) -> Recurred:
        return chunk_gated_delta_rule(
            **tokens,
            initial_state=initial_state,
            output_final_state=output_final_state,
            use_qk_l2norm_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
            allow_neg_eigval=self.allow_neg_eigval,
            state_v_first=True,
            use_gate_in_kernel=True,
            A_log=self.A_log,
            dt_bias=self.dt_bias,
        )


def _low_rank(width: int, rank: int, result: int, bias: bool) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, result, bias=bias))


def _stages(projection: Any) -> tuple[nn.Module, nn.Linear | None]:
    """The two of a low-rank projection, or the whole if something has changed it."""
    is_pair = is_plain(projection, nn.Sequential) and len(projection) == 2
    if is_pair and is_plain(projection[0], nn.Linear) and is_plain(projection[1], nn.Linear):
        return projection[0], projection[1]
    return projection, None
