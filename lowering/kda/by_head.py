"""A chunk's decayed keys and queries, and their products, under the gated delta rule's one gate for each head."""

from dataclasses import replace

from trilith.dialect.kda import CHUNK
from trilith.dialect.scalars import f32
from trilith.language.arithmetic import Expr, lift, when
from trilith.language.tiles import Shared, full
from trilith.lowering.kda.channels import Channels
from trilith.lowering.kda.head_decays import HeadDecays
from trilith.lowering.kda.inputs import squares
from trilith.lowering.kda.scaled_rows import scaled_rows
from trilith.lowering.kda.triangles import below_diagonal


def by_head(channels: Channels) -> tuple[Expr, Expr]:
    decays = HeadDecays.of(channels.gates, channels.scalars(channels.op.g), channels.tokens, channels.undecayed_rows)
    if channels.undecayed:
        for column, factors in ((0, decays.from_start), (CHUNK, decays.to_end)):
            replace(channels, column=lift(column)).store_decays(factors.load())
    else:
        channels.store_decays(full((1, channels.schedule.channels), decays.whole()))
    q, k = (channels.rings[name].consume() for name in "qk")
    _decay(channels, "q", q, queries=decays.from_start)
    _decay(channels, "k", k, read_keys=decays.from_start, write_keys=decays.to_end)
    products, between = [channels.multiply(rows, k.T) for rows in (q, k)], decays.between()
    scores, overlaps = (each.wait() * between for each in products)
    channels.release()
    return below_diagonal(scores, inclusive=True), below_diagonal(overlaps)


def _decay(channels: Channels, name: str, rows: Shared, **results: Shared) -> None:
    """Normalises and scales the rows in place, and stores each result: those rows times a decay for each."""
    if channels.undecayed and channels.schedule.in_blocks:
        rows.store(scaled_rows(channels, name, rows))
    else:
        raw = rows.load()
        scale = channels.query_scale(lambda: squares(rows.load())) if name == "q" else 1
        exact = raw.to(f32()) * (channels.factors(name, raw) * scale)
        rows.store(exact.to(raw.element))
    if channels.undecayed:
        group = channels.undecayed.group
        with when(channels.head % group == (0 if name == "q" else group - 1)):
            replace(channels, head=channels.head // group).store(next(iter(results)), rows.load())
    else:
        for result, decays in results.items():
            channels.store(result, (exact * decays.T.load()).to(rows.element))
