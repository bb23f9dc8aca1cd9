"""The intra-chunk stage of KDA's backward pass, beside two releases of FLA whose kernels for it differ."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

from torch import Tensor

from bench import libraries
from bench.case import TRILITH, Case, Contender, Draw, Error, Trial, Work
from bench.cases.kda_problem import JUDGED_TOKENS, WIDTH, boundaries, error
from bench.timers import COLD_L2
from trilith.kda._cases import INTRA_TOLERANCES, intra_inputs
from trilith.kda._reference.backward import intra_backward

Inputs = dict[str, Any]

_CHUNK = 64
_PACKED = {
    8192: (1203, 638, 868, 821, 1293, 1238, 1436, 695),
    32768: (4816, 2550, 3472, 3281, 5172, 4952, 5746, 2779),
}


def _inputs(lengths: Sequence[int], heads: int, draw: Draw) -> Inputs:
    return intra_inputs(draw, 1, sum(lengths), heads, WIDTH) | {"cu_seqlens": boundaries(lengths, draw.device)}


def _errors(x: Inputs, results: Sequence[Tensor]) -> dict[str, Error]:
    """Judges the last few chunks, of every head."""
    start, end = x["cu_seqlens"][-2:].tolist()
    first = start + max(end - start - JUDGED_TOKENS, 0) // _CHUNK * _CHUNK
    expected = intra_backward(**{name: each[:, first:].double() for name, each in x.items() if name != "cu_seqlens"})
    triples = zip(INTRA_TOLERANCES.items(), results, expected, strict=True)
    return {name: error(found, found[:, first:], right, limit) for (name, limit), found, right in triples}


def _trial(op: Callable[..., Any], x: Inputs, **changes: object) -> Trial:
    return Trial(partial(op, **x | changes, safe_gate=True), partial(_errors, x))


def _trilith(x: Inputs) -> Trial:
    from trilith.kda import chunk_kda_bwd_intra

    return _trial(chunk_kda_bwd_intra, x, output_dtype=x["q"].dtype, cu_seqlens=x["cu_seqlens"].to(x["q"].device))


def _fla(x: Inputs) -> Trial:
    """It adds to dg in place, so it gets a copy."""
    op = import_module("fla.ops.kda.chunk_bwd_intra").chunk_kda_bwd_intra
    return _trial(op, x, output_dtype=x["q"].dtype, dg=x["dg"].clone())


def _fla_050(x: Inputs) -> Trial:
    return _trial(import_module("fla.ops.kda.chunk_intra").chunk_kda_bwd_intra, x)


def intra_case(lengths: tuple[int, ...], heads: int) -> Case:
    tokens = sum(lengths) * heads
    sixteen_bits, thirty_two_bits = 4 * WIDTH + 1, 5 * WIDTH + 2 * _CHUNK + 2
    return Case(
        name=f"kda-intra-{sum(lengths)}x{heads}{'-packed' * (len(lengths) > 1)}",
        description=f"chunk_kda_bwd_intra, {len(lengths)} sequences of {sum(lengths)} tokens in all, {heads} heads",
        inputs=partial(_inputs, lengths, heads),
        contenders=(
            Contender(TRILITH, _trilith),
            Contender("FLA", _fla, slow=True, library=libraries.FLA),
            Contender("FLA 0.5.0", _fla_050, slow=True, library=libraries.FLA_050),
        ),
        timers=(COLD_L2,),
        work=Work(flops=4 * _CHUNK * WIDTH * tokens, bytes=(2 * sixteen_bits + 4 * thirty_two_bits) * tokens),
    )


CASES = tuple(intra_case(each, heads) for heads in (32, 64) for total in _PACKED for each in ((total,), _PACKED[total]))
