"""A KDA layer, an NSA layer, an MLP and a DSpark head, compiled as one program and checked against eager PyTorch.

The projections, norms and activations run as PyTorch's own ops, and trilith compiles the rest. Without a GPU it runs on
the CPU, with trilith's kernels on the emulator.
"""

import argparse

import numpy as np
import torch
from torch import nn

import trilith
from trilith.dspark import markov_logits
from trilith.kda import KimiDeltaAttention
from trilith.nsa import NativeSparseAttention

WIDTH, VOCABULARY, RANK = 64, 256, 32
TOLERANCE = 0.005  # of the relative RMS error


class HybridBlock(nn.Module):
    def __init__(
        self, width=WIDTH, head_dim=32, kda_heads=2, nsa_heads=4, block_size=16, block_counts=4, window_size=16
    ):
        super().__init__()
        blocks = {"block_size": block_size, "block_counts": block_counts, "window_size": window_size}
        self.norms = nn.ModuleList(nn.RMSNorm(width, eps=1e-5) for _ in range(4))
        self.kda = KimiDeltaAttention(width, head_dim=head_dim, num_heads=kda_heads)
        self.nsa = NativeSparseAttention(width, nsa_heads, 1, head_dim, **blocks)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width))
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.markov_w1 = nn.Embedding(VOCABULARY, RANK)
        self.markov_w2 = nn.Linear(RANK, VOCABULARY, bias=False)

    def forward(self, x, previous_ids):
        x = x + self.kda(self.norms[0](x))[0]
        x = x + self.nsa(self.norms[1](x))[0]
        x = x + self.mlp(self.norms[2](x))
        logits = self.head(self.norms[3](x[:, -1]))
        return x, markov_logits(logits, previous_ids, self.markov_w1.weight, self.markov_w2.weight.t())


def make_block():
    """The weights come from NumPy, so that a saved program meets the same ones under any release of torch."""
    block, random = HybridBlock(), np.random.RandomState(0)
    for weight in block.parameters():
        weight.data = torch.from_numpy(random.standard_normal(weight.shape) / weight.shape[-1] ** 0.5)
    for norm in (*block.norms, block.kda.o_norm):
        norm.weight.data += 1
    return block.half().requires_grad_(False)


def make_inputs(batch, length, device):
    return torch.randn(batch, length, WIDTH, device=device).half(), torch.randint(VOCABULARY, (batch,), device=device)


def errors(program, inputs):
    """Against eager PyTorch in float64, on the CPU."""
    expected = make_block().double()(inputs[0].cpu().double(), inputs[1].cpu())
    pairs = zip(program(*inputs), expected, strict=True)
    return [float((found.cpu() - right).norm() / right.norm()) for found, right in pairs]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", help="by default the GPU's, or else sm_80")
    parser.add_argument("--save", metavar="FILE", help="also write the program")
    parser.add_argument("--ordinary", default="torch", help="iree, to have IREE compile the ops that are not trilith's")
    parser.add_argument("--load", metavar="FILE", help="run a saved program, which needs no compiler")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    if options.load:
        program = trilith.load(options.load, target=options.target)
    else:
        target = options.target or (None if device == "cuda" else "sm_80")
        examples = make_inputs(2, 24, device)
        program = trilith.compile(make_block().to(device), *examples, target=target, ordinary=options.ordinary)
    if options.save:
        program.save(options.save)
    for batch, length in (2, 24), (1, 37):
        inputs = make_inputs(batch, length, device)
        found = errors(program, inputs)
        print(f"{program.target} on {device}, batch {batch}, length {length}: errors {found[0]:.1e} and {found[1]:.1e}")
        assert all(error <= TOLERANCE for error in found)
    print("trilith's launches:", ", ".join(launch.kernel for launch in program.launches(*inputs)))


if __name__ == "__main__":
    main()
