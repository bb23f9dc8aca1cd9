"""A model in transformers gives the same tokens before and after `trilith.patch_transformers()`.

It needs `pip install "trilith[transformers]"`. Name a checkpoint, such as Qwen/Qwen3.5-0.8B, or it builds a tiny
Qwen3.5 with random weights. Without a GPU the kernels run on the emulator, which is slow at a real model's size.
"""

import argparse
from contextlib import nullcontext

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3_5TextConfig

import trilith

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("checkpoint", nargs="?", help="a name on the Hugging Face hub, or a folder")
parser.add_argument("--prompt", default="The capital of France is")
parser.add_argument("--tokens", type=int, default=6, help="how many to generate")
options = parser.parse_args()

if options.checkpoint:
    # In 16 bits, any two implementations round differently enough to part at a close choice.
    model = AutoModelForCausalLM.from_pretrained(options.checkpoint, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(options.checkpoint)
    prompt, show = tokenizer.encode(options.prompt), tokenizer.decode
else:
    torch.manual_seed(0)
    sizes = dict(vocab_size=256, hidden_size=32, intermediate_size=32, num_hidden_layers=2, initializer_range=0.2)
    heads = dict(linear_num_key_heads=1, linear_key_head_dim=16, linear_num_value_heads=2, linear_value_head_dim=16)
    config = Qwen3_5TextConfig(**sizes, **heads, layer_types=["linear_attention", "full_attention"])
    model, prompt, show = AutoModelForCausalLM.from_config(config), list(options.prompt.encode()), str

has_gpu = torch.cuda.is_available()
model.eval().to("cuda" if has_gpu else "cpu")


def generate() -> list[int]:
    ids = torch.tensor([prompt], device=model.device)
    return model.generate(ids, max_new_tokens=options.tokens, do_sample=False)[0, len(prompt) :].tolist()


theirs = generate()
print("patched:", *trilith.patch_transformers())
with nullcontext() if has_gpu else trilith.emulate("sm_80") as run:
    ours = generate()
trilith.unpatch_transformers()

print("transformers:", show(theirs))
print("trilith:     ", show(ours))
assert ours == theirs
assert has_gpu or run.instructions, "the model has no layer that trilith patches"
