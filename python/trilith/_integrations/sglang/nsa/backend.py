"""The attention backend: NSA over SGLang's pool, beside one of its own backends for any dense layers."""

import os
from collections.abc import Sequence
from typing import Any

from sglang.srt.arg_groups.model_override_base import get_default_attn_backend
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend, SharedReadEnds
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from torch import Tensor

from trilith._integrations.sglang import BACKEND
from trilith._integrations.sglang.nsa.attention import SparseAttention
from trilith._integrations.sglang.nsa.refusals import check_page_size
from trilith._integrations.sglang.nsa.steps import Decode, Extend, Pages
from trilith._integrations.sglang.refusals import refusal

_DENSE_VARIABLE = "TRILITH_DENSE_BACKEND"


def create_backend(runner: Any) -> AttentionBackend:
    layers = [module for module in runner.model.modules() if isinstance(module, RadixAttention)]
    sparse = [layer for layer in layers if isinstance(layer, SparseAttention)]
    if not sparse:
        return _dense_backend(runner)
    backend = SparseBackend(runner, sparse)
    return backend if len(sparse) == len(layers) else MixedBackend(backend, _dense_backend(runner))


class SparseBackend(AttentionBackend):
    def __init__(self, runner: Any, layers: Sequence[SparseAttention]) -> None:
        self.req_to_token_pool, self.token_to_kv_pool = runner.req_to_token_pool, runner.token_to_kv_pool
        self.runner_ids = runner.runner_ids
        self.forward_metadata: Decode | Extend | None = None
        self._page_size: int = self.token_to_kv_pool.page_size
        self._pages = {layer.layer_id: self._pages_of(layer, runner.dtype) for layer in layers}

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        """A decode graph records its planning, so a replay needs nothing from the host. A prefill plans eagerly."""
        batch, mode = forward_batch, forward_batch.forward_mode
        requests = self.req_to_token_pool.req_to_token, batch.req_pool_indices, batch.seq_lens
        if mode.is_idle():
            self.forward_metadata = None
        elif mode.is_decode():
            self.forward_metadata = Decode.plan(*requests, batch.out_cache_loc, self._page_size)
        else:
            counts = batch.extend_seq_lens, batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu
            self.forward_metadata = Extend.plan(*requests, *counts, self._page_size)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """There is none: a step's tables are temporaries of its graph."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def forward_extend(
        self, q: Tensor, k: Tensor, v: Tensor, layer: Any, forward_batch: Any, save_kv_cache: bool, *, gates: Tensor
    ) -> Tensor:
        assert self.forward_metadata is not None
        # SGLang cuts the padding rows of a prefill graph from q, k and v, but not from keywords that it does not know.
        q, gates = q.view(-1, layer.tp_q_head_num, layer.qk_head_dim), gates[: len(q)]
        return self.forward_metadata.attend(q, k, v, gates, self._pages[layer.layer_id], layer._sparsity).flatten(1)

    forward_decode = forward_extend

    def _pages_of(self, layer: SparseAttention, dtype: object) -> Pages:
        check_page_size(self._page_size, layer._sparsity.block_size)
        stored = self.kv_layers.read(layer.layer_id)
        pool = stored.view
        if type(pool) is not MHATokenToKVPool or pool.is_quantized_kv_cache or pool.dtype != dtype:
            found, expected = f"{type(pool).__name__} of {pool.dtype}", f"auto, for an MHATokenToKVPool of {dtype}"
            raise refusal("--kv-cache-dtype", found, expected, "the kernels read keys in the model's own type")
        if pool.kv_cache_layout != "nhd":
            variable = "SGLANG_USE_HND_KVCACHE" if pool.use_hnd else "SGLANG_AITER_KV_CACHE_LAYOUT"
            reason = "the kernels read [slots, heads, width]"
            raise refusal(variable, f"the layout {pool.kv_cache_layout}", "the variable to be unset", reason)
        return Pages.over(stored.key(), stored.value(), self._page_size, layer._sparsity.block_size)


class MixedBackend(AttentionBackend):
    """Prepares both backends for every batch, and hands each layer to its own."""

    def __init__(self, sparse: SparseBackend, dense: AttentionBackend) -> None:
        self._sparse, self._dense = self.attn_backend_list = [sparse, dense]
        self.req_to_token_pool, self.token_to_kv_pool = sparse.req_to_token_pool, sparse.token_to_kv_pool
        self.runner_ids = sparse.runner_ids
        self.extend_dummy_seqs_capped_by_req_pool = dense.extend_dummy_seqs_capped_by_req_pool

    def forward(self, q: Tensor, k: Tensor, v: Tensor, layer: RadixAttention, *arguments: Any, **keywords: Any) -> Any:
        backend = self._sparse if isinstance(layer, SparseAttention) else self._dense
        return backend.forward(q, k, v, layer, *arguments, **keywords)

    def init_forward_metadata(self, forward_batch: Any) -> None:
        for backend in self.attn_backend_list:
            backend.init_forward_metadata(forward_batch)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        for backend in self.attn_backend_list:
            backend.init_forward_metadata_in_graph(forward_batch)

    def shared_read_ends(self, fm: Any) -> Any:
        return SharedReadEnds.max_of(backend.shared_read_ends(fm) for backend in self.attn_backend_list)

    # The sparse backend has no part in the rest.

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        self._dense.init_forward_metadata_out_graph(forward_batch, in_capture=in_capture)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        self._dense.init_cuda_graph_state(max_bs, max_num_tokens)

    def init_prefill_cuda_graph_state(self, **sizes: int) -> None:
        self._dense.init_prefill_cuda_graph_state(**sizes)

    def on_after_cuda_graph_warmup(self) -> None:
        self._dense.on_after_cuda_graph_warmup()

    def get_cuda_graph_seq_len_fill_value(self) -> Any:
        return self._dense.get_cuda_graph_seq_len_fill_value()

    def get_fused_kv_write_buffers(self, layer: RadixAttention, forward_batch: Any) -> Any:
        return self._dense.get_fused_kv_write_buffers(layer, forward_batch)

    def requires_eager_metadata_for(self, forward_mode: Any) -> Any:
        return self._dense.requires_eager_metadata_for(forward_mode)

    def window_capacity_children(self) -> list[AttentionBackend]:
        return [self._dense]


def _dense_backend(runner: Any) -> AttentionBackend:
    name = os.environ.get(_DENSE_VARIABLE)
    if not name and runner.device == "cpu":
        name = "torch_native"
    elif not name:
        name = get_default_attn_backend(runner.server_args, runner.use_mla_backend, runner.model_config)
    if name not in (choices := sorted(ATTENTION_BACKENDS.keys() - {BACKEND})):
        raise refusal(_DENSE_VARIABLE, name, f"one of {', '.join(choices)}", "it serves the layers that are not NSA")
    return ATTENTION_BACKENDS[name](runner)
