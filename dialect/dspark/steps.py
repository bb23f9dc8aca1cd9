"""The primitives of the draft loop. With the vanilla head, one position is

tokens = pick(add(slice(base_logits), project(gather(previous tokens))))

and with filters a `truncate` comes before the `pick`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from trilith.dialect.dspark.base import (
    BLOCK_LOGITS,
    D2T,
    EMBEDDING,
    HEAD_OUTPUTS,
    HIDDEN,
    IDS,
    POSITIONS,
    RANK,
    REQUESTS,
    SEED,
    TEMPERATURE,
    VALID_COLUMNS,
    VOCABULARY,
    Projecting,
    check_columns,
    check_noise_position,
    head_weight_like,
    projection_like,
)
from trilith.dialect.dspark.sampling import Filtered, Seeded
from trilith.dialect.fields import INTEGERS, WIDE, Axis, Choice, Count, Field, Flag, Result, Tensor
from trilith.dialect.spec import Declaration, expect, require

_WIDTH = Axis("width", least=0)
_PARTS = Axis("part count", size=lambda op: len(op.parts))
_STATE_WIDTH = Axis("state width", size=lambda op: op.size(RANK) if op.head == "rnn" else 0)
_CORRECTION = Tensor((REQUESTS, VOCABULARY), WIDE)


def _check_position(op: Declaration) -> None:
    length = op.size(POSITIONS)
    expect(op.position < length, "position", op.position, f"less than the draft length, {length}")


class Primitive(Declaration):
    """An op that `dspark.draft` decomposes into."""


class Slice(Primitive, name="dspark.slice"):
    """block[:, position]. A block of ids has no width."""

    block = Tensor((REQUESTS, POSITIONS, _WIDTH))
    position = Count(0)
    result = Result((REQUESTS, _WIDTH))

    def variants(self) -> Mapping[str, Field[Any]]:
        ids = {"block": Tensor((REQUESTS, POSITIONS), INTEGERS), "result": Result((REQUESTS,))}
        return ids if self.element("block") in INTEGERS else {}

    def check(self) -> None:
        _check_position(self)


class Stack(Primitive, name="dspark.stack", torch="dspark_stack_rows", reference="drafting:stack"):
    """The block whose slices are `parts`."""

    parts = Tensor((REQUESTS, _WIDTH), like="parts", many=True)
    result = Result((REQUESTS, _PARTS, _WIDTH))

    def variants(self) -> Mapping[str, Field[Any]]:
        are_ids = len(self.parts) and self._type_of(self.parts[0]).element in INTEGERS
        return StackIds.specs if are_ids else {}

    def check(self) -> None:
        require(len(self.parts), "needs at least one part")


class StackIds(Declaration, torch="dspark_stack_ids", reference="drafting:stack"):
    """`dspark.stack` of ids, which have no width."""

    parts = Tensor((REQUESTS,), INTEGERS, like="parts", many=True)
    result = Result((REQUESTS, _PARTS))

    def expand(self) -> Sequence[Any]:
        return [Stack(self.parts).result]


class Gather(Primitive, name="dspark.gather", torch="dspark_embed", reference="drafting:embed"):
    """token_embedding[token_ids]. An id outside the embedding gives zeros, and nothing is read for it."""

    token_ids, token_embedding = IDS, EMBEDDING
    result = Result((REQUESTS, RANK), like="token_embedding", free="dynamic sizes")


class Head(Primitive, name="dspark.head", torch="_dspark_head", reference="drafting:head"):
    """One position of a gated or rnn head, whose latent takes the embedding's place in the product.

    An rnn head starts from zeros if it has no `state`. A gated head takes none, and its `next_state` is empty.
    """

    embedding = Tensor((REQUESTS, RANK))
    hidden_states = Tensor((REQUESTS, HIDDEN), like="embedding")
    state = Tensor((REQUESTS, RANK), WIDE, optional=True)
    head_weight, head_bias = head_weight_like("embedding"), Tensor((HEAD_OUTPUTS,), like="embedding")
    recurrent = Flag(only="call", default=False)
    head = Choice(("gated", "rnn"), only="ir", default=lambda op: "rnn" if op.recurrent else "gated")
    latent = Result(like="embedding")
    next_state = Result((REQUESTS, _STATE_WIDTH), WIDE, when="recurrent")

    def check(self) -> None:
        require(self.head == "rnn" or self.state is None, "takes 'state' for an rnn head only")


class Project(Primitive, Projecting, name="dspark.project", torch="dspark_project", reference="drafting:project"):
    """latent @ projection, in f32."""

    latent, projection = Tensor((REQUESTS, RANK)), projection_like("latent")
    result = Result((REQUESTS, VOCABULARY), WIDE)

    def check(self) -> None:
        check_columns(self)


class Add(Primitive, name="dspark.add"):
    """base_logits + correction in f32, and -inf in the columns from `valid_columns` on, which are padding."""

    base_logits, correction = Tensor((REQUESTS, VOCABULARY)), _CORRECTION
    valid_columns = VALID_COLUMNS
    result = Result(like="correction")

    def check(self) -> None:
        check_columns(self)


class AddAtPosition(Declaration, torch="dspark_add", reference="drafting:add"):
    """`dspark.add` to a slice of the block."""

    base_logits, correction = BLOCK_LOGITS, _CORRECTION
    position, valid_columns = Count(0), VALID_COLUMNS
    result = Result(like="correction")

    def check(self) -> None:
        check_columns(self)
        _check_position(self)

    def expand(self) -> Sequence[Any]:
        return [Add.taking(self, base_logits=Slice(self.base_logits, self.position).result).result]


class _Logits(Primitive):
    logits, temperature = Tensor((REQUESTS, VOCABULARY)), TEMPERATURE

    def check(self) -> None:
        check_columns(self)


class Truncate(Filtered, _Logits, name="dspark.truncate", torch="dspark_truncate", reference="filters:truncate"):
    """The logits, with -inf for NaN and for those that the filters drop. All that tie with a kept one are kept."""

    temperature = replace(TEMPERATURE, optional=False)
    result = Result(like="logits")

    def check(self) -> None:
        super().check()
        expect(self.has_filters, "top_k and top_p and min_p", "none of them", "one or more")


class _Picking(_Logits):
    seed, d2t = SEED, D2T


class Pick(Seeded, _Picking, name="dspark.pick", torch="dspark_pick", reference="drafting:pick"):
    """Each row's argmax, after Gumbel noise if it has a temperature. Of equals the first wins, and NaN counts as -inf.

    With `d2t` the token is column + d2t[column], clamped to `input_vocabulary`, which is otherwise ignored.
    """

    position = Count(0)  # chooses the noise
    input_vocabulary = Count(1, public="input_vocab_size", default=0)
    result = Result((REQUESTS,), "i64", free="element")

    def check(self) -> None:
        super().check()
        check_noise_position(self, "position")
        if self.d2t is not None:
            self.check_call()
            expect(self.input_vocabulary < 2**31, "input_vocabulary", self.input_vocabulary, "less than 2^31")

    def check_call(self) -> None:
        together = (self.d2t is None) == (self.input_vocabulary == 0)
        expect(together, "d2t and input_vocabulary", "only one", "both or neither")
