"""The convolution over tokens that several ranks share. Each rank fetches the few tokens before its own.

The final states of those tokens, which form a *halo*, are the initial states of the rank's own.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from trilith._integrations.distributed.line import Line
from trilith._integrations.distributed.rules import Split
from trilith._torch.calls import invoke
from trilith._torch.operator import Fields, Operator, as_tuple
from trilith._torch.precision import widen

CHANNELS = Split("channels", ("channel count",))


def convolve(operator: Operator, fields: Fields, line: Line) -> Sequence[Tensor]:
    x, weight, given, packed = (fields[name] for name in ("x", "weight", "initial_state", "cu_seqlens"))
    reach, own = (weight if given is None else given).shape[-1], line.part()

    def bounds_in(tokens: range) -> Tensor | None:
        return None if packed is None else packed.clamp(tokens.start, tokens.stop) - tokens.start

    before = {"x": widen(_fetch_halo(x, reach, line)), "cu_seqlens": bounds_in(_halo(own, reach))}
    states = {"weight": weight.detach(), "initial_state": given, "output_final_state": True}
    _, entering = invoke(operator, before | states)
    y, *final = as_tuple(invoke(operator, fields | {"initial_state": entering, "cu_seqlens": bounds_in(own)}))
    if not final:
        return [y]
    stops = torch.full((len(x),), line.length, device=x.device) if packed is None else packed[1:].clamp(0, line.length)
    ends_here = ((stops > (own.start or -1)) & (stops <= own.stop)).view(-1, 1, 1)
    everyones = torch.where(ends_here, final[0].detach(), 0)
    line.reduce(everyones, ReduceOp.SUM)
    return y, torch.where(ends_here, final[0], everyones)


def _halo(tokens: range, reach: int) -> range:
    return range(max(tokens.start - reach, 0), tokens.start)


def _fetch_halo(x: Tensor, reach: int, line: Line) -> Tensor:
    """It comes from several ranks if they hold fewer tokens than `reach`."""

    def wanted(holder: range, taker: range) -> range:
        halo = _halo(taker, reach)
        return range(len(holder))[max(halo.start - holder.start, 0) : max(halo.stop - holder.start, 0)]

    own, parts = line.part(), [line.part(rank) for rank in range(line.ranks)]
    sent, received = [wanted(own, each) for each in parts], [wanted(each, own) for each in parts]
    last = x[:, -reach:] if reach else x[:, :0]  # One slice, since the gradient of each is as large as x.
    skipped = len(own) - last.shape[1]
    rows = torch.cat([last.narrow(1, max(each.start - skipped, 0), len(each)).transpose(0, 1) for each in sent])
    return line.exchange(rows, list(map(len, sent)), list(map(len, received))).transpose(0, 1)
