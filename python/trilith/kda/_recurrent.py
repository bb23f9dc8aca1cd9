"""Which op serves a call of the recurrence."""

from typing import NamedTuple

from torch import Tensor

from trilith._torch.calls import invoke
from trilith._torch.checks import mismatch, tensor
from trilith._torch.operator import Fields, Operator
from trilith._torch.updates import update
from trilith.kda import _operators
from trilith.kda._arguments import output_and_state, wants_state


class Recurrences(NamedTuple):
    plain: Operator
    pooled: Operator
    drafts: Operator


KDA = Recurrences(_operators.RECURRENT, _operators.POOLED, _operators.RECURRENT_DRAFTS)
GDN = Recurrences(_operators.GDN_RECURRENT, _operators.GDN_POOLED, _operators.GDN_RECURRENT_DRAFTS)


def recur(
    ops: Recurrences,
    fields: Fields,
    output_final_state: bool,
    ssm_state_indices: Tensor | None,
    num_accepted_tokens: Tensor | None,
    null_slot: int,
    drafts: Fields,
    out: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    if drafts:
        operator = ops.drafts
        fields.update(drafts, ssm_state_indices=ssm_state_indices, null_slot=null_slot)
    elif ssm_state_indices is not None or num_accepted_tokens is not None:
        operator = ops.pooled
        fields.update(_slots(ssm_state_indices), num_accepted_tokens=num_accepted_tokens, null_slot=null_slot)
    else:
        fields["output_final_state"] = wants_state(output_final_state)
        output, state = output_and_state(invoke(ops.plain, fields))
        return output if out is None else _copied(output, out), state
    fields["out"] = out
    output = update(operator, *{**operator.defaults, **fields}.values())
    return output if out is None else out, fields["initial_state"]


def _slots(ssm_state_indices: Tensor | None) -> Fields:
    """The indices in the place for a vector of them, or in the place for a matrix."""
    if ssm_state_indices is None:
        raise ValueError(mismatch("ssm_state_indices", None, "a slot for each draft token, beside num_accepted_tokens"))
    rank = tensor("ssm_state_indices", ssm_state_indices).dim()
    if rank not in (1, 2):
        found = f"shape {list(ssm_state_indices.shape)}"
        raise ValueError(mismatch("ssm_state_indices", found, "[sequences] or [sequences, draft tokens]"))
    return {"ssm_state_indices" if rank == 1 else "draft_state_indices": ssm_state_indices}


def _copied(output: Tensor, out: Tensor) -> Tensor:
    if tensor("out", out).shape != output.shape:
        raise ValueError(mismatch("out", f"shape {list(out.shape)}", f"{list(output.shape)} like v"))
    if out.dtype != output.dtype:
        raise TypeError(mismatch("out", out.dtype, f"{output.dtype} like q"))
    if out.device != output.device:
        raise ValueError(mismatch("out", f"device {out.device}", f"{output.device} like q"))
    return out.copy_(output)
