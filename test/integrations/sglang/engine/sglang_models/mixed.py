"""A model whose config lists layers with dense attention."""

from sglang.srt.layers.radix_attention import RadixAttention

from trilith._integrations.sglang.nsa.model import NSAForCausalLM


class UngatedAttention(RadixAttention):
    def forward(self, q, k, v, forward_batch, *, gates):
        return super().forward(q, k, v, forward_batch)


class MixedForCausalLM(NSAForCausalLM):
    def __init__(self, config, quant_config=None):
        super().__init__(config)
        sizes = config.num_heads, config.head_dim, config.head_dim**-0.5, config.num_kv_heads
        for number in config.dense_layers:
            self.model.layers[number].attn.attn = UngatedAttention(*sizes, number)


EntryClass = MixedForCausalLM
