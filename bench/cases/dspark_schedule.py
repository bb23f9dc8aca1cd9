"""DSpark's scheduler, beside a vectorised PyTorch version that never waits for the host."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from bench.case import TRILITH, Case, Contender, Error, Trial, Work, normal
from bench.timers import COLD_L2, GRAPH, HOST
from trilith._reference import dspark_scheduling as reference
from trilith._reference.accuracy import relative_error


class Inputs(NamedTuple):
    confidence_logits: Tensor
    step_curve: Tensor
    temperatures: Tensor


def _inputs(requests: int, length: int, generator: torch.Generator) -> Inputs:
    batches = torch.arange(requests * (length + 1) + 1, device=generator.device)
    logits = normal(generator, torch.float32, requests, length) * 2 + 1
    return Inputs(logits, 1e5 / (2 * requests + batches), torch.linspace(0.8, 1.2, length, device=generator.device))


def _judge(x: Inputs) -> Callable[[tuple[Tensor, ...]], dict[str, Error]]:
    """Near the peak, float32 cannot tell neighbouring throughputs apart, so the stop may move by a few drafts."""
    lengths, survival, count, _, throughput = reference.schedule(*x)
    return lambda found: {
        "lengths": Error(float((found[0] - lengths).abs().sum() / count), 0.01),
        "survival": Error(relative_error(found[1], survival), 1e-5),
        "throughput": Error(relative_error(found[4], throughput), 1e-4),
    }


def _trilith(x: Inputs) -> Trial:
    from trilith.dspark import schedule

    return Trial(partial(schedule, *x), _judge(x))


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

    return Trial(run, _judge(x))


def schedule_case(requests: int, length: int) -> Case:
    return Case(
        name=f"schedule-{requests}x{length}",
        description=f"schedule, {requests} x {length}; an eager call takes the longer of its host and GPU times",
        inputs=partial(_inputs, requests, length),
        contenders=(Contender(TRILITH, _trilith), Contender("vectorised PyTorch", _vectorised)),
        timers=(COLD_L2, HOST, GRAPH),
        work=Work(flops=0, bytes=4 * requests * (3 * length + 1)),
    )


CASES = (schedule_case(128, 7), schedule_case(256, 7), schedule_case(4096, 16))
