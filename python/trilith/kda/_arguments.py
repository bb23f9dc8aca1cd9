"""From FLA's arguments to the operators' own, and from their results to FLA's."""

import torch
from torch import Tensor

from trilith._torch.calls import flatten
from trilith._torch.checks import finite_number, flag, integer, mismatch, tensor
from trilith._torch.operator import Fields, Results
from trilith.dialect.kda import CHUNK, INTRA_CHUNK_LENGTHS, SAFE_GATE


def wants_state(output_final_state: bool | None) -> bool:
    """FLA's layers pass their `use_cache`, which may be None."""
    return output_final_state is not None and flag("output_final_state", output_final_state)


def output_and_state(results: Results) -> tuple[Tensor, Tensor | None]:
    if isinstance(results, Tensor):
        return results, None
    return results[0], results[1] if len(results) > 1 else None


def gate(use_gate_in_kernel: bool, A_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None) -> Fields:
    """The other arguments have no effect on a given gate."""
    if not flag("use_gate_in_kernel", use_gate_in_kernel):
        return {"gate_form": "given"}
    return {
        "A_log": as_vector("A_log", A_log),
        "dt_bias": as_vector("dt_bias", dt_bias),
        "gate_form": "softplus" if lower_bound is None else "bounded",
        "lower_bound": lower_bound,
    }


def as_vector(name: str, parameter: Tensor | None) -> Tensor | None:
    """Checkpoints store the gate's parameters in many shapes, such as Kimi-Linear's [1, 1, H, 1] for `A_log`."""
    if not isinstance(parameter, Tensor) or parameter.dim() == 1:
        return parameter
    return flatten(tensor(name, parameter))


def beta_form(use_beta_sigmoid_in_kernel: bool, allow_neg_eigval: bool) -> str:
    sigmoid = flag("use_beta_sigmoid_in_kernel", use_beta_sigmoid_in_kernel)
    if flag("allow_neg_eigval", allow_neg_eigval) and not sigmoid:
        raise ValueError(
            mismatch("use_beta_sigmoid_in_kernel", False, "True, since allow_neg_eigval doubles the sigmoid")
        )
    return "doubled_sigmoid" if allow_neg_eigval else "sigmoid" if sigmoid else "given"


def state_layout(state_v_first: bool, transpose_state_layout: bool | None) -> bool:
    if transpose_state_layout is None:
        return flag("state_v_first", state_v_first)
    if flag("state_v_first", state_v_first) and not transpose_state_layout:
        raise ValueError(mismatch("transpose_state_layout", False, "True, since it is the old name of state_v_first"))
    return flag("transpose_state_layout", transpose_state_layout)


def refuse_context(cp_context: object) -> None:
    if cp_context is not None:
        raise NotImplementedError(mismatch("cp_context", type(cp_context).__name__, "None: pass DTensors instead"))


def check_chunk_size(chunk_size: int, sizes: tuple[int, ...] = INTRA_CHUNK_LENGTHS, lists_states: bool = False) -> None:
    if flag("return_intermediate_states", lists_states) and chunk_size != CHUNK:
        raise ValueError(mismatch("chunk_size", chunk_size, f"{CHUNK}, since return_intermediate_states is set"))
    if integer("chunk_size", chunk_size, 1) not in sizes:
        raise ValueError(mismatch("chunk_size", chunk_size, " or ".join(map(str, sizes))))


def check_intra_options(dAqk: object, chunk_indices: object, chunk_size: int, safe_bound: object) -> None:
    """The kernels find each chunk from the boundaries, so a table of chunks is never read."""
    if safe_bound is not None and not SAFE_GATE <= finite_number("lower_bound", safe_bound) < 0:
        raise ValueError(mismatch("lower_bound", safe_bound, f"a number from {SAFE_GATE} to 0, since safe_gate is set"))
    check_chunk_size(chunk_size)
    if tuple(shape := tensor("dAqk", dAqk).shape)[-1:] != (chunk_size,):
        raise ValueError(mismatch("dAqk", f"shape {list(shape)}", f"a last axis of chunk_size, which is {chunk_size}"))
    if chunk_indices is not None and tuple(shape := tensor("chunk_indices", chunk_indices).shape)[1:] != (2,):
        raise ValueError(mismatch("chunk_indices", f"shape {list(shape)}", "[chunk count, 2]"))


def output_element(q: object, output_dtype: object) -> str:
    if output_dtype is None or output_dtype is torch.float32:
        return "own" if output_dtype is None else "f32"
    if output_dtype is not (dtype := tensor("q", q).dtype):
        raise TypeError(mismatch("output_dtype", output_dtype, f"None, torch.float32, or {dtype} like q"))
    return "q"
