"""The ops of the `nsa` dialect. `shapes.py` gives each operand's shape."""

import math
from collections.abc import Mapping, Sequence

from trilith.dialect.composite import Composite, Tensor, require_type, size_of
from trilith.dialect.definition import Result, Value, require
from trilith.dialect.mlir import ext, ir
from trilith.dialect.nsa import shapes


class Nsa(ext.Dialect, name="nsa"):  # type: ignore[call-arg]
    pass


def _require_at_least(least: int, **attributes: int) -> None:
    for name, found in attributes.items():
        require(found >= least, f"{name} must be {least} or more, found {found}")


def _require_one_batch(value: Value, name: str) -> None:
    require(size_of(value, 0) == 1, f"packed sequences need '{name}' to have batch 1, found {value.type}")


def _require_key_length(value: Value) -> None:
    require(isinstance(value.type, ir.IndexType), f"'key_length' must be of type index, found {value.type}")


def _require_slots_within(block_indices: Value, slots: int) -> None:
    length = block_indices.type.shape[3]
    require(slots <= length, f"slots must not exceed the list length {length} of 'block_indices', found {slots}")


class _Scoring(Composite):
    """An op that multiplies queries by keys."""

    def signature(self) -> Mapping[str, Tensor]:
        return shapes.RAW

    def check(self) -> None:
        super().check()
        heads, groups = self.q.type.shape[2], self.k.type.shape[2]
        require(heads % groups == 0, f"the head count of 'q' must be a multiple of the {groups} of 'k', found {heads}")
        queries, keys = self.static_size(shapes.QUERY_LENGTH), self.static_size(shapes.KEY_LENGTH)
        if queries is not None and keys is not None:
            require(queries <= keys, f"query length must not exceed the key length {keys}, found {queries}")
        require(math.isfinite(self.scale), f"scale must be finite, found {self.scale}")
        packed = self.cu_seqlens_q is not None
        require(packed == (self.cu_seqlens_k is not None), "needs both 'cu_seqlens_q' and 'cu_seqlens_k', or neither")
        if packed:
            _require_one_batch(self.q, "q")


class Branch(_Scoring):
    """Softmax attention over some visible keys.

    `output` is gate * attention + addend; an absent gate is 1, an absent addend 0. `lse` is the natural log of the
    softmax's denominator. A row that sees no key has attention 0 and lse -inf.
    """

    def check(self) -> None:
        super().check()
        require_type(self.output, "output", shapes.output_type(self.q, self.v))
        require_type(self.lse, "lse", shapes.lse_type(self.q))


class Attention(_Scoring, dialect=Nsa, name="attention", pure=True):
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
        _require_at_least(1, block_size=self.block_size, slots=self.slots)
        _require_at_least(0, window=self.window)
        require(self.window == 0 or self.g_swa is not None, "needs 'g_swa' when it has a window")
        if self.block_indices is None:
            require(self.g_cmp is not None, "needs 'g_cmp' to choose blocks, or 'block_indices'")
        else:
            _require_slots_within(self.block_indices, self.slots)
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
        _require_at_least(1, block_size=self.block_size)
        if self.cu_seqlens is not None:
            _require_one_batch(self.x, "x")
        require_type(self.result, "result", shapes.pooled_type(self.x, self.cu_seqlens, self.block_size))


class CompressedAttention(Branch, dialect=Nsa, name="compressed_attention", pure=True):
    """Attention over the pooled entries c < (p + 1) // block_size. `key_length` counts the tokens before pooling."""

    q: Value
    k: Value
    v: Value
    key_length: Value
    gate: Value | None
    addend: Value | None
    cu_seqlens_q: Value | None
    cu_seqlens_k: Value | None
    block_size: int
    scale: float
    output: Result
    lse: Result

    def signature(self) -> Mapping[str, Tensor]:
        return shapes.POOLED

    def check(self) -> None:
        super().check()
        _require_key_length(self.key_length)
        _require_at_least(1, block_size=self.block_size)


class SelectBlocks(_Scoring, dialect=Nsa, name="select_blocks", pure=True):
    """Each group's best blocks by the compressed branch's probabilities: ascending, with -1 in unused slots.

    The query's own block ranks first, then block 0, then the block before its own. A tie goes to the lower number.
    `block_counts` cuts the ranked list before it is sorted. The result's last dimension is the number of slots.
    """

    q: Value
    k: Value
    lse: Value
    key_length: Value
    block_counts: Value | None
    cu_seqlens_q: Value | None
    cu_seqlens_k: Value | None
    block_size: int
    scale: float
    result: Result

    def signature(self) -> Mapping[str, Tensor]:
        return shapes.SCORING

    @property
    def slots(self) -> int:
        return int(self.result.type.shape[3])

    def check(self) -> None:
        super().check()
        _require_key_length(self.key_length)
        _require_at_least(1, block_size=self.block_size)
        found = self.result.type
        has_slots = isinstance(found, ir.RankedTensorType) and found.rank == 4 and self.slots >= 1
        require(has_slots, f"result must have rank 4 and a static slot count of 1 or more, found {found}")
        require_type(self.result, "result", shapes.indices_type(self.q, self.k, self.slots))


class SelectedAttention(Branch, dialect=Nsa, name="selected_attention", pure=True):
    """Causal attention over the tokens of the listed blocks, which must be distinct.

    Only the first `slots` entries of a list are read, and of those only the first `block_counts`. An entry that is
    negative or past the query's own block is skipped.
    """

    q: Value
    k: Value
    v: Value
    block_indices: Value
    block_counts: Value | None
    gate: Value | None
    addend: Value | None
    cu_seqlens_q: Value | None
    cu_seqlens_k: Value | None
    block_size: int
    slots: int
    scale: float
    output: Result
    lse: Result

    def check(self) -> None:
        super().check()
        _require_at_least(1, block_size=self.block_size, slots=self.slots)
        _require_slots_within(self.block_indices, self.slots)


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

    def check(self) -> None:
        super().check()
        _require_at_least(1, window=self.window)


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
