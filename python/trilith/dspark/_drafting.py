"""The Markov correction and the draft loop."""

from typing import NamedTuple

from torch import Tensor

from trilith._torch.calls import call
from trilith.dspark import _arguments as arguments
from trilith.dspark import _operators as operators


class DraftResult(NamedTuple):
    tokens: Tensor  # [requests, length], in the dtype of the anchors
    logits: Tensor | None  # [requests, length, vocabulary], float32, corrected and before temperature
    embeddings: Tensor | None  # [requests, length, rank], of each position's previous token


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
    logits: Tensor = call(operators.MARKOV_LOGITS, base_logits, previous_token_ids, token_embedding, projection_t)
    return logits


def draft(
    base_logits: Tensor,
    anchor_ids: Tensor,
    token_embedding: Tensor,
    projection_t: Tensor,
    *,
    temperature: float | Tensor = 0.0,
    seed: int | Tensor | None = None,
    d2t: Tensor | None = None,
    vocab_size: int | None = None,
    hidden_states: Tensor | None = None,
    gate_weight: Tensor | None = None,
    gate_bias: Tensor | None = None,
    joint_weight: Tensor | None = None,
    joint_bias: Tensor | None = None,
    return_logits: bool = False,
    return_embeddings: bool = False,
) -> DraftResult:
    """Drafts a block from left to right, correcting each position's logits for the token before it.

    Args:
        base_logits: [requests, length, vocabulary].
        anchor_ids: [requests], the last token that the target committed.
        token_embedding: [input vocabulary, rank].
        projection_t: [rank, vocabulary], with either axis contiguous.
        temperature: a number, or float32 [requests]. Below 1e-5 a request is greedy.
        seed: an integer, or an integer tensor of one element. None draws one from torch's generator.
        d2t: [vocabulary] offsets of a pruned vocabulary: column v stands for token `v + d2t[v]`.
        vocab_size: how many columns are real, if the vocabulary is padded.
        hidden_states: [requests, length, hidden width], for a gated or an rnn head.
        gate_weight: with `gate_bias`, the gated head's `gate_proj`.
        gate_bias: [rank].
        joint_weight: with `joint_bias`, the rnn head's `joint_proj`.
        joint_bias: [3 * rank].
        return_logits: also gives the corrected logits, which otherwise never reach memory.
        return_embeddings: also gives the embedding of each position's previous token.
    """
    temperatures = arguments.temperature("temperature", temperature, "base_logits", base_logits)
    operands = base_logits, anchor_ids, token_embedding, projection_t
    sampling = temperatures, arguments.seed(seed, temperatures), d2t
    head = hidden_states, gate_weight, gate_bias, joint_weight, joint_bias
    results = call(operators.DRAFT, *operands, *sampling, *head, vocab_size, return_logits, return_embeddings)
    tokens, *others = [results] if isinstance(results, Tensor) else results
    return DraftResult(tokens, others[0] if return_logits else None, others[-1] if return_embeddings else None)
