"""Finding out which operators some code calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from trilith._torch.operator import Fields, Operator
from trilith._torch.registration import OPERATORS


class CallRecorder(TorchDispatchMode):
    """Notes each call of an operator, forward or backward."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[tuple[Operator, Fields]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled by torch while it records, and to guard against that would import torch._dynamo."""
        return False

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Sequence[Any] = (), keywords: Any = None) -> Any:
        if operator := OPERATORS.get(op):
            self.calls.append((operator, operator.bind(arguments)))
        elif op is torch.ops.trilith._missing_gradient.default:  # On meta tensors it would pass in silence.
            raise NotImplementedError(f"backward: found true, expected false: {arguments[1]} has no backward kernels")
        return op(*arguments, **keywords or {})
