"""NSA's decoding step over a paged cache, beside dense attention over the same context."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.case import HALF_BYTES, PEER_TOLERANCE, TRILITH, Case, Contender, Draw, Error, Trial, Work
from bench.timers import COLD_L2, GRAPH
from trilith._torch.accuracy import TOLERANCES, relative_error
from trilith.nsa._accuracy import selection_error
from trilith.nsa._cases import queries_and_gates
from trilith.nsa._reference import forward as reference

HEADS, KEY_HEADS, WIDTH = 64, 4, 128
BLOCK, BLOCKS, WINDOW = 64, 16, 512
_CHECKED_ROWS = 16


class Inputs(NamedTuple):
    """The queries are those of the last tokens. The keys and values are those of all."""

    q: Tensor
    k: Tensor
    v: Tensor
    g_cmp: Tensor
    g_slc: Tensor
    g_swa: Tensor

    def sample(self, request: int) -> "Inputs":
        """The float64 problem of one request's last queries."""
        q, k, v, *gates = (each[request, None] for each in self)
        parts = q[:, -_CHECKED_ROWS:], k, v, *(gate[:, -_CHECKED_ROWS:] for gate in gates)
        return Inputs(*(part.double() for part in parts))

    @property
    def checked_requests(self) -> set[int]:
        return {0, len(self.q) // 2, len(self.q) - 1}


def _inputs(batch: int, context: int, new: int, draw: Draw) -> Inputs:
    k, v = (draw.normal(batch, context, KEY_HEADS, WIDTH) for _ in range(2))
    return Inputs(k=k, v=v, **queries_and_gates(draw, batch, new, HEADS, WIDTH))


def _errors(x: Inputs, output: Tensor, lists: Tensor) -> dict[str, Error]:
    """The reference takes the kernel's block lists, because one flipped near-tie changes a whole row."""
    outputs, choices = [0.0 if output.isfinite().all() else torch.inf], []
    for request in x.checked_requests:
        q, k, v, g_cmp, g_slc, g_swa = x.sample(request)
        found, chosen = (each[request, None, -_CHECKED_ROWS:] for each in (output, lists))
        expected, _ = reference.attention(q, k, v, BLOCK, BLOCKS, WINDOW, g_cmp, g_slc, g_swa, chosen)
        outputs.append(relative_error(found, expected))
        choices.append(selection_error(chosen, q, reference.compress(x.k[request, None], BLOCK), k.shape[1], BLOCK))
    tolerance = TOLERANCES[x.q.dtype]
    return {"o": Error(max(outputs), tolerance), "lists": Error(max(choices), tolerance)}


def _trilith(appends: bool, x: Inputs) -> Trial:
    """The pages are shuffled, as a server's would be. The last token completes a block, so each append pools."""
    from trilith.nsa import PagedCache, append_to_pages, paged_nsa

    cache = PagedCache(len(x.k), x.k.shape[1], KEY_HEADS, WIDTH, block_size=BLOCK, dtype=x.k.dtype, device=x.k.device)
    order = torch.randperm(cache.page_table.numel(), generator=torch.Generator().manual_seed(0))
    cache.page_table.copy_(order.view_as(cache.page_table))
    cache.append(x.k, x.v)
    k, v = (each[:, -x.q.shape[1] :].contiguous() for each in (x.k, x.v))
    arguments = (x.q, *cache.tensors, x.g_cmp, x.g_slc, x.g_swa)

    def run() -> Tensor:
        if appends:
            append_to_pages(k, v, *cache.tensors, BLOCK)
        return paged_nsa(*arguments, block_counts=BLOCKS, block_size=BLOCK, window_size=WINDOW)

    def check(output: Tensor) -> dict[str, Error]:
        _, lists = paged_nsa(
            *arguments, block_counts=BLOCKS, block_size=BLOCK, window_size=WINDOW, return_block_indices=True
        )
        return _errors(x, output, lists)

    return Trial(run, check)


def _dense(backend: str, x: Inputs) -> Trial:
    """One query sees every key, so a group's heads can stand as the rows of one head, which reads the cache once."""
    q, k, v = x.q.view(-1, KEY_HEADS, HEADS // KEY_HEADS, WIDTH), x.k.transpose(1, 2), x.v.transpose(1, 2)

    def run() -> Tensor:
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v)

    def check(output: Tensor) -> dict[str, Error]:
        expected, _ = reference.window_attention(*x.sample(0)[:3], x.k.shape[1])
        return {"o": Error(relative_error(output[0].reshape(expected.shape), expected), PEER_TOLERANCE)}

    return Trial(run, check)


def decoding_case(name: str, batch: int, context: int, new: int = 1) -> Case:
    contenders = [
        Contender(TRILITH, partial(_trilith, False)),
        Contender("with the append", partial(_trilith, True), is_variant=True),
    ]
    if new == 1:
        contenders.append(Contender("dense FlashAttention-2", partial(_dense, "FLASH_ATTENTION")))
        contenders.append(Contender("dense cuDNN", partial(_dense, "CUDNN_ATTENTION")))
    seen = context // BLOCK + BLOCKS * BLOCK + WINDOW
    distinct = seen - 2 * BLOCK  # Two of the forced blocks lie in the window.
    moved = 2 * WIDTH * HALF_BYTES * (KEY_HEADS * distinct + HEADS * new)
    return Case(
        name=name,
        description=f"paged_nsa, batch {batch}, the last {new} of {context} tokens, {HEADS}/{KEY_HEADS} heads of "
        f"{WIDTH}, window {WINDOW}, {BLOCKS} blocks of {BLOCK}",
        inputs=partial(_inputs, batch, context, new),
        contenders=tuple(contenders),
        timers=(GRAPH, COLD_L2),
        work=Work(flops=4 * WIDTH * HEADS * seen * batch * new, bytes=batch * moved),
    )


CASES = (
    decoding_case("nsa-decode-batch-1", 1, 65536),
    decoding_case("nsa-decode-batch-32", 32, 65536),
    decoding_case("nsa-decode-drafts", 8, 65536, new=4),
    decoding_case("nsa-decode-chunk", 1, 65536, new=2048),
)
