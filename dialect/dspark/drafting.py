"""The Markov correction, and the loop that drafts with it."""

from collections.abc import Mapping

from trilith.dialect.composite import INDEX_TYPES, Composite, Tensor, require_type
from trilith.dialect.definition import Result, Value, require
from trilith.dialect.dspark.base import (
    HEAD_INPUTS,
    HEAD_OUTPUTS,
    HIDDEN,
    INPUT_VOCABULARY,
    ONE,
    POSITIONS,
    RANK,
    REQUESTS,
    VOCABULARY,
    Dspark,
    per_request,
    projection_axes,
    require_head_weight,
    require_ids,
    require_noise_position,
    require_single,
    require_together,
    require_valid_columns,
)
from trilith.dialect.mlir import ir

HEADS = ("vanilla", "gated", "rnn")


class MarkovLogits(Composite, dialect=Dspark, name="markov_logits", pure=True):
    """base_logits + token_embedding[previous_token_ids] @ projection, formed in f32 and rounded once.

    An id outside the embedding gives no correction, and nothing is read for it.
    """

    base_logits: Value
    previous_token_ids: Value
    token_embedding: Value
    projection: Value
    vocabulary_major: bool  # the projection is [vocabulary, rank], as checkpoints store it, and not [rank, vocabulary]
    result: Result

    def signature(self) -> Mapping[str, Tensor]:
        return {
            "base_logits": Tensor((REQUESTS, VOCABULARY)),
            "previous_token_ids": Tensor((REQUESTS,), INDEX_TYPES),
            "token_embedding": Tensor((INPUT_VOCABULARY, RANK), like="base_logits"),
            "projection": Tensor(projection_axes(self.vocabulary_major), like="base_logits"),
        }

    def check(self) -> None:
        super().check()
        require_type(self.result, "result", self.base_logits.type)


class Drafting(Composite):
    """Picks a token at each position in turn, from logits that are corrected in f32 for the token before.

    Without `temperature` every request is greedy. `logits` and `embeddings` reach memory only if they are used.
    """

    base_logits: Value
    anchor_ids: Value | None
    token_embedding: Value
    projection: Value
    temperature: Value | None
    seed: Value | None
    d2t: Value | None  # what to add to a column's number to get its token
    hidden_states: Value | None
    head_weight: Value | None
    head_bias: Value | None
    head: str
    valid_columns: int  # the others are padding
    vocabulary_major: bool
    tokens: Result
    logits: Result
    embeddings: Result  # of each position's previous token

    def signature(self) -> Mapping[str, Tensor]:
        return {
            "base_logits": Tensor((REQUESTS, POSITIONS, VOCABULARY)),
            "anchor_ids": Tensor((REQUESTS,), INDEX_TYPES),
            "token_embedding": Tensor((INPUT_VOCABULARY, RANK), like="base_logits"),
            "projection": Tensor(projection_axes(self.vocabulary_major), like="base_logits"),
            "temperature": Tensor((REQUESTS,), ("f32",)),
            "seed": Tensor((ONE,), INDEX_TYPES),
            "d2t": Tensor((VOCABULARY,), INDEX_TYPES),
            "hidden_states": Tensor((REQUESTS, POSITIONS, HIDDEN), like="base_logits"),
            "head_weight": Tensor((HEAD_OUTPUTS, HEAD_INPUTS), like="base_logits"),
            "head_bias": Tensor((HEAD_OUTPUTS,), like="base_logits"),
        }

    def check(self) -> None:
        super().check()
        require_together(temperature=self.temperature, seed=self.seed)
        require_single(self.seed, "seed")
        require_valid_columns(self.valid_columns, self.base_logits.type.shape[2])
        require(self.head in HEADS, f"head must be one of {', '.join(HEADS)}, found '{self.head}'")
        require_together(hidden_states=self.hidden_states, head_weight=self.head_weight, head_bias=self.head_bias)
        require(
            (self.head == "vanilla") == (self.head_weight is None), "takes 'head_weight' for a gated or rnn head only"
        )
        if self.head_weight is not None:
            require_head_weight(self.head, self.head_weight, self.token_embedding, self.hidden_states)


def drafted_types(base_logits: Value, token_embedding: Value, length: int, index: ir.Type) -> dict[str, ir.Type]:
    return {
        "tokens": per_request(base_logits, length, element=index),
        "logits": per_request(base_logits, length, base_logits.type.shape[2], element=ir.F32Type.get()),
        "embeddings": per_request(base_logits, length, token_embedding.type.shape[1]),
    }


class Draft(Drafting, dialect=Dspark, name="draft", pure=True):
    """The whole loop. It has no kernel: it is decomposed into the primitives of `steps.py`."""

    @staticmethod
    def result_types(base_logits: Value, anchor_ids: Value, token_embedding: Value) -> dict[str, ir.Type]:
        return drafted_types(base_logits, token_embedding, base_logits.type.shape[1], anchor_ids.type.element_type)

    def check(self) -> None:
        require(self.anchor_ids is not None, "needs 'anchor_ids'")
        super().check()
        for name, expected in self.result_types(self.base_logits, self.anchor_ids, self.token_embedding).items():
            require_type(getattr(self, name), name, expected)


class FusedSteps(Drafting, dialect=Dspark, name="fused_steps", pure=True):
    """`length` steps in a row, which may be only a part of the block.

    Without `anchor_ids` there is one step and no gather: `token_embedding` holds each request's latent.
    """

    length: int
    first_row: int  # of the base logits
    first_position: int  # of the noise

    def signature(self) -> Mapping[str, Tensor]:
        latents = {"token_embedding": Tensor((REQUESTS, RANK), like="base_logits")}
        return {**super().signature(), **(latents if self.anchor_ids is None else {})}

    def check(self) -> None:
        super().check()
        rows, first, length = self.base_logits.type.shape[1], self.first_row, self.length
        require(0 <= first < first + length <= rows, f"cannot take {length} of {rows} rows from row {first} on")
        require_noise_position(self.first_position, "first_position")
        require(self.head == "vanilla" or length == rows, "must take the whole block with a gated or rnn head")
        plain = length == 1 and self.head == "vanilla" and self.d2t is None
        require(self.anchor_ids is not None or plain, "needs 'anchor_ids' for several steps, a head or 'd2t'")
        require_ids(self.tokens, "tokens", self.base_logits, length)
        types = drafted_types(self.base_logits, self.token_embedding, length, self.tokens.type.element_type)
        for name, expected in types.items():
            require_type(getattr(self, name), name, expected)
