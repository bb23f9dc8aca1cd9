"""A second plugin, with what SGLang lacks on a CPU for hybrid models. None of it is a linear layer's own work.

SGLang's Triton kernels, such as those that copy and commit states, run in Triton's interpreter.
"""

from unittest.mock import patch

import torch
from sglang.kernels.ops.speculative import cache_locs
from sglang.srt.arg_groups import mamba_hook, speculative_hook
from sglang.srt.arg_groups.choices import DRAFT_ATTENTION_BACKEND_CHOICES, add_attention_backend_choices
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.utils import device


def register():
    add_attention_backend_choices(["plain"])
    DRAFT_ATTENTION_BACKEND_CHOICES.append("plain")
    register_attention_backend("plain")(create_attention)
    torch.Tensor.pin_memory = torch.Tensor.clone
    torch.Tensor.record_stream = lambda tensor, stream: None
    torch.cuda.Stream = torch.cpu.Stream
    device.get_free_cpu_memory = lambda: 2**36  # It counts other processes, and a container's cached files, as used.
    cache_locs._is_cuda = True
    mamba_hook._platform_supports_mamba_cache_extra_buffer = lambda: True
    speculative_hook._handle_dspark = as_if_on_a_gpu(speculative_hook._handle_dspark)


def create_attention(runner):
    from plain_attention import PlainAttention
    from sglang.srt.layers.attention import hybrid_linear_attn_backend as hybrid
    from sglang.srt.models import qwen3_5
    from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry, AttnForwardMethod

    AttentionBackendRegistry.register("plain", lambda attention, batch: AttnForwardMethod.MLA)
    on_a_gpu = patch.object(torch.Tensor, "is_xpu", True)  # for a check of the kernel's caller
    hybrid.scatter_mamba_states_after_mtp_verify = on_a_gpu(hybrid.scatter_mamba_states_after_mtp_verify)
    # The interpreter would take minutes over these two.
    qwen3_5._GDN_FUSED_QKVZBA_RATIOS = ()
    qwen3_5.fused_sigmoid_mul = lambda x, gate, inplace: x * gate.reshape(x.shape).sigmoid()
    return PlainAttention(runner)


def as_if_on_a_gpu(resolve):
    class View:
        device = "cuda"

        def __init__(self, server_args, view=speculative_hook.resolving_view):
            self.view = view(server_args)

        def __getattr__(self, name):
            return getattr(self.view, name)

    return patch.object(speculative_hook, "resolving_view", View)(resolve)
