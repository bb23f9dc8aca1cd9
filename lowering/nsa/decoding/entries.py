"""The compressed branch's keys: how they lie over the blocks, and the order in which they are read.

A tile has one entry from each of its blocks, so that the ranking adds a block's entries with no traffic between lanes.
Tiles that differ only in the entries' offset within their blocks take turns.
"""

from dataclasses import dataclass

from trilith.dialect.definition import Value
from trilith.dialect.nsa.decoding import PagedAttention, PagedGeneralAttention
from trilith.language.arithmetic import Expr, ceil_div, maximum
from trilith.lowering.nsa.decoding.walk import Route


@dataclass(frozen=True)
class Entries:
    keys: Value
    values: Value
    stride: int
    per_block: int = 1  # that start in one
    strides: int = 1  # in each

    @classmethod
    def of(cls, op: PagedAttention | PagedGeneralAttention) -> "Entries":
        if isinstance(op, PagedAttention):
            return cls(op.pooled_keys, op.pooled_values, op.block_size)
        return cls(op.k_cmp_pages, op.v_cmp_pages, op.stride, op.block_size // op.stride, op.entry_length // op.stride)

    def route(self, stop: Expr, tile_keys: int) -> Route:
        """Over the rows before `stop`, which is the number of whole strides that a query sees."""
        each, unused = self.per_block, self.strides - 1
        tiles = ceil_div(maximum(stop - unused, 0) if unused else stop, tile_keys * each) * each

        def span(tile: Expr) -> tuple[Expr, Expr]:
            return tile * tile_keys if each == 1 else tile // each * (tile_keys * each) + tile % each + unused, stop

        return Route(self.keys, self.values, tiles, span, each)

    def place(self, tile: Expr, tiles: Expr) -> Expr:
        """Of a tile's logits, in a workspace for so many tiles. Those of one offset are neighbours."""
        each = self.per_block
        return tile if each == 1 else tile % each * (tiles // each) + tile // each
