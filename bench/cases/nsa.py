"""NSA's forward pass and its window branch, beside FLA and FlashAttention-2."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from bench.case import PEER_TOLERANCE, TRILITH, Case, Contender, Error, Trial, Work, normal
from bench.timers import COLD_L2
from trilith._reference import nsa as reference
from trilith._reference.accuracy import TOLERANCES, relative_error, selection_error

HEADS, KEY_HEADS, WIDTH = 64, 4, 128
BLOCK, BLOCKS, WINDOW = 64, 16, 512
_DTYPE = torch.bfloat16
_TOLERANCE = TOLERANCES[_DTYPE]
_CHECKED_ROWS = 128


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g_cmp: Tensor
    g_slc: Tensor
    g_swa: Tensor

    def rows(self, span: slice) -> "Inputs":
        """The float64 problem whose queries are just these rows, which see the keys up to the last of them."""
        q, k, v, *gates = self
        parts = q[:, span], k[:, : span.stop], v[:, : span.stop], *(gate[:, span] for gate in gates)
        return Inputs(*(part.double() for part in parts))


def inputs(tokens: int, generator: torch.Generator) -> Inputs:
    tensors = [normal(generator, _DTYPE, 1, tokens, heads, WIDTH) for heads in (HEADS, KEY_HEADS, KEY_HEADS)]
    return Inputs(*tensors, *(normal(generator, _DTYPE, 1, tokens, HEADS).sigmoid() for _ in range(3)))


# Checks


def _spans(tokens: int) -> list[slice]:
    """The reference is dense, so it judges a sample: both ends, the middle, and where each branch first drops keys."""
    centres = (0, WINDOW, BLOCK * BLOCKS, tokens // 2 + 21, tokens)
    starts = {max(0, min(centre - _CHECKED_ROWS // 2, tokens - _CHECKED_ROWS)) for centre in centres}
    return [slice(start, min(start + _CHECKED_ROWS, tokens)) for start in sorted(starts)]


def _sampled_error(found: Tensor, expected: Callable[[slice], Tensor]) -> float:
    """The worst span's. A NaN counts wherever it is, since it may mark a row that was never written."""
    if not found.isfinite().all():
        return math.inf
    return max(relative_error(found[:, span], expected(span)) for span in _spans(found.shape[1]))


def _output_error(x: Inputs, output: Tensor, indices: Tensor) -> float:
    """The reference takes the contender's block lists, because one flipped near-tie changes a whole row."""

    def expected(span: slice) -> Tensor:
        q, k, v, g_cmp, g_slc, g_swa = x.rows(span)
        return reference.attention(q, k, v, BLOCK, BLOCKS, WINDOW, g_cmp, g_slc, g_swa, indices[:, span])[0]

    return _sampled_error(output, expected)


def _lists_error(x: Inputs, indices: Tensor) -> float:
    errors = []
    for span in _spans(x.q.shape[1]):
        pooled = reference.compress(x.k[:, : span.stop], BLOCK)
        errors.append(selection_error(indices[:, span], x.q[:, span], pooled, span.stop, BLOCK))
    return max(errors)


def _window_error(x: Inputs, found: Tensor, window: int, part: int = 0) -> float:
    """Of the output, which is part 0, or of the log-sum-exp."""
    return _sampled_error(found, lambda span: reference.window_attention(*x.rows(span)[:3], window)[part])


# Contenders


def trilith_forward(x: Inputs) -> Trial:
    from trilith.nsa import parallel_nsa

    def run() -> Tensor:
        return parallel_nsa(*x, block_counts=BLOCKS, block_size=BLOCK, window_size=WINDOW)

    def check(output: Tensor) -> dict[str, Error]:
        _, lists = parallel_nsa(
            *x, block_counts=BLOCKS, block_size=BLOCK, window_size=WINDOW, return_block_indices=True
        )
        errors = {"o": _output_error(x, output, lists), "lists": _lists_error(x, lists)}
        return {name: Error(error, _TOLERANCE) for name, error in errors.items()}

    return Trial(run, check)


def _trilith_window(x: Inputs) -> Trial:
    from trilith.nsa import window_attention

    def check(results: tuple[Tensor, Tensor]) -> dict[str, Error]:
        errors = [_window_error(x, found, WINDOW, part) for part, found in enumerate(results)]
        return {name: Error(error, _TOLERANCE) for name, error in zip(("o", "lse"), errors, strict=True)}

    return Trial(partial(window_attention, x.q, x.k, x.v, WINDOW), check)


