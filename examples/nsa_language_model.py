"""Trains a small byte-level language model with NSA or KDA on the source of Python's standard library.

On a GPU it trains twice, from the same weights on the same batches: with trilith's kernels, and with the plain PyTorch
reference. On a CPU it trains a smaller model with the reference alone. It writes losses.json, and losses.svg if
matplotlib is installed; `--plot` draws the one from the other later.
"""

import argparse
import json
import math
import sysconfig
import time
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

import torch
from torch import nn

from trilith.kda import KimiDeltaAttention
from trilith.kda._reference import forward as kda_reference  # The public ops run the references only on the CPU.
from trilith.nsa import NativeSparseAttention, parallel_nsa
from trilith.nsa._reference import forward as nsa_reference

LAYERS = 2
KDA_HEADS = 4
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
HAS_BFLOAT16 = ON_GPU and torch.cuda.is_bf16_supported(including_emulation=False)

# BATCHES has the passages in a step, and the bytes in each. KDA's are short, as its reference takes a token at a time.
if ON_GPU:
    WIDTH, STEPS, BATCHES = 256, 200, {"nsa": (2, 2048), "kda": (16, 256)}
    SIZES = {"num_heads": 16, "head_dim": 64, "block_size": 64, "block_counts": 16, "window_size": 512}
else:
    WIDTH, STEPS, BATCHES = 64, 60, {"nsa": (2, 256), "kda": (16, 32)}
    SIZES = {"num_heads": 4, "head_dim": 16, "block_size": 16, "block_counts": 6, "window_size": 32}


class ReferenceNSA(NativeSparseAttention):
    def attend(self, q, k, v, gates, cu_seqlens):
        with torch.autocast(DEVICE, enabled=False):
            return nsa_reference.attention(q, k, v, self.block_size, self.block_counts, self.window_size, *gates)[0]


class ReferenceKDA(KimiDeltaAttention):
    def attend(self, q, k, v, g, beta, cu_seqlens):
        gate = {"A_log": self.A_log, "dt_bias": self.dt_bias, "gate_form": "softplus", "beta_form": "sigmoid"}
        with torch.autocast(DEVICE, enabled=False):
            return kda_reference.attention(q=q, k=k, v=v, g=g, beta=beta, normalize=True, **gate)[0]


class RecordingNSA(NativeSparseAttention):
    def attend(self, q, k, v, gates, cu_seqlens):
        sizes = (self.block_counts, self.block_size, self.window_size)
        output, self.block_indices = parallel_nsa(q, k, v, *gates, None, *sizes, return_block_indices=True)
        return output


ATTENTIONS = {"nsa": (NativeSparseAttention, ReferenceNSA), "kda": (KimiDeltaAttention, ReferenceKDA)}


