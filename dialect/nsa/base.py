"""What the ops of the `nsa` dialect share: their axes, their usual fields, and the rules for those."""

from dataclasses import replace
from typing import Any

from trilith.dialect.fields import INTEGERS, WIDE, Axis, Count, Number, Result, Tensor
from trilith.dialect.nsa import contents
from trilith.dialect.spec import Declaration, expect, require

DISTINCT = "trilith.distinct"  # marks an op whose `block_indices` are known to list no block twice
FORCED_BLOCKS = 3  # the query's own, block 0, and the block before its own


def _count_blocks(op: Declaration) -> Any:
    length, boundaries = op.size(TK), op.size(BOUNDARIES)
    if not any(BOUNDARIES in each.spec.axes for each in op.tensors()):
        return None if length is None else (length + op.block_size - 1) // op.block_size
    return None if length is None or boundaries is None else length // op.block_size + boundaries - 1


def _live_slots(op: Declaration) -> Any:
    return min(each for each in (op.most_slots, op.size(LIST)) if each is not None)


B = Axis("batch", dynamic=True, least=0)
TQ = Axis("query length", dynamic=True, least=0)
TK = Axis("key length", dynamic=True, least=0)
ENTRIES = Axis("pooled length", dynamic=True, least=0)
BOUNDARIES = Axis("boundary count", dynamic=True)
HQ = Axis("query head count")
HK = Axis("key head count")
K = Axis("key width")
V = Axis("value width")
LIST = Axis("list length")
BLOCKS = Axis("block count", size=_count_blocks)
ROWS, GROUPS = (B, TQ, HQ), (B, TQ, HK)

QUERIES = Tensor((*ROWS, K), strided="gapless")
KEYS, VALUES = (Tensor((B, TK, HK, width), like="q", strided="gapless") for width in (K, V))
POOLED_KEYS, POOLED_VALUES = Tensor((B, ENTRIES, HK, K), like="q"), Tensor((B, ENTRIES, HK, V), like="q")
OUTPUTS, LSES, GATES = Tensor((*ROWS, V), like="q", strided="gapless"), Tensor(ROWS, WIDE), Tensor(ROWS)
LISTS, COUNTS = Tensor((*GROUPS, LIST), INTEGERS), Tensor(GROUPS, INTEGERS, optional=True)
PACKING = Tensor((BOUNDARIES,), INTEGERS, optional=True)
QUERY_PACKING = replace(PACKING, public="cu_seqlens")
KEY_PACKING = replace(PACKING, default=lambda op: op.cu_seqlens_q)
GATE, ADDEND = (replace(each, optional=True, only="ir") for each in (GATES, OUTPUTS))

SCALE = Number(default=lambda op: op.size(K) ** -0.5)
ENTRY_LENGTH = Count(1, default=lambda op: op.block_size)
STRIDE = Count(1, default=lambda op: op.entry_length)
# A call bounds the number of slots, and given lists may be shorter. The IR has the number itself.
MOST_SLOTS = Count(1, only="call", public="slots")
MOST_GIVEN_SLOTS = replace(MOST_SLOTS, default=lambda op: op.size(LIST))
SLOTS = Count(1, only="ir", default=_live_slots)

OUTPUT, LSE = Result((*ROWS, V)), Result(ROWS, WIDE)
ATTENTION = replace(OUTPUT, only="ir")
CHOSEN = Result((*GROUPS, Axis("slot count", size=lambda op: op.slots)), "i32")


def check_one_batch(op: Declaration) -> None:
    found = f"batch {'?' if (batch := op.size(B)) is None else batch}"
    expect(batch == 1, op.holder(B), found, "1, since cu_seqlens packs the sequences")


def check_heads(op: Declaration) -> None:
    heads, groups = op.size(HQ), op.size(HK)
    expect(heads % groups == 0, "q", f"{heads} heads", f"a multiple of the {groups} heads of {op.holder(HK)}")


def check_window_gate(op: Declaration) -> None:
    expect(op.window == 0 or op.g_swa is not None, "g_swa", None, f"a gate for the window of {op.window} keys")


