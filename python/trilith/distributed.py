"""Importing this module lets the ops take DTensors. docs/distributed.md says how each op may be split."""

from torch.distributed.tensor import DTensor as _DTensor

from trilith._integrations.distributed.dispatch import call_sharded as _call_sharded
from trilith._integrations.distributed.dispatch import flatten_sharded as _flatten_sharded
from trilith._torch.calls import HANDLERS as _HANDLERS
from trilith._torch.calls import Handler as _Handler

__all__: list[str] = []

_HANDLERS[_DTensor] = _Handler(_call_sharded, _flatten_sharded)
