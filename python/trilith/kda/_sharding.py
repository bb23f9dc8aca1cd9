"""KDA over tokens that several ranks share.

A rank's tokens take the state S that enters them to M S + Z. One call of the op gives both: with the values [v, 0] and
the initial state [0, I], its final state is [Z, M]. Chaining these summaries gives each rank its S, and a second call
its outputs. The state's gradient runs down the same chain backwards, through the transposes of M.

Each head's chain is worked out on one rank, so the bytes that a rank exchanges do not grow with the number of ranks.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor
from torch.distributed import ReduceOp
from torch.nn.functional import pad

from trilith._integrations.distributed.line import Line
from trilith._integrations.distributed.rules import BATCH, HEADS, TOKENS, Sharding
from trilith._torch.autograd import DERIVATIVES, Derivative, Gradients, record
from trilith._torch.calls import invoke
from trilith._torch.operator import Fields, Operator, Results, as_tuple
from trilith._torch.precision import wide_type
from trilith.kda._convolution import CONVOLVE
from trilith.kda._norm import GATED_NORM
from trilith.kda._operators import CHUNK, GATE, GDN_CHUNK, GDN_RECURRENT, GDN_SAVING_CHUNK, RECURRENT, SAVING_CHUNK
from trilith.kda._sharded_convolution import CHANNELS, convolve


def attend(operator: Operator, fields: Fields, line: Line) -> Sequence[Tensor]:
    return as_tuple(
        record(operator, Derivative(partial(_forward, operator, line), partial(_backward, operator, line)), fields)
    )


class _Sequences:
    """How the sequences lie across this rank's tokens. At most one in each batch element enters, and one leaves.

    A mask has an entry for each state of a call. Nothing reads the boundaries on the host.
    """

    def __init__(self, fields: Fields, line: Line) -> None:
        q, packed, part = fields["q"], fields["cu_seqlens"], line.part()
        bounds = torch.arange(2, device=q.device) * line.length if packed is None else packed
        starts, stops = bounds[:-1], bounds[1:]
        self._counts, self._v_first = (len(q), len(starts)), fields["state_v_first"]
        self.enters, self.leaves = (self._mask((starts < cut) & (cut < stops)) for cut in (part.start, part.stop))
        self.ends = self._mask((stops > (part.start or -1)) & (stops <= part.stop))
        self.bounds = self.leaving_bounds = None
        if packed is not None:
            self.bounds = packed.clamp(part.start, part.stop) - part.start
            first = torch.where(self.leaves.flatten(), self.bounds[:-1], len(part)).amin(0, keepdim=True)
            self.leaving_bounds = pad(first, (0, 1), value=len(part))

    def take(self, mask: Tensor, states: Tensor) -> Tensor:
        """Each batch element's marked state, or zero, as [batch, heads, K, V]."""
        marked = torch.where(mask, states.mT if self._v_first else states, 0)
        return marked.unflatten(0, self._counts).sum(1)  # type: ignore[no-any-return,no-untyped-call]

    def put(self, mask: Tensor, taken: Tensor, states: Tensor | float) -> Tensor:
        return torch.where(mask, taken.mT if self._v_first else taken, states).contiguous()

    def any(self, mask: Tensor) -> Tensor:
        return mask.view(*self._counts, 1, 1, 1).any(1)

    def _mask(self, by_sequence: Tensor) -> Tensor:
        return by_sequence.repeat(self._counts[0]).view(-1, 1, 1, 1)


def _forward(operator: Operator, line: Line, fields: Fields) -> tuple[Results, Fields]:
    sequences, given, width = _Sequences(fields, line), fields["initial_state"], fields["v"].shape[3]
    summary = _summarize(operator, fields, sequences)
    summaries = _by_head(summary, line)
    maps = summaries[..., width:].contiguous()
    entering = _by_rank(_chain(maps.unbind(), summaries[..., :width].unbind()), summary, line)
    states = sequences.put(sequences.enters, entering, 0.0 if given is None else given)

    results, kept = DERIVATIVES[operator].forward(fields | {"initial_state": states, "cu_seqlens": sequences.bounds})
    output, *final = as_tuple(results)
    if final:
        final = [torch.where(sequences.ends, final[0], 0)]
        line.reduce(final[0], ReduceOp.SUM)
    whole = {name: fields[name] for name in ("q", "cu_seqlens", "state_v_first")}
    return (output, *final), {"local": kept, "whole": whole, "maps": maps}


