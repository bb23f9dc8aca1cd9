"""From FLA's arguments, some of which take several forms, to the operators' parameters, which take one."""

from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from trilith._torch.checks import INTEGERS, LARGEST_INTEGER, integer, mismatch, tensor

Boundaries: TypeAlias = Tensor | tuple[Tensor, Tensor] | None

_USUAL_BLOCK_COUNT = 16
_PROXY_MODE = torch._C._TorchDispatchModeKey.PROXY


def boundaries(cu_seqlens: object) -> tuple[Tensor | None, Tensor | None]:
    """The queries' boundaries, and the keys' if they have their own."""
    if cu_seqlens is None or isinstance(cu_seqlens, Tensor):
        return cu_seqlens, None
    if not isinstance(cu_seqlens, tuple | list) or len(cu_seqlens) != 2:
        raise TypeError(mismatch("cu_seqlens", type(cu_seqlens).__name__, "a tensor or a (query, key) pair of tensors"))
    return tensor("cu_seqlens[0]", cu_seqlens[0]), tensor("cu_seqlens[1]", cu_seqlens[1])


def given_counts(block_counts: object, max_block_count: object = None) -> tuple[Tensor | None, int | None]:
    """Each list's own count, if it has one, and the bound on them all. A given list bounds itself."""
    bound = None if max_block_count is None else integer("max_block_count", max_block_count, 1)
    if block_counts is None:
        return None, None
    if isinstance(block_counts, Tensor):
        return block_counts, bound
    count = integer("block_counts", block_counts, 1)
    if bound is not None and count > bound:
        raise ValueError(mismatch("block_counts", count, f"at most max_block_count, which is {bound}"))
    return None, count


class Choice(NamedTuple):
    """How many blocks an op is to choose."""

    counts: Tensor | None
    slots: int  # of the program's lists
    length: int  # of the caller's, which leave out the slots that no count reaches

    def trimmed(self, lists: Tensor) -> Tensor:
        return lists if self.length == self.slots else lists[..., : self.length].contiguous()


def choice(block_counts: object, max_block_count: object, block_size: object, q: object, keys: object) -> Choice:
    """`keys` is the raw keys, or their length."""
    counts, bound = given_counts(_USUAL_BLOCK_COUNT if block_counts is None else block_counts, max_block_count)
    if bound is not None:
        return Choice(counts, bound, bound)
    read = _read_choice
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break(msg=_unreadable("within one graph"))
        read = torch.compiler.disable(read)  # type: ignore[no-untyped-call]
    return read(tensor("block_counts", counts), integer("block_size", block_size, 1), tensor("q", q), keys)


def _read_choice(counts: Tensor, block_size: int, q: Tensor, keys: object) -> Choice:
    if obstacle := _obstacle_to_reading(counts, q):
        raise ValueError(_unreadable(obstacle))
    # FLA chooses at most block_size // 2 blocks, so one program serves every call that it accepts.
    least, largest = (
        max(_USUAL_BLOCK_COUNT, block_size // 2),
        min(_largest(counts), -(-_key_length(keys) // block_size)),
    )
    if largest <= least:
        return Choice(counts, least, least)
    return Choice(counts, 1 << (largest - 1).bit_length(), largest)


def _unreadable(obstacle: str) -> str:
    expected = f"a bound on the block_counts tensor, which cannot be read on the host {obstacle}"
    return mismatch("max_block_count", None, expected)


def _largest(counts: Tensor) -> int:
    if counts.dtype not in INTEGERS or not counts.numel():
        return 0  # The op's own checks name a wrong dtype.
    largest: Any = counts.max()
    return int(largest.full_tensor() if hasattr(largest, "full_tensor") else largest)  # A DTensor asks every rank.


def _obstacle_to_reading(counts: Tensor, q: Tensor) -> str | None:
    """A trace would keep the value that it saw, even that of a real tensor which the traced function holds."""
    if torch.compiler.is_compiling() or torch._C._is_tracing() or torch._C._get_dispatch_mode(_PROXY_MODE) is not None:
        return "while the call is traced"
    if q.is_meta or counts.is_meta or is_fake(q) or is_fake(counts):
        return "for tensors without data"
    if torch._C._functorch.is_batchedtensor(counts):
        return "under vmap"
    if counts.is_cuda and torch.cuda.is_current_stream_capturing():
        return "while a CUDA graph is captured"
    return None


def _key_length(keys: object) -> int:
    if isinstance(keys, Tensor):
        return keys.shape[1] if keys.dim() > 1 else 0
    return keys if isinstance(keys, int) else LARGEST_INTEGER


def refuse_straight_through(straight_through: object) -> None:
    if straight_through is not False:
        raise ValueError(mismatch("straight_through", straight_through, "False, since block_indices are not chosen"))


def require_compressed_gate(g_cmp: object) -> None:
    if g_cmp is None:
        raise ValueError(mismatch("g_cmp", None, "a tensor, since without block_indices that branch picks the blocks"))
