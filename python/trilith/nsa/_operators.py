"""NSA's operators."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trilith._torch.checks import INTEGERS, Count, Flag, Length, Parameter, Rule, Scale
from trilith._torch.operator import Fields, Operator, Results
from trilith._torch.precision import wide_type
from trilith._torch.registration import register
from trilith.nsa import _checks as nsa_checks
from trilith.nsa._reference import forward as reference

ROWS = ("batch", "query length", "query head count")
_GROUPS = ("batch", "query length", "key head count")

_GATE = Rule(ROWS, optional=True)
LISTS = Rule((*_GROUPS, "list length"), INTEGERS)
_COUNTS = Rule(_GROUPS, INTEGERS, optional=True)
_BOUNDARIES = Rule(("boundary count",), INTEGERS, optional=True)
_POSITIVE = Count(1)
LSE = Rule(ROWS, (torch.float32, torch.float64))
_ENTRIES: dict[str, Parameter] = {
    "entry_length": Count(1, optional=True),
    "stride": Count(1, optional=True),
    "cu_entries": _BOUNDARIES,
}


def _qkv(length: str) -> dict[str, Rule]:
    return {
        "q": Rule((*ROWS, "key width")),
        "k": Rule(("batch", length, "key head count", "key width"), shares_dtype=True),
        "v": Rule(("batch", length, "key head count", "value width"), shares_dtype=True),
    }


_RAW, _POOLED = _qkv("key length"), _qkv("pooled length")
OWN_KEYS_AND_VALUES = {"k_cmp": _POOLED["k"], "v_cmp": _POOLED["v"], "k_swa": _RAW["k"], "v_swa": _RAW["v"]}
_GATES: dict[str, Parameter] = {"g_cmp": _GATE, "g_slc": _GATE, "g_swa": _GATE}


def new_output(fields: Fields) -> Tensor:
    q: Tensor = fields["q"]
    return q.new_empty(*q.shape[:3], fields["v"].shape[3])


def new_indices(fields: Fields) -> Tensor:
    q: Tensor = fields["q"]
    return q.new_empty(*q.shape[:2], fields["k"].shape[2], fields["slots"], dtype=torch.int32)


def new_lse(fields: Fields) -> Tensor:
    q: Tensor = fields["q"]
    return q.new_empty(q.shape[:3], dtype=wide_type(q))


def _output_and_lse(fields: Fields) -> tuple[Tensor, Tensor]:
    return new_output(fields), new_lse(fields)


def new_pooled(fields: Fields) -> Tensor:
    x: Tensor = fields["x"]
    length, block_size, bounds = x.shape[1], fields["block_size"], fields["cu_seqlens"]
    entries = (length + block_size - 1) // block_size if bounds is None else length // block_size + bounds.shape[0] - 1
    return x.new_empty(x.shape[0], entries, *x.shape[2:])


def _output_given_indices(**fields: Any) -> Tensor:
    return reference.attention(**fields)[0]


def _scoring(
    name: str,
    parameters: dict[str, Parameter],
    result_count: int,
    allocate: Callable[[Fields], Results],
    plain: Callable[..., Results],
) -> Operator:
    """An op on queries and keys. Without `cu_seqlens_k`, the keys share the queries' boundaries."""
    parameters = parameters | {"scale": Scale(), "cu_seqlens": _BOUNDARIES, "cu_seqlens_k": _BOUNDARIES}
    checks = (nsa_checks.check_scoring, nsa_checks.check_values)
    return register(Operator(name, parameters, result_count, allocate, plain, *checks))


ATTENTION = _scoring(
    "nsa_attention",
    {
        **_RAW,
        **_GATES,
        "g_cmp": replace(_GATE, optional=False),
        "block_counts": _COUNTS,
        "slots": _POSITIVE,
        "block_size": _POSITIVE,
        "window_size": Count(0),
        "straight_through": Flag(),
    },
    2,
    lambda fields: (new_output(fields), new_indices(fields)),
    reference.attention,
)

GENERAL = _scoring(
    "nsa_general_attention",
    {
        **_RAW,
        **OWN_KEYS_AND_VALUES,
        **dict.fromkeys(_GATES, Rule(ROWS)),
        "block_counts": _COUNTS,
        **dict.fromkeys(("slots", "block_size", "window_size", "entry_length", "stride"), _POSITIVE),
        "cu_entries": _BOUNDARIES,
        "straight_through": Flag(),
    },
    2,
    ATTENTION.allocate,
    reference.attention,
)

# An op of its own, because a registered op may not return one of its inputs.
ATTENTION_WITH_INDICES = _scoring(
    "nsa_attention_with_indices",
    {
        **_RAW,
        **_GATES,
        "block_indices": LISTS,
        "block_counts": _COUNTS,
        "slots": Count(1, optional=True),
        "block_size": _POSITIVE,
        "window_size": Count(0),
    },
    1,
    new_output,
    _output_given_indices,
)

COMPRESSED_ATTENTION = _scoring(
    "nsa_compressed_attention",
    {**_POOLED, "key_length": Length(), "block_size": _POSITIVE, **_ENTRIES},
    2,
    _output_and_lse,
    reference.compressed_attention,
)

SELECT_BLOCKS = _scoring(
    "nsa_select_blocks",
    {
        "q": _POOLED["q"],
        "k": _POOLED["k"],
        "lse": LSE,
        "key_length": Length(),
        "block_counts": _COUNTS,
        "slots": _POSITIVE,
        "block_size": _POSITIVE,
        **_ENTRIES,
    },
    1,
    new_indices,
    reference.select_blocks,
)

SELECTED_ATTENTION = _scoring(
    "nsa_selected_attention",
    {
        **_RAW,
        "block_indices": LISTS,
        "block_counts": _COUNTS,
        "slots": Count(1, optional=True),
        "block_size": _POSITIVE,
    },
    2,
    _output_and_lse,
    reference.selected_attention,
)

WINDOW_ATTENTION = _scoring(
    "nsa_window_attention", {**_RAW, "window_size": _POSITIVE}, 2, _output_and_lse, reference.window_attention
)

COMPRESS = register(
    Operator(
        "nsa_compress",
        {
            "x": Rule(("batch", "key length", "head count", "width")),
            "block_size": _POSITIVE,
            "cu_seqlens": _BOUNDARIES,
        },
        result_count=1,
        allocate=new_pooled,
        reference=reference.compress,
        check_sizes=nsa_checks.check_pooling,
        check_values=nsa_checks.check_pooling_values,
    )
)

GATED_COMBINE = register(
    Operator(
        "nsa_gated_combine",
        {"branches": Rule((*ROWS, "value width"), shares_dtype=True, many=True), "gates": Rule(ROWS, many=True)},
        result_count=1,
        allocate=lambda fields: fields["branches"][0].new_empty(fields["branches"][0].shape),
        reference=reference.gated_combine,
        check_sizes=nsa_checks.check_combining,
    )
)
