"""The primitives that NSA decomposes into."""

from dataclasses import replace

from trilith.dialect.fields import Axis, Count, Length, Result, Tensor
from trilith.dialect.nsa import base, contents
from trilith.dialect.nsa.base import BLOCKS, FORCED_BLOCKS, HK, ROWS, TK, B, Branch, Compressed, V
from trilith.dialect.spec import Declaration, expect, require

WIDTH = Axis("width")
TOKENS = Tensor((B, TK, HK, WIDTH))


class Pooling(Declaration):
    """What `nsa.compress` shares with its backward op."""

    block_size = Count(1)

    def check(self) -> None:
        if self.cu_seqlens is not None:
            base.check_one_batch(self)

    def check_values(self) -> None:
        contents.check_boundaries("cu_seqlens", self.cu_seqlens, self.size(TK))


class Compress(
    Pooling, name="nsa.compress", torch="nsa_compress", reference="forward:compress", backward="nsa.compress_backward"
):
    """The mean of each block of tokens; a short last block divides by its own length.

    N packed sequences give length // block_size + N entries, an upper bound. Each sequence's entries follow those of
    the one before it, and the rest are zero.
    """

    x, cu_seqlens = TOKENS, base.PACKING
    result = Result((B, BLOCKS, HK, WIDTH))


class OverEntries(Compressed):
    """The attributes of the compressed branch. In the IR, its entries are the only blocks that it knows."""

    pooled_block_size = Count(1, only="call", public="block_size")
    entry_length = Count(1, only="call", default=lambda op: op.pooled_block_size or op.block_size)
    block_size = Count(1, only="ir", default=lambda op: op.entry_length)
    stride, scale = base.STRIDE, base.SCALE


class CompressedAttention(
    Branch,
    OverEntries,
    name="nsa.compressed_attention",
    torch="nsa_compressed_attention",
    reference="forward:compressed_attention",
    backward="nsa.compressed_attention_backward",
):
    """Attention over the entries that end at or before the query. Entry c covers `block_size` tokens from c * stride.

    `key_length` counts the tokens before compression. A packed sequence's entries start at its element of
    `cu_entries`; without those, each sequence before it takes ceil(length / stride) entries.
    """

    q, k, v, key_length = base.QUERIES, base.POOLED_KEYS, base.POOLED_VALUES, Length()
    gate, addend = base.GATE, base.ADDEND
    cu_seqlens_q, cu_seqlens_k, cu_entries = base.QUERY_PACKING, base.KEY_PACKING, base.PACKING


class SelectBlocks(Compressed, name="nsa.select_blocks", torch="nsa_select_blocks", reference="forward:select_blocks"):
    """Each group's best blocks by the compressed branch's probabilities: ascending, with -1 in unused slots.

    The query's own block ranks first, then block 0, then the block before its own. A tie goes to the lower number.
    `block_counts` cuts the ranked list before it is sorted. The result's last dimension is the number of slots.
    Entries are as in `compressed_attention`; each counts towards a block by the tokens that they share, over `stride`.
    """

    q, k, lse, key_length, block_counts = base.QUERIES, base.POOLED_KEYS, base.LSES, Length(), base.COUNTS
    cu_seqlens_q, cu_seqlens_k, cu_entries = base.QUERY_PACKING, base.KEY_PACKING, base.PACKING
    block_size, most_slots = Count(1), base.MOST_SLOTS
    entry_length, stride, scale = base.ENTRY_LENGTH, base.STRIDE, base.SCALE
    result = base.CHOSEN

    @property
    def slots(self) -> int:
        return self.most_slots or base.slots_of(self, "result")

    def check(self) -> None:
        super().check()
        base.check_nesting(self.entry_length, self.stride, self.block_size)


class OverLists(base.Scoring):
    """The attributes of the selection branch."""

    block_size, most_slots, slots, scale = Count(1), base.MOST_GIVEN_SLOTS, base.SLOTS, base.SCALE

    def check(self) -> None:
        super().check()
        self.check_slots()


class SelectedAttention(
    Branch,
    OverLists,
    name="nsa.selected_attention",
    torch="nsa_selected_attention",
    reference="forward:selected_attention",
    backward="nsa.selected_attention_backward",
):
    """Causal attention over the tokens of the listed blocks. A block that is listed twice counts once.

    Only the first `slots` entries of a list are read, and of those only the first `block_counts`. An entry that is
    negative or past the query's own block is skipped.

    `forced` and `forced_lse` are the attention over the forced blocks, from `local_attention`. The lists must then be
    uncut ones from `select_blocks`, and only their other blocks are read.
    """

    q, k, v, block_indices, block_counts = base.QUERIES, base.KEYS, base.VALUES, base.LISTS, base.COUNTS
    forced, forced_lse = base.ADDEND, replace(base.LSES, optional=True, only="ir")
    gate, addend, cu_seqlens_q, cu_seqlens_k = base.GATE, base.ADDEND, base.QUERY_PACKING, base.KEY_PACKING

    def check(self) -> None:
        super().check()
        require((self.forced is None) == (self.forced_lse is None), "needs both 'forced' and 'forced_lse', or neither")
        if self.forced is not None:
            whole = self.block_counts is None and self.slots == self.size(base.LIST) >= FORCED_BLOCKS
            require(whole, f"with 'forced' needs whole lists of {FORCED_BLOCKS} slots or more")


class WindowAttention(
    Branch,
    name="nsa.window_attention",
    torch="nsa_window_attention",
    reference="forward:window_attention",
    backward="nsa.window_attention_backward",
):
    """Attention over the last `window` keys, counting the query's own."""

    q, k, v, gate, addend = base.QUERIES, base.KEYS, base.VALUES, base.GATE, base.ADDEND
    cu_seqlens_q, cu_seqlens_k = base.QUERY_PACKING, base.KEY_PACKING
    window, scale = Count(1, public="window_size"), base.SCALE


class Combining(Declaration):
    """What `nsa.gated_combine` shares with its backward op."""

    branches, gates = Tensor((*ROWS, V), like="branches", many=True), Tensor(ROWS, many=True)

    def check(self) -> None:
        count, found = len(self.branches), len(self.gates)
        require(count >= 1, "needs at least one branch")
        expect(found == count, "gates", f"{found} tensors", f"{count}, one for each of branches")
        shapes = [self._type_of(each).shape for each in self.branches]
        require(all(each == shapes[0] for each in shapes), "needs branches of one type")


class GatedCombine(
    Combining,
    name="nsa.gated_combine",
    torch="nsa_gated_combine",
    reference="forward:gated_combine",
    backward="nsa.gated_combine_backward",
):
    """The sum of gates[i] * branches[i]."""

    result = Result(like="branches")
