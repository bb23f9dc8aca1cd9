"""Calls of DSpark's Markov correction."""

from dataclasses import dataclass

import torch

from test.backends import assert_close


@dataclass(frozen=True)
class Markov:
    name: str = "tiny"
    tier: str = "small"
    requests: int = 5
    rank: int = 32
    vocabulary: int = 136
    input_vocabulary: int | None = None
    dtype: torch.dtype = torch.float16
    index_dtype: torch.dtype = torch.int64
    checkpoint_order: bool = False  # the projection is stored as [vocabulary, rank]

    def __str__(self):
        return self.name

    def arguments(self):
        """The keywords of `markov_logits`, as CPU tensors."""
        generator = torch.Generator().manual_seed(0)

        def normal(*shape, size=1.0):
            return (torch.randn(shape, generator=generator) * size).to(self.dtype)

        rows = self.input_vocabulary or self.vocabulary
        weight = normal(self.vocabulary, self.rank, size=max(self.rank, 1) ** -0.5)
        return {
            "base_logits": normal(self.requests, self.vocabulary),
            "previous_token_ids": torch.randint(rows, (self.requests,), generator=generator, dtype=self.index_dtype),
            "token_embedding": normal(rows, self.rank),
            "projection_t": weight.t() if self.checkpoint_order else weight.t().contiguous(),
        }


def assert_corrected(found, base_logits, previous_token_ids, token_embedding, projection_t):
    assert found.dtype == base_logits.dtype
    assert_close(found, base_logits.double() + token_embedding[previous_token_ids].double() @ projection_t.double())
