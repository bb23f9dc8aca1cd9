"""The Markov correction and the draft loop."""

from typing import NamedTuple

from torch import Tensor

from trilith._torch.calls import call
from trilith.dspark import _arguments as arguments
from trilith.dspark import _operators as operators
from trilith.dspark import _origin as origin


class DraftResult(NamedTuple):
    tokens: Tensor  # [requests, length], in the dtype of the anchors
    logits: Tensor | None  # [requests, length, vocabulary], float32, corrected and before temperature
    embeddings: Tensor | None  # [requests, length, rank], of each position's previous token

    @property
    def temperature(self) -> float | Tensor | None:
        """None if the tensors are not those that `draft` returned, but copies or parts of them."""
        return origin.temperature_of(self.tokens, self.logits)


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
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = None,
    min_p: float | Tensor | None = None,
    filter_order: str = "top_k_first",
    seed: int | Tensor | None = None,
    positions: Tensor | None = None,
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
        base_logits: [requests, length, vocabulary], in any float type.
        anchor_ids: [requests], the last token that the target committed.
        token_embedding: [input vocabulary, rank].
        projection_t: [rank, vocabulary], with either axis contiguous.
        temperature: a number, or float32 [requests]. Below 1e-5 a request is greedy.
        top_k: draws from only so many of the likeliest tokens. An integer, or [requests] of them; 0 or -1 means all.
        top_p: draws from the fewest tokens whose probability reaches this. A number, or float32 [requests].
        min_p: drops the tokens that are less likely than this share of the likeliest one. Likewise.
        filter_order: "top_k_first", where top_p is a share of what top_k has left; "joint", where it is a share of the
            whole; or "min_p_first", where it is a share of what both other filters have left.
        seed: an integer, or an integer tensor of one element or [requests]. None draws one from torch's generator.
        positions: [requests] integers, where in its text each request's first draft stands. They choose the noise.
        d2t: [vocabulary] offsets of a pruned vocabulary: column v stands for token `v + d2t[v]`.
        vocab_size: how many columns are real, if the vocabulary is padded.
        hidden_states: [requests, length, hidden width], for a gated or an rnn head.
        gate_weight: with `gate_bias`, the gated head's `gate_proj`.
        gate_bias: [rank].
        joint_weight: with `joint_bias`, the rnn head's `joint_proj`.
        joint_bias: [3 * rank].
        return_logits: also gives the corrected logits, with -inf where the filters have dropped a token.
        return_embeddings: also gives the embedding of each position's previous token.
    """
    temperatures = arguments.temperature("temperature", temperature, "base_logits", base_logits)
    operands = base_logits, anchor_ids, token_embedding, projection_t
    seed, seeds, positions = arguments.noise(seed, positions, temperatures)
    by_request = seeds, positions, *arguments.filters(top_k, top_p, min_p, temperatures)
    head = gate_weight, gate_bias, joint_weight, joint_bias
    options = vocab_size, return_logits, return_embeddings, filter_order
    results = call(operators.DRAFT, *operands, temperatures, seed, d2t, hidden_states, *by_request, *head, *options)
    tokens, *others = [results] if isinstance(results, Tensor) else results
    logits = origin.marked(others[0], temperatures, is_pruned=d2t is not None) if return_logits else None
    return DraftResult(origin.marked(tokens, temperatures), logits, others[-1] if return_embeddings else None)
