"""The whole NSA op and its primitives. `shapes.py` gives each operand's shape."""

from collections.abc import Mapping, Sequence

from trilith.dialect.composite import Composite, Tensor, require_type
from trilith.dialect.definition import Result, Value, require
from trilith.dialect.nsa import shapes
from trilith.dialect.nsa.base import (
    FORCED_BLOCKS,
    Branch,
    Nsa,
    Scoring,
    require_at_least,
    require_entries,
    require_lists,
    require_one_batch,
    require_slots_within,
)


class Attention(Scoring, dialect=Nsa, name="attention", pure=True):
    """The whole op: the gated sum of the compressed, selection and window branches.

    The compressed branch is off without `g_cmp`, and the window when `window` is 0. An absent `g_slc` is 1.
    `indices` is the `slots` best blocks of each query. Given `block_indices`, the first `slots` entries of each list
    take their place, and `indices` is `block_indices` itself: it may be used only if the two have one type.
    """

    q: Value
    k: Value
    v: Value
    g_cmp: Value | None
    g_slc: Value | None
    g_swa: Value | None
    block_indices: Value | None
    block_counts: Value | None
    cu_seqlens_q: Value | None
    cu_seqlens_k: Value | None
    block_size: int
    slots: int
    window: int
    scale: float
    output: Result
    indices: Result

    def check(self) -> None:
        super().check()
        require_at_least(1, block_size=self.block_size, slots=self.slots)
        require_at_least(0, window=self.window)
        require(self.window == 0 or self.g_swa is not None, "needs 'g_swa' when it has a window")
        if self.block_indices is None:
            require(self.g_cmp is not None, "needs 'g_cmp' to choose blocks, or 'block_indices'")
        else:
            require_slots_within(self.block_indices, self.slots)
        require_type(self.output, "output", shapes.output_type(self.q, self.v))
        require_type(self.indices, "indices", shapes.indices_type(self.q, self.k, self.slots))


class Compress(Composite, dialect=Nsa, name="compress", pure=True):
    """The mean of each block of tokens; a short last block divides by its own length.

    N packed sequences give length // block_size + N entries, an upper bound. Each sequence's entries follow those of
    the one before it, and the rest are zero.
    """

    x: Value
    cu_seqlens: Value | None
    block_size: int
    result: Result

    def signature(self) -> Mapping[str, Tensor]:
        return shapes.POOLING

    def check(self) -> None:
        super().check()
        require_at_least(1, block_size=self.block_size)
        if self.cu_seqlens is not None:
            require_one_batch(self.x, "x")
        require_type(self.result, "result", shapes.pooled_type(self.x, self.cu_seqlens, self.block_size))


class CompressedAttention(Branch, dialect=Nsa, name="compressed_attention", pure=True):
    """Attention over the entries that end at or before the query. Entry c covers `block_size` tokens from c * stride.

    `key_length` counts the tokens before compression. A packed sequence's entries start at its element of
    `cu_entries`; without those, each sequence before it takes ceil(length / stride) entries.
    """

    q: Value
    k: Value
    v: Value
    key_length: Value
    gate: Value | None
    addend: Value | None
    cu_seqlens_q: Value | None
    cu_seqlens_k: Value | None
    cu_entries: Value | None
    block_size: int
    stride: int
    scale: float
    output: Result
    lse: Result
    attention: Result

    def signature(self) -> Mapping[str, Tensor]:
        return shapes.POOLED

    def check(self) -> None:
        super().check()
        require_at_least(1, block_size=self.block_size)
        require_entries(self, self.block_size)


class SelectBlocks(Scoring, dialect=Nsa, name="select_blocks", pure=True):
    """Each group's best blocks by the compressed branch's probabilities: ascending, with -1 in unused slots.

    The query's own block ranks first, then block 0, then the block before its own. A tie goes to the lower number.
    `block_counts` cuts the ranked list before it is sorted. The result's last dimension is the number of slots.
    Entries are as in `compressed_attention`; each counts towards a block by the tokens that they share, over `stride`.
    """

    q: Value
    k: Value
    lse: Value
    key_length: Value
    block_counts: Value | None
    cu_seqlens_q: Value | None
    cu_seqlens_k: Value | None
    cu_entries: Value | None
    block_size: int
    entry_length: int
    stride: int
    scale: float
    result: Result

    def signature(self) -> Mapping[str, Tensor]:
        return shapes.SCORING

    @property
    def slots(self) -> int:
        return int(self.result.type.shape[3])

    def check(self) -> None:
        super().check()
        require_at_least(1, block_size=self.block_size, entry_length=self.entry_length)
        require_entries(self, self.entry_length)
        nested = (
            self.entry_length <= self.block_size
            and self.block_size % self.stride == self.entry_length % self.stride == 0
        )
        require(nested, "needs entries no longer than blocks, and a stride that divides both")
        require_lists(self.result, "result", self.q, self.k)


class SelectedAttention(Branch, dialect=Nsa, name="selected_attention", pure=True):
    """Causal attention over the tokens of the listed blocks. A block that is listed twice counts once.

    Only the first `slots` entries of a list are read, and of those only the first `block_counts`. An entry that is
    negative or past the query's own block is skipped.

    `forced` and `forced_lse` are the attention over the forced blocks, from `local_attention`. The lists must then be
    uncut ones from `select_blocks`, and only their other blocks are read.
    """

    q: Value
    k: Value
    v: Value
    block_indices: Value
    block_counts: Value | None
    forced: Value | None
    forced_lse: Value | None
    gate: Value | None
    addend: Value | None
    cu_seqlens_q: Value | None
    cu_seqlens_k: Value | None
    block_size: int
    slots: int
    scale: float
    output: Result
    lse: Result
    attention: Result

    def check(self) -> None:
        super().check()
        require_at_least(1, block_size=self.block_size, slots=self.slots)
        require_slots_within(self.block_indices, self.slots)
        require((self.forced is None) == (self.forced_lse is None), "needs both 'forced' and 'forced_lse', or neither")
        if self.forced is not None:
            whole = self.block_counts is None and self.slots == self.block_indices.type.shape[3] >= FORCED_BLOCKS
            require(whole, f"with 'forced' needs whole lists of {FORCED_BLOCKS} slots or more")


class WindowAttention(Branch, dialect=Nsa, name="window_attention", pure=True):
    """Attention over the last `window` keys, counting the query's own."""

    q: Value
    k: Value
    v: Value
    gate: Value | None
    addend: Value | None
    cu_seqlens_q: Value | None
    cu_seqlens_k: Value | None
    window: int
    scale: float
    output: Result
    lse: Result
    attention: Result

    def check(self) -> None:
        super().check()
        require_at_least(1, window=self.window)


class GatedCombine(Composite, dialect=Nsa, name="gated_combine", pure=True):
    """The sum of gates[i] * branches[i]."""

    branches: Sequence[Value]
    gates: Sequence[Value]
    result: Result

    def signature(self) -> Mapping[str, Tensor]:
        return shapes.COMBINING

    def check(self) -> None:
        count = len(self.branches)
        require(count >= 1, "needs at least one branch")
        require(len(self.gates) == count, f"needs a gate for each of its {count} branches, found {len(self.gates)}")
        super().check()
        for branch in self.branches:
            require(branch.type == self.result.type, f"each branch must be {self.result.type}, found {branch.type}")
