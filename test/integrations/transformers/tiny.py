"""A tiny model of each type, with a delta layer and one of attention. Their convolutions have the same widths."""

import torch
import transformers
from torch import nn

from trilith._integrations.transformers.models import MODELS
from trilith._torch.accuracy import relative_error

VOCABULARY, PAD = 48, 0
_COMMON = dict(
    vocab_size=VOCABULARY,
    hidden_size=32,
    intermediate_size=32,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=2,
    layer_types=["linear_attention", "full_attention"],
    pad_token_id=PAD,
    bos_token_id=None,
    eos_token_id=None,
)
_LATENT = dict(kv_lora_rank=16, qk_nope_head_dim=16, qk_rope_head_dim=8, v_head_dim=16, mlp_layer_types=["dense"] * 2)
_KDA = dict(_LATENT, linear_num_heads=2, linear_head_dim=32)
_GLM = dict(
    _KDA,
    layer_types=["linear_attention", "indexed_attention"],
    q_lora_rank=16,
    qk_rope_head_dim=0,
    index_head_dim=16,
    index_n_heads=2,
    index_topk=256,
    hc_mult=2,
    hc_sinkhorn_iters=2,
)
_GDN = dict(
    head_dim=16, linear_num_key_heads=1, linear_key_head_dim=16, linear_num_value_heads=2, linear_value_head_dim=16
)
_EXPERTS = dict(_GDN, num_experts=2, num_experts_per_tok=2, moe_intermediate_size=8, shared_expert_intermediate_size=8)
_QWEN4 = dict(
    layer_types=["linear_attention", "indexed_attention"],
    hc_count=2,
    hc_lowrank=8,
    indexer_n_heads=2,
    indexer_kv_heads=1,
    indexer_head_dim=16,
    indexer_budget=256,
    indexer_compress_ratio=4,
)
_NGRAMS = dict(
    ple_layer_ids=[1],
    ple_embed_dim=16,
    heads_per_ngram=2,
    ngram_vocab_size_base=64,
    split_ngram_parts=1,
    eos_token_id=1,
)
_VISION = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=32)

_MODELS = {
    "bailing_hybrid": ("BailingHybrid", dict(_LATENT, head_dim=32)),
    "glm5_next": ("Glm5Next", _GLM),
    "kimi_linear": ("KimiLinear", _KDA),
    "lara_mini": ("LaraMini", _EXPERTS),
    "olmo_hybrid": ("OlmoHybrid", _GDN | dict(linear_key_head_dim=12, linear_value_head_dim=24)),
    "qwen3_5": ("Qwen3_5", _GDN),
    "qwen3_5_moe": ("Qwen3_5Moe", _EXPERTS),
    "qwen3_next": ("Qwen3Next", _EXPERTS | dict(linear_num_key_heads=2, linear_num_value_heads=4)),
    "qwen4": ("Qwen4", _GDN | _QWEN4 | dict(output_gate_type="sigmoid")),
    "qwen4_exp": ("Qwen4Exp", _EXPERTS | _QWEN4 | _NGRAMS),
    "qwen4_moe": ("Qwen4Moe", _EXPERTS | _QWEN4 | _NGRAMS),
}


def build(model_type, seed=0, **changes):
    """Its weights are large enough, and its gates slow enough, for the state to decide the tokens."""
    torch.manual_seed(seed)
    name, options = _MODELS[model_type]
    options = _COMMON | options | changes | dict(initializer_range=0.2)
    if model_type == "glm5_next":
        kind = transformers.Glm5NextForConditionalGeneration
        config = kind.config_class(text_config=options, vision_config=_VISION | dict(projection_intermediate_size=16))
    else:
        kind = getattr(transformers, f"{name}ForCausalLM")
        config = kind.config_class(**options)
    model = kind(config).eval()
    model.generation_config.eos_token_id = None
    for name, parameter in model.named_parameters():
        if name.endswith(("A_log", "o_norm.weight", "attn.norm.weight", "conv1d.weight")):
            nn.init.uniform_(parameter, -0.5, 1)
        elif name.endswith("dt_bias"):
            nn.init.uniform_(parameter, -5, -1)
    return model


def delta_layer(model):
    names = {each.layer for each in MODELS.values()}
    return next(each for each in model.modules() if type(each).__name__ in names)


def prompts(*lengths, device="cpu"):
    """Padded on the left."""
    longest = max(lengths)
    ids = torch.randint(2, VOCABULARY, (len(lengths), longest), generator=torch.Generator().manual_seed(longest))
    mask = (torch.arange(longest) >= longest - torch.tensor(lengths)[:, None]).long()
    return {"input_ids": ids.where(mask.bool(), PAD).to(device), "attention_mask": mask.to(device)}


def train(model, **inputs):
    """The logits, and each parameter's gradient."""
    model.train().zero_grad()
    output = model(**inputs, labels=inputs["input_ids"])
    output.loss.backward()
    gradients = {name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None}
    model.eval()
    return {"logits": output.logits.detach(), **gradients}


def generate(model, count=3, **inputs):
    """The tokens, and the logits of each step."""
    options = dict(max_new_tokens=count, do_sample=False, output_logits=True, return_dict_in_generate=True)
    output = model.generate(**inputs, **options)
    return {"tokens": output.sequences, "logits": torch.stack(output.logits)}


def assert_same(found, expected):
    """In float32. transformers' own rounding errors are a good part of the difference."""
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        if value.is_floating_point():
            assert relative_error(found[name].cpu(), value) < 2e-4, name
        else:
            assert torch.equal(found[name].cpu(), value), name