def _flash_attention(x: Inputs, window: int | None) -> Tensor:
    """Causal FlashAttention-2, as PyTorch ships it. Its window leaves the query's own key out of the count."""
    tokens = x.q.shape[1]
    limits = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    output: Tensor = torch.ops.aten._flash_attention_forward(
        x.q, x.k, x.v, None, None, tokens, tokens, dropout_p=0.0, is_causal=True, return_debug_mask=False, **limits
    )[0]
    return output


def _flash(window: int | None, x: Inputs) -> Trial:
    def check(output: Tensor) -> dict[str, Error]:
        return {"o": Error(_window_error(x, output, window or x.q.shape[1]), PEER_TOLERANCE)}

    return Trial(partial(_flash_attention, x, window), check)


def _fla(x: Inputs) -> Trial:
    """FLA's own window needs the flash-attn package. This adds the branch as FLA does, with PyTorch's copy of it."""
    from fla.ops.nsa import parallel as fla  # type: ignore[import-not-found,unused-ignore]

    def run() -> Tensor:
        sparse = fla.parallel_nsa(x.q, x.k, x.v, g_cmp=x.g_cmp, g_slc=x.g_slc, block_counts=BLOCKS, block_size=BLOCK)
        return torch.addcmul(sparse, _flash_attention(x, WINDOW), x.g_swa.unsqueeze(-1))

    def check(output: Tensor) -> dict[str, Error]:
        """FLA does not return its block lists, so this repeats the steps that make them."""
        k, v = fla.mean_pooling(x.k, BLOCK, None), fla.mean_pooling(x.v, BLOCK, None)
        shared = {"q": x.q, "k": k, "TK": x.k.shape[1], "block_size": BLOCK, "scale": WIDTH**-0.5}
        _, lse = fla.parallel_nsa_compression(v=v, **shared)
        lists = fla.parallel_nsa_topk(lse=lse, block_counts=BLOCKS, **shared)
        return {"o": Error(_output_error(x, output, lists), PEER_TOLERANCE)}

    return Trial(run, check)


# Cases


def _work(tokens: int, keys_seen: Callable[[int], int], extra_bytes: int) -> Work:
    """`keys_seen` counts a position's keys. `extra_bytes` is what each query head moves beside its q and o."""
    moved = tokens * (2 * (HEADS + KEY_HEADS) * WIDTH * _DTYPE.itemsize + HEADS * extra_bytes)
    return Work(flops=4 * WIDTH * HEADS * sum(map(keys_seen, range(tokens))), bytes=moved)


def _window_keys(position: int) -> int:
    return min(position + 1, WINDOW)


def _all_keys(position: int) -> int:
    selected = min(position // BLOCK, BLOCKS - 1) * BLOCK + position % BLOCK + 1
    return (position + 1) // BLOCK + selected + _window_keys(position)


def _shape(tokens: int) -> str:
    return f"{tokens} tokens, {HEADS}/{KEY_HEADS} heads of {WIDTH}, bfloat16, window {WINDOW}"


def forward_case(name: str, tokens: int) -> Case:
    return Case(
        name=name,
        description=f"parallel_nsa, {_shape(tokens)}, {BLOCKS} blocks of {BLOCK}",
        inputs=partial(inputs, tokens),
        contenders=(
            Contender(TRILITH, trilith_forward),
            Contender("FLA + window", _fla, slow=True),
            Contender("dense FlashAttention-2", partial(_flash, None)),
        ),
        timers=(COLD_L2,),
        work=_work(tokens, _all_keys, extra_bytes=3 * _DTYPE.itemsize),
    )


def window_case(name: str, tokens: int) -> Case:
    return Case(
        name=name,
        description=f"window_attention, {_shape(tokens)}",
        inputs=partial(inputs, tokens),
        contenders=(Contender(TRILITH, _trilith_window), Contender("FlashAttention-2", partial(_flash, WINDOW))),
        timers=(COLD_L2,),
        work=_work(tokens, _window_keys, extra_bytes=torch.float32.itemsize),
    )


CASES = (
    forward_case("nsa-forward-64k", 65536),
    forward_case("nsa-forward-8k", 8192),
    window_case("nsa-window-64k", 65536),
)
