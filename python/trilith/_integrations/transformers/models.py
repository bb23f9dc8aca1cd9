"""What differs between the models: the names of their classes, and how their layers project the hidden states."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from trilith._integrations.transformers.submodules import Forwards, is_plain, with_weights


class Gate(NamedTuple):
    """The raw gate and its parameters, or without those the log decays."""

    g: Tensor  # [B, T, HV, K] for KDA, and [B, T, HV] for the gated delta rule
    A_log: Tensor | None = None
    dt_bias: Tensor | None = None
    lower_bound: float | None = None

    @property
    def is_by_channel(self) -> bool:
        return self.g.dim() == 4


class Projections(NamedTuple):
    qkv: tuple[Tensor, ...]  # q, k and v before the convolution, [B, T, channels]: each alone, or all in one
    gate: Gate
    beta: Tensor  # its logits
    z: Tensor  # the gate of the norm
    allow_neg_eigval: bool = False


class Parts(NamedTuple):
    project: Callable[[Any, Tensor, Forwards], Projections]  # calls the submodules in transformers' order
    norm: str  # the attribute that holds the gated norm
    output: str  # and the one that holds the last projection


class Model(NamedTuple):
    """Each name is that of a class in the model's file."""

    parts: Parts
    layer: str
    norm: str
    gate: str | None = None
    ngrams: str | None = None  # another layer that looks at earlier tokens


def _separate_qkv(layer: Any, x: Tensor) -> tuple[Tensor, ...]:
    return layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)


def _forget_gate(layer: Any, x: Tensor, forwards: Forwards, raw: Callable[[Any, Tensor], Gate]) -> Gate:
    """What a hook or a wrapper gives need not keep the model's bound."""
    gate = layer.forget_gate
    return with_weights(gate, raw, x) if is_plain(gate, forwards) else Gate(gate(x))


def _low_rank_gate(gate: Any, x: Tensor) -> Gate:
    bound = getattr(gate, "safe_gate_lower_bound", None)  # GLM has one, and Kimi-Linear none
    return Gate(gate.f_b_proj(gate.f_a_proj(x)).unflatten(2, (-1, gate.head_dim)), gate.A_log, gate.dt_bias, bound)


def _full_rank_gate(gate: Any, x: Tensor) -> Gate:
    bound = gate.lower_bound if gate.safe_gate else None
    return Gate(gate.f_proj(x).unflatten(2, (-1, gate.head_dim)), gate.A_log, gate.dt_bias, bound)


def _kimi(layer: Any, x: Tensor, forwards: Forwards) -> Projections:
    qkv, gate = _separate_qkv(layer, x), _forget_gate(layer, x, forwards, _low_rank_gate)
    return Projections(qkv, gate, layer.b_proj(x), layer.g_b_proj(layer.g_a_proj(x)))


def _ling(layer: Any, x: Tensor, forwards: Forwards) -> Projections:
    qkv, gate = _separate_qkv(layer, x), _forget_gate(layer, x, forwards, _full_rank_gate)
    return Projections(qkv, gate, layer.b_proj(x), layer.g_proj(x))


def _qwen(layer: Any, x: Tensor, forwards: Forwards) -> Projections:
    qkv, z, beta, g = layer.in_proj_qkv(x), layer.in_proj_z(x), layer.in_proj_b(x), layer.in_proj_a(x)
    return Projections((qkv,), Gate(g, layer.A_log, layer.dt_bias), beta, z)


def _qwen3_next(layer: Any, x: Tensor, forwards: Forwards) -> Projections:
    """Its one projection interleaves q, k, v and z by key head, so they are copied apart."""
    *qkv, z, beta, g = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(x), layer.in_proj_ba(x))
    return Projections(tuple(each.flatten(2) for each in qkv), Gate(g, layer.A_log, layer.dt_bias), beta, z.flatten(2))


def _olmo(layer: Any, x: Tensor, forwards: Forwards) -> Projections:
    qkv, beta, g = _separate_qkv(layer, x), layer.b_proj(x), layer.a_proj(x)
    return Projections(qkv, Gate(g, layer.A_log, layer.dt_bias), beta, layer.g_proj(x), bool(layer.allow_neg_eigval))


_KIMI, _LING, _OLMO = (Parts(project, "o_norm", "o_proj") for project in (_kimi, _ling, _olmo))
_QWEN, _QWEN3_NEXT = (Parts(project, "norm", "out_proj") for project in (_qwen, _qwen3_next))

# By the folder in transformers/models.
MODELS = {
    "bailing_hybrid": Model(
        _LING, "BailingHybridDeltaAttention", "BailingHybridRMSNormGated", "BailingHybridForgetGate"
    ),
    "glm5_next": Model(_KIMI, "Glm5NextTextLinearAttention", "Glm5NextTextRMSNormGated", "Glm5NextTextForgetGate"),
    "kimi_linear": Model(_KIMI, "KimiLinearDeltaAttention", "KimiLinearRMSNormGated", "KimiLinearForgetGate"),
    "lara_mini": Model(_QWEN, "LaraMiniGatedDeltaNet", "LaraMiniRMSNormGated"),
    "olmo_hybrid": Model(_OLMO, "OlmoHybridGatedDeltaNet", "OlmoHybridRMSNormGated"),
    "qwen3_5": Model(_QWEN, "Qwen3_5GatedDeltaNet", "Qwen3_5RMSNormGated"),
    "qwen3_5_moe": Model(_QWEN, "Qwen3_5MoeGatedDeltaNet", "Qwen3_5MoeRMSNormGated"),
    "qwen3_next": Model(_QWEN3_NEXT, "Qwen3NextGatedDeltaNet", "Qwen3NextRMSNormGated"),
    "qwen4": Model(_QWEN, "Qwen4TextGatedDeltaNet", "Qwen4TextRMSNormGated"),
    "qwen4_exp": Model(_QWEN, "Qwen4ExpTextGatedDeltaNet", "Qwen4ExpTextRMSNormGated", ngrams="Qwen4ExpTextPLELayer"),
    "qwen4_moe": Model(_QWEN, "Qwen4MoeTextGatedDeltaNet", "Qwen4MoeTextRMSNormGated", ngrams="Qwen4MoeTextPLELayer"),
}
