"""The ops that many of FLA's layers share. They are called in more ways than trilith serves, so FLA backs them."""

from typing import Any

import torch

from trilith._integrations.fla import replace_ops
from trilith._torch.checks import mismatch
from trilith.kda import _convolution
from trilith.kda._gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from trilith.kda._norm import rms_norm_gated


def replace_shared_ops() -> None:
    replace_ops("fla.ops.gated_delta_rule", chunk_gated_delta_rule, fused_recurrent_gated_delta_rule, falls_back=True)
    replace_ops("fla.modules", _convolution.causal_conv1d, causal_conv1d_update, rms_norm_gated, falls_back=True)


def causal_conv1d_update(**arguments: Any) -> Any:
    """FLA's result is outside autograd's graph, whereas trilith's would refuse a backward pass that reaches it."""
    for name, value in arguments.items():
        if torch.is_grad_enabled() and getattr(value, "requires_grad", False):
            raise NotImplementedError(mismatch(name, "a tensor that needs a gradient", "a call under torch.no_grad()"))
    return _convolution.causal_conv1d_update(**arguments)
