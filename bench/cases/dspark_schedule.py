"""DSpark's scheduler, beside a vectorised PyTorch version that never waits for the host."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from bench.case import TRILITH, Case, Contender, Draw, Error, Trial, Work
from bench.timers import COLD_L2, GRAPH, HOST
from trilith._torch.accuracy import relative_error
from trilith.dspark._cases import schedule_inputs
from trilith.dspark._reference import scheduling as reference


class Inputs(NamedTuple):
    confidence_logits: Tensor
    step_curve: Tensor
    temperatures: Tensor


def _inputs(requests: int, length: int, draw: Draw) -> Inputs:
    temperatures = torch.linspace(0.8, 1.2, length, device=draw.device)
    return Inputs(**schedule_inputs(draw, requests, length), temperatures=temperatures)


def _errors(x: Inputs, found: tuple[Tensor, ...]) -> dict[str, Error]:
    """Near the peak, float32 cannot tell neighbouring throughputs apart, so the stop may move by a few drafts."""
    lengths, survival, count, _, throughput = reference.schedule(*x)
    return {
        "lengths": Error(float((found[0] - lengths).abs().sum() / count), 0.01),
        "survival": Error(relative_error(found[1], survival), 1e-5),
        "throughput": Error(relative_error(found[4], throughput), 1e-4),
    }


def _trilith(x: Inputs) -> Trial:
    from trilith.dspark import schedule

    return Trial(partial(schedule, *x), partial(_errors, x))


def _vectorised(x: Inputs) -> Trial:
    requests, length = x.confidence_logits.shape
    steps = x.step_curve[requests:]

    def run() -> tuple[Tensor, ...]:
        survival = (x.confidence_logits / x.temperatures).sigmoid().cumprod(1)
        ordered, order = survival.flatten().sort(descending=True, stable=True)
        tokens = torch.nn.functional.pad(ordered.cumsum(0), (1, 0)) + requests
        throughput = tokens * steps
        taken = ((throughput.diff() > 0) & (ordered > 0)).cumprod(0)
        count = taken.sum(0, keepdim=True)
        return (
            taken.scatter(0, order, taken).view(requests, length).sum(1),
            survival,
            count,
            tokens[count],
            throughput[count],
        )

    return Trial(run, partial(_errors, x))


def schedule_case(requests: int, length: int) -> Case:
    return Case(
        name=f"schedule-{requests}x{length}",
        description=f"schedule, {requests} x {length}",
        inputs=partial(_inputs, requests, length),
        contenders=(Contender(TRILITH, _trilith), Contender("vectorised PyTorch", _vectorised)),
        timers=(COLD_L2, HOST, GRAPH),
        work=Work(flops=0, bytes=4 * requests * (3 * length + 1)),
        dtype=torch.float32,
    )


CASES = (schedule_case(128, 7), schedule_case(256, 7), schedule_case(4096, 16))
