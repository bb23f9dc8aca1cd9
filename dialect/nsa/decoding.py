"""NSA over a paged cache.

Token t of request r is row t % page size of page `page_table[r, t // page size]`. A page is a whole number of blocks,
and their pooled entries go by the same page number. `lengths` counts each request's tokens, the new ones included:
those are its last, and are one batch element of the op's rows, or one packed sequence under `cu_seqlens`.

A row whose position would be negative is padding, and so a length of 0 makes a whole request padding. Attention gives
NaN for a request whose length is negative or more than the table can hold, and for a row that needs a page outside the
cache. A token that has no place in the cache is not written.
"""

import math
from collections.abc import Mapping

from trilith.dialect.composite import INDEX_TYPES, Axis, Composite, Tensor, require_type, size_of
from trilith.dialect.definition import Result, Value, require
from trilith.dialect.effects import Effects
from trilith.dialect.nsa import shapes
from trilith.dialect.nsa.base import Nsa, require_at_least, require_one_batch

CACHES = ("key_pages", "value_pages", "pooled_keys", "pooled_values")

_PAGES = Axis("page count", dynamic=True, least=0)
_REQUESTS = Axis("request count", dynamic=True, least=0)
_TOKENS = (_PAGES, Axis("page size"), shapes.KEY_HEADS)
_ENTRIES = (_PAGES, Axis("page block count"), shapes.KEY_HEADS)
_ROWS = (shapes.BATCH, shapes.QUERY_LENGTH)

_SIGNATURE = {
    "key_pages": Tensor((*_TOKENS, shapes.KEY_WIDTH)),
    "value_pages": Tensor((*_TOKENS, shapes.VALUE_WIDTH), like="key_pages"),
    "pooled_keys": Tensor((*_ENTRIES, shapes.KEY_WIDTH), like="key_pages"),
    "pooled_values": Tensor((*_ENTRIES, shapes.VALUE_WIDTH), like="key_pages"),
    "page_table": Tensor((_REQUESTS, Axis("table width", dynamic=True, least=0)), INDEX_TYPES),
    "lengths": Tensor((_REQUESTS,), INDEX_TYPES),
    "cu_seqlens": Tensor((shapes.BOUNDARIES,), INDEX_TYPES),
    "q": Tensor((*_ROWS, shapes.QUERY_HEADS, shapes.KEY_WIDTH), like="key_pages"),
    "k": Tensor((*_ROWS, shapes.KEY_HEADS, shapes.KEY_WIDTH), like="key_pages"),
    "v": Tensor((*_ROWS, shapes.KEY_HEADS, shapes.VALUE_WIDTH), like="key_pages"),
    **dict.fromkeys(("g_cmp", "g_slc", "g_swa"), Tensor((*_ROWS, shapes.QUERY_HEADS))),
}


class Paged(Composite):
    """An op on a paged cache. Its first operand has a row for each new token."""

    def signature(self) -> Mapping[str, Tensor]:
        return _SIGNATURE

    @property
    def page_size(self) -> int:
        return int(self.key_pages.type.shape[1])

    def check(self) -> None:
        super().check()
        require_at_least(1, block_size=self.block_size)
        blocks = self.pooled_keys.type.shape[1]
        whole = self.page_size == blocks * self.block_size
        require(whole, f"page size must be {blocks} pooled blocks of {self.block_size} tokens, found {self.page_size}")
        requests, served = self.static_size(_REQUESTS), self.static_size(shapes.BATCH)
        if self.cu_seqlens is not None:
            require_one_batch(self.operands[0], next(iter(self.declared)))
            boundaries = size_of(self.cu_seqlens, 0)
            served = None if boundaries is None else boundaries - 1
        agree = requests is None or served in (None, requests)
        require(agree, f"needs new tokens for each of its {requests} requests, found them for {served}")


class Append(
    Paged, dialect=Nsa, name="append", effects=Effects(writes="key_pages value_pages pooled_keys pooled_values")
):
    """The caches with the new tokens written, and with the mean of each block that one of them completes.

    Each result takes the memory of its operand, which no later op may read. The operand is an earlier `append`'s
    result, or an argument that the function marks `trilith.donated`. The caller sees that memory change, so the op is
    kept even if its results are unused.
    """

    k: Value
    v: Value
    key_pages: Value
    value_pages: Value
    pooled_keys: Value
    pooled_values: Value
    page_table: Value
    lengths: Value
    cu_seqlens: Value | None
    block_size: int
    new_key_pages: Result
    new_value_pages: Result
    new_pooled_keys: Result
    new_pooled_values: Result

    def check(self) -> None:
        super().check()
        for name, result in zip(CACHES, self.results, strict=True):
            require_type(result, f"new_{name}", getattr(self, name).type)


class PagedAttention(Paged, dialect=Nsa, name="paged_attention", pure=True):
    """`attention` for the new tokens, which the caches must hold already. Padding gives zeros and an empty list."""

    q: Value
    key_pages: Value
    value_pages: Value
    pooled_keys: Value
    pooled_values: Value
    page_table: Value
    lengths: Value
    g_cmp: Value
    g_slc: Value | None
    g_swa: Value | None
    cu_seqlens: Value | None
    block_size: int
    slots: int
    window: int
    scale: float
    output: Result
    indices: Result

    def check(self) -> None:
        super().check()
        heads, groups = self.q.type.shape[2], self.key_pages.type.shape[2]
        require(heads % groups == 0, f"the head count of 'q' must be a multiple of the cache's {groups}, found {heads}")
        require_at_least(1, slots=self.slots)
        require_at_least(0, window=self.window)
        require(self.window == 0 or self.g_swa is not None, "needs 'g_swa' when it has a window")
        require(math.isfinite(self.scale), f"scale must be finite, found {self.scale}")
        require_type(self.output, "output", shapes.output_type(self.q, self.value_pages))
        require_type(self.indices, "indices", shapes.indices_type(self.q, self.key_pages, self.slots))
