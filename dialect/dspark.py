"""The `dspark` dialect: the draft heads of DSpark speculative decoding. docs/dspark.md has the formulas."""

from collections.abc import Mapping

from trilith.dialect.composite import INDEX_TYPES, Axis, Composite, Tensor, require_type
from trilith.dialect.definition import Result, Value
from trilith.dialect.mlir import ext

REQUESTS = Axis("request count", dynamic=True, least=0)
VOCABULARY = Axis("vocabulary size")
INPUT_VOCABULARY = Axis("input vocabulary size")
RANK = Axis("rank", least=0)


class Dspark(ext.Dialect, name="dspark"):  # type: ignore[call-arg]
    pass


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
