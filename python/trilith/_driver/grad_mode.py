"""A trace holds ops alone, so it loses what a function tells autograd by other means."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from trilith._runtime import Program


class GradModeWatch(TorchFunctionMode):
    """Notices a block such as `torch.no_grad()`, and an `autograd.Function`, within which forward mode is off too."""

    _refusal: str | None = None

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            if function is torch._C._set_grad_enabled:
                self._refusal = SWITCHES_MODE
            elif not torch._C._is_fwd_grad_enabled():
                self._refusal = "its trace lost the backward pass of an autograd.Function. Apply that outside it"
        return function(*arguments, **keywords or {})

    def mark(self, program: Program) -> Program:
        program._refusal = program._refusal or self._refusal
        return program


SWITCHES_MODE = "its trace lost a block such as torch.no_grad(). Use detach() in its place"
