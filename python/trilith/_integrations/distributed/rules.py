"""How each op may be split. Splits go by the names of axes, which the operators' parameters already carry."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

from trilith._integrations.distributed.line import Line
from trilith._torch.operator import Fields, Operator
from trilith.dspark import _sharding as shared_draft
from trilith.dspark._operators import DRAFT
from trilith.kda import _decoding as kda_decoding
from trilith.kda import _operators as kda
from trilith.kda import _sharding as shared_kda
from trilith.nsa import _operators as nsa
from trilith.nsa import _sharding as shared_nsa

Axes: TypeAlias = tuple[str, ...]
Across: TypeAlias = Callable[[Operator, Fields, Line], Sequence[Tensor]]


@dataclass(frozen=True)
class Split:
    """Axes that are cut together. Every rank gets the whole of a tensor that has none of them."""

    name: str
    axes: Axes

    def axis_in(self, axes: Axes) -> int | None:
        return next((number for number, axis in enumerate(axes) if axis in self.axes), None)


# Not an Enum, whose methods torch 2.11 cannot trace.
BATCH = Split("batch", ("batch", "request count"))
TOKENS = Split("tokens", ("query length",))
HEADS = Split("heads", ("head count", "query head count", "key head count", "value head count", "bias length"))
VOCABULARY = Split("vocabulary", ("vocabulary size",))


@dataclass(frozen=True)
class Sharding:
    results: Callable[[Fields], Sequence[Axes]]  # may name more results than a call has
    free: tuple[Split, ...] = (BATCH, HEADS)  # the parts do not depend on each other
    shared: Split | None = None  # they do, and `across` takes the place of the op
    across: Across | None = None
    whole: tuple[str, ...] = ()  # parameters that every rank needs whole, whatever their axes


def _by_token(fields: Fields) -> Sequence[Axes]:
    return nsa.ROWS, nsa.ROWS


def _output_and_state(fields: Fields) -> Sequence[Axes]:
    return nsa.ROWS, ("request count", *kda.STATE_AXES)


def _drafted(fields: Fields) -> Sequence[Axes]:
    block = "request count", "draft length"
    return block, *[(*block, "vocabulary size")] * fields["return_logits"], (*block, "rank")


_NSA_PRIMITIVES = nsa.COMPRESS, nsa.COMPRESSED_ATTENTION, nsa.SELECT_BLOCKS
_NSA_ON_TOKENS = nsa.ATTENTION, nsa.ATTENTION_WITH_INDICES, nsa.GENERAL, nsa.SELECTED_ATTENTION, nsa.WINDOW_ATTENTION

_SHARDINGS: dict[Operator, Sharding] = {
    **dict.fromkeys(_NSA_PRIMITIVES, Sharding(_by_token)),
    **dict.fromkeys(_NSA_ON_TOKENS, Sharding(_by_token, shared=TOKENS, across=shared_nsa.attend)),
    **dict.fromkeys((nsa.GATED_COMBINE, kda.GATE), Sharding(_by_token, (BATCH, TOKENS, HEADS))),
    kda.CHUNK: Sharding(_output_and_state, shared=TOKENS, across=shared_kda.attend),
    kda_decoding.RECURRENT: Sharding(_output_and_state),
    DRAFT: Sharding(_drafted, (), VOCABULARY, shared_draft.draft, whole=("d2t",)),
}
SHARDINGS = {operator.name: sharding for operator, sharding in _SHARDINGS.items()}  # dynamo cannot hash an Operator
