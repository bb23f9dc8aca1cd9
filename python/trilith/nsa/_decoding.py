"""NSA's operators on a paged cache."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trilith._driver.builder import compile_call
from trilith._torch.checks import INTEGERS, Count, Flag, Parameter, Rule, Scale
from trilith._torch.operator import Fields, Operator, Results
from trilith._torch.registration import register
from trilith._torch.updates import Update, register_update
from trilith.nsa import _decoding_checks as checks
from trilith.nsa._reference import decoding as reference

_ROWS = ("batch", "query length")
_HEADS = (*_ROWS, "query head count")
_TOKENS = ("page count", "page size", "key head count")
_ENTRIES = ("page count", "page block count", "key head count")

_CACHES: dict[str, Parameter] = {
    "key_pages": Rule((*_TOKENS, "key width"), shares_dtype=True),
    "value_pages": Rule((*_TOKENS, "value width"), shares_dtype=True),
    "pooled_keys": Rule((*_ENTRIES, "key width"), shares_dtype=True),
    "pooled_values": Rule((*_ENTRIES, "value width"), shares_dtype=True),
}
_REQUESTS: dict[str, Parameter] = {
    "page_table": Rule(("request count", "table width"), INTEGERS),
    "lengths": Rule(("request count",), INTEGERS),
}
_BOUNDARIES = Rule(("boundary count",), INTEGERS, optional=True)


def _attention_results(fields: Fields) -> list[Tensor]:
    q, (*_, groups, width) = fields["q"], fields["value_pages"].shape
    results = [q.new_empty(*q.shape[:3], width)]
    if fields["return_block_indices"]:
        results.append(q.new_empty(*q.shape[:2], groups, fields["slots"], dtype=torch.int32))
    return results


def _checked_reference(plain: Callable[..., Results], /, **fields: Any) -> Results:
    checks.check_requests(fields)
    return plain(**fields)


def _compile(operator: Operator, fields: Fields, target: str) -> Callable[..., Results]:
    """CPU tensors cost nothing to read, so the emulator refuses the same requests as the reference."""
    program = compile_call(operator, fields, target)
    if not fields["lengths"].is_cpu:
        return program
    names = [name for name, _, _ in operator.operands(fields)]

    def checked(*tensors: Tensor) -> Results:
        checks.check_requests({"cu_seqlens": None} | dict(zip(names, tensors, strict=True)))
        return program(*tensors)

    return checked


APPEND = register_update(
    Update(
        "nsa_append",
        {
            "k": Rule((*_ROWS, "key head count", "key width")),
            "v": Rule((*_ROWS, "key head count", "value width"), shares_dtype=True),
            **_CACHES,
            **_REQUESTS,
            "block_size": Count(1),
            "cu_seqlens": _BOUNDARIES,
        },
        result_count=len(_CACHES),
        allocate=lambda fields: tuple(fields[name] for name in _CACHES),
        reference=partial(_checked_reference, reference.append),
        check_sizes=checks.check_cache,
        check_values=checks.check_append_values,
        compile=_compile,
        updated=tuple(_CACHES),
    )
)

PAGED_ATTENTION = register(
    Operator(
        "nsa_paged_attention",
        {
            "q": Rule((*_HEADS, "key width")),
            **_CACHES,
            **_REQUESTS,
            "g_cmp": Rule(_HEADS),
            "g_slc": Rule(_HEADS, optional=True),
            "g_swa": Rule(_HEADS, optional=True),
            "slots": Count(1),
            "block_size": Count(1),
            "window_size": Count(0),
            "scale": Scale(),
            "cu_seqlens": _BOUNDARIES,
            "return_block_indices": Flag(),
        },
        result_count=lambda fields: 2 if fields["return_block_indices"] else 1,
        allocate=_attention_results,
        reference=partial(_checked_reference, reference.paged_attention),
        check_sizes=checks.check_attention,
        check_values=checks.check_values,
        compile=_compile,
    )
)
