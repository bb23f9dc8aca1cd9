"""The functional form of an op that updates tensors in place: the same op, with those tensors as further results."""

from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode


def give_functional_form(name: str, library: Any) -> None:
    """torch.export has two ways to write such a call, and torch-mlir can import only the older."""
    torch.library.register_torch_dispatch(f"trilith::{name}", FunctionalTensorMode, _functionalize, lib=library)


def _functionalize(mode: Any, *call: Any) -> Any:
    if not torch.compiler.is_exporting():
        return mode.__torch_dispatch__(*call)
    from torch._export import config

    settings: Any = config
    with settings.patch(enable_auto_functionalized_v2_for_export=False):
        return mode.__torch_dispatch__(*call)
