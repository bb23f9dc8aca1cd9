"""What differs between the models: the names of their classes, and how their layers project the hidden states."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trilith._torch.linears import project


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
    """`project` takes KDA's `forget_gate` if the kernels may do its work, or else None, the layer and its input."""

    project: Callable[[Any, Any, Tensor], Projections]
    norm: str  # the attribute that holds the gated norm
    output: str  # and the one that holds the last projection


class Model(NamedTuple):
    """Each name is that of a class in the model's file."""

    parts: Parts
    decoder: str  # the stack of layers
    layer: str
    norm: str
    gate: str | None = None
    ngrams: str | None = None  # another layer that looks at earlier tokens

    @property
    def taken_over(self) -> list[str]:
        """The classes whose work the patch does. To the decoder it only adds an argument."""
        return [name for name in (self.layer, self.norm, self.gate, self.ngrams) if name]


def _separate(layer: Any, x: Tensor, *others: Any) -> tuple[Any, ...]:
    """q, k and v together, and then the results of the other projections."""
    q, k, v, *rest = project(x, (layer.q_proj, layer.k_proj, layer.v_proj, *others))
    return (q, k, v), *rest


def _raw_gate(gate: Any, g: Tensor, bound: float | None) -> Gate:
    return Gate(torch.unflatten(g, 2, (-1, gate.head_dim)), gate.A_log, gate.dt_bias, bound)


def _kimi(gate: Any, layer: Any, x: Tensor) -> Projections:
    f_proj = layer.forget_gate if gate is None else gate.f_a_proj
    qkv, g, beta, z = _separate(layer, x, f_proj, layer.b_proj, layer.g_a_proj)
    bound = getattr(gate, "safe_gate_lower_bound", None)  # GLM has one, and Kimi-Linear none
    decays = Gate(g) if gate is None else _raw_gate(gate, gate.f_b_proj(g), bound)
    return Projections(qkv, decays, beta, layer.g_b_proj(z))


def _ling(gate: Any, layer: Any, x: Tensor) -> Projections:
    f_proj = layer.forget_gate if gate is None else gate.f_proj
    qkv, g, beta, z = _separate(layer, x, f_proj, layer.b_proj, layer.g_proj)
    decays = Gate(g) if gate is None else _raw_gate(gate, g, gate.lower_bound if gate.safe_gate else None)
    return Projections(qkv, decays, beta, z)


def _qwen(_: None, layer: Any, x: Tensor) -> Projections:
    projections = layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a
    *qkv, z, beta, g = project(x, projections, widths=(layer.key_dim, layer.key_dim, layer.value_dim))
    return Projections(tuple(qkv), Gate(g, layer.A_log, layer.dt_bias), beta, z)


def _qwen3_next(_: None, layer: Any, x: Tensor) -> Projections:
    """Its one projection interleaves q, k, v and z by key head, so they are copied apart."""
    *qkv, z, beta, g = layer.fix_query_key_value_ordering(*project(x, (layer.in_proj_qkvz, layer.in_proj_ba)))
    return Projections(tuple(each.flatten(2) for each in qkv), Gate(g, layer.A_log, layer.dt_bias), beta, z.flatten(2))


def _olmo(_: None, layer: Any, x: Tensor) -> Projections:
    qkv, beta, g, z = _separate(layer, x, layer.b_proj, layer.a_proj, layer.g_proj)
    return Projections(qkv, Gate(g, layer.A_log, layer.dt_bias), beta, z, bool(layer.allow_neg_eigval))


_KIMI, _LING, _OLMO = (Parts(each, "o_norm", "o_proj") for each in (_kimi, _ling, _olmo))
_QWEN, _QWEN3_NEXT = (Parts(each, "norm", "out_proj") for each in (_qwen, _qwen3_next))


def _model(parts: Parts, prefix: str, layer: str = "GatedDeltaNet", ngrams: str | None = None) -> Model:
    gate = f"{prefix}ForgetGate" if parts in (_KIMI, _LING) else None
    return Model(parts, f"{prefix}Model", prefix + layer, f"{prefix}RMSNormGated", gate, ngrams and prefix + ngrams)


# By the folder in transformers/models.
MODELS = {
    "bailing_hybrid": _model(_LING, "BailingHybrid", "DeltaAttention"),
    "glm5_next": _model(_KIMI, "Glm5NextText", "LinearAttention"),
    "kimi_linear": _model(_KIMI, "KimiLinear", "DeltaAttention"),
    "lara_mini": _model(_QWEN, "LaraMini"),
    "olmo_hybrid": _model(_OLMO, "OlmoHybrid"),
    "qwen3_5": _model(_QWEN, "Qwen3_5")._replace(decoder="Qwen3_5TextModel"),
    "qwen3_5_moe": _model(_QWEN, "Qwen3_5Moe")._replace(decoder="Qwen3_5MoeTextModel"),
    "qwen3_next": _model(_QWEN3_NEXT, "Qwen3Next"),
    "qwen4": _model(_QWEN, "Qwen4Text"),
    "qwen4_exp": _model(_QWEN, "Qwen4ExpText", ngrams="PLELayer"),
    "qwen4_moe": _model(_QWEN, "Qwen4MoeText", ngrams="PLELayer"),
}
