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
from trilith._integrations.sglang.linear.steps import Decode, Layer, Prefill, States, Tokens, Verify
from trilith._runtime.arguments import ALIGNMENT
from trilith.kda._splitting import splits

_LONGEST = 1 << 20  # tokens. A layer of few heads splits long sequences, with other kernels.


class WarmUp:
    def __init__(self, runner: Any) -> None:
        self._runner, self._is_running = runner, False
        self._rehearsed: set[tuple[object, ...]] = set()

    def schedule(self) -> None:
        """It follows the capture of the graphs, which compiles what they record."""
        capture = self._runner.init_cuda_graphs

        def capture_and_compile(*arguments: Any, **keywords: Any) -> None:
            capture(*arguments, **keywords)
            self._compile()

        self._runner.init_cuda_graphs = capture_and_compile

    # The layers call these with each batch. In the warm-up, they add the programs that other batches would need.

    def rehearse_prefill(self, step: Prefill, layer: Layer, tokens: Tokens) -> None:
        if self._is_new(step, tokens):
            empty = step._replace(boundaries=torch.zeros_like(step.boundaries))
            empty.run(layer, _first_of(tokens))
            # Qwen3.5 gives a long batch's qkv a projection of its own, whose rows are aligned even if these are not.
            aligned = tokens._replace(qkv=_aligned(tokens.qkv))
            empty.run(layer, aligned, split=_ever_splits(layer, tokens.qkv.dtype))

    def rehearse_decode(self, step: Decode, layer: Layer, tokens: Tokens) -> None:
        """GLM hands over its norm only in small batches."""
        if self._is_new(step, tokens):
            step.run(layer, tokens)

    def rehearse_verify(self, step: Verify, layer: Layer, tokens: Tokens, drafts: States) -> None:
        """A budget can leave a batch with one token."""
        if self._is_new(step, tokens):
            step._replace(boundaries=torch.zeros_like(step.boundaries)).run(layer, _first_of(tokens), drafts)

    def _is_new(self, step: object, tokens: Tokens) -> bool:
        if not self._is_running or len(tokens.qkv) < 2:
            return False
        layout = type(step), *(each.stride() for each in tokens)
        is_new = layout not in self._rehearsed
        self._rehearsed.add(layout)
        return is_new

    def _compile(self) -> None:
        began, runner, role = time.perf_counter(), self._runner, get_disagg().disaggregation_mode
        modes = [] if role == "decode" else [ForwardMode.EXTEND]
        if role != "prefill" and runner.is_generation:
            if runner.spec_algorithm.is_none():
                modes.append(ForwardMode.DECODE)
            elif runner.decode_cuda_graph_runner in (None, runner.eager_runner):
                modes.append(ForwardMode.TARGET_VERIFY)
        self._is_running = True
        for mode in modes:
            for requests in 1, 2:  # A slice of one token is contiguous, unlike one of two.
                self._run(requests, mode)
        self._is_running = False
        rank0_log(f"{BACKEND} compiled the linear layers in {time.perf_counter() - began:.1f} s.")

    def _run(self, requests: int, mode: Any) -> None:
        runner, requests = self._runner.eager_runner, get_eager_max_batch_size(requests)
        sizes = {"num_tokens_per_req": self._runner.decode_num_tokens_per_req(), "allocate_logits_buffer": False}
        with runner.model_context():
            buffers = runner._alloc_dummy_decode_buffers(requests, **sizes)
            length = 1 if mode == ForwardMode.EXTEND else None
            runner._dummy_run(requests, forward_mode_override=mode, buffers=buffers, extend_num_tokens_per_req=length)


def _first_of(tokens: Tokens) -> Tokens:
    """SGLang cuts a padded batch down to its real tokens."""
    return Tokens(*(each[:1] for each in tokens))


def _aligned(tokens: Tensor) -> Tensor:
    """Zeros, laid out as the tokens are, but with the stride of their rows rounded up."""
    start, stride = int(tokens.storage_offset()), tokens.stride(0) + -tokens.stride(0) % ALIGNMENT
    memory = tokens.new_zeros(start + len(tokens) * stride)
    return memory.as_strided(tokens.shape, (stride, tokens.stride(1)), start)


def _ever_splits(layer: Layer, dtype: torch.dtype) -> bool:
    heads, *widths = layer.pools.recurrence.shape[1:]
    v, k = (torch.empty(1, _LONGEST, heads, width, dtype=dtype, device="meta") for width in widths)
    return splits(None, k, v)
