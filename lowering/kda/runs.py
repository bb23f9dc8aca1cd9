"""A chunk as four blocks of tokens, one for each warp. A block is two runs, which lie in different registers."""

from typing import NamedTuple

from trilith.dialect.kda import CHUNK
from trilith.language.arithmetic import Expr
from trilith.language.tiles import concat, iota, part, reshape

BLOCK = 16
BLOCKS, RUN = CHUNK // BLOCK, BLOCK // 2


def block_numbers() -> Expr:
    """For each row of a chunk."""
    return iota((CHUNK, 1), 0) // BLOCK


class Runs(NamedTuple):
    """The rows of a tile that lie in the first run of each block, and those in the last. No data moves."""

    first: Expr
    last: Expr

    @classmethod
    def of(cls, tile: Expr) -> "Runs":
        size, shape = RUN * tile.shape[1], (BLOCKS * RUN, tile.shape[1])
        blocks = reshape(tile, (BLOCKS, 2 * size))
        return cls(*(reshape(part(blocks, (0, start), (BLOCKS, size)), shape) for start in (0, size)))

    def joined(self) -> Expr:
        columns = self.first.shape[1]
        return reshape(concat([reshape(run, (BLOCKS, RUN * columns)) for run in self]), (CHUNK, columns))
