"""Calls of DSpark's draft loop, and a judge that follows the drafted tokens step by step in float64."""

from dataclasses import dataclass

import torch

from test.backends import assert_close, in_float64
from trilith.dialect.dspark.constants import Stream
from trilith.dspark._reference.sampling import Noise, exponential, without_nan


@dataclass(frozen=True)
class Draft:
    name: str = "tiny"
    tier: str = "small"
    requests: int = 5
    rank: int = 32
    vocabulary: int = 136
    length: int = 3
    dtype: torch.dtype = torch.float16
    index_dtype: torch.dtype = torch.int64
    checkpoint_order: bool = True
    sampled: bool = False  # every third request stays greedy
    head: str = "vanilla"
    hidden: int = 72
    pruned_from: int | None = None
    vocab_size: int | None = None
    everything: bool = False  # also asks for the logits and the embeddings

    def __str__(self):
        return self.name

    def arguments(self):
        """The keywords of `draft`, as CPU tensors."""
        generator = torch.Generator().manual_seed(0)

        def normal(*shape, size=1.0):
            return (torch.randn(shape, generator=generator) * size).to(self.dtype)

        rows, rank = self.pruned_from or self.vocabulary, self.rank
        weight = normal(self.vocabulary, rank, size=max(rank, 1) ** -0.5)
        found = {
            "base_logits": normal(self.requests, self.length, self.vocabulary),
            "anchor_ids": torch.randint(rows, (self.requests,), generator=generator, dtype=self.index_dtype),
            "token_embedding": normal(rows, rank),
            "projection_t": weight.t() if self.checkpoint_order else weight.t().contiguous(),
            "vocab_size": self.vocab_size,
            "return_logits": self.everything,
            "return_embeddings": self.everything,
        }
        if self.sampled:
            found["temperature"] = torch.tensor([0.7, 0.0, 1.3]).repeat(self.requests)[: self.requests]
            found["seed"] = torch.tensor([-(2**40) + 12345])
        if self.pruned_from:
            kept = torch.randperm(rows, generator=generator)[: self.vocabulary].sort().values
            found["d2t"] = (kept - torch.arange(self.vocabulary)).to(self.index_dtype)
        if self.head != "vanilla":
            prefix, parts = ("gate", 1) if self.head == "gated" else ("joint", 3)
            width = self.hidden + min(parts, 2) * rank
            found["hidden_states"] = normal(self.requests, self.length, self.hidden)
            found[f"{prefix}_weight"] = normal(parts * rank, width, size=2 * width**-0.5)
            found[f"{prefix}_bias"] = normal(parts * rank)
        return found


def assert_drafted(result, arguments):
    """Each token has to be the best, within rounding, given the tokens that were drafted before it."""
    x, dtype = in_float64(arguments), arguments["token_embedding"].dtype
    requests, length, vocabulary = x["base_logits"].shape
    tokens, device = result.tokens, result.tokens.device
    assert (tokens.shape, tokens.dtype) == ((requests, length), arguments["anchor_ids"].dtype)
    rows = x["token_embedding"][torch.cat([x["anchor_ids"][:, None], tokens[:, :-1]], 1)]
    logits = x["base_logits"] + _latents(rows, x) @ x["projection_t"]
    logits[..., x.get("vocab_size") or vocabulary :] = -torch.inf
    ids = torch.arange(vocabulary, device=device) + x.get("d2t", 0)
    # The latent of a gated or rnn head is rounded to the inputs' dtype on its way to the matrix instruction.
    slack = 1e-4 + 4 * torch.finfo(dtype).eps * ("hidden_states" in x)
    for position, scores in enumerate(without_nan(logits).unbind(1)):
        if "temperature" in x:
            seeds = (x["seed"], None) if len(x["seed"]) == 1 else (None, x["seed"])
            noise = exponential(Noise(*seeds, x.get("positions")), requests, position, Stream.DRAFT, vocabulary)
            scores = scores - x["temperature"][:, None] * noise.log()
        chosen = torch.where(ids == tokens[:, position, None], scores, -torch.inf).amax(1)
        assert (chosen >= scores.amax(1) - slack).all()
    if arguments.get("return_logits"):
        assert result.logits.dtype == torch.float32
        assert_close(result.logits, logits, dtype if "hidden_states" in x else torch.float32)
        assert torch.equal(result.embeddings.double(), rows)
    else:
        assert result.logits is result.embeddings is None


def _latents(rows, x):
    if "gate_weight" in x:
        return rows * (torch.cat([x["hidden_states"], rows], 2) @ x["gate_weight"].T + x["gate_bias"]).sigmoid()
    if "joint_weight" not in x:
        return rows
    state, latents = torch.zeros_like(rows[:, 0]), []
    for row, hidden in zip(rows.unbind(1), x["hidden_states"].unbind(1), strict=True):
        gate, fresh, output = (torch.cat([state, row, hidden], 1) @ x["joint_weight"].T + x["joint_bias"]).chunk(3, 1)
        state = gate.sigmoid() * state + (1 - gate.sigmoid()) * fresh.tanh()
        latents.append(output.tanh())
    return torch.stack(latents, 1)
