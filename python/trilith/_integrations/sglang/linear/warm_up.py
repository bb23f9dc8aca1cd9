"""Compiling at start-up, so that no request waits for it.

A program depends on the types and strides that a model gives its tokens, so the model itself is run, on padding.
"""

import time
from typing import Any

import torch
from sglang.srt.layers.dp_attention import get_eager_max_batch_size
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.runtime_context import get_disagg
from sglang.srt.utils.log_utils import rank0_log
from torch import Tensor

from trilith._integrations.sglang import BACKEND
from trilith._integrations.sglang.linear.steps import Layer, Prefill, Tokens

_LONG = 2048  # From this many tokens on, a layer of few heads splits its sequences, with other kernels.


class WarmUp:
    def __init__(self, runner: Any) -> None:
        self._runner, self._wants_long_batch = runner, False

    def schedule(self) -> None:
        """It follows the capture of the graphs, which compiles what they record."""
        capture = self._runner.init_cuda_graphs

        def capture_and_compile(*arguments: Any, **keywords: Any) -> None:
            capture(*arguments, **keywords)
            self._compile()

        self._runner.init_cuda_graphs = capture_and_compile

    def try_long_batch(self, step: Prefill, layer: Layer, tokens: Tokens) -> None:
        """Once, during the warm-up. In the whole model, a long dummy batch could overrun the experts' buffers."""
        if self._wants_long_batch:
            self._wants_long_batch = False
            step._replace(boundaries=torch.zeros_like(step.boundaries)).run(layer, Tokens(*map(_lengthened, tokens)))

    def _compile(self) -> None:
        began, runner, role = time.perf_counter(), self._runner, get_disagg().disaggregation_mode
        has_graphs = runner.decode_cuda_graph_runner not in (None, runner.eager_runner)
        for requests in 1, 2:  # A slice of one token is contiguous, unlike one of two.
            if role != "decode":
                self._wants_long_batch = requests > 1
                self._run(requests, ForwardMode.EXTEND)
            if role != "prefill" and runner.is_generation and not has_graphs:
                self._run(requests, ForwardMode.DECODE)  # With drafts, SGLang verifies instead.
        rank0_log(f"{BACKEND} compiled the linear layers in {time.perf_counter() - began:.1f} s.")

    def _run(self, requests: int, mode: Any) -> None:
        runner, requests = self._runner.eager_runner, get_eager_max_batch_size(requests)
        sizes = {"num_tokens_per_req": self._runner.decode_num_tokens_per_req(), "allocate_logits_buffer": False}
        with runner.model_context():
            buffers = runner._alloc_dummy_decode_buffers(requests, **sizes)
            length = 1 if mode == ForwardMode.EXTEND else None
            runner._dummy_run(requests, forward_mode_override=mode, buffers=buffers, extend_num_tokens_per_req=length)


def _lengthened(tokens: Tensor) -> Tensor:
    """Zeros, laid out as the tokens are."""
    start = int(tokens.storage_offset())
    memory = tokens.new_zeros(start + _LONG * tokens.stride(0))
    return memory.as_strided((_LONG, tokens.shape[1]), tokens.stride(), start)
