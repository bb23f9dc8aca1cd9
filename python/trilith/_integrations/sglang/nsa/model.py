"""flash-linear-attention's NSA language model, from SGLang's layers. The parameters keep the checkpoint's names."""

from collections.abc import Iterable
from typing import Any

import torch
from sglang.srt.layers.activation import SiluAndMul
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
)
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.layers.rotary_embedding import get_rope
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from sglang.srt.model_loader.weight_utils import default_weight_loader
from sglang.srt.runtime_context import get_model, get_parallel
from torch import Tensor, nn

from trilith._integrations.sglang.nsa.attention import SparseAttention
from trilith._integrations.sglang.nsa.config import NSAConfig

# The projections that run as one, and the name that SGLang gives each part.
_FUSED: dict[str, dict[str, str | int]] = {
    "qkv_proj": {"q_proj": "q", "k_proj": "k", "v_proj": "v"},
    "gate_up_proj": {"gate_proj": 0, "up_proj": 1},
}


class NSAForCausalLM(nn.Module):
    def __init__(self, config: NSAConfig, quant_config: None = None) -> None:
        super().__init__()
        self.config, self.model = config, _Decoder(config)
        tied = config.tie_word_embeddings
        self.lm_head = self.model.embeddings if tied else ParallelLMHead(config.vocab_size, config.hidden_size)
        self.logits_processor = LogitsProcessor(config)
        self._has_weights = get_model().load_format not in ("auto", "safetensors", "pt")  # Others bypass the loader.

    @torch.no_grad()
    def forward(
        self, input_ids: Tensor, positions: Tensor, forward_batch: Any, input_embeds: Tensor | None = None
    ) -> Any:
        states = self.model(input_ids, positions, forward_batch, input_embeds)
        return self.logits_processor(input_ids, states, self.lm_head, forward_batch)

    def get_input_embeddings(self) -> Any:
        return self.model.embeddings

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """The first call must bring every weight. Later ones, which update a running server, may bring any."""
        places, loaded = self._places(), set()
        for name, weight in weights:
            if name == "lm_head.weight" and self.config.tie_word_embeddings:
                continue
            if name not in places:
                raise ValueError(f"the checkpoint has {name}, for which its config.json gives the model no place")
            parameter, *part = places[name]
            getattr(parameter, "weight_loader", default_weight_loader)(parameter, weight, *part)
            loaded.add(name)
        if not self._has_weights and (missing := sorted(places.keys() - loaded)):
            raise ValueError(f"the checkpoint lacks {len(missing)} of the model's weights, such as {missing[0]}")
        self._has_weights = True

    def _places(self) -> dict[str, tuple[Any, ...]]:
        """For each name in a checkpoint, its parameter and which part of it, if not the whole."""
        places: dict[str, tuple[Any, ...]] = {}
        for name, parameter in self.named_parameters():
            if (module := name.split(".")[-2]) in _FUSED:
                places |= {name.replace(module, source): (parameter, part) for source, part in _FUSED[module].items()}
            else:
                places[name] = (parameter,)
        return places


class _Decoder(nn.Module):
    def __init__(self, config: NSAConfig) -> None:
        super().__init__()
        self.embeddings = VocabParallelEmbedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(_Block(config, number) for number in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, eps=config.norm_eps)

    def forward(
        self, input_ids: Tensor, positions: Tensor, forward_batch: Any, input_embeds: Tensor | None = None
    ) -> Any:
        x, residual = self.embeddings(input_ids) if input_embeds is None else input_embeds, None
        for layer in self.layers:
            x, residual = layer(x, residual, positions, forward_batch)
        return self.norm(x, residual)[0]


class _Block(nn.Module):
    def __init__(self, config: NSAConfig, number: int) -> None:
        super().__init__()
        self.attn_norm, self.mlp_norm = (RMSNorm(config.hidden_size, eps=config.norm_eps) for _ in range(2))
        self.attn, self.mlp = _Attention(config, number), _MLP(config)

    def forward(self, x: Tensor, residual: Tensor | None, positions: Tensor, batch: Any) -> tuple[Tensor, Tensor]:
        """Each norm first adds the residual, and returns that sum as the next one."""
        x, stream = (self.attn_norm(x), x) if residual is None else self.attn_norm(x, residual)
        x, stream = self.mlp_norm(self.attn(x, positions, batch), stream)
        return self.mlp(x), stream


class _Attention(nn.Module):
    def __init__(self, config: NSAConfig, number: int) -> None:
        super().__init__()
        hidden, width, ranks = config.hidden_size, config.head_dim, get_parallel().tp_size
        heads, groups = config.num_heads // ranks, config.num_kv_heads // ranks
        self._widths = [heads * width, groups * width, groups * width]
        self.qkv_proj = QKVParallelLinear(hidden, width, config.num_heads, config.num_kv_heads, bias=config.qkv_bias)
        self.g_proj = ColumnParallelLinear(hidden, 3 * config.num_heads, bias=False)
        self.o_proj = RowParallelLinear(config.num_heads * width, hidden, bias=False)
        self.rotary = get_rope(width, width, config.max_position_embeddings, config.rope_theta)
        self.attn = SparseAttention(
            heads,
            width,
            width**-0.5,
            groups,
            number,
            block_size=config.block_size,
            block_counts=config.block_counts,
            window_size=config.window_size or 0,
        )

    def forward(self, x: Tensor, positions: Tensor, batch: Any) -> Any:
        q, k, v = self.qkv_proj(x)[0].split(self._widths, -1)
        gates = self.g_proj(x)[0].sigmoid().unflatten(1, (-1, 3))
        return self.o_proj(self.attn(*self.rotary(positions, q, k), v, batch, gates=gates))[0]


class _MLP(nn.Module):
    def __init__(self, config: NSAConfig) -> None:
        super().__init__()
        self.gate_up_proj = MergedColumnParallelLinear(config.hidden_size, [config.mlp_width] * 2, bias=False)
        self.down_proj = RowParallelLinear(config.mlp_width, config.hidden_size, bias=False)
        self.activation = SiluAndMul()

    def forward(self, x: Tensor) -> Any:
        return self.down_proj(self.activation(self.gate_up_proj(x)[0]))[0]
