"""The config.json of flash-linear-attention's NSA model."""

from typing import Any, ClassVar

from transformers import PretrainedConfig

_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 2048,
    "num_hidden_layers": 24,
    "num_heads": 64,
    "num_kv_heads": 4,
    "head_dim": 32,
    "qkv_bias": False,
    "block_size": 64,
    "block_counts": 16,
    "window_size": 512,
    "rope_theta": 10000.0,
    "max_position_embeddings": 2048,
    "hidden_ratio": 4,
    "intermediate_size": None,
    "hidden_act": "swish",
    "norm_eps": 1e-6,
    "attnres_block_size": None,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


class NSAConfig(PretrainedConfig):
    model_type = "nsa"
    attribute_map: ClassVar = {"num_attention_heads": "num_heads", "num_key_value_heads": "num_kv_heads"}

    def __init__(self, **fields: Any) -> None:
        fields = _DEFAULTS | fields
        for name in _DEFAULTS:
            setattr(self, name, fields.pop(name))
        self.num_kv_heads: int = self.num_kv_heads or self.num_heads
        super().__init__(**fields)

    @property
    def mlp_width(self) -> int:
        """Unless stated, two thirds of `hidden_ratio` times the hidden size, rounded up to a multiple of 256."""
        if self.intermediate_size is not None:
            return int(self.intermediate_size)
        return -(-int(self.hidden_size * (self.hidden_ratio or 4) * 2 / 3) // 256) * 256
