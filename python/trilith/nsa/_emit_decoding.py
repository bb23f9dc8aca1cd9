"""Builds the ops on a paged cache."""

from collections.abc import Callable
from typing import Any

from trilith.dialect import nsa
from trilith.dialect.definition import Op, Value
from trilith.dialect.donation import donate
from trilith.dialect.nsa.decoding import CACHES, Append, PagedAttention
from trilith.dialect.structure import producer, users


def _current(fields: dict[str, Any]) -> dict[str, Value]:
    """To Python an update changes a tensor; in the IR it gives a new value. These are the newest."""
    caches = {name: fields[name] for name in CACHES}
    for number, name in enumerate(CACHES):
        while updates := [op for op in users(caches[name]) if isinstance(op, Append)]:
            caches[name] = updates[0].results[number]
    return caches


def _append(**fields: Any) -> Op:
    caches = _current(fields)
    for cache in caches.values():
        if producer(cache) is None:
            donate(cache)
    return Append(**fields | caches, **{f"new_{name}": cache.type for name, cache in caches.items()})


def _paged_attention(
    q: Value, slots: int, window_size: int, return_block_indices: bool, scale: float | None = None, **rest: Any
) -> Op:
    """Lists that the function does not return are never sorted or stored."""
    results = {
        "output": nsa.output_type(q, rest["value_pages"]),
        "indices": nsa.indices_type(q, rest["key_pages"], slots),
    }
    scale = q.type.shape[3] ** -0.5 if scale is None else scale
    return PagedAttention(q, slots=slots, window=window_size, scale=scale, **results, **rest | _current(rest))


BUILDERS: dict[str, Callable[..., Op]] = {"nsa_append": _append, "nsa_paged_attention": _paged_attention}
