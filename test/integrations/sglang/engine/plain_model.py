"""FLA's NSA language model in plain PyTorch, with no cache: it writes the checkpoints and gives the right logits."""

import json

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

from trilith.nsa import NativeSparseAttention

# Lists of 4 blocks, of which 3 are forced, so that the ranking decides the result from the 33rd token on.
ATTENTION = {
    "hidden_size": 32,
    "num_heads": 8,
    "num_kv_heads": 2,
    "head_dim": 16,
    "qkv_bias": True,
    "block_size": 8,
    "block_counts": 4,
    "window_size": 6,
    "rope_theta": 500.0,
}
VOCABULARY, MLP_WIDTH = 48, 256


class DenseAttention(NativeSparseAttention):
    def attend(self, q, k, v, gates, cu_seqlens):
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


class Block(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.attn, hidden = attention, attention.hidden_size
        self.attn_norm, self.mlp_norm = nn.RMSNorm(hidden, 1e-6), nn.RMSNorm(hidden, 1e-6)
        shapes = {"gate_proj": (hidden, MLP_WIDTH), "up_proj": (hidden, MLP_WIDTH), "down_proj": (MLP_WIDTH, hidden)}
        self.mlp = nn.ModuleDict({name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()})

    def forward(self, x):
        x = x + self.attn(self.attn_norm(x))[0]
        normed = self.mlp_norm(x)
        return x + self.mlp.down_proj(functional.silu(self.mlp.gate_proj(normed)) * self.mlp.up_proj(normed))


class PlainModel(nn.Module):
    def __init__(self, layers=2, dense_layers=(), tied=False, **changes):
        super().__init__()
        torch.manual_seed(0)
        sizes = ATTENTION | changes
        hidden = sizes["hidden_size"]
        self.config = sizes | {
            "architectures": ["NSAForCausalLM"],
            "model_type": "nsa",
            "num_hidden_layers": layers,
            "vocab_size": VOCABULARY,
            "max_position_embeddings": 512,
            "eos_token_id": None,
            "tie_word_embeddings": tied,
        }
        if dense_layers:
            self.config |= {"architectures": ["MixedForCausalLM"], "dense_layers": dense_layers}
        kinds = [DenseAttention if number in dense_layers else NativeSparseAttention for number in range(layers)]
        blocks = nn.Sequential(*(Block(kind(**sizes)) for kind in kinds))
        parts = {"embeddings": nn.Embedding(VOCABULARY, hidden), "layers": blocks, "norm": nn.RMSNorm(hidden, 1e-6)}
        self.model, self.lm_head = nn.ModuleDict(parts), nn.Linear(hidden, VOCABULARY, bias=False)
        for parameter in self.parameters():  # Large enough for attention to be sharp, and to matter to the logits.
            nn.init.normal_(parameter, std=1 if parameter.dim() == 1 else parameter.shape[1] ** -0.5)
        if tied:
            self.lm_head.weight = self.model.embeddings.weight
        self.double()

    @torch.no_grad()
    def forward(self, tokens):
        states = self.model.layers(self.model.embeddings(torch.tensor([tokens])))
        return self.lm_head(self.model.norm(states))[0]

    def weights(self):
        return {name: parameter.detach().float() for name, parameter in self.named_parameters()}

    def save(self, folder, **changes):
        (folder / "config.json").write_text(json.dumps(self.config | changes))
        save_file(self.weights(), folder / "model.safetensors")
        return str(folder)


def prompt(length, seed):
    return torch.randint(VOCABULARY, (length,), generator=torch.Generator().manual_seed(seed)).tolist()
