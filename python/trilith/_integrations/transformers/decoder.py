"""A model's stack of layers, which hands `position_ids` to its attention but not to its delta layers."""

import inspect
from collections.abc import Callable
from typing import Any

from trilith._integrations.transformers import packing


def decoder_forward(original: Callable[..., Any]) -> Callable[..., Any]:
    """Where `position_ids` alone mark packed sequences, it gives the layers their boundaries.

    Like transformers' attention, it looks for them only in a call that brings neither a mask nor a cache.
    """
    names = list(inspect.signature(original).parameters)

    def forward(*arguments: Any, **keywords: Any) -> Any:
        given = {**dict(zip(names, arguments, strict=False)), **keywords}
        tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
        others = [given.get(name) is not None for name in ("attention_mask", "cache", *packing.KEYWORDS)]
        if tokens is not None and given.get("position_ids") is not None and not any(others):
            cu_seqlens = packing.restarts(given["position_ids"], len(tokens))
            if cu_seqlens is not None:
                keywords["cu_seqlens"] = cu_seqlens
        return original(*arguments, **keywords)

    return forward
