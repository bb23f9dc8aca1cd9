"""Tiny checkpoints with random weights. Each has linear layers on both sides of a layer of softmax attention."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from sglang.srt.model_loader import loader

VOCABULARY, HIDDEN, DRAFTS = 48, 32, 3
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "max_position_embeddings": 320,
    "rms_norm_eps": 1e-5,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
_LATENT = {
    "num_key_value_heads": 2,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
}
_KDA = {"num_heads": 2, "head_dim": 16, "short_conv_kernel_size": 4, "kda_layers": [1, 3], "full_attn_layers": [2]}

CONFIGS = {
    "Kimi-Linear": _COMMON
    | _LATENT
    | {
        "architectures": ["KimiLinearForCausalLM"],
        "model_type": "kimi_linear",
        "linear_attn_config": _KDA,
        "first_k_dense_replace": 3,
        "mla_use_nope": True,
    },
    "Kimi K3": {
        "architectures": ["KimiK3ForConditionalGeneration"],
        "model_type": "kimi_k3",
        "language_model_only": True,
        "text_config": _COMMON
        | _LATENT
        | {
            "linear_attn_config": _KDA | {"gate_lower_bound": -5.0, "use_full_rank_gate": True},
            "num_experts": 2,
            "first_k_dense_replace": 3,
            "mla_use_nope": True,
        },
    },
    "GLM": {
        "architectures": ["Glm5NextForConditionalGeneration"],
        "model_type": "glm5_next",
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "num_heads": 2,
            "intermediate_size": 16,
            "out_hidden_size": HIDDEN,
            "projection_intermediate_size": 16,
            "swiglu_limit": 10.0,
        },
        "text_config": _COMMON
        | _LATENT
        | {
            "linear_attn_config": _KDA | {"kda_layers": [0, 2], "full_attn_layers": [1], "gate_lower_bound": -5.0},
            "q_lora_rank": 16,
            "qk_rope_head_dim": 0,
            "first_k_dense_replace": 3,
            "num_nextn_predict_layers": 0,
        },
    },
    "Ling": _COMMON
    | _LATENT
    | {
        "architectures": ["BailingMoeV3ForCausalLM"],
        "model_type": "bailing_hybrid",
        "head_dim": 16,
        "layer_group_size": [1, 0, 1],
        "short_conv_kernel_size": 4,
        "no_kda_lora": True,
        "kda_safe_gate": True,
        "kda_lower_bound": -5.0,
        "use_mla_nope": True,
        "qk_rope_head_dim": 0,
        "first_k_dense_replace": 3,
    },
    "Qwen3.5": _COMMON
    | {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "full_attention_interval": 2,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 32,
        "linear_conv_kernel_dim": 4,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.25},
    },
}
HYBRIDS = list(CONFIGS)
CONFIGS["Qwen3"] = _COMMON | {  # as a target with no linear layers
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "num_key_value_heads": 2,
    "head_dim": 16,
}
_DRAFT = _COMMON | {
    "architectures": ["Qwen3DSparkModel"],
    "model_type": "qwen3",
    "num_hidden_layers": 1,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "block_size": DRAFTS,
    "mask_token_id": 0,
    "target_layer_ids": [0, 1],
    "num_target_layers": 3,
    "markov_rank": VOCABULARY,
    "enable_confidence_head": True,
}
_IN_TRANSFORMERS = ("Kimi-Linear", "Qwen3.5", "Qwen3")


def randomize(model, *_, **__):
    """Large enough for every layer to matter to the logits, with states that last from a few tokens to hundreds."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        values = torch.randn(parameter.shape, generator=generator)
        if "dt_bias" in name:
            values = values - 4
        elif "A_log" in name or "norm" in name:
            values = values / 4 + ("norm" in name)
        elif "embed" not in name:
            values = values * parameter.shape[-1] ** -0.5
        parameter.data.copy_(values)


def save(name, folder, **changes):
    """Returns the server's options, and transformers' logits as a function of the tokens, if it has the model."""
    config = CONFIGS[name] | changes
    folder.mkdir(exist_ok=True)
    if name not in _IN_TRANSFORMERS:
        (folder / "config.json").write_text(json.dumps(config))
        loader.initialize_dummy_weights = randomize
        return {"load_format": "dummy"}, None
    kind = getattr(transformers, config["architectures"][0])
    model = kind(kind.config_class(**config)).eval().requires_grad_(False)
    randomize(model)
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    weights = load_file(folder / "model.safetensors")  # It saves even a dense MLP under the experts' name.
    save_file(
        {key.replace("block_sparse_moe", "mlp"): each.clone() for key, each in weights.items()},
        folder / "model.safetensors",
    )
    return {}, lambda tokens: model(torch.tensor([tokens]), use_cache=False).logits[0]


def save_draft(folder, head="vanilla", **changes):
    """Returns the server's options for a DSpark draft of `DRAFTS` tokens."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(_DRAFT | {"markov_head_type": head} | changes))
    loader.initialize_dummy_weights = randomize
    return {
        "speculative_algorithm": "DSPARK",
        "speculative_draft_model_path": str(folder),
        "speculative_draft_load_format": "dummy",
    }
