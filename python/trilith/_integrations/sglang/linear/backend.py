"""The backend that SGLang calls between a linear layer's projections.

Its base class resolves slots, keeps the tables of the decode graphs, and copies states for the prefix cache while
decoding. SGLang also commits the accepted drafts' states itself.
"""

from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.attention.hybrid_linear_attn_backend import MambaAttnBackendBase
from sglang.srt.layers.attention.linear.utils import (
    build_verify_intermediate_state_indices,
    select_verify_intermediate_state_indices,
)
from sglang.srt.layers.attention.mamba.mamba2_metadata import ForwardMetadata
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from sglang.srt.runtime_context import get_exec, get_memory, get_parallel
from sglang.srt.utils.log_utils import rank0_log
from torch import Tensor
from torch.nn import functional

from trilith._integrations.sglang import BACKEND
from trilith._integrations.sglang.linear import handoffs
from trilith._integrations.sglang.linear.steps import NULL_SLOT, Decode, Layer, Prefill, States, Tokens, Verify
from trilith._integrations.sglang.linear.warm_up import WarmUp
from trilith._integrations.sglang.options import nothing_to_replace
from trilith.kda import tree_parents


class LinearBackend(MambaAttnBackendBase):
    needs_cpu_seq_lens = False
    supports_ragged_verify_graph = True

    def __init__(self, runner: Any, *, is_kda: bool) -> None:
        super().__init__(runner)
        self._is_kda, self._has_snapshots = is_kda, get_exec().mamba.enable_mamba_extra_buffer
        requests = self.req_to_token_pool.size
        self.verify_intermediate_state_indices = build_verify_intermediate_state_indices(requests, self.device)
        self.prefill_graph_max_seqs: int = envs.SGLANG_KDA_PREFILL_GRAPH_MAX_SEQS.get()
        self._prefill: Prefill | None = None
        self._is_in_graph = False
        self._warm_up = WarmUp(runner)
        if layers := sum(isinstance(module, RadixLinearAttention) for module in runner.model.modules()):
            kind = "KDA" if is_kda else "the gated delta rule"
            rank0_log(f"{BACKEND} replaces the prefill, decoding and verification of {layers} layers of {kind}.")
            self._warm_up.schedule()
        elif runner.spec_algorithm.is_none() and get_parallel().pp_size == 1:
            raise nothing_to_replace()

    # Planning a batch

    def init_forward_metadata(self, forward_batch: Any) -> None:
        mode = forward_batch.logical_forward_mode
        self._is_in_graph = False
        if mode.is_extend() and not mode.is_target_verify():
            self._begin(self._plan(forward_batch), forward_batch.mamba_track_indices)
        else:
            super().init_forward_metadata(forward_batch)

    def _plan(self, batch: Any) -> Prefill:
        slots = self.req_to_token_pool.get_mamba_indices(batch.req_pool_indices).int()
        boundaries = functional.pad(batch.extend_seq_lens.cumsum(0, dtype=torch.int32), (1, 0))
        if not self._has_snapshots:
            return Prefill(slots, boundaries)
        if (offsets := batch.mamba_track_aligned_lens()) is None:  # The same kernels serve a batch that wants none.
            nowhere = torch.full_like(slots, NULL_SLOT)
            return Prefill(slots, boundaries, nowhere, nowhere)
        places = torch.where(batch.mamba_track_mask, batch.mamba_track_indices, NULL_SLOT)
        return Prefill(slots, boundaries, offsets.int(), places.int())

    def _begin(self, prefill: Prefill, tracked: Tensor | None) -> None:
        self._prefill = prefill
        self.forward_metadata = ForwardMetadata(
            query_start_loc=prefill.boundaries, mamba_cache_indices=prefill.slots, mamba_track_indices=tracked
        )

    # Prefill graphs. As under SGLang's own kernels, they record KDA's layers, and break at the gated delta rule's.

    def supports_prefill_graph_extend(self) -> bool:
        memory = get_memory()
        # A graph would not wait for states that are on their way from the host.
        loads_states = memory.enable_hierarchical_cache or memory.enable_unified_cache_external_linker
        return self._is_kda and not loads_states and not envs.SGLANG_DISABLE_KDA_PREFILL_GRAPH_EXTEND.get()

    def prefill_graph_extend_active(self) -> bool:
        return self._is_in_graph

    def init_prefill_graph_metadata(self, forward_batch: Any) -> Prefill:
        """The tables of one graph, which serves any batch of up to that many tokens."""
        requests = max(1, min(forward_batch.extend_num_tokens, self.prefill_graph_max_seqs))
        sizes = (requests, requests + 1, requests, requests) if self._has_snapshots else (requests, requests + 1)
        tables = Prefill(*(torch.empty(size, dtype=torch.int32, device=self.device) for size in sizes))
        self.refresh_prefill_graph_metadata(tables, forward_batch)
        return tables

    def refresh_prefill_graph_metadata(self, tables: Prefill, forward_batch: Any) -> None:
        """Requests past the batch's are empty, and have the null slot."""
        plan = self._plan(forward_batch)
        for table, values in zip(tables, plan, strict=True):
            if table is not None and values is not None:
                table[: len(values)] = values
                table[len(values) :] = values[-1] if table is tables.boundaries else NULL_SLOT
        self._begin(tables, tables.snapshot_slots)
        self._is_in_graph = True

    # Running a layer

    def forward_decode(self, layer: Any, forward_batch: Any, mixed_qkv: Any, a: Tensor, b: Tensor, **_: Any) -> Any:
        cache, slots = self.state_layer_cache(layer.layer_id), self.forward_metadata.mamba_cache_indices
        tokens, output_gate = handoffs.tokens_of(layer, mixed_qkv, a, b)
        step, parameters = Decode(slots), self._layer(layer, cache)
        self._warm_up.rehearse_decode(step, parameters, tokens)
        output = step.run(parameters, tokens, handoffs.take_norm(layer))
        self._track_mamba_state_decode(forward_batch, cache.conv[0], cache.temporal, slots, layer.layer_id)
        return output if output_gate is None else (output, output_gate)

    def forward_extend(self, layer: Any, forward_batch: Any, mixed_qkv: Any, a: Tensor, b: Tensor, **rest: Any) -> Any:
        cache, (tokens, _) = self.state_layer_cache(layer.layer_id), handoffs.tokens_of(layer, mixed_qkv, a, b)
        if not len(mixed_qkv):  # An idle data-parallel rank verifies a batch of no requests.
            return mixed_qkv.new_empty(1, 0, layer.num_v_heads, layer.head_v_dim)
        parameters = self._layer(layer, cache)
        if forward_batch.forward_mode.is_target_verify():
            return self._verify(parameters, tokens, cache, forward_batch)
        assert self._prefill is not None
        self._warm_up.rehearse_prefill(self._prefill, parameters, tokens)
        return self._prefill.run(parameters, tokens, rest.get("linear_attn_output"))

    def _verify(self, layer: Layer, tokens: Tokens, cache: Any, batch: Any) -> Tensor:
        metadata = self.forward_metadata
        count = min(len(metadata.query_start_loc) - 1, len(metadata.mamba_cache_indices))  # Either may be padded.
        slots = metadata.mamba_cache_indices[:count]
        rows = select_verify_intermediate_state_indices(
            self.verify_intermediate_state_indices,
            batch.req_pool_indices,
            lambda: slots >= 0,
            self.req_to_token_pool.size,
        )
        parents = None
        if metadata.retrieve_next_token is not None:
            links = metadata.retrieve_next_token, metadata.retrieve_next_sibling
            parents = tree_parents(*(each[:count].int() for each in links))  # in the type that a graph's tables have
        step = Verify(slots, metadata.query_start_loc[: count + 1], rows[:count], parents)
        drafts = self._states(cache.intermediate_conv_window[0], cache.intermediate_ssm)
        self._warm_up.rehearse_verify(step, layer, tokens, drafts)
        return step.run(layer, tokens, drafts)

    def _layer(self, layer: Any, cache: Any) -> Layer:
        parameters = layer.conv_weights, layer.bias, layer.activation, layer.A_log, layer.dt_bias, layer.lower_bound
        return Layer(self._is_kda, *parameters, self._states(cache.conv[0], cache.temporal))

    def _states(self, convolution: Tensor, recurrence: Tensor) -> States:
        """For KDA, SGLang stores the convolution's states with the channels last."""
        return States(convolution.mT if self._is_kda else convolution, recurrence)
