"""The namespace `torch.ops.trilith`."""

from collections.abc import Callable
from typing import Any

import torch

from trilith._torch.operator import Results

# Not torch.library.custom_op, which imports torch._dynamo on the first call and is slow on every other.
LIBRARY: Any = torch.library.Library("trilith", "DEF")  # type: ignore[no-untyped-call]
TILE_PREFIX = "tile_"  # of the ops that stand for users' programs


def define_op(schema: str, kernel: Callable[..., Results], fake: Callable[..., Results]) -> Any:
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    LIBRARY._register_fake(name, fake)
    return getattr(torch.ops.trilith, name).default
