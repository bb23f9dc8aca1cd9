"""KDA's operators for decoding."""

from torch import Tensor
from torch.autograd.graph import increment_version

from trilith._torch.calls import call, checked, run
from trilith._torch.checks import INTEGERS, Count, Flag, Rule
from trilith._torch.operator import Operator
from trilith._torch.registration import define, register
from trilith._torch.updates import Update
from trilith.kda import _checks as checks
from trilith.kda._operators import ATTENTION_PARAMETERS, CHUNK, STATE_AXES
from trilith.kda._reference import forward as reference
from trilith.kda._strided import compile_in_place

RECURRENT = register(
    Operator(
        "kda_recurrent",
        ATTENTION_PARAMETERS | {"output_final_state": Flag()},
        result_count=CHUNK.result_count,
        allocate=CHUNK.allocate,
        reference=reference.attention,
        check_sizes=checks.check_attention,
        check_values=checks.check_values,
        compile=compile_in_place,
    )
)

# Within trilith its results are the output and the pool. To torch it declares the update, and returns the output.
POOLED = Update(
    "kda_pooled",
    ATTENTION_PARAMETERS
    | {
        "initial_state": Rule(("page count", *STATE_AXES)),
        "ssm_state_indices": Rule(("request count",), INTEGERS, optional=True),
        "draft_state_indices": Rule(("request count", "draft length"), INTEGERS, optional=True),
        "num_accepted_tokens": Rule(("request count",), INTEGERS, optional=True),
        "null_slot": Count(-1),
    },
    result_count=2,
    allocate=lambda fields: (fields["v"].new_empty(fields["v"].shape), fields["initial_state"]),
    reference=reference.pooled,
    check_sizes=checks.check_pool,
    check_values=checks.check_pool_values,
    compile=compile_in_place,
    updated=("initial_state",),
)


def _output_of(results: Tensor | tuple[Tensor, Tensor]) -> Tensor:
    """Autograd must learn of the change, in case it has saved the pool."""
    if isinstance(results, Tensor):
        return results
    increment_version(results[1])
    return results[0]


def decode_in_pool(*arguments: object) -> Tensor:
    return _output_of(call(POOLED, *arguments))


define(
    POOLED,
    POOLED.schema.removesuffix("()") + "Tensor",
    lambda *given: _output_of(run(POOLED, *given)),
    lambda *given: POOLED.allocate(checked(POOLED, given))[0],
)
