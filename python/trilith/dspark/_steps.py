"""The primitives of the draft loop. Under `trilith.compile`, a loop made of them gets the kernels of `draft`."""

from collections.abc import Sequence

from torch import Tensor

from trilith._torch.calls import call
from trilith.dspark import _arguments as arguments
from trilith.dspark import _operators as operators


def embed(token_ids: Tensor, token_embedding: Tensor) -> Tensor:
    """`token_embedding[token_ids]`, [requests, rank]. An id outside the embedding gives zeros."""
    rows: Tensor = call(operators.EMBED, token_ids, token_embedding)
    return rows


def project(latent: Tensor, projection_t: Tensor) -> Tensor:
    """`latent @ projection_t` in float32, [requests, vocabulary]. Either axis of `projection_t` may be contiguous."""
    correction: Tensor = call(operators.PROJECT, latent, projection_t)
    return correction


def add_correction(base_logits: Tensor, correction: Tensor, position: int, *, vocab_size: int | None = None) -> Tensor:
    """`base_logits[:, position] + correction` in float32, with -inf in the columns from `vocab_size` on."""
    logits: Tensor = call(operators.ADD, base_logits, correction, position, vocab_size)
    return logits


def truncate(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = None,
    min_p: float | Tensor | None = None,
    filter_order: str = "top_k_first",
) -> Tensor:
    """[requests, vocabulary] logits, with -inf for the tokens that the filters drop. The keywords are those of `draft`.

    The others are not divided by the temperature. If the arguments' numbers rule out every filter, this is `logits`.
    """
    temperatures = arguments.temperature("temperature", temperature, "logits", logits)
    filters = arguments.filters(top_k, top_p, min_p, temperatures)
    if all(each is None for each in filters):
        return logits
    kept: Tensor = call(operators.TRUNCATE, logits, temperatures, *filters, filter_order)
    return kept


def pick(
    logits: Tensor,
    position: int,
    *,
    temperature: float | Tensor = 0.0,
    seed: int | Tensor | None = None,
    positions: Tensor | None = None,
    d2t: Tensor | None = None,
    input_vocab_size: int | None = None,
) -> Tensor:
    """An int64 token for each row of [requests, vocabulary] logits, as `draft` picks it at `position`.

    The keywords are those of `draft`. With `d2t`, tokens are clamped to `input_vocab_size`.
    """
    temperatures = arguments.temperature("temperature", temperature, "logits", logits)
    seed, *by_request = arguments.noise(seed, positions, temperatures)
    tokens: Tensor = call(operators.PICK, logits, temperatures, seed, d2t, *by_request, position, input_vocab_size)
    return tokens


def stack(parts: Sequence[Tensor]) -> Tensor:
    """`torch.stack(parts, 1)`, of each position's tokens, logits or embeddings."""
    rows = isinstance(parts, Sequence) and any(isinstance(part, Tensor) and part.is_floating_point() for part in parts)
    block: Tensor = call(operators.STACK_ROWS if rows else operators.STACK_IDS, parts)
    return block
