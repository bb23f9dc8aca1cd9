"""The confidence head, and the choice of how many drafts to verify."""

from collections.abc import Sequence
from typing import NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor

from trilith._torch.calls import call
from trilith._torch.checks import OrdinaryOpError, tensor
from trilith.dspark import _arguments as arguments
from trilith.dspark import _operators as operators
from trilith.dspark._arguments import Temperatures


class ScheduleResult(NamedTuple):
    lengths: Tensor  # [requests], int32: the drafts to verify, not counting the anchor
    survival: Tensor  # [requests, length], float32: the chance that each prefix is accepted
    selected_count: Tensor  # [1], int32: the sum of the lengths
    expected_tokens: Tensor  # [1], float32: how many the step emits
    expected_throughput: Tensor  # [1], float32: in tokens a second


class AllocationResult(NamedTuple):
    lengths: Tensor
    survival: Tensor
    selected_count: Tensor
    expected_tokens: Tensor


def confidence(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    anchor_ids: Tensor | None = None,
    tokens: Tensor | None = None,
    token_embedding: Tensor | None = None,
) -> Tensor:
    """The logit of each draft's chance of acceptance, given that those before it were accepted.

    Args:
        hidden_states: [requests, length, hidden width].
        weight: [1, hidden width + rank], or [1, hidden width] for a head that does not see the previous token.
        bias: [1].
        anchor_ids: [requests], as given to `draft`.
        tokens: [requests, length], as `draft` returned them. Each position sees the token before its own.
        token_embedding: [input vocabulary, rank].

    Returns:
        [requests, length] in float32.
    """
    logits: Tensor = call(operators.CONFIDENCE, hidden_states, weight, bias, anchor_ids, tokens, token_embedding)
    return logits


def schedule(
    confidence_logits: Tensor, step_curve: Tensor | Sequence[float], temperatures: Temperatures = None
) -> ScheduleResult:
    """Admits drafts in order of survival, until the first that does not raise the expected throughput.

    Args:
        confidence_logits: [requests, length], with a length of 1 to 32.
        step_curve: entry b is the target's steps a second on a batch of b tokens, anchors included. It needs
            `requests * (length + 1) + 1` entries. Anything but float32 on the device is copied at each call.
        temperatures: for calibration: a positive number, one for each position, or a float32 tensor of those.
            A tensor on the host beside logits on a GPU counts as numbers.
    """
    curve, (given, fixed) = _curve(step_curve, confidence_logits), _calibration(temperatures, confidence_logits)
    return ScheduleResult(*call(operators.SCHEDULE, confidence_logits, given, curve, fixed))


def allocate(
    confidence_logits: Tensor, budget: int | Tensor, temperatures: Temperatures = None, *, caps: Tensor | None = None
) -> AllocationResult:
    """Admits the `budget` drafts of highest survival, or all that have a chance if those are fewer.

    Args:
        confidence_logits: [requests, length], with a length of 1 to 32.
        budget: an integer, or an integer tensor of one element. Anchors do not count.
        temperatures: as for `schedule`.
        caps: [requests], the most drafts that each request may get.
    """
    most, (given, fixed) = arguments.budget(budget, confidence_logits), _calibration(temperatures, confidence_logits)
    return AllocationResult(*call(operators.ALLOCATE, confidence_logits, given, most, caps, fixed))


def _is_on_the_host(value: object, logits: Tensor) -> TypeGuard[Tensor]:
    """Whether it is a tensor that the logits' GPU cannot read."""
    try:
        return isinstance(value, Tensor) and tensor("confidence_logits", logits).is_cuda and value.is_cpu
    except OrdinaryOpError:  # Under `trilith.compile` a tensor has no device yet.
        return False


def _curve(curve: Tensor | Sequence[float], logits: Tensor) -> object:
    if isinstance(curve, list | tuple | np.ndarray):
        return tensor("confidence_logits", logits).new_tensor(curve, dtype=torch.float32)
    if _is_on_the_host(curve, logits):
        return curve.to(logits.device, torch.float32)
    return curve.float() if isinstance(curve, Tensor) and curve.dtype != torch.float32 else curve


def _calibration(temperatures: Temperatures, logits: Tensor) -> tuple[Tensor | None, tuple[float, ...] | None]:
    if _is_on_the_host(temperatures, logits):
        trains = temperatures.requires_grad and torch.is_grad_enabled()  # Numbers would leave autograd's graph.
        temperatures = temperatures.to(logits.device, torch.float32) if trains else temperatures.tolist()
    if isinstance(temperatures, np.ndarray):
        temperatures = temperatures.tolist()
    if temperatures is None or isinstance(temperatures, Tensor):
        return temperatures, None
    length = logits.shape[1] if tensor("confidence_logits", logits).dim() == 2 else 1
    return None, arguments.calibration(temperatures, length)
