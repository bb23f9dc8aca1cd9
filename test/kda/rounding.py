"""The chunked backward pass of docs/kda-training.md in float64, with nothing rounded but the operands of its products.

What this loses, 16-bit operands lose whatever else the kernels do.
"""

import torch

from test.backends import in_float64
from trilith.kda._reference.forward import transformed

CHUNK = 64
LEAVES = "q", "k", "v", "g", "beta", "A_log", "dt_bias"


def rounded_gradients(inputs, weights, dtype):
    """For raw inputs whose tokens are all in the first sequence, with one head and K-first states."""
    inputs, weights = in_float64((inputs, weights))
    leaves = {name: inputs[name].detach().requires_grad_() for name in LEAVES}
    gate = {
        "gate_form": "softplus" if inputs["lower_bound"] is None else "bounded",
        "lower_bound": inputs["lower_bound"],
    }
    tokens = transformed(**leaves, **gate, normalize=True, beta_form="sigmoid")
    columns = (each.detach()[0, :, 0].split(CHUNK) for each in (*tokens, weights[0]))
    chunks = [_Chunk(*each, lambda x: x.to(dtype).double()) for each in zip(*columns, strict=True)]
    state, d_state, found = inputs["initial_state"][0, 0], weights[1][0, 0], []
    for chunk in chunks:
        state = chunk.forward(state)
    for chunk in reversed(chunks):
        d_state, *gradients = chunk.backward(d_state)
        found.insert(0, gradients)
    d_tokens = [torch.cat(each)[None, :, None] for each in zip(*found, strict=True)]
    return dict(zip(leaves, torch.autograd.grad(tokens, list(leaves.values()), d_tokens), strict=True))


class _Chunk:
    def __init__(self, q, k, v, g, beta, d_output, rounded):
        self.q, self.k, self.v, self.beta, self.d_output = rounded(q), rounded(k), v, beta[:, None], d_output
        sums, self.rounded = g.cumsum(0), rounded
        self.since_start, self.until_end, self.whole = sums.exp(), (sums[-1] - sums).exp(), sums[-1].exp()
        self.between = (sums[:, None] - sums).clamp(max=0).exp()
        self.scores, overlaps = (torch.einsum("id,jd,ijd->ij", x, self.k, self.between) for x in (self.q, self.k))
        self.inverse = torch.linalg.inv(torch.eye(len(g)) + self.beta * overlaps.tril(-1))
        self.read_keys, self.write_keys = rounded(self.k * self.since_start), rounded(self.k * self.until_end)

    def forward(self, state):
        """The forward scan has the solver's remainder, so that one operand is exact."""
        self.state = self.rounded(state)
        self.updates = self.rounded(self.inverse @ (self.beta * self.rounded(self.v - self.read_keys @ self.state)))
        return self.whole[:, None] * state + self.write_keys.T @ self.updates

    def backward(self, d_state):
        """The gradients of the state before the chunk, and of q, k, v, g and beta."""
        q, k, beta, d_output, rounded = self.q, self.k, self.beta, self.d_output, self.rounded
        leaving = rounded(d_state)
        d_updates = rounded(rounded(self.scores.tril()).T @ d_output + self.write_keys @ leaving)
        dv = rounded(rounded(self.inverse * beta.T).T @ d_updates)
        d_state = self.whole[:, None] * d_state + rounded(q * self.since_start).T @ d_output
        d_scores, d_overlaps = rounded(d_output @ self.updates.T).tril(), -rounded(dv @ self.updates.T).tril(-1)
        dq, d_read = (
            torch.einsum("ij,jd,ijd->id", pairs, k, self.between) + self.since_start * (rows @ self.state.T)
            for pairs, rows in ((d_scores, d_output), (d_overlaps, -dv))
        )
        d_carried = self.until_end * (self.updates @ leaving.T)
        d_write = d_carried + sum(
            torch.einsum("ij,id,ijd->jd", *each, self.between) for each in ((d_scores, q), (d_overlaps, k))
        )
        d_last = self.whole * (self.state * leaving).sum(1) + (k * d_carried).sum(0)
        dg = (q * dq + k * (d_read - d_write)).flip(0).cumsum(0).flip(0) + d_last
        d_beta = (dv * self.updates / beta**2).sum(1)
        return d_state - self.read_keys.T @ dv, dq, d_read + d_write, dv, dg, d_beta
