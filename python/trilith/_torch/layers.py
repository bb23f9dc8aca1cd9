"""The rules on the inputs of every attention layer."""

from torch import Tensor

from trilith._torch.checks import mismatch, tensor


def check_inputs(
    x: Tensor, hidden_size: int, mask: Tensor | None, cache: object, cu_seqlens: Tensor | None
) -> Tensor | None:
    """Gives the mask of x. Beside a cache, the caller's may start with columns for the tokens before."""
    if tensor("hidden_states", x).dim() != 3 or x.shape[2] != hidden_size:
        expected = f"[batch, length, {hidden_size}]"
        raise ValueError(mismatch("hidden_states", f"shape {list(x.shape)}", expected))
    if cu_seqlens is not None and tensor("cu_seqlens", cu_seqlens).dim() != 1:
        raise ValueError(mismatch("cu_seqlens", f"shape {list(cu_seqlens.shape)}", "[boundary count]"))
    if mask is None:
        return None
    has_past = tensor("attention_mask", mask).dim() == 2 and cache is not None and mask.shape[1] > x.shape[1]
    own = mask[:, mask.shape[1] - x.shape[1] :] if has_past else mask
    if own.shape != x.shape[:2]:
        raise ValueError(mismatch("attention_mask", f"shape {list(mask.shape)}", list(x.shape[:2])))
    if cu_seqlens is not None:
        raise ValueError(mismatch("attention_mask", "a tensor", "None, since packed sequences have no padding"))
    return own
