"""The draft loop's step on a part of the vocabulary, for ranks that share it."""

from trilith.dialect.dspark.base import (
    BLOCK_LOGITS,
    RANK,
    REQUESTS,
    SEED,
    TEMPERATURE,
    VOCABULARY,
    Projecting,
    projection_like,
)
from trilith.dialect.dspark.constants import LAST_COLUMN
from trilith.dialect.dspark.sampling import Seeded
from trilith.dialect.fields import WIDE, Count, Flag, Length, Result, Tensor
from trilith.dialect.spec import expect


class _Nominating(Projecting):
    base_logits = BLOCK_LOGITS
    latent = Tensor((REQUESTS, RANK), like="latent")
    projection, temperature, seed = projection_like("latent"), TEMPERATURE, SEED
    position = Length()  # an index, so that one program serves every position
    first_column = Length()  # an index too


class Nominate(Seeded, _Nominating, name="dspark.nominate", torch="_dspark_nominate", reference="shards:nominate"):
    """Each request's best column at one position, among those of a vocabulary from `first_column` on.

    A key is positive, and orders by score and then by lower column. Its low 31 bits are the inverse of the column's
    number in the whole vocabulary, so the greatest key of all the parts names the column that `dspark.pick` would.
    `logits` reach memory only if they are used.
    """

    valid_columns = Count(1, public="vocab_size")  # of the whole vocabulary
    return_logits = Flag(only="call", default=False)
    keys = Result((REQUESTS,), "i64")
    logits = Result((REQUESTS, VOCABULARY), WIDE, when="return_logits")

    def check(self) -> None:
        super().check()
        expect(self.valid_columns <= LAST_COLUMN, "valid_columns", self.valid_columns, f"at most {LAST_COLUMN}")
