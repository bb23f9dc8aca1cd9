"""DSpark's Markov correction, beside PyTorch's gather and addmm."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from bench.case import PEER_TOLERANCE, TRILITH, Case, Contender, Draw, Error, Trial, Work
from bench.timers import COLD_L2, GRAPH, HOST
from trilith._torch.accuracy import TOLERANCES, relative_error
from trilith.dspark._cases import weights
from trilith.dspark._reference import drafting as reference

_RANK = 256


class Inputs(NamedTuple):
    base_logits: Tensor
    previous_token_ids: Tensor
    token_embedding: Tensor
    projection_t: Tensor


def _inputs(rows: int, vocabulary: int, transposed: bool, draw: Draw) -> Inputs:
    x = Inputs(draw.normal(rows, vocabulary), draw.integers(vocabulary, rows), **weights(draw, _RANK, vocabulary))
    return x if transposed else x._replace(projection_t=x.projection_t.contiguous())


def _errors(x: Inputs, tolerance: float, logits: Tensor) -> dict[str, Error]:
    base, ids, embedding, projection = x
    expected = reference.markov_logits(base.double(), ids, embedding.double(), projection.double())
    return {"logits": Error(relative_error(logits, expected), tolerance)}


def _trilith(x: Inputs) -> Trial:
    from trilith.dspark import markov_logits

    return Trial(partial(markov_logits, *x), partial(_errors, x, TOLERANCES[x.base_logits.dtype]))


def _scalar(x: Inputs) -> Trial:
    from bench.cases.scalar_markov import scalar_markov

    return Trial(scalar_markov(*x), partial(_errors, x, TOLERANCES[x.base_logits.dtype]))


def _gather_and_addmm(x: Inputs) -> Trial:
    base, ids, embedding, projection = x
    check = partial(_errors, x, PEER_TOLERANCE)
    return Trial(lambda: torch.addmm(base, embedding.index_select(0, ids), projection), check)


def markov_case(rows: int, vocabulary: int, dtype: torch.dtype, *, transposed: bool = False) -> Case:
    """`transposed` passes the projection as a checkpoint stores it, with the rank contiguous."""
    layout = ", the projection as a transposed view" if transposed else ""
    elements = 2 * rows * vocabulary + _RANK * (vocabulary + rows)
    return Case(
        name=f"markov-{rows}x{vocabulary}{'t' if transposed else ''}",
        description=f"markov_logits, {rows} x {_RANK} x {vocabulary}{layout}",
        inputs=partial(_inputs, rows, vocabulary, transposed),
        contenders=(
            Contender(TRILITH, _trilith),
            Contender("gather + addmm", _gather_and_addmm),
            Contender("scalar kernel", _scalar, is_variant=True),
        ),
        timers=(COLD_L2, HOST, GRAPH),
        work=Work(flops=2 * rows * _RANK * vocabulary, bytes=elements * dtype.itemsize),
        dtype=dtype,
    )


CASES = (
    markov_case(128, 32000, torch.float16),
    markov_case(64, 151936, torch.bfloat16),
    markov_case(64, 151936, torch.bfloat16, transposed=True),
)
