"""DSpark's Markov correction, beside PyTorch's gather and addmm."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from bench.case import PEER_TOLERANCE, TRILITH, Case, Contender, Error, Trial, Work, normal
from bench.timers import COLD_L2, GRAPH, HOST
from trilith._reference import dspark as reference
from trilith._reference.accuracy import TOLERANCES, relative_error

_RANK = 256


class Inputs(NamedTuple):
    base_logits: Tensor
    previous_token_ids: Tensor
    token_embedding: Tensor
    projection_t: Tensor


def _inputs(rows: int, vocabulary: int, dtype: torch.dtype, transposed: bool, generator: torch.Generator) -> Inputs:
    ids = torch.randint(vocabulary, (rows,), generator=generator, device=generator.device)
    # Scaled so that the logits and their correction weigh the same in the check.
    embedding = normal(generator, dtype, vocabulary, _RANK) * _RANK**-0.5
    weight = normal(generator, dtype, vocabulary, _RANK).t()
    return Inputs(
        normal(generator, dtype, rows, vocabulary), ids, embedding, weight if transposed else weight.contiguous()
    )


def _judge(x: Inputs, tolerance: float) -> Callable[[Tensor], dict[str, Error]]:
    base, ids, embedding, projection = x
    expected = reference.markov_logits(base.double(), ids, embedding.double(), projection.double())
    return lambda logits: {"logits": Error(relative_error(logits, expected), tolerance)}


def _trilith(x: Inputs) -> Trial:
    from trilith.dspark import markov_logits

    return Trial(partial(markov_logits, *x), _judge(x, TOLERANCES[x.base_logits.dtype]))


def _scalar(x: Inputs) -> Trial:
    from trilith._frontend.calls import call
    from trilith._frontend.dspark.operators import SCALAR_MARKOV_LOGITS

    return Trial(partial(call, SCALAR_MARKOV_LOGITS, *x), _judge(x, TOLERANCES[x.base_logits.dtype]))


def _gather_and_addmm(x: Inputs) -> Trial:
    base, ids, embedding, projection = x
    return Trial(lambda: torch.addmm(base, embedding.index_select(0, ids), projection), _judge(x, PEER_TOLERANCE))


def markov_case(rows: int, vocabulary: int, dtype: torch.dtype, *, transposed: bool = False) -> Case:
    """`transposed` passes the projection as a checkpoint stores it, with the rank contiguous."""
    layout = ", the projection as a transposed view" if transposed else ""
    elements = 2 * rows * vocabulary + _RANK * (vocabulary + rows)
    return Case(
        name=f"markov-{rows}x{vocabulary}{'t' if transposed else ''}",
        description=f"markov_logits, {rows} x {_RANK} x {vocabulary}, {str(dtype).removeprefix('torch.')}{layout}",
        inputs=partial(_inputs, rows, vocabulary, dtype, transposed),
        contenders=(
            Contender(TRILITH, _trilith),
            Contender("gather + addmm", _gather_and_addmm),
            Contender("scalar kernel", _scalar),
        ),
        timers=(COLD_L2, HOST, GRAPH),
        work=Work(flops=2 * rows * _RANK * vocabulary, bytes=elements * dtype.itemsize),
    )


CASES = (
    markov_case(128, 32000, torch.float16),
    markov_case(64, 151936, torch.bfloat16),
    markov_case(64, 151936, torch.bfloat16, transposed=True),
)
