"""Softmax attention over SGLang's pool, for the other layers of a hybrid model.

Unlike SGLang's `torch_native`, it verifies drafts, takes latent keys, and reads nothing on the host.
"""

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from torch.nn import functional


class PlainAttention(AttentionBackend):
    def __init__(self, runner):
        self.req_to_token_pool, self.token_to_kv_pool = runner.req_to_token_pool, runner.token_to_kv_pool
        self.runner_ids, self.is_latent = runner.runner_ids, runner.use_mla_backend

    def init_forward_metadata(self, forward_batch):
        pass

    def init_cuda_graph_state(self, max_bs, max_num_tokens):
        pass

    def get_cuda_graph_seq_len_fill_value(self):
        return 1

    def forward_extend(self, q, k, v, layer, batch, save_kv_cache=True, **_):
        self.kv_layers.layer(layer.layer_id).store(layer, KVWriteLoc(batch.out_cache_loc), k, v)
        stored = self.kv_layers.read(layer.layer_id)
        keys, values = stored.key(), stored.key()[..., : layer.v_head_dim] if self.is_latent else stored.value()
        owners, positions = places(batch, len(q))
        if layer.attn_type == AttentionType.ENCODER_ONLY:  # a block of drafts
            positions = batch.seq_lens[owners] + batch.spec_info.draft_token_num - 1
        slots = self.req_to_token_pool.req_to_token[batch.req_pool_indices[owners]]
        visible = torch.arange(slots.shape[1]) <= positions[:, None]
        keys, values = (
            each[slots].float().where(visible[..., None, None], 0).transpose(1, 2) for each in (keys, values)
        )
        queries = q.reshape(len(q), layer.tp_q_head_num, 1, -1).float()
        output = functional.scaled_dot_product_attention(
            queries, keys, values, visible[:, None, None], scale=layer.scaling, enable_gqa=True
        )
        return output.flatten(1).to(q.dtype)

    forward_decode = forward_extend


def places(batch, tokens):
    """Each token's request, and its position there."""
    if batch.forward_mode.is_decode():
        return torch.arange(tokens), batch.seq_lens - 1
    if not batch.forward_mode.is_target_verify():
        counts, cached = batch.extend_seq_lens, batch.extend_prefix_lens
    elif batch.ragged_verify_layout is not None:
        counts, cached = batch.ragged_verify_layout.verify_lens, batch.seq_lens
    else:
        counts, cached = torch.full_like(batch.seq_lens, batch.spec_info.draft_token_num), batch.seq_lens
    ends, numbers = counts.cumsum(0), torch.arange(tokens)
    owners = torch.searchsorted(ends, numbers, right=True).clamp(max=len(cached) - 1)
    return owners, numbers - (ends - counts)[owners] + cached[owners]
