"""KDA's operators."""

from torch import Tensor

from trilith._torch.checks import INTEGERS, Count, Flag, Parameter, Rule, Scale
from trilith._torch.operator import Fields, Operator
from trilith._torch.precision import wide_type
from trilith._torch.registration import register
from trilith.kda import _checks as checks
from trilith.kda._reference import forward as reference

_ROWS = ("batch", "query length", "value head count")
_KEYS = ("batch", "query length", "head count", "key width")
_GATE: dict[str, Parameter] = {
    "A_log": Rule(("value head count",), optional=True),
    "dt_bias": Rule(("bias length",), optional=True),
}
STATE_AXES = ("value head count", "state row count", "state column count")

ATTENTION_PARAMETERS: dict[str, Parameter] = {
    "q": Rule(_KEYS),
    "k": Rule(_KEYS, shares_dtype=True),
    "v": Rule((*_ROWS, "value width"), shares_dtype=True),
    "g": Rule((*_ROWS, "key width")),
    "beta": Rule(_ROWS),
    **_GATE,
    "initial_state": Rule(("request count", *STATE_AXES), optional=True),
    "cu_seqlens": Rule(("boundary count",), INTEGERS, optional=True),
    "scale": Scale(),
    "normalize": Flag(),
    "activate_gate": Flag(),
    "lower_bound": Scale(),
    "beta_factor": Count(0),  # of the sigmoid; 0 takes beta as it is
    "state_v_first": Flag(),
}


def _output_and_state(fields: Fields) -> list[Tensor]:
    v = fields["v"]
    results = [v.new_empty(v.shape)]
    if fields["output_final_state"]:
        results.append(v.new_empty(checks.count_sequences(fields), *checks.state_shape(fields), dtype=wide_type(v)))
    return results


CHUNK = register(
    Operator(
        "kda_chunk",
        ATTENTION_PARAMETERS | {"output_final_state": Flag(), "safe_gate": Flag(), "split": Flag()},
        result_count=lambda fields: 2 if fields["output_final_state"] else 1,
        allocate=_output_and_state,
        reference=reference.attention,
        check_sizes=checks.check_attention,
        check_values=checks.check_values,
    )
)

GATE = register(
    Operator(
        "kda_gate",
        {"g": ATTENTION_PARAMETERS["g"], **_GATE, "lower_bound": Scale()},
        result_count=1,
        allocate=lambda fields: fields["g"].new_empty(fields["g"].shape, dtype=wide_type(fields["g"])),
        reference=reference.gate,
        check_sizes=checks.check_gate,
    )
)
