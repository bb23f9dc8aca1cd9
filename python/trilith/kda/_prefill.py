"""The chunked ops as servers call them. docs/serving.md describes it."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from trilith._torch.operator import Fields, Operator, as_tuple
from trilith._torch.updates import update

_TENSORS = "ssm_state_indices", "has_initial_state", "snapshot_offsets", "snapshot_indices", "snapshots", "out"


def is_asked(tensors: Iterable[Tensor | None]) -> bool:
    return any([each is not None for each in tensors])


def call(
    operators: Sequence[Operator], fields: Fields, tensors: Sequence[Tensor | None], null_slot: int, lists_states: bool
) -> tuple[Any, ...]:
    """`operators` are the one without a pool and the one with, and `tensors` are the public function's, in order."""
    fields = {**fields, **dict(zip(_TENSORS, tensors, strict=True))}
    fields.update(null_slot=null_slot, return_intermediate_states=lists_states)
    is_pooled = fields["ssm_state_indices"] is not None
    if is_pooled and fields["snapshots"] is fields["initial_state"]:
        fields["snapshots"] = None
    operator = operators[is_pooled]
    results = update(operator, *[fields.get(name, default) for name, default in operator.defaults.items()])
    found = [] if results is None else list(as_tuple(results))
    output = found.pop(0) if fields["out"] is None else fields["out"]
    listed = [found.pop(0)] if lists_states else []
    return output, fields["initial_state"] if is_pooled else found[0] if found else None, *listed
