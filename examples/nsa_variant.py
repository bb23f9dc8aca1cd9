"""A variant of NSA built from its primitives: the window has keys and values of its own, as in the paper.

The function compiles to one program, with the gates fused into the attention kernels, and that program is then trained.
No GPU is needed.
"""

import torch

import trilith
from trilith import nsa

BLOCK_SIZE = 16


def attention(q, k, v, window_k, window_v, g_cmp, g_slc, g_swa):
    length = k.shape[1]
    pooled_k, pooled_v = nsa.compress(k, BLOCK_SIZE), nsa.compress(v, BLOCK_SIZE)
    compressed, lse = nsa.compressed_attention(q, pooled_k, pooled_v, length, BLOCK_SIZE)
    blocks = nsa.select_blocks(q, pooled_k, lse, length, 4, BLOCK_SIZE)
    selected, _ = nsa.selected_attention(q, k, v, blocks, block_size=BLOCK_SIZE)
    window, _ = nsa.window_attention(q, window_k, window_v, 32)
    return nsa.gated_combine([compressed, selected, window], [g_cmp, g_slc, g_swa])


torch.manual_seed(0)
inputs = [torch.randn(1, 4, 16, 32), *torch.randn(4, 1, 100, 1, 32), *torch.rand(3, 1, 4, 16)]
inputs = [tensor.half() for tensor in inputs]

program = trilith.compile(attention, *inputs, target="sm_90a")
for launch in program.launches(*inputs):
    print(f"{launch.kernel}: {launch.grid[0]} blocks of {launch.block[0]} threads")

# With CPU tensors the program runs its kernels on the emulator, and the function itself runs the reference.
torch.testing.assert_close(program(*inputs), attention(*inputs), atol=5e-3, rtol=1e-2)
print("the kernels agree with the reference")

# Fit the gates and the window's values to an output of ones. The first step compiles the backward kernels.
logits, window_v = torch.zeros(3, 1, 4, 16, requires_grad=True), inputs[4].float().requires_grad_()
optimizer, losses = torch.optim.SGD([logits, window_v], lr=0.5), []
for step in range(3):
    output = program(*inputs[:4], window_v.half(), *logits.sigmoid().half())
    loss = (output.float() - 1).square().sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    print(f"step {step}: loss {losses[-1]:.0f}")
assert losses[0] > losses[1] > losses[2]
