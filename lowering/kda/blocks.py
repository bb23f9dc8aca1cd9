"""A chunk's decayed keys and queries, and their products, for any gate: each warp takes a block of 16 tokens.

Within a run of 8, a warp halves the tokens as `decay.py` says, in its own registers. The decay between two runs has
three factors of at most 1: to the end of the key's run, from the start of the row's, and across what lies between.
"""

from trilith.dialect.kda import CHUNK
from trilith.dialect.layout import log2
from trilith.language.arithmetic import Expr, Variable, lift, loop, where
from trilith.language.tiles import Multiplier, Shared, concat, full, iota, reshape, schedule_barrier, transpose
from trilith.lowering.kda.block_decays import BlockDecays
from trilith.lowering.kda.channels import Channels
from trilith.lowering.kda.decay import middle, row_numbers
from trilith.lowering.kda.runs import BLOCK, BLOCKS, RUN, Runs, block_numbers
from trilith.lowering.kda.scaled_rows import scaled_rows
from trilith.lowering.kda.staging import shared


def by_blocks(channels: Channels) -> tuple[Expr, Expr]:
    multiply, decays = channels.schedule.block_multiply, BlockDecays(channels)
    queries, keys = channels.rings["q"].consume(), channels.rings["k"].consume()  # Decayed forms take their places.
    q, k = scaled_rows(channels, "q", queries), scaled_rows(channels, "k", keys)
    first, last = _within_runs(channels.schedule.run_multiply, decays, q, k)

    to_end = Runs.of(k * decays.factors(RUN))
    keys.store(decays.to_block_end(to_end))
    from_start = decays.factors(0)
    q_runs, k_runs = Runs.of(q * from_start), Runs.of(k * from_start)
    queries.store(decays.from_block_start(q_runs))
    corner = _pairs(multiply, q_runs.last, k_runs.last, to_end.first)
    read_keys = shared(decays.from_block_start(k_runs))
    schedule_barrier(corner)  # or its operands would be held through the stores, and spill

    channels.store("queries", queries.load() * decays.since(0))
    channels.store("read_keys", read_keys.load() * decays.since(0))
    channels.store("write_keys", keys.load() * decays.to_end())
    scores, overlaps = _across_blocks(multiply, decays, queries.load(), read_keys.load(), keys)
    channels.release()
    own_scores, own_overlaps = map(_block, Runs.of(first), Runs.of(corner), Runs.of(last))
    return _triangle(own_scores.to(channels.element), scores), _triangle(own_overlaps, overlaps)


def _pairs(multiply: Multiplier, q: Expr, k: Expr, earlier: Expr) -> Expr:
    """Each operand is one run of each block. For each block come the 8 x 8 scores, and below them the overlaps."""
    return multiply.diagonal_blocks(Runs(q, k).joined(), transpose(earlier))


def _within_runs(multiply: Multiplier, decays: BlockDecays, q: Expr, k: Expr) -> list[Variable]:
    """The `_pairs` of the first runs with themselves, and those of the last."""

    def pairs(q: Expr, k: Expr) -> list[Expr]:
        return [_pairs(multiply, qs, ks, ks) for qs, ks in zip(Runs.of(q), Runs.of(k), strict=True)]

    rows, columns = row_numbers() % RUN, iota((CHUNK, RUN), 1)
    found = [Variable(where(columns == row_numbers() % BLOCK, each, 0.0)) for each in pairs(q, k)]
    with loop(0, log2(RUN), carry=found) as power:
        factors = decays.factors(middle(lift(1) << power) % RUN)
        are_across = (columns < rows) & ((columns ^ rows) >> power == 1)
        for run, each in zip(found, pairs(q * factors, k * factors), strict=True):
            run.set(where(are_across, each, run))
    return found


def _across_blocks(
    multiply: Multiplier, decays: BlockDecays, q: Expr, k: Expr, earlier: Shared
) -> tuple[list[Expr], list[Expr]]:
    """The scores and the overlaps with each block's keys but the last's. They mean something only in later blocks."""
    scores, overlaps, width = [], [], earlier.shape[1]
    for block in range(BLOCKS - 1):
        flat = reshape(earlier.part((block * BLOCK, 0), (BLOCK, width)), (1, BLOCK * width))
        keys = reshape(flat.broadcast((BLOCKS, BLOCK * width)), earlier.shape)  # a copy for each warp
        columns = transpose(keys if block + 2 == BLOCKS else keys * decays.since(block + 1))
        scores.append(multiply.diagonal_blocks(q, columns).to(q.element))
        overlaps.append(multiply.diagonal_blocks(k, columns))
    return scores, overlaps


def _block(first: Expr, corner: Expr, last: Expr) -> Expr:
    return concat([Runs(first, corner).joined(), Runs(full((BLOCKS * RUN, RUN), 0.0), last).joined()])


def _triangle(diagonal: Expr, below: list[Expr]) -> Expr:
    """From the blocks on its diagonal, and from its first columns of blocks."""
    own = block_numbers()
    columns = [where(own == block, diagonal, 0.0) for block in range(BLOCKS)]
    return concat([*(where(own > block, each, columns[block]) for block, each in enumerate(below)), columns[-1]])
