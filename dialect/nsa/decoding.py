"""NSA over a paged cache.

Token t of request r is row t % page size of page `page_table[r, t // page size]`. A page is a whole number of blocks,
and their pooled entries go by the same page number. `lengths` counts each request's tokens, the new ones included:
those are its last, and are one batch element of the op's rows, or one packed sequence under `cu_seqlens`.

A row whose position would be negative is padding, and so a length of 0 makes a whole request padding. Attention gives
NaN for a request whose length is negative or more than the table can hold, and for a row that needs a page outside the
cache. A token that has no place in the cache is not written.

The paper's variant keeps a compressed entry where its last `stride` tokens are, so a page holds nothing that depends on
later pages. Entry c is thus row c + entry_length / stride - 1 of its request's entries, and the rows before are unused.

With `batch_invariant`, the order of an op's sums depends only on a token's position.
"""

from dataclasses import replace

from trilith.dialect.fields import INTEGERS, Axis, Count, Flag, Tensor, Updated
from trilith.dialect.nsa import base, contents
from trilith.dialect.nsa.base import BOUNDARIES, ENTRIES, GROUPS, HK, TQ, B, K, V
from trilith.dialect.spec import Declaration, expect

CACHES = ("key_pages", "value_pages", "pooled_keys", "pooled_values")
GENERAL_CACHES = ("key_pages", "value_pages", "k_cmp_pages", "v_cmp_pages", "k_swa_pages", "v_swa_pages")

_PAGES = Axis("page count", dynamic=True, least=0)
_REQUESTS = Axis("request count", dynamic=True, least=0)
_TABLE_WIDTH = Axis("table width", dynamic=True, least=0)
_PAGE_SIZE, _PAGE_BLOCKS, _PAGE_ENTRIES = Axis("page size"), Axis("page block count"), Axis("page entry count")
_TABLE, _LENGTHS = Tensor((_REQUESTS, _TABLE_WIDTH), INTEGERS), Tensor((_REQUESTS,), INTEGERS)
_INVARIANT = Flag(default=False, added=True)


def _caches(like: str, *page_rows: Axis) -> list[Tensor]:
    shapes = ((_PAGES, rows, HK, width) for rows in page_rows for width in (K, V))
    return [Tensor(shape, like=like, cache=True) for shape in shapes]


class Paged(Declaration):
    """An op on a paged cache. Its first operand has a row for each new token."""

    @property
    def page_size(self) -> int:
        return int(self.size(_PAGE_SIZE))

    def check(self) -> None:
        requests, batch, boundaries = map(self.known_size, (_REQUESTS, B, BOUNDARIES))
        if self.cu_seqlens is not None:
            base.check_one_batch(self)
            if requests is not None and boundaries is not None:
                expected = f"{requests + 1} for the {requests} requests of lengths"
                expect(boundaries == requests + 1, "cu_seqlens", f"{boundaries} boundaries", expected)
        elif requests is not None and batch is not None:
            expect(batch == requests, self.holder(B), f"batch {batch}", f"{requests}, one for each of lengths")

    def check_page_size(self, field: str) -> None:
        expected = f"a multiple of {field} {getattr(self, field)}"
        expect(self.page_size % getattr(self, field) == 0, "key_pages", f"page size {self.page_size}", expected)

    def check_page_entries(self, axis: Axis, unit: str, tokens: int) -> None:
        found, needed = self.size(axis), self.page_size // tokens
        expected = f"{needed}, one for each {unit} of {tokens} in a page of {self.page_size}"
        expect(found == needed, self.holder(axis), f"{found} entries a page", expected)

    def check_call(self) -> None:
        if self.cu_seqlens is None:
            rows, capacity = self.size(TQ), self.size(_TABLE_WIDTH) * self.page_size
            expect(rows <= capacity, self.holder(B), f"{rows} tokens", f"at most the {capacity} that the cache holds")

    def check_values(self) -> None:
        """A length of 0 marks a request as padding."""
        capacity = self.size(_TABLE_WIDTH) * self.page_size
        for request, (length, new) in enumerate(zip(self.lengths.tolist(), self.new_counts(), strict=True)):
            expected = f"0, or from its {new} new tokens to the {capacity} that page_table can hold"
            expect(length == 0 or new <= length <= capacity, "lengths", f"{length} for request {request}", expected)
        contents.check_requests(self.size(TQ), self.key_pages, self.page_table, self.lengths, self.cu_seqlens)

    def new_counts(self) -> list[int]:
        rows = int(self.size(TQ))
        if self.cu_seqlens is None:
            return [rows] * int(self.size(B))
        bounds = self.cu_seqlens.tolist()
        ascend = bounds[0] == 0 and bounds[-1] <= rows and bounds == sorted(bounds)
        expect(ascend, "cu_seqlens", bounds, f"boundaries that ascend from 0 to at most {rows}")
        return contents.lengths(self.cu_seqlens, rows)


class Pooled(Paged):
    """Its cache holds the mean of each block."""

    block_size = Count(1)

    def check(self) -> None:
        self.check_page_size("block_size")
        self.check_page_entries(_PAGE_BLOCKS, "block", self.block_size)
        super().check()


