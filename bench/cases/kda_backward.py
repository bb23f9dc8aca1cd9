"""The backward pass of KDA and of the gated delta rule, alone and after the forward pass."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from bench.case import HALF_BYTES, TRILITH, Case, Contender, Draw, Trial, Work
from bench.cases.kda_contenders import Bind, peers, trilith_chunks
from bench.cases.kda_problem import (
    SHAPES_AND_GATES,
    WIDTH,
    Inputs,
    Shape,
    gradient_errors,
    input_elements,
    inputs,
    op_names,
)
from bench.timers import COLD_L2


def _inputs(shape: Shape, gates: str, draw: Draw) -> tuple[Inputs, Tensor]:
    x = inputs(shape, gates, draw, with_state=False)
    return x, draw.normal(*x.v.shape)


def _trial(with_forward: bool, bind: Bind, given: tuple[Inputs, Tensor]) -> Trial:
    x, d_output = given
    forward, leaves, raw_gradients = bind(x, True)
    kept = None if with_forward else forward()[0]

    def run() -> Sequence[Tensor]:
        output = forward()[0] if kept is None else kept
        return torch.autograd.grad(output, leaves, d_output, retain_graph=not with_forward)

    return Trial(run, lambda gradients: gradient_errors(x, d_output, raw_gradients(gradients)))


def training_case(shape: Shape, gates: str, *, with_forward: bool = False) -> Case:
    family, op = op_names(gates)
    tokens, trial = sum(shape.lengths) * shape.heads, partial(_trial, with_forward)
    return Case(
        name=f"{family}-{'step' if with_forward else 'backward'}-{shape.name}-{gates}",
        description=f"{op} {'forward and ' * with_forward}backward, {shape}, {gates} gates",
        inputs=partial(_inputs, shape, gates),
        contenders=(Contender(TRILITH, partial(trial, trilith_chunks)), *peers(trial, shape, gates, training=True)),
        timers=(COLD_L2,),
        work=Work(
            flops=(12 + 6 * with_forward) * WIDTH**2 * tokens,
            bytes=(2 * input_elements(shape, gates) + (1 + with_forward) * WIDTH) * HALF_BYTES * tokens,
        ),
        measures_memory=with_forward,
    )


CASES = (
    *(training_case(shape, gates) for shape, gates in SHAPES_AND_GATES),
    training_case(Shape(1, 16384, 4), "slow"),
    *(training_case(Shape(1, length, 64), "mixed", with_forward=True) for length in (8192, 16384, 32768)),
)