def check_nesting(length: int, stride: int, block_size: int) -> None:
    """For entries of that length and stride, by which blocks are ranked."""
    expect(length <= block_size, "entry_length", length, f"at most block_size, which is {block_size}")
    expected = f"a divisor of entry_length {length} and block_size {block_size}"
    expect(length % stride == block_size % stride == 0, "stride", stride, expected)


def slots_of(op: Declaration, result: str) -> int:
    """For an op whose IR states the number of slots only in the type of a result."""
    shape = op.shape(result)
    has_slots = len(shape) == 4 and (shape[3] or 0) >= 1
    require(has_slots, f"'{result}' must have rank 4 and a static slot count of 1 or more")
    return int(shape[3])


class Scoring(Declaration):
    """An op that multiplies queries by keys. In a call, the keys share the queries' boundaries by default."""

    def key_count(self) -> Any:
        return self.size(TK)

    def check(self) -> None:
        check_heads(self)
        self._check_lengths(self.known_size(TK))
        if self.cu_seqlens_q is None:
            expect(self.cu_seqlens_k is None, "cu_seqlens_q", None, "the queries' boundaries beside cu_seqlens_k")
        else:
            require(self.cu_seqlens_k is not None, "needs both 'cu_seqlens_q' and 'cu_seqlens_k', or neither")
            check_one_batch(self)

    def check_call(self) -> None:
        queries, keys = self.size(TQ), self.key_count()
        self._check_lengths(keys)
        if self.cu_seqlens_q is not None and not self.is_given("cu_seqlens_k"):
            expected = f"a (query, key) pair of them for {queries} queries and {keys} keys"
            expect(queries == keys, "cu_seqlens_q", "one tensor", expected)

    def check_values(self) -> None:
        contents.check_boundaries("cu_seqlens_q", self.cu_seqlens_q, self.size(TQ))
        contents.check_boundaries("cu_seqlens_k", self.cu_seqlens_k, self.key_count())
        if self.is_given("block_counts") and self.is_given("most_slots"):
            contents.check_counts(self.block_counts, self.most_slots)
        queries = contents.lengths(self.cu_seqlens_q, self.size(TQ))
        positions = contents.positions(queries, contents.lengths(self.cu_seqlens_k, self.key_count()))
        if self.is_given("block_indices"):
            own_blocks = [each // self.block_size for each in positions]
            contents.check_distinct(self.block_indices[..., : self.slots], self.block_counts, own_blocks)

    def check_slots(self) -> None:
        length, found = self.size(LIST), self.slots
        require(found <= length, f"slots must not exceed the list length {length} of 'block_indices', found {found}")

    def _check_lengths(self, keys: Any) -> None:
        if (queries := self.known_size(TQ)) is not None and keys is not None:
            expect(queries <= keys, "q", f"query length {queries}", f"at most the key length {keys}")


class Compressed(Scoring):
    """An op on compressed keys, whose entry c covers `entry_length` tokens from c * stride."""

    def key_count(self) -> Any:
        return self.key_length

    def compressed_keys(self) -> str | None:
        """The operand that holds them, if the caller gives any."""
        return "k"

    def check(self) -> None:
        super().check()
        length = self.entry_length
        expect(self.stride <= length, "stride", self.stride, f"at most the entry length {length}")
        if self.cu_entries is not None:
            expect(self.cu_seqlens_q is not None, "cu_seqlens_q", None, "the tokens' boundaries beside cu_entries")

    def check_call(self) -> None:
        super().check_call()
        if (name := self.compressed_keys()) and self.cu_seqlens_q is None:
            found, keys = self.size(ENTRIES), self.key_count()
            needed = (keys - self.entry_length) // self.stride + 1
            expect(found >= needed, name, f"{found} pooled entries", f"at least {needed} for key_length {keys}")

    def check_values(self) -> None:
        super().check_values()
        if name := self.compressed_keys():
            keys = contents.lengths(self.cu_seqlens_k, self.key_count())
            contents.check_entries(name, self.size(ENTRIES), self.cu_entries, keys, self.entry_length, self.stride)


class Branch(Scoring):
    """Softmax attention over some visible keys.

    `output` is gate * attention + addend; an absent gate is 1, an absent addend 0. `attention` reaches memory only if
    it is used. `lse` is the natural log of the softmax's denominator. A row that sees no key has attention 0, lse -inf.
    """

    output, lse, attention = OUTPUT, LSE, ATTENTION
