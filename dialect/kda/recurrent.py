"""The recurrence taken a token at a time, for decoding."""

from collections.abc import Mapping

from trilith.dialect.composite import INDEX_TYPES, Axis, Tensor, require_type
from trilith.dialect.definition import Result, Value, require
from trilith.dialect.kda import base
from trilith.dialect.kda.base import Kda, Transforming, states_type
from trilith.dialect.mlir import ir

_POOL_SIZE = Axis("pool size", dynamic=True, least=0)
_DRAFT_LENGTH = Axis("draft length")


class Recurrent(Transforming, dialect=Kda, name="recurrent", pure=True):
    """What `kda.chunk` gives, all in f32.

    With `slots`, `initial_state` is a pool of states, and `final_state` is that pool after the update. A vector names
    the slot that each sequence starts from and ends in. With a matrix, sequence n starts from the slot
    slots[n, accepted[n] - 1], or slots[n, 0], and the state after its token t goes to slots[n, t].

    `null_slot`, and any number outside the pool, is never written. A sequence that starts there has the output zero
    and writes nothing.
    """

    q: Value
    k: Value
    v: Value
    g: Value
    beta: Value
    a_log: Value | None
    dt_bias: Value | None
    initial_state: Value | None
    cu_seqlens: Value | None
    slots: Value | None
    accepted: Value | None
    scale: float
    normalize: bool
    gate_form: str
    lower_bound: float
    beta_form: str
    state_v_first: bool
    null_slot: int
    output: Result
    final_state: Result

    @property
    def has_drafts(self) -> bool:
        return self.slots is not None and isinstance(self.slots.type, ir.ShapedType) and self.slots.type.rank == 2

    def signature(self) -> Mapping[str, Tensor]:
        axes = base.state_axes(self.state_v_first)
        states = Tensor((base.SEQUENCES, *axes), ("f32",)) if self.slots is None else Tensor((_POOL_SIZE, *axes))
        return base.OPERANDS | {
            "initial_state": states,
            "slots": Tensor((base.SEQUENCES, _DRAFT_LENGTH)[: 1 + self.has_drafts], INDEX_TYPES),
            "accepted": Tensor((base.SEQUENCES,), INDEX_TYPES),
        }

    def check(self) -> None:
        super().check()
        require(self.slots is None or self.initial_state is not None, "needs a pool as 'initial_state' for 'slots'")
        require(self.accepted is None or self.has_drafts, "takes 'accepted' only with a matrix of 'slots'")
        require_type(self.output, "output", self.v.type)
        fresh = states_type(self.v, self.q.type.shape[3], self.state_v_first)
        pool = None if self.slots is None else self.initial_state
        require_type(self.final_state, "final_state", fresh if pool is None else pool.type)
