"""A chunk's decayed keys and queries, and their products, under the gated delta rule's one gate for each head."""

from dataclasses import replace

from trilith.dialect.kda import CHUNK
from trilith.dialect.scalars import f32
from trilith.language.arithmetic import Expr, lift, when
from trilith.language.tiles import Shared, full, rematerialize
from trilith.lowering.kda.channels import Channels
from trilith.lowering.kda.head_decays import HeadDecays
from trilith.lowering.kda.inputs import squares, squares_by_product
from trilith.lowering.kda.staging import shared
from trilith.lowering.kda.triangles import below_diagonal


def by_head(channels: Channels) -> tuple[Expr, Expr]:
    rings = [channels.rings[name] for name in "qk"]
    decays = HeadDecays.of(channels.gates, channels.scalars(channels.op.g), channels.tokens, channels.undecayed_rows)
    if channels.undecayed:
        for column, factors in ((0, decays.from_start), (CHUNK, decays.to_end)):
            replace(channels, column=lift(column)).store_decays(factors.load())
    else:
        channels.store_decays(full((1, channels.schedule.channels), decays.whole()))
    q, k = (ring.consume() for ring in rings)
    _decay(channels, "q", q, queries=decays.from_start)
    _decay(channels, "k", k, read_keys=decays.from_start, write_keys=decays.to_end)
    products, between = [channels.multiply(rows, k.T) for rows in (q, k)], decays.between()
    scores, overlaps = (each.wait() * between for each in products)
    for ring in rings:
        ring.release()
    return below_diagonal(scores, inclusive=True), below_diagonal(overlaps)


def _decay(channels: Channels, name: str, rows: Shared, **results: Shared) -> None:
    """Normalises and scales the rows in place, and stores each result: those rows times a decay for each."""
    raw = rows.load()
    if channels.schedule.in_warp and "norms" in channels.schedule.trial:
        own = rows.load()
        total = squares_by_product(channels.schedule.in_warp.multiply, own, rows)
        factors = channels.factors(name, own, total=total)
        factors = shared(factors * (channels.query_scale(lambda: total) if name == "q" else 1)).load()
    else:
        scale = channels.query_scale(lambda: squares(rows.load())) if name == "q" else 1
        factors = channels.factors(name, raw) * scale
    scaled = raw.to(f32()) * factors
    rows.store(scaled.to(raw.element))
    if channels.undecayed:
        group = channels.undecayed.group
        with when(channels.head % group == (0 if name == "q" else group - 1)):
            replace(channels, head=channels.head // group).store(next(iter(results)), scaled.to(raw.element))
    else:
        for result, decays in results.items():
            channels.store(result, (scaled * decays.T.load()).to(raw.element))
    rematerialize()