class GeneralPaged(Paged):
    """Its cache is that of the paper's variant: the caller's entries, and keys and values for each other branch."""

    entry_length, stride = Count(1), Count(1)

    def check(self) -> None:
        expected = f"a divisor of entry_length {self.entry_length}"
        expect(self.entry_length % self.stride == 0, "stride", self.stride, expected)
        self.check_page_size("stride")
        self.check_page_entries(_PAGE_ENTRIES, "stride", self.stride)
        super().check()


class Append(Pooled, name="nsa.append", torch="nsa_append", reference="decoding:append"):
    """The caches with the new tokens written, and with the mean of each block that one of them completes.

    Each result takes the memory of its operand, which no later op may read. The operand is an earlier `append`'s
    result, or an argument that the function marks `trilith.donated`. The caller sees that memory change, so the op is
    kept even if its results are unused.
    """

    k, v = Tensor((*GROUPS, K)), Tensor((*GROUPS, V), like="k")
    key_pages, value_pages, pooled_keys, pooled_values = _caches("k", _PAGE_SIZE, _PAGE_BLOCKS)
    page_table, lengths, cu_seqlens = _TABLE, _LENGTHS, base.PACKING
    batch_invariant = _INVARIANT
    new_key_pages, new_value_pages, new_pooled_keys, new_pooled_values = (Updated(like=name) for name in CACHES)

    def check_values(self) -> None:
        super().check_values()
        contents.check_unshared(self.key_pages, self.page_table, self.lengths, self.new_counts())


class PagedAttention(
    Pooled, name="nsa.paged_attention", torch="nsa_paged_attention", reference="decoding:paged_attention"
):
    """`attention` for the new tokens, which the caches must hold already. Padding gives zeros and an empty list."""

    q = base.QUERIES
    key_pages, value_pages, pooled_keys, pooled_values = _caches("q", _PAGE_SIZE, _PAGE_BLOCKS)
    page_table, lengths, g_cmp = _TABLE, _LENGTHS, base.GATES
    g_slc = g_swa = base.GATES.or_none()
    cu_seqlens = base.PACKING
    slots, window, scale = Count(1), Count(0, public="window_size"), base.SCALE
    return_block_indices = Flag(default=False, only="call")
    batch_invariant = _INVARIANT
    output, indices = base.OUTPUT, replace(base.CHOSEN, when="return_block_indices")

    def check(self) -> None:
        super().check()
        base.check_heads(self)
        base.check_window_gate(self)


class GeneralAppend(
    GeneralPaged, name="nsa.general_append", torch="nsa_general_append", reference="decoding:general_append"
):
    """`append` for the paper's variant, which pools nothing.

    A request's rows of `k_cmp` and `v_cmp` start with the entries whose last tokens are new, and the rest are not read.
    An entry that they lack is written as NaN. By default a packed request of n new tokens has ceil(n / stride) rows.
    """

    k, v = Tensor((*GROUPS, K)), Tensor((*GROUPS, V), like="k")
    k_cmp, v_cmp = Tensor((B, ENTRIES, HK, K), like="k"), Tensor((B, ENTRIES, HK, V), like="k")
    k_swa, v_swa = Tensor((*GROUPS, K), like="k"), Tensor((*GROUPS, V), like="k")
    key_pages, value_pages, k_cmp_pages, v_cmp_pages = _caches("k", _PAGE_SIZE, _PAGE_ENTRIES)
    k_swa_pages, v_swa_pages = _caches("k", _PAGE_SIZE)
    page_table, lengths, cu_seqlens, cu_entries = _TABLE, _LENGTHS, base.PACKING, base.PACKING
    new_key_pages, new_value_pages, new_k_cmp_pages, new_v_cmp_pages, new_k_swa_pages, new_v_swa_pages = (
        Updated(like=name) for name in GENERAL_CACHES
    )

    def check(self) -> None:
        super().check()
        if self.cu_entries is not None:
            expect(self.cu_seqlens is not None, "cu_seqlens", None, "the tokens' boundaries beside cu_entries")

    def check_values(self) -> None:
        super().check_values()
        contents.check_unshared(self.key_pages, self.page_table, self.lengths, self.new_counts())
        packing = self.cu_seqlens, self.cu_entries
        contents.new_entries(self.size(TQ), self.size(ENTRIES), self.lengths, *packing, self.entry_length, self.stride)


class PagedGeneralAttention(
    GeneralPaged,
    name="nsa.paged_general_attention",
    torch="nsa_paged_general_attention",
    reference="decoding:paged_general_attention",
):
    """`general_attention` for the new tokens, as `paged_attention` is to `attention`."""

    q = base.QUERIES
    key_pages, value_pages, k_cmp_pages, v_cmp_pages = _caches("q", _PAGE_SIZE, _PAGE_ENTRIES)
    k_swa_pages, v_swa_pages = _caches("q", _PAGE_SIZE)
    page_table, lengths = _TABLE, _LENGTHS
    g_cmp = g_slc = g_swa = base.GATES
    cu_seqlens = base.PACKING
    block_size, slots, window, scale = Count(1), Count(1), Count(1, public="window_size"), base.SCALE
    return_block_indices, batch_invariant = Flag(default=False, only="call"), Flag(default=False)
    output, indices = base.OUTPUT, replace(base.CHOSEN, when="return_block_indices")

    def check(self) -> None:
        base.check_nesting(self.entry_length, self.stride, self.block_size)
        self.check_page_size("block_size")
        super().check()
        base.check_heads(self)
