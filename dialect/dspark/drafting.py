"""The Markov correction, and the loop that drafts with it."""

from collections.abc import Mapping

from trilith.dialect.composite import INDEX_TYPES, Axis, Composite, Tensor, require_type, size_of, tensor_type
from trilith.dialect.definition import Result, Value, require
from trilith.dialect.dspark.base import (
    HIDDEN,
    INPUT_VOCABULARY,
    ONE,
    POSITIONS,
    RANK,
    REQUESTS,
    VOCABULARY,
    Dspark,
    require_single,
    require_together,
    require_valid_columns,
)
from trilith.dialect.mlir import ir

HEADS = ("vanilla", "gated", "rnn")
_HEAD_OUTPUTS, _HEAD_INPUTS = Axis("head output width"), Axis("head input width")


class Correction(Composite):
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
        projection = (VOCABULARY, RANK) if self.vocabulary_major else (RANK, VOCABULARY)
        return {
            "base_logits": Tensor((REQUESTS, VOCABULARY)),
            "previous_token_ids": Tensor((REQUESTS,), INDEX_TYPES),
            "token_embedding": Tensor((INPUT_VOCABULARY, RANK), like="base_logits"),
            "projection": Tensor(projection, like="base_logits"),
        }

    def check(self) -> None:
        super().check()
        require_type(self.result, "result", self.base_logits.type)


class MarkovLogits(Correction, dialect=Dspark, name="markov_logits", pure=True):
    """The correction, on matrix instructions that read the projection once for a tile of requests."""


class ScalarMarkovLogits(Correction, dialect=Dspark, name="scalar_markov_logits", pure=True):
    """The correction by a deliberately naive kernel, which benchmarks take as their baseline."""


class Draft(Composite, dialect=Dspark, name="draft", pure=True):
    """Picks a token at each position in turn, from logits that are corrected in f32 for the token before.

    Without `temperature` every request is greedy. `logits` and `embeddings` reach memory only if they are used.
    """

    base_logits: Value
    anchor_ids: Value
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

    @staticmethod
    def result_types(base_logits: Value, anchor_ids: Value, token_embedding: Value) -> dict[str, ir.Type]:
        requests, (_, length, vocabulary) = size_of(base_logits, 0), base_logits.type.shape
        return {
            "tokens": tensor_type([requests, length], anchor_ids.type.element_type),
            "logits": tensor_type([requests, length, vocabulary], ir.F32Type.get()),
            "embeddings": tensor_type([requests, length, token_embedding.type.shape[1]], base_logits.type.element_type),
        }

    def signature(self) -> Mapping[str, Tensor]:
        projection = (VOCABULARY, RANK) if self.vocabulary_major else (RANK, VOCABULARY)
        return {
            "base_logits": Tensor((REQUESTS, POSITIONS, VOCABULARY)),
            "anchor_ids": Tensor((REQUESTS,), INDEX_TYPES),
            "token_embedding": Tensor((INPUT_VOCABULARY, RANK), like="base_logits"),
            "projection": Tensor(projection, like="base_logits"),
            "temperature": Tensor((REQUESTS,), ("f32",)),
            "seed": Tensor((ONE,), INDEX_TYPES),
            "d2t": Tensor((VOCABULARY,), INDEX_TYPES),
            "hidden_states": Tensor((REQUESTS, POSITIONS, HIDDEN), like="base_logits"),
            "head_weight": Tensor((_HEAD_OUTPUTS, _HEAD_INPUTS), like="base_logits"),
            "head_bias": Tensor((_HEAD_OUTPUTS,), like="base_logits"),
        }

    def check(self) -> None:
        super().check()
        require_together(temperature=self.temperature, seed=self.seed)
        require_single(self.seed, "seed")
        require_valid_columns(self.valid_columns, self.base_logits.type.shape[2])
        self._check_head()
        for name, expected in self.result_types(self.base_logits, self.anchor_ids, self.token_embedding).items():
            require_type(getattr(self, name), name, expected)

    def _check_head(self) -> None:
        require(self.head in HEADS, f"head must be one of {', '.join(HEADS)}, found '{self.head}'")
        require_together(hidden_states=self.hidden_states, head_weight=self.head_weight, head_bias=self.head_bias)
        require(
            (self.head == "vanilla") == (self.head_weight is None), "takes 'head_weight' for a gated or rnn head only"
        )
        if self.head_weight is not None and self.hidden_states is not None:
            rank, hidden = self.token_embedding.type.shape[1], self.hidden_states.type.shape[2]
            expected = [rank, hidden + rank] if self.head == "gated" else [3 * rank, 2 * rank + hidden]
            found = self.head_weight.type.shape
            require(found == expected, f"'head_weight' of a {self.head} head must be {expected}, found {found}")
