"""The chunked ops as servers call them. docs/serving.md describes it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from trilith._torch.operator import Fields, Operator, as_tuple
from trilith._torch.updates import update

_TENSORS = "ssm_state_indices", "has_initial_state", "snapshot_offsets", "snapshot_indices", "snapshots", "out"


def fields(*tensors: Tensor | None) -> Fields:
    """The public function's, in order."""
    return dict(zip(_TENSORS, tensors, strict=True))


def is_asked(serving: Fields) -> bool:
    return any([each is not None for each in serving.values()])


def call(operators: Sequence[Operator], given: Fields, null_slot: int, lists_states: bool) -> tuple[Any, ...]:
    """`operators` are the one without a pool and the one with."""
    given.update(null_slot=null_slot, return_intermediate_states=lists_states)
    is_pooled = given["ssm_state_indices"] is not None
    if is_pooled and given["snapshots"] is given["initial_state"]:
        given["snapshots"] = None
    operator = operators[1] if is_pooled else operators[0]
    results = update(operator, *[given.get(name, default) for name, default in operator.defaults.items()])
    found = [] if results is None else list(as_tuple(results))
    output = found.pop(0) if given["out"] is None else given["out"]
    listed = [found.pop(0)] if lists_states else []
    return output, given["initial_state"] if is_pooled else found[0] if found else None, *listed
