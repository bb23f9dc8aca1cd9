"""The Markov correction, and the loop that drafts with it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from trilith.dialect.dspark.base import (
    BLOCK_LOGITS,
    D2T,
    EMBEDDING,
    GATE_INPUTS,
    HEAD_OUTPUTS,
    HIDDEN,
    IDS,
    JOINT_INPUTS,
    JOINT_OUTPUTS,
    POSITIONS,
    RANK,
    REQUESTS,
    SEED,
    TEMPERATURE,
    VALID_COLUMNS,
    VOCABULARY,
    Projecting,
    check_columns,
    check_needs,
    check_noise_position,
    check_together,
    head_weight_like,
    projection_like,
)
from trilith.dialect.dspark.sampling import Filtered, Seeded
from trilith.dialect.fields import WIDE, Axis, Choice, Count, Field, Flag, Result, Tensor
from trilith.dialect.spec import expect, require

_STEPS = Axis("step count", size=lambda op: op.length)
_WEIGHTS = "token_embedding"  # whose type they all have


def _of_head(*axes: Axis) -> Tensor:
    """An operand that only a gated or an rnn head takes."""
    names = ", ".join(axis.name for axis in axes)
    return Tensor(axes, like=_WEIGHTS, optional=True, expected=lambda op, shape: f"{shape}, which is [{names}]")


class MarkovLogits(Projecting, name="dspark.markov_logits", torch="markov_logits", reference="drafting:markov_logits"):
    """base_logits + token_embedding[previous_token_ids] @ projection, formed in f32 and rounded once.

    An id outside the embedding gives no correction, and nothing is read for it.
    """

    base_logits = Tensor((REQUESTS, VOCABULARY))
    previous_token_ids = IDS
    token_embedding, projection = replace(EMBEDDING, like="base_logits"), projection_like("base_logits")
    result = Result(like="base_logits")


class _Loop(Projecting):
    """Picks a token at each position in turn, from logits that are corrected in f32 for the token before.

    Without `temperature` every request is greedy. `logits` and `embeddings` reach memory only if they are used.
    Filters need the logits in memory, and leave -inf in the place of those that they drop.
    """

    base_logits, anchor_ids = BLOCK_LOGITS, IDS
    token_embedding, projection = replace(EMBEDDING, like=_WEIGHTS), projection_like(_WEIGHTS)
    temperature, seed = TEMPERATURE, SEED
    d2t = D2T  # what to add to a column's number to get its token
    hidden_states = _of_head(REQUESTS, POSITIONS, HIDDEN)
    valid_columns = VALID_COLUMNS  # the others are padding
    return_logits, return_embeddings = Flag(only="call", default=False), Flag(only="call", default=False)
    tokens = Result((REQUESTS, POSITIONS), like="anchor_ids")
    logits = Result(like="base_logits", element=WIDE, when="return_logits")
    embeddings = Result((REQUESTS, POSITIONS, RANK), like=_WEIGHTS, when="return_embeddings")  # of the previous tokens

    def check(self) -> None:
        check_columns(self)


class DraftCall(Filtered, Seeded, _Loop, torch="dspark_draft", reference="drafting:draft"):
    """`dspark.draft`, with the head's weights under the names that say which head it is."""

    gate_weight, gate_bias = _of_head(RANK, GATE_INPUTS), _of_head(RANK)
    joint_weight, joint_bias = _of_head(JOINT_OUTPUTS, JOINT_INPUTS), _of_head(JOINT_OUTPUTS)

    def check(self) -> None:
        super().check()
        for prefix in ("gate", "joint"):
            check_together(self, f"{prefix}_weight", f"{prefix}_bias")
            check_needs(self, f"{prefix}_weight", "hidden_states")
        if self.hidden_states is not None:
            gated, rnn = self.gate_weight is not None, self.joint_weight is not None
            found, expected = "both" if gated else "neither", "one of them, since hidden_states is given"
            expect(gated != rnn, "gate_weight and joint_weight", found, expected)
            expect(self.size(RANK) > 0, "token_embedding", "rank 0", "1 or more for a gated or rnn head")

    def expand(self) -> Sequence[Any]:
        if self.joint_weight is not None:
            op = Draft.taking(self, head="rnn", head_weight=self.joint_weight, head_bias=self.joint_bias)
        else:
            head = "vanilla" if self.gate_weight is None else "gated"
            op = Draft.taking(self, head=head, head_weight=self.gate_weight, head_bias=self.gate_bias)
        return [getattr(op, name) for name, _, _ in self.outputs(of_call=True)]


class _Drafting(_Loop):
    head_weight, head_bias = head_weight_like(_WEIGHTS).or_none(), _of_head(HEAD_OUTPUTS)
    head = Choice(("vanilla", "gated", "rnn"), default="vanilla")

    def check(self) -> None:
        super().check()
        check_together(self, "hidden_states", "head_weight", "head_bias")
        is_plain = self.head_weight is None
        require(is_plain == (self.head == "vanilla"), "takes 'head_weight' for a gated or rnn head only")


class Draft(Filtered, Seeded, _Drafting, name="dspark.draft"):
    """The whole loop. It has no kernel: it is decomposed into the primitives of `steps.py`."""


class FusedSteps(Filtered, Seeded, _Drafting, name="dspark.fused_steps"):
    """`length` steps in a row, which may be only a part of the block.

    Without `anchor_ids` there is one step and no gather: `token_embedding` holds each request's latent.
    """

    anchor_ids = IDS.or_none()
    length = Count(1)
    first_row = Count(0)  # of the base logits
    first_position = Count(0)  # of the noise
    tokens = Result((REQUESTS, _STEPS), "i64", free="element")
    logits = Result((REQUESTS, _STEPS, VOCABULARY), "f32")
    embeddings = Result((REQUESTS, _STEPS, RANK), like=_WEIGHTS)

    def variants(self) -> Mapping[str, Field[Any]]:
        latents = {"token_embedding": Tensor((REQUESTS, RANK))}
        return {**super().variants(), **(latents if self.anchor_ids is None else {})}

    def check(self) -> None:
        super().check()
        rows, first, length = self.size(POSITIONS), self.first_row, self.length
        require(first + length <= rows, f"cannot take {length} of {rows} rows from row {first} on")
        check_noise_position(self, "first_position")
        require(self.head == "vanilla" or length == rows, "must take the whole block with a gated or rnn head")
        plain = length == 1 and self.head == "vanilla" and self.d2t is None
        require(self.anchor_ids is not None or plain, "needs 'anchor_ids' for several steps, a head or 'd2t'")
