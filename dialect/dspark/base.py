"""The axes, operands and rules that DSpark's ops share."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from trilith.dialect.dspark.constants import LAST_POSITION
from trilith.dialect.fields import INTEGERS, Axis, Count, Field, Flag, Tensor
from trilith.dialect.spec import Declaration, expect

REQUESTS = Axis("request count", dynamic=True, least=0)
POSITIONS = Axis("draft length", empty_in_calls=True)
VOCABULARY = Axis("vocabulary size", empty_in_calls=True)
INPUT_VOCABULARY = Axis("input vocabulary size")
RANK = Axis("rank", least=0)
HIDDEN = Axis("hidden width")
ONE = Axis("1", size=lambda op: 1)

BLOCK_LOGITS = Tensor((REQUESTS, POSITIONS, VOCABULARY))
IDS = Tensor((REQUESTS,), INTEGERS, indexes=INPUT_VOCABULARY)
COUNTS = Tensor((REQUESTS,), INTEGERS, optional=True)  # of drafts
EMBEDDING = Tensor((INPUT_VOCABULARY, RANK))
TEMPERATURE = Tensor((REQUESTS,), ("f32",), optional=True, typical=(0.8, 0.0))
SINGLE_INTEGER = Tensor((ONE,), INTEGERS, expected=lambda op, shape: shape)
SEED = replace(SINGLE_INTEGER, optional=True, expected=lambda op, shape: f"{shape}, or one for each request")
D2T = Tensor((VOCABULARY,), INTEGERS, optional=True)
VALID_COLUMNS = Count(1, public="vocab_size", default=lambda op: op.size(VOCABULARY))

# Of the weight of a gated or an rnn head.
GATE_INPUTS = Axis("hidden width + rank", size=lambda op: op.size(HIDDEN) + (op.size(RANK) or 0))
JOINT_OUTPUTS = Axis("3 * rank", size=lambda op: 3 * op.size(RANK))
JOINT_INPUTS = Axis("2 * rank + hidden width", size=lambda op: 2 * op.size(RANK) + op.size(HIDDEN))
HEAD_OUTPUTS = Axis("head output width", size=lambda op: op.size(JOINT_OUTPUTS if op.head == "rnn" else RANK))
HEAD_INPUTS = Axis("head input width", size=lambda op: op.size(JOINT_INPUTS if op.head == "rnn" else GATE_INPUTS))


def head_weight_like(like: str) -> Tensor:
    axes = HEAD_OUTPUTS, HEAD_INPUTS
    return Tensor(axes, like=like, summed=HEAD_INPUTS, expected=lambda op, shape: f"{shape} for the {op.head} head")


def projection_like(like: str) -> Tensor:
    return Tensor((RANK, VOCABULARY), like=like, either_order=True, public="projection_t", summed=RANK)


class Projecting(Declaration):
    """If `vocabulary_major`, the `projection` is [vocabulary, rank], as checkpoints store it."""

    vocabulary_major = Flag(public="transposed", only="ir", default=False)

    def variants(self) -> Mapping[str, Field[Any]]:
        declared: Any = self.specs["projection"]
        return {"projection": replace(declared, axes=(VOCABULARY, RANK))} if self.vocabulary_major else {}


def check_needs(op: Declaration, given: str, *needed: str) -> None:
    for name in needed if getattr(op, given) is not None else ():
        expect(getattr(op, name) is not None, name, None, f"a tensor, since {given} is given")


def check_together(op: Declaration, *names: str) -> None:
    for name in names:
        check_needs(op, name, *names)


def check_columns(op: Declaration) -> None:
    logits, columns = op.holder(VOCABULARY), op.size(VOCABULARY)
    expect(columns > 0, logits, f"vocabulary size 0 in shape {op.shape_text(logits)}", "1 or more")
    valid = op.valid_columns if "valid_columns" in op.specs else columns
    expect(valid <= columns, "valid_columns", valid, f"at most the {columns} columns of {logits}")


def check_noise_position(op: Declaration, name: str) -> None:
    expect(getattr(op, name) <= LAST_POSITION, name, getattr(op, name), f"at most {LAST_POSITION}")


def check_draft_length(op: Declaration, name: str, least: int, most: int) -> None:
    length = op.shape(name)[1]
    expect(least <= length <= most, name, f"draft length {length} in shape {op.shape_text(name)}", f"{least} to {most}")
