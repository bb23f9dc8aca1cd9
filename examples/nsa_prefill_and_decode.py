"""NSA over a prompt, then one decoding step. Runs kernels on a GPU, and the PyTorch reference without one."""

import torch

from trilith.nsa import parallel_nsa

device = "cuda" if torch.cuda.is_available() else "cpu"
length, query_heads, key_heads, width = 1280, 16, 1, 128

torch.manual_seed(0)
q = torch.randn(1, length, query_heads, width, dtype=torch.float16, device=device)
k, v = torch.randn(2, 1, length, key_heads, width, dtype=torch.float16, device=device)
gates = torch.rand(3, 1, length, query_heads, dtype=torch.float16, device=device)

output, blocks = parallel_nsa(q, k, v, *gates, window_size=512, return_block_indices=True)
print("the last token attends to blocks", blocks[0, -1, 0].tolist())

# Queries are the last tokens of the sequence, so decoding is the same call with fewer of them.
step = parallel_nsa(q[:, -1:], k, v, *gates[:, :, -1:], window_size=512)
torch.testing.assert_close(step, output[:, -1:], atol=2e-3, rtol=1e-2)
print("a decoding step gives the last row of the prefill")
