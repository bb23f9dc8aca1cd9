"""DSpark's draft loop over a vocabulary that several ranks share.

At each position every rank nominates its best column, with the noise that the column has in the whole vocabulary. A
nomination is one integer, so the ranks agree on the winner by an all-reduce, and no logit leaves its rank.
"""

from functools import partial

from torch import Tensor
from torch.distributed import ReduceOp

from trilith._integrations.distributed.line import Line
from trilith._integrations.distributed.rules import Sharding, Split
from trilith._torch.calls import call
from trilith._torch.checks import mismatch
from trilith._torch.forward_only import forward_only
from trilith._torch.operator import Fields, Operator, as_tuple
from trilith.dialect.dspark import FILTERS
from trilith.dspark._operators import DRAFT, EMBED, HEAD, NOMINATE
from trilith.dspark._reference.shards import column_of

_VOCABULARY = Split("vocabulary", ("vocabulary size",))


def draft(operator: Operator, fields: Fields, line: Line) -> tuple[Tensor, ...]:
    for name in FILTERS:
        if fields[name] is not None:
            raise ValueError(mismatch(name, "one for a sharded vocabulary", "None: filter the target alone, in verify"))
    inputs = [value for _, value, _ in operator.operands(fields)]
    return as_tuple(forward_only(operator.name, partial(_loop, operator, fields, line), inputs))


def _loop(operator: Operator, fields: Fields, line: Line) -> list[Tensor]:
    base, table, d2t = fields["base_logits"].contiguous(), fields["token_embedding"], fields["d2t"]
    operands = fields["projection_t"], fields["temperature"], fields["seed"]
    by_request = fields["seeds"], fields["positions"]
    options = line.part().start, *by_request, fields["vocab_size"] or line.length, fields["return_logits"]
    recurrent = fields["joint_weight"] is not None
    head = [fields[f"{'joint' if recurrent else 'gate'}_{name}"] for name in ("weight", "bias")]

    blocks, tokens, state = operator.allocate(fields), fields["anchor_ids"], None
    for position in range(base.shape[1]):
        latent = embedding = call(EMBED, tokens, table)
        if fields["hidden_states"] is not None:
            found = as_tuple(call(HEAD, embedding, fields["hidden_states"][:, position], state, *head, recurrent))
            latent, state = found[0], found[1] if recurrent else None
        keys, *logits = as_tuple(call(NOMINATE, base, latent, *operands, position, *options))
        line.reduce(keys, ReduceOp.MAX)
        tokens = column_of(keys)
        if d2t is not None:
            tokens = (tokens + d2t[tokens]).clamp(0, len(table) - 1)
        for block, part in zip(blocks, (tokens, *logits, embedding), strict=False):
            block[:, position] = part
    return list(blocks)


SHARDINGS = {DRAFT: Sharding(free=(), shared=_VOCABULARY, across=draft, whole=("d2t",))}