class Block(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        if issubclass(attention, KimiDeltaAttention):
            self.attention = attention(WIDTH, num_heads=KDA_HEADS, head_dim=WIDTH // KDA_HEADS)
        else:
            self.attention = attention(WIDTH, num_kv_heads=1, **SIZES)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        x = x + self.attention(self.norm(x))[0]
        return x + self.mlp(x)


def new_model(attention):
    torch.manual_seed(0)
    blocks = [Block(attention) for _ in range(LAYERS)]
    return nn.Sequential(nn.Embedding(256, WIDTH), *blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)).to(DEVICE)


def predict(model, tokens):
    with torch.autocast(DEVICE, torch.bfloat16, enabled=HAS_BFLOAT16):
        return model(tokens).float()


def read_corpus():
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return torch.frombuffer(bytearray().join(file.read_bytes() for file in files), dtype=torch.uint8).to(DEVICE)


def passages(corpus, count, length, seed):
    starts = torch.randint(len(corpus) - length, (count,), generator=torch.Generator().manual_seed(seed))
    return torch.stack([corpus[start : start + length] for start in starts.tolist()]).long()


def train(model, corpus, options):
    """Each step's loss, in bits per byte."""
    optimiser, losses = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95)), []
    for step in range(options.steps):
        optimiser.param_groups[0]["lr"] = 3e-3 * min((step + 1) / 10, 1 - step / options.steps)
        tokens = passages(corpus, options.batch, options.length + 1, seed=step)
        loss = nn.functional.cross_entropy(predict(model, tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        losses.append(loss.detach())
    return (torch.stack(losses) / math.log(2)).tolist()


@torch.no_grad()
def learned_indices(trained, corpus, length):
    """[1, length, 4, blocks]: the lists of both layers on two passages, side by side as if they were key heads."""
    model = new_model(RecordingNSA)
    model.load_state_dict(trained.state_dict())
    predict(model, passages(corpus, 2, length, seed=-1))
    lists = [block.attention.block_indices for block in model if isinstance(block, Block)]
    return torch.cat([passage[None] for layer in lists for passage in layer], 2).cpu()


def plot(folder):
    from matplotlib.figure import Figure

    results = json.loads((folder / "losses.json").read_text())
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(title=results["title"], xlabel="step", ylabel="training loss, bits per byte")
    for (name, losses), style in zip(results["losses"].items(), ("-", "--"), strict=False):
        axes.plot(losses, style, label=name, linewidth=1)
    axes.legend()
    figure.savefig(folder / "losses.svg")
    print(f"wrote {folder / 'losses.svg'}")


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--attention", choices=ATTENTIONS, default="nsa", help="default: %(default)s")
    add("--steps", type=int, default=STEPS, help="default: %(default)s")
    add("--batch", type=int, help=f"passages in a step (default: {BATCHES['nsa'][0]}, for KDA {BATCHES['kda'][0]})")
    add("--length", type=int, help=f"bytes in a passage (default: {BATCHES['nsa'][1]}, for KDA {BATCHES['kda'][1]})")
    add("--no-reference", action="store_true", help="on a GPU, skip the reference, which is slow on long passages")
    add(
        "--save-indices", type=int, metavar="LENGTH", help="write the blocks that the model chooses, for the benchmarks"
    )
    add("--plot", action="store_true", help="only draw the losses of an earlier run")
    add("--out", type=Path, default=Path("build/language_model"), metavar="FOLDER", help="default: %(default)s")
    options = parser.parse_args()
    for name in ("steps", "batch", "length", "save_indices"):
        if (value := getattr(options, name)) is not None and value < 1:
            parser.error(f"--{name.replace('_', '-')} must be 1 or more")
    if options.save_indices and options.attention != "nsa":
        parser.error("--save-indices needs --attention nsa, since KDA chooses no blocks")
    batch, length = BATCHES[options.attention]
    options.batch, options.length = options.batch or batch, options.length or length
    return options


def main(options):
    options.out.mkdir(parents=True, exist_ok=True)
    corpus, models, losses = read_corpus(), {}, {}
    compiled, reference = ATTENTIONS[options.attention]
    if ON_GPU:
        models["trilith"] = new_model(compiled)
    if not (ON_GPU and options.no_reference):
        models["reference"] = new_model(reference)
    for name, model in models.items():
        start = time.monotonic()
        losses[name] = train(model, corpus, options)
        first, last = losses[name][0], fmean(losses[name][-10:])
        print(f"{name}: from {first:.2f} to {last:.3f} bits per byte in {time.monotonic() - start:.0f} s")

    machine = torch.cuda.get_device_name() if ON_GPU else "CPU"
    dtype = "bfloat16" if HAS_BFLOAT16 else "float32"
    title = f"{options.attention.upper()}, {options.batch} x {options.length} bytes a step, {dtype}, {machine}"
    (options.out / "losses.json").write_text(json.dumps({"title": title, "losses": losses}) + "\n")
    if find_spec("matplotlib"):
        plot(options.out)
    else:
        print(f"wrote {options.out / 'losses.json'}; to draw it, install matplotlib and run this with --plot")
    if options.save_indices:
        lists = learned_indices(next(iter(models.values())), corpus, options.save_indices)
        torch.save(lists, options.out / "block_indices.pt")
        print(f"wrote {options.out / 'block_indices.pt'}")

    ends = [fmean(each[len(each) // 2 :]) for each in losses.values()]
    assert all(end <= each[0] for end, each in zip(ends, losses.values(), strict=True)), "the loss did not fall"
    assert max(ends) <= 1.05 * min(ends), "the kernels and the reference ended far apart"


if __name__ == "__main__":
    given = parse_options()
    if given.plot:
        plot(given.out)
    else:
        main(given)
