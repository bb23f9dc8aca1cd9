"""The code of the older NVIDIA targets beside the GPU's own, all on the GPU at hand."""

from dataclasses import replace

import torch

from bench.case import Case
from bench.cases import dspark, dspark_draft, kda, kda_backward, kda_intra, kda_problem, nsa, nsa_decoding
from bench.cases.nsa_problem import Shape
from bench.timers import COLD_L2, GRAPH

_TARGETS = ("sm_80", "sm_75")
_DTYPE = torch.float16  # the one that they all take
_NSA, _KDA = Shape(16384), kda_problem.Shape(1, 8192, 64)


def on_each_target(case: Case) -> Case:
    ours = case.contenders[0]
    return replace(
        case,
        name=f"targets-{case.name}",
        contenders=(ours, *(replace(ours, name=target, target=target) for target in _TARGETS)),
        timers=(GRAPH if GRAPH in case.timers else COLD_L2,),
        dtype=_DTYPE,
    )


CASES = tuple(
    on_each_target(case)
    for case in (
        nsa.whole_case("nsa-forward-16k", _NSA, nsa.FORWARD),
        nsa.whole_case("nsa-backward-16k", _NSA, nsa.BACKWARD),
        nsa_decoding.decoding_case("nsa-decode-batch-32", 32, 65536),
        kda.forward_case(_KDA, "slow"),
        kda_backward.training_case(_KDA, "slow"),
        kda_intra.intra_case((8192,), 32),
        kda.decoding_case(64),
        dspark.markov_case(128, 32000, _DTYPE),
        dspark_draft.draft_case(64, 151936, _DTYPE),
    )
)
