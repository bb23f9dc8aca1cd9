"""From FLA's arguments to the operators' own, and from their results to FLA's."""

from torch import Tensor

from trilith._torch.calls import flatten
from trilith._torch.checks import Flag, integer, mismatch, tensor
from trilith._torch.operator import Results, as_tuple

_FEW_WORKGROUPS = 20  # with more, scanning every segment twice costs what splitting gains
_LONG = 2048


def flag(name: str, value: object) -> bool:
    return Flag().accept(name, value)


def wants_state(output_final_state: bool | None) -> bool:
    """FLA's layers pass their `use_cache`, which may be None."""
    return output_final_state is not None and flag("output_final_state", output_final_state)


def output_and_state(results: Results) -> tuple[Tensor, Tensor | None]:
    output, *final_state = as_tuple(results)
    return output, final_state[0] if final_state else None


def gate_arguments(
    use_gate_in_kernel: bool, A_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None
) -> tuple[Tensor | None, Tensor | None, float | None]:
    """They have no effect on a given gate."""
    if not flag("use_gate_in_kernel", use_gate_in_kernel):
        return None, None, None
    return as_vector("A_log", A_log), as_vector("dt_bias", dt_bias), lower_bound


def as_vector(name: str, parameter: Tensor | None) -> Tensor | None:
    """Checkpoints store the gate's parameters in many shapes, such as Kimi-Linear's [1, 1, H, 1] for `A_log`."""
    if not isinstance(parameter, Tensor) or parameter.dim() == 1:
        return parameter
    return flatten(tensor(name, parameter))


def beta_factor(use_beta_sigmoid_in_kernel: bool, allow_neg_eigval: bool) -> int:
    sigmoid = flag("use_beta_sigmoid_in_kernel", use_beta_sigmoid_in_kernel)
    if flag("allow_neg_eigval", allow_neg_eigval) and not sigmoid:
        raise ValueError(
            mismatch("use_beta_sigmoid_in_kernel", False, "True, since allow_neg_eigval doubles the sigmoid")
        )
    return int(sigmoid) + int(allow_neg_eigval)


def state_layout(state_v_first: bool, transpose_state_layout: bool | None) -> bool:
    if transpose_state_layout is None:
        return flag("state_v_first", state_v_first)
    if flag("state_v_first", state_v_first) and not transpose_state_layout:
        raise ValueError(mismatch("transpose_state_layout", False, "True, since it is the old name of state_v_first"))
    return flag("transpose_state_layout", transpose_state_layout)


def refuse_unsupported(return_intermediate_states: bool, cp_context: object, chunk_size: int) -> None:
    if flag("return_intermediate_states", return_intermediate_states):
        raise NotImplementedError(mismatch("return_intermediate_states", True, "False: only the final state is given"))
    if cp_context is not None:
        raise NotImplementedError(mismatch("cp_context", type(cp_context).__name__, "None: pass DTensors instead"))
    if integer("chunk_size", chunk_size, 1) not in (32, 64):
        raise ValueError(mismatch("chunk_size", chunk_size, "32 or 64"))


def splits(split_sequences: bool | None, v: Tensor) -> bool:
    """A traced function must serve every length, so it splits only if it is asked to."""
    if split_sequences is not None:
        return flag("split_sequences", split_sequences)
    if tensor("v", v).dim() != 4 or not all(type(size) is int for size in v.shape):
        return False
    batch, length, heads, width = v.shape
    return length >= _LONG and batch * heads * -(-width // 64) <= _FEW_WORKGROUPS


def slots_and_drafts(ssm_state_indices: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """The indices in the place for a vector of them, or in the place for a matrix."""
    if ssm_state_indices is None:
        raise ValueError(mismatch("ssm_state_indices", None, "a slot for each draft token, beside num_accepted_tokens"))
    rank = tensor("ssm_state_indices", ssm_state_indices).dim()
    if rank not in (1, 2):
        found = f"shape {list(ssm_state_indices.shape)}"
        raise ValueError(mismatch("ssm_state_indices", found, "[sequences] or [sequences, draft tokens]"))
    return (ssm_state_indices, None) if rank == 1 else (None, ssm_state_indices)