def _backward(
    operator: Operator, line: Line, kept: Fields, d_output: Tensor | None, d_final: Tensor | None = None
) -> Gradients:
    if torch.is_grad_enabled():
        raise NotImplementedError("the backward pass over sharded tokens cannot be differentiated")
    sequences = _Sequences(kept["whole"], line)
    differentiate = partial(DERIVATIVES[operator].backward, kept["local"] | {"output_final_state": True})
    if d_final is not None:
        d_final = torch.where(sequences.ends, d_final, 0)
    own = sequences.take(sequences.enters, differentiate(d_output, d_final)["initial_state"])
    backwards = _chain(kept["maps"].mT.unbind()[::-1], _by_head(own, line).unbind()[::-1])
    leaving = _by_rank(backwards[::-1], own, line)

    found = differentiate(d_output, sequences.put(sequences.leaves, leaving, 0.0 if d_final is None else d_final))
    return found | {"initial_state": torch.where(sequences.enters, 0, found["initial_state"])}


def _summarize(operator: Operator, fields: Fields, sequences: _Sequences) -> Tensor:
    """[Z, M] of the sequence that leaves. If it began here, M is zero and Z starts from its initial state."""
    v, given, key_width = fields["v"], fields["initial_state"], fields["q"].shape[3]
    start = v.new_zeros(len(v), v.shape[2], key_width, v.shape[3] + key_width, dtype=wide_type(v))
    identity = torch.eye(key_width, dtype=start.dtype, device=v.device)
    start[..., -key_width:] = identity * sequences.any(sequences.leaves & sequences.enters)
    if given is not None:
        start[..., :-key_width] = sequences.take(sequences.leaves & ~sequences.enters, given)
    changed = {"v": pad(v, (0, key_width)), "initial_state": start, "cu_seqlens": sequences.leaving_bounds}
    changed_options = {"state_v_first": False, "output_final_state": True}
    return as_tuple(invoke(operator, fields | changed | changed_options))[1]


def _chain(maps: Sequence[Tensor], offsets: Sequence[Tensor]) -> list[Tensor]:
    """What enters each of the steps S -> M S + Z, from zero."""
    steps, zero = list(zip(maps, offsets, strict=True))[:-1], torch.zeros_like(offsets[0])
    with torch.autocast(zero.device.type, enabled=False):
        return list(accumulate(steps, lambda state, step: torch.baddbmm(step[1], step[0], state), initial=zero))


def _shares(matrices: Tensor, line: Line) -> list[int]:
    """How many of the [batch, heads] chains each rank works out."""
    count = matrices.shape[0] * matrices.shape[1]
    return [len(range(rank, count, line.ranks)) for rank in range(line.ranks)]


def _by_head(matrices: Tensor, line: Line) -> Tensor:
    """From this rank's matrix for every head, to every rank's for some heads: [ranks, share, rows, columns]."""
    shares = _shares(matrices, line)
    arrived = line.exchange(matrices.flatten(0, 1), shares, [shares[line.rank]] * line.ranks)
    return arrived.view(line.ranks, shares[line.rank], *matrices.shape[2:])


def _by_rank(states: list[Tensor], like: Tensor, line: Line) -> Tensor:
    """The reverse."""
    shares = _shares(like, line)
    arrived = line.exchange(torch.cat(states), [shares[line.rank]] * line.ranks, shares)
    return arrived.view(*like.shape[:2], *arrived.shape[1:])


SHARDINGS = {
    CONVOLVE: Sharding((BATCH, CHANNELS), TOKENS, convolve),
    **dict.fromkeys((CHUNK, SAVING_CHUNK, GDN_CHUNK, GDN_SAVING_CHUNK), Sharding(shared=TOKENS, across=attend)),
    GATE: Sharding(free=(BATCH, TOKENS, HEADS)),
    GATED_NORM: Sharding(free=(BATCH, TOKENS, HEADS)),
    **dict.fromkeys((RECURRENT, GDN_RECURRENT), Sharding()),
}
