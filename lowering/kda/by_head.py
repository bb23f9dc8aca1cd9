"""A chunk's decayed keys and queries, and their products, under the gated delta rule's one gate for each head."""

from trilith.dialect.scalars import f32
from trilith.language.arithmetic import Expr, Operand
from trilith.language.tiles import Shared, full, rematerialize
from trilith.lowering.kda.channels import Channels
from trilith.lowering.kda.head_decays import HeadDecays
from trilith.lowering.kda.inputs import squares
from trilith.lowering.kda.triangles import below_diagonal


def by_head(channels: Channels) -> tuple[Expr, Expr]:
    rings = channels.fetch()
    decays = HeadDecays.of(channels.gates, channels.scalars(channels.op.g), channels.tokens, channels.undecayed_rows)
    channels.store_decays(full((1, channels.schedule.channels), decays.whole()))
    q, k = (ring.consume() for ring in rings)
    _decay(channels, "q", q, channels.query_scale(lambda: squares(q.load())), queries=decays.from_start)
    _decay(channels, "k", k, 1, read_keys=decays.from_start, write_keys=decays.to_end)
    products, between = [channels.multiply(rows, k.T) for rows in (q, k)], decays.between()
    scores, overlaps = (each.wait() * between for each in products)
    for ring in rings:
        ring.release()
    return below_diagonal(scores, inclusive=True), overlaps


def _decay(channels: Channels, name: str, rows: Shared, scale: Operand, **results: Shared) -> None:
    """Normalises and scales the rows in place, and stores each result: those rows times a decay for each."""
    raw = rows.load()
    scaled = raw.to(f32()) * (channels.factors(name, raw) * scale)
    rows.store(scaled.to(raw.element))
    for result, decays in results.items():
        channels.store(result, (scaled * decays.T.load()).to(raw.element))
    rematerialize()
