"""What the ops of the `nsa` dialect share."""

import math
from collections.abc import Mapping
from typing import Any

from trilith.dialect.composite import Composite, Tensor, require_type, size_of
from trilith.dialect.definition import Value, require
from trilith.dialect.mlir import ext, ir
from trilith.dialect.nsa import shapes

DISTINCT = "trilith.distinct"  # marks an op whose `block_indices` are known to list no block twice
FORCED_BLOCKS = 3  # the query's own, block 0, and the block before its own


class Nsa(ext.Dialect, name="nsa"):  # type: ignore[call-arg]
    pass


def require_at_least(least: int, **attributes: int) -> None:
    for name, found in attributes.items():
        require(found >= least, f"{name} must be {least} or more, found {found}")


def require_one_batch(value: Value, name: str) -> None:
    require(size_of(value, 0) == 1, f"packed sequences need '{name}' to have batch 1, found {value.type}")


def require_key_length(value: Value) -> None:
    require(isinstance(value.type, ir.IndexType), f"'key_length' must be of type index, found {value.type}")


def require_slots_within(block_indices: Value, slots: int) -> None:
    length = block_indices.type.shape[3]
    require(slots <= length, f"slots must not exceed the list length {length} of 'block_indices', found {slots}")


class Scoring(Composite):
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
            require_one_batch(self.q, "q")


class Branch(Scoring):
    """Softmax attention over some visible keys.

    `output` is gate * attention + addend; an absent gate is 1, an absent addend 0. `attention` reaches memory only if
    it is used. `lse` is the natural log of the softmax's denominator. A row that sees no key has attention 0, lse -inf.
    """

    def check(self) -> None:
        super().check()
        require_type(self.output, "output", shapes.output_type(self.q, self.v))
        require_type(self.lse, "lse", shapes.lse_type(self.q))
        require_type(self.attention, "attention", self.output.type)


def require_entries(op: Any, entry_length: int) -> None:
    """The rules of an op whose keys are compressed entries."""
    require_key_length(op.key_length)
    require(1 <= op.stride <= entry_length, f"stride must be 1 to the entry length {entry_length}, found {op.stride}")
    require(op.cu_entries is None or op.cu_seqlens_k is not None, "takes 'cu_entries' only for packed sequences")


def require_lists(result: Value, name: str, q: Value, k: Value) -> None:
    found = result.type
    has_slots = isinstance(found, ir.RankedTensorType) and found.rank == 4 and found.shape[3] >= 1
    require(has_slots, f"result must have rank 4 and a static slot count of 1 or more, found {found}")
    require_type(result, name, shapes.indices_type(q, k, found.shape[3]))
