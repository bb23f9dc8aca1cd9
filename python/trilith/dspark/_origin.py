"""How a block was drawn, which `verify` must know so as to stay unbiased.

Its tokens and logits carry this as attributes, so it outlasts the unpacking of their tuple. The values are such as
`torch.load` takes by default.
"""

from typing import Any

from torch import Tensor


def marked(drafted: Tensor, temperatures: Tensor | None, is_pruned: bool = False) -> Tensor:
    same: Any = drafted.contiguous()  # Dynamo sets no attribute on one of several results of an op.
    same._draft_temperature, same._draft_is_pruned = 0.0 if temperatures is None else temperatures, is_pruned
    return same  # type: ignore[no-any-return]


def temperature_of(tokens: Tensor, logits: Tensor | None) -> float | Tensor | None:
    return getattr(tokens, "_draft_temperature", getattr(logits, "_draft_temperature", None))


def is_pruned(logits: Tensor) -> bool:
    """Whether their columns stand for other tokens."""
    return getattr(logits, "_draft_is_pruned", False)
