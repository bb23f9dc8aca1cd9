"""A chunk's decayed keys and queries, and their products, for any gate: each warp takes a block of 16 tokens.

Within a run, a warp halves the tokens as `decay.py` says, in its own registers. A pair in two runs has a factor to the
end of the key's run, one from the start of the row's, and one for each channel across what lies between.
"""

import math
from collections.abc import Callable

from trilith.dialect.kda import CHUNK
from trilith.dialect.layout import log2
from trilith.dialect.scalars import element_info
from trilith.language.arithmetic import Expr, Variable, exp2, lift, loop, when, where
from trilith.language.tiles import (
    Multiplier,
    Shared,
    bound,
    concat,
    full,
    iota,
    reduce,
    rematerialize,
    reshape,
    schedule_barrier,
    transpose,
)
from trilith.lowering.kda.block_decays import BlockDecays
from trilith.lowering.kda.channels import Channels
from trilith.lowering.kda.decay import middle, row_numbers
from trilith.lowering.kda.runs import BLOCK, BLOCKS, RUN, Runs, block_numbers
from trilith.lowering.kda.schedules import InWarp
from trilith.lowering.kda.staging import shared

_MARGIN = 2.0**48  # It makes the inverse of a decay below 2^-80 overflow.
_LEAST_SQUARE = 2.0**-60  # of the norm of a row that such a decay leaves in range


def by_blocks(channels: Channels, in_warp: InWarp) -> tuple[Expr, Expr]:
    rings, trial = [channels.rings[name] for name in "qk"], channels.schedule.trial
    decays = BlockDecays(channels, in_warp.multiply)
    queries, keys = (ring.consume() for ring in rings)
    (q, q_squares), (k, k_squares) = (
        channels.scaled("q", queries, in_warp.multiply),
        channels.scaled("k", keys, in_warp.multiply),
    )
    if "quotients" in trial and not element_info(channels.element).lacks_range:
        queries.store(q), keys.store(k)
        exponents = decays.exponents(0)
        from_start, undone = exp2(exponents).to(k.element), k * (exp2(-exponents).to(k.element) * _MARGIN)
        q, k = q * from_start, k * from_start
        rows, columns = row_numbers() % RUN, iota((CHUNK, RUN), 1)
        is_wanted = columns + row_numbers() // RUN % 2 <= rows
        is_small = Runs.of(where((q_squares >= _LEAST_SQUARE) & (k_squares >= _LEAST_SQUARE), 0.0, math.nan))
        within, marks = [], []
        for qs, ks, us, small in zip(*map(Runs.of, (q, k, undone)), is_small, strict=True):
            pairs = _pairs(in_warp.multiply, qs, ks, us)
            within.append(Variable(where(is_wanted, pairs * (1 / _MARGIN), 0.0)))
            marks.append(reduce(where(columns <= rows, pairs, 0.0) * 0.0, "sum") + Runs(small, small).joined())
        with when(bound(marks[0] + marks[1] != 0.0), carry=within):
            exact = _within_runs(in_warp, queries.load, keys.load, decays, trial)
            for run, mark, pairs in zip(within, marks, exact, strict=True):
                run.set(where(mark == 0.0, run, pairs))
        read = Runs.of(q), Runs.of(k)
        queries.store(decays.from_block_start(read[0]))
        written = Runs.of(keys.load() * decays.factors(RUN))
        keys.store(decays.to_block_end(written))
    else:
        within = _within_runs(in_warp, lambda: q, lambda: k, decays, trial)
        written = Runs.of(k * decays.factors(RUN))
        keys.store(decays.to_block_end(written))
        from_start = decays.factors(0)
        read = Runs.of(q * from_start), Runs.of(k * from_start)
        queries.store(decays.from_block_start(read[0]))
    corner = _pairs(in_warp.multiply, read[0].last, read[1].last, written.first)
    read_keys = shared(decays.from_block_start(read[1]))
    if "b3" in trial:
        schedule_barrier(corner)
    if "r0" in trial:
        rematerialize()
    channels.store("queries", queries.load() * decays.since(0))
    channels.store("read_keys", read_keys.load() * decays.since(0))
    channels.store("write_keys", keys.load() * decays.to_end())
    if "r1" in trial:
        rematerialize()
    q, k = queries.load(), read_keys.load()
    across = []
    for block in range(BLOCKS - 1):
        earlier = transpose(_carried_on(keys, block, decays))
        scores, overlaps = (in_warp.multiply.diagonal_blocks(rows, earlier) for rows in (q, k))
        across.append((scores.to(channels.element), overlaps))
        if "b2" in trial:
            schedule_barrier(overlaps)
    for ring in rings:
        ring.release()
    scores, overlaps = map(_block, Runs.of(within[0]), Runs.of(corner), Runs.of(within[1]))
    return _triangle(scores.to(channels.element), [each[0] for each in across]), _triangle(
        overlaps, [each[1] for each in across]
    )


def _pairs(multiply: Multiplier, q: Expr, k: Expr, columns: Expr) -> Expr:
    """Of one run of each block. The scores take the place of its first run, and the overlaps that of its last."""
    return multiply.diagonal_blocks(Runs(q, k).joined(), transpose(columns))


def _within_runs(
    in_warp: InWarp, q: Callable[[], Expr], k: Callable[[], Expr], decays: BlockDecays, trial: str
) -> list[Variable]:
    """The `_pairs` of each run with itself."""

    def pairs(q: Expr, k: Expr) -> list[Expr]:
        return [_pairs(in_warp.square, qs, ks, ks) for qs, ks in zip(Runs.of(q), Runs.of(k), strict=True)]

    rows, columns = row_numbers() % RUN, iota((CHUNK, RUN), 1)
    runs = [Variable(where(columns == row_numbers() % BLOCK, each, 0.0)) for each in pairs(q(), k())]
    with loop(0, log2(RUN), carry=runs) as power:
        width = lift(1) << power
        factors = decays.factors(middle(width) % RUN)
        are_across = (columns < rows) & ((columns ^ rows) >> power == 1)
        for run, each in zip(runs, pairs(q() * factors, k() * factors), strict=True):
            run.set(where(are_across, each, run))
    return runs


def _carried_on(keys: Shared, block: int, decays: BlockDecays) -> Expr:
    """For each later block, the keys of this one, decayed on from its end to that block's start."""
    size = BLOCK * keys.shape[1]
    own = reshape(keys.part((block * BLOCK, 0), (BLOCK, keys.shape[1])), (1, size))
    copies = reshape(own.broadcast((BLOCKS, size)), keys.shape)
    return copies if block + 2 == BLOCKS else copies * decays.since(block + 1)


def _block(first: Expr, corner: Expr, last: Expr) -> Expr:
    return concat([Runs(first, corner).joined(), Runs(full(last.shape, 0.0), last).joined()])


def _triangle(diagonal: Expr, below: list[Expr]) -> Expr:
    """From the blocks on its diagonal, and from its first columns of blocks."""
    own = block_numbers()
    columns = [where(own == block, diagonal, 0.0) for block in range(BLOCKS)]
    return concat([*(where(own > block, each, columns[block]) for block, each in enumerate(below)), columns[-1]])
