"""Every case, in the order of the report. A new family is a module here with a `CASES` of its own."""

from bench.cases import (
    compile_layers,
    compile_time,
    dspark,
    dspark_draft,
    dspark_schedule,
    first_call,
    graphs,
    kda,
    kda_backward,
    kda_convolution,
    kda_intra,
    nsa,
    nsa_decoding,
    nsa_layer,
    targets,
)

CASES = (
    *nsa.CASES,
    *nsa_decoding.CASES,
    *nsa_layer.CASES,
    *kda.CASES,
    *kda_backward.CASES,
    *kda_intra.CASES,
    *kda_convolution.CASES,
    *dspark.CASES,
    *dspark_draft.CASES,
    *dspark_schedule.CASES,
    *graphs.CASES,
    *targets.CASES,
    *first_call.CASES,
    *compile_time.CASES,
    *compile_layers.CASES,
)
