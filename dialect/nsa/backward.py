"""The gradients of NSA's primitives. None of them depends on the order in which workgroups run."""

from collections.abc import Mapping

from trilith.dialect.composite import Composite, Tensor, require_type
from trilith.dialect.definition import Result, Value
from trilith.dialect.nsa import shapes
from trilith.dialect.nsa.base import (
    Nsa,
    Scoring,
    require_at_least,
    require_entries,
    require_one_batch,
    require_slots_within,
)


class BranchBackward(Scoring):
    """The gradients of a branch, from its `attention` and `lse` and the gradients of its `output` and `lse`.

    Each of `dq`, `dk` and `dv` includes its addend. `d_gate` has the gate's type, or without a gate the lse's.
    """

    q: Value
    k: Value
    v: Value
    attention: Value
    lse: Value
    d_output: Value
    d_lse: Value | None
    gate: Value | None
    dq_addend: Value | None
    dk_addend: Value | None
    dv_addend: Value | None
    cu_seqlens_q: Value | None
    cu_seqlens_k: Value | None
    scale: float
    dq: Result
    dk: Result
    dv: Result
    d_gate: Result

    def signature(self) -> Mapping[str, Tensor]:
        return shapes.with_gradients(shapes.RAW)

    def check(self) -> None:
        super().check()
        for name in "qkv":
            require_type(getattr(self, f"d{name}"), f"d{name}", getattr(self, name).type)
        require_type(self.d_gate, "d_gate", (self.lse if self.gate is None else self.gate).type)


class CompressedBackward(BranchBackward, dialect=Nsa, name="compressed_attention_backward", pure=True):
    key_length: Value
    cu_entries: Value | None
    block_size: int
    stride: int

    def signature(self) -> Mapping[str, Tensor]:
        return shapes.with_gradients(shapes.POOLED)

    def check(self) -> None:
        super().check()
        require_at_least(1, block_size=self.block_size)
        require_entries(self, self.block_size)


class SelectedBackward(BranchBackward, dialect=Nsa, name="selected_attention_backward", pure=True):
    block_indices: Value
    block_counts: Value | None
    block_size: int
    slots: int

    def check(self) -> None:
        super().check()
        require_at_least(1, block_size=self.block_size, slots=self.slots)
        require_slots_within(self.block_indices, self.slots)


class WindowBackward(BranchBackward, dialect=Nsa, name="window_attention_backward", pure=True):
    window: int

    def check(self) -> None:
        super().check()
        require_at_least(1, window=self.window)


class CompressBackward(Composite, dialect=Nsa, name="compress_backward", pure=True):
    """Each token's share of its block's gradient, plus `addend`. Only the shape of `x` is used."""

    x: Value
    d_pooled: Value
    addend: Value | None
    cu_seqlens: Value | None
    block_size: int
    result: Result

    def signature(self) -> Mapping[str, Tensor]:
        return shapes.UNPOOLING

    def check(self) -> None:
        super().check()
        require_at_least(1, block_size=self.block_size)
        if self.cu_seqlens is not None:
            require_one_batch(self.x, "x")
        require_type(self.result, "result", self.x.type)


class GateBackward(Composite, dialect=Nsa, name="gate_backward", pure=True):
    """The gradients of one term of a `gated_combine`."""

    branch: Value
    gate: Value
    d_output: Value
    d_branch: Result
    d_gate: Result

    def signature(self) -> Mapping[str, Tensor]:
        return shapes.UNCOMBINING

    def check(self) -> None:
        super().check()
        require_type(self.d_branch, "d_branch", self.branch.type)
        require_type(self.d_gate, "d_gate", self.gate.type)
