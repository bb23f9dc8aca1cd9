"""Whether a call's sequences are split into segments. By default a model of the two scans' times decides."""

import torch
from torch import Tensor

from trilith._torch.checks import flag
from trilith.dialect.kda import CHUNK

_LONG = 2048  # tokens. Shorter calls have little to gain, and keep the bits of an unsplit scan.
_SLICE = 64  # values of one head, which one workgroup scans

# An H100's times, in nanoseconds. They serve for every target, so that a call is split alike on all.
_STEP = 1100  # An unsplit scan leaves the chip mostly idle, and takes this for each chunk of its longest sequence.
_SETUP = 20_000  # A split one takes this for its chain and its launches,
_SCAN = 18  # this for each chunk of each slice, being bound by memory,
_ADJOINT_SUMMARY, _WIDE_SUMMARY = 9, 27  # and one of these.


def splits(split_sequences: bool | None, k: object, v: object, cu_seqlens: object = None) -> bool:
    """A traced function must serve every length, so it splits only if it is asked to."""
    if split_sequences is not None:
        return flag("split_sequences", split_sequences)
    if not isinstance(v, Tensor) or v.is_nested or len(shape := v.shape) != 4:  # The op names the fault.
        return False
    batch, length, heads, width = shape
    if not (type(batch) is int and type(length) is int and type(heads) is int and type(width) is int):
        return False
    if not isinstance(k, Tensor) or k.is_nested or k.dim() != 4:
        return False
    is_adjoint = v.dtype == torch.bfloat16 and k.shape[3] <= 128 and width <= 128
    chunk = batch * heads * -(-width // _SLICE) * (_SCAN + (_ADJOINT_SUMMARY if is_adjoint else _WIDE_SUMMARY))
    sequences = cu_seqlens.numel() - 1 if isinstance(cu_seqlens, Tensor) else 1
    may_pay = (length >= _LONG) & _pays(length, 1, chunk)  # One guard, where `and` would make two and a further graph.
    return _is_so(_pays(length, sequences, chunk)) if may_pay else False


def _pays(length: int, sequences: int, chunk: int) -> bool:
    """The boundaries are unknown, so the longest sequence is taken to be midway between an even share and the row.

    This is a polynomial, so that `torch.compile` can guard on it.
    """
    split = _SETUP * CHUNK + (length + sequences * CHUNK) * chunk
    return 2 * sequences * split < (sequences + 1) * length * _STEP


def _is_so(condition: bool) -> bool:
    """The count of sequences may depend on data, or be dynamic in a traced program. They are then taken to be few."""
    if not torch.compiler.is_dynamo_compiling():
        return condition is not False
    from torch.fx.experimental.symbolic_shapes import guard_or_true  # SymPy is slow to import.

    return guard_or_true(condition)
