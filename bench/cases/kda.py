"""The forward pass of KDA and of the gated delta rule, and KDA's decoding step."""

from functools import partial

from bench import libraries
from bench.case import HALF_BYTES, PEER_TOLERANCE, TRILITH, Case, Contender, Trial, Work
from bench.cases.kda_contenders import Bind, fla_step, peers, trilith_chunks, trilith_step
from bench.cases.kda_problem import (
    SHAPES_AND_GATES,
    WIDTH,
    Inputs,
    Shape,
    input_elements,
    inputs,
    op_names,
    output_errors,
    output_tolerance,
)
from bench.timers import COLD_L2, GRAPH, HOST


def _peer(bind: Bind, x: Inputs) -> Trial:
    return Trial(bind(x, False).run, partial(output_errors, x, PEER_TOLERANCE))


def _ours(bind: Bind, x: Inputs) -> Trial:
    return Trial(bind(x, False).run, partial(output_errors, x, output_tolerance(x.q.dtype)))


def _work(shape: Shape, gates: str) -> Work:
    """Each token reads the state twice and writes to it once."""
    tokens, states = sum(shape.lengths) * shape.heads, len(shape.lengths) * shape.heads
    elements = input_elements(shape, gates) + WIDTH
    return Work(flops=6 * WIDTH**2 * tokens, bytes=elements * HALF_BYTES * tokens + 8 * WIDTH**2 * states)


def forward_case(shape: Shape, gates: str, *, with_splits: bool = False) -> Case:
    family, op = op_names(gates)
    splits = {"split": True, "unsplit": False} if with_splits else {}
    ours = [
        Contender(name, partial(_ours, partial(trilith_chunks, split=split)), is_variant=split is not None)
        for name, split in {TRILITH: None, **splits}.items()
    ]
    return Case(
        name=f"{family}-forward-{shape.name}-{gates}",
        description=f"{op}, {shape}, {gates} gates",
        inputs=partial(inputs, shape, gates),
        contenders=(*ours, *peers(_peer, shape, gates, training=False)),
        timers=(COLD_L2,),
        work=_work(shape, gates),
    )


def decoding_case(batch: int, heads: int = 32) -> Case:
    shape = Shape(batch, 1, heads)
    return Case(
        name=f"kda-decode-batch-{batch}",
        description=f"fused_recurrent_kda, batch {batch}, one token, {heads} heads of {WIDTH}, float32 state, V first",
        inputs=partial(inputs, shape, "fast"),
        contenders=(
            Contender(TRILITH, partial(_ours, trilith_step)),
            Contender("FLA", partial(_peer, fla_step), library=libraries.FLA),
        ),
        timers=(GRAPH, COLD_L2, HOST),
        work=_work(shape, "fast"),
    )


CASES = (
    *(forward_case(shape, gates) for shape, gates in SHAPES_AND_GATES),
    *(forward_case(Shape(1, 16384, heads), "slow", with_splits=True) for heads in (4, 12)),
    *map(decoding_case, (1, 64, 256)),
)
