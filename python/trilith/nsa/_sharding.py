"""NSA over tokens that several ranks share. Each rank has all the keys and values, and some of the queries.

A query's work grows with its position. So each rank swaps the later half of its queries with its mirror image, the
first rank with the last. Of 2 N halves, rank r then works on 2 r and 2 N - 1 - 2 r, whose sum is the same for all.
"""

import torch
from torch import Tensor

from trilith._integrations.distributed.line import Line
from trilith._integrations.distributed.rules import BATCH, HEADS, TOKENS, Sharding
from trilith._torch.calls import call
from trilith._torch.checks import mismatch
from trilith._torch.operator import Fields, Operator, as_tuple
from trilith.nsa import _operators as nsa


def attend(operator: Operator, fields: Fields, line: Line) -> list[Tensor]:
    if fields["cu_seqlens_k"] is not None:
        raise ValueError(mismatch("cu_seqlens", "a pair", "one tensor, since the tokens of q are sharded"))
    mirror = line.ranks - 1 - line.rank
    (kept, lent), (_, borrowed) = _halves(line.part()), _halves(line.part(mirror))

    def swap(tokens: Tensor, arriving: range) -> Tensor:
        sent, received = [0] * line.ranks, [0] * line.ranks
        sent[mirror], received[mirror] = tokens.shape[1], len(arriving)
        return line.exchange(tokens.transpose(0, 1), sent, received).transpose(0, 1)

    first, second = dict(fields), dict(fields)
    for name, value, rule in operator.operands(fields):
        if "query length" in rule.axis_names:
            first[name], later = value.split_with_sizes([len(kept), len(lent)], 1)
            second[name] = swap(later, borrowed)
    own, others = (
        _attend_to_the_past(operator, first, kept, line),
        _attend_to_the_past(operator, second, borrowed, line),
    )
    return [torch.cat([early, swap(late, lent)], 1) for early, late in zip(own, others, strict=True)]


def _halves(tokens: range) -> tuple[range, range]:
    return tokens[: len(tokens) // 2], tokens[len(tokens) // 2 :]


def _attend_to_the_past(operator: Operator, fields: Fields, queries: range, line: Line) -> tuple[Tensor, ...]:
    """The ops take the queries to be the last tokens, so the keys must end where these queries do."""
    stop = fields["k"].shape[1] - line.length + queries.stop
    cut = {name: value[:, :stop] for name, value, rule in operator.operands(fields) if "key length" in rule.axis_names}
    if (bounds := fields["cu_seqlens"]) is not None:
        cut["cu_seqlens"] = bounds.clamp(queries.start, stop) - queries.start
        cut["cu_seqlens_k"] = bounds.clamp(max=stop)
    return as_tuple(call(operator, *(fields | cut).values()))


_ON_TOKENS = nsa.ATTENTION, nsa.ATTENTION_WITH_INDICES, nsa.GENERAL, nsa.SELECTED_ATTENTION, nsa.WINDOW_ATTENTION
SHARDINGS = {
    **dict.fromkeys((nsa.ROTATE, nsa.COMPRESS, nsa.COMPRESSED_ATTENTION, nsa.SELECT_BLOCKS), Sharding()),
    **dict.fromkeys(_ON_TOKENS, Sharding(shared=TOKENS, across=attend)),
    **dict.fromkeys((nsa.BRANCH_GATES, nsa.GATED_COMBINE), Sharding((BATCH, TOKENS, HEADS))),
}
