"""DSpark speculative decoding. docs/dspark.md has the definitions."""

from torch import Tensor

from trilith._frontend.calls import call as _call
from trilith._frontend.dspark import MARKOV_LOGITS as _MARKOV_LOGITS

__all__ = ["markov_logits"]


def markov_logits(
    base_logits: Tensor, previous_token_ids: Tensor, token_embedding: Tensor, projection_t: Tensor
) -> Tensor:
    """`base_logits + token_embedding[previous_token_ids] @ projection_t`, formed in float32 and rounded once.

    Args:
        base_logits: [requests, vocabulary].
        previous_token_ids: [requests], int32 or int64. An id outside the embedding gives no correction.
        token_embedding: [input vocabulary, rank], in the dtype of `base_logits`.
        projection_t: [rank, vocabulary], in the same dtype. Either axis may be the contiguous one, so a
            checkpoint's [vocabulary, rank] weight is passed as `weight.t()` and is not copied.

    Returns:
        The corrected logits, [requests, vocabulary].
    """
    logits: Tensor = _call(_MARKOV_LOGITS, base_logits, previous_token_ids, token_embedding, projection_t)
    return logits
