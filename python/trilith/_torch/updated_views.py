"""Keeping an update where its tensor lies, under torch.compile.

torch describes an updated view by its place in its base, and makes it again from that. Left alone it loses the place in
silence, and another layer's or another request's state is written:

- Inductor takes a dynamic offset for 0.
- A slice counts the base's own offset twice. So does any other view in Inductor, before torch 2.13.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import SymInt, Tensor

from trilith._torch.checks import mismatch


@contextmanager
def views_in_place(updated: Sequence[Tensor]) -> Iterator[None]:
    """Goes around the functionalization of one call."""
    if any(isinstance(each.storage_offset(), SymInt) for each in updated):
        import_module("torch._inductor.lowering").lowerings[torch.ops.aten.sym_storage_offset.default] = _traced_offset
    module: Any = import_module("torch._higher_order_ops.auto_functionalize")
    describe = module.write_view_information_to_args
    module.write_view_information_to_args = partial(_describe_from_base, describe, module.get_base)
    try:
        yield
    finally:
        module.write_view_information_to_args = describe


def _traced_offset(_: object) -> object:
    offset = import_module("torch._inductor.virtualized").V.graph.current_node.meta["val"]
    return offset.node.expr if isinstance(offset, SymInt) else offset


def _describe_from_base(describe: Any, get_base: Any, names: list[str], types: Any, fields: Any, bases: Any) -> None:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    describe(names, types, fields, bases)
    for name in names:
        view = fields[name]
        if view is None or (base := get_base(view)) is None or statically_known_true(base.storage_offset() == 0):
            continue
        shift = view.storage_offset() - base.storage_offset()
        if (axis := fields.get(f"_{name}_slice_dim")) is not None:
            start = shift // view.stride(axis)
            fields |= {f"_{name}_slice_start": start, f"_{name}_slice_end": start + view.shape[axis]}
        elif statically_known_true(shift == 0):
            if f"_{name}_storage_offset" in fields:
                fields[f"_{name}_storage_offset"] = None
        elif torch.__version__ < "2.13":
            found = "a view into the middle of another view"
            expected = "one that is taken outside the compiled function, or torch 2.13"
            raise NotImplementedError(mismatch(name, found, expected))
