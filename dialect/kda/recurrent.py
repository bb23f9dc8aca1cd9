"""The recurrence taken a token at a time, for decoding."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from trilith.dialect.fields import INTEGERS, WIDE, Axis, Count, Field, Flag, Result, Tensor, Updated
from trilith.dialect.kda.base import GATES, KEYS, QUERIES, STATE, VALUES, Attention, N, check_slots, state_layout
from trilith.dialect.spec import expect, require

POOL = Tensor((Axis("page count", dynamic=True, least=0), *STATE), strided="aligned", expected=state_layout)
DRAFTS = Axis("draft length")
_TOKENS = [each.at_any_strides() for each in (QUERIES, KEYS, VALUES, GATES)]
OUT = replace(VALUES, optional=True, cache=True)


class Recurrent(Attention, name="kda.recurrent", torch="kda_recurrent", reference="forward:attention"):
    """What `kda.chunk` gives, all in f32.

    With `slots`, `initial_state` is a pool of states, and `final_state` is that pool after the update. A vector names
    the slot that each sequence starts from and ends in. With a matrix, sequence n starts from the slot
    slots[n, accepted[n] - 1], or slots[n, 0], and the state after its token t goes to slots[n, t].

    `null_slot`, and any number outside the pool, is never written. A sequence that starts there has the output zero
    and writes nothing. `out`, if it is given, is overwritten with the output.
    """

    q, k, v, g = _TOKENS
    slots = accepted = Tensor((N,), INTEGERS, optional=True, only="ir")
    out = replace(OUT, only="ir")
    null_slot = Count(-1, default=-1, only="ir")
    output_final_state = Flag(default=False, only="call")
    output = Result(like="v", unless="out")
    final_state = Result((N, *STATE), WIDE, when="output_final_state")

    @property
    def has_drafts(self) -> bool:
        return self.slots is not None and len(self.shape("slots")) == 2

    def variants(self) -> Mapping[str, Field[Any]]:
        if self.slots is None:
            return super().variants()
        slots = Tensor((N, DRAFTS)[: 1 + self.has_drafts], INTEGERS)
        pooled = {"initial_state": POOL, "slots": slots, "final_state": Updated(like="initial_state")}
        return {**super().variants(), **pooled}

    def check(self) -> None:
        super().check()
        require(self.slots is None or self.initial_state is not None, "needs a pool as 'initial_state' for 'slots'")
        require(self.accepted is None or self.has_drafts, "takes 'accepted' only with a matrix of 'slots'")


class RecurrentUpdate(Recurrent, name="kda.recurrent_update"):
    """`kda.recurrent` that updates `initial_state` in place, with `slots` or without."""

    initial_state = Tensor((N, *STATE), expected=state_layout)
    final_state = Updated(like="initial_state")


class Pooled(Attention, torch="kda_pooled", reference="forward:pooled"):
    """`kda.recurrent` on a pool. To torch it is an op of its own, since it changes an argument."""

    q, k, v, g = _TOKENS
    initial_state = POOL
    slots = Tensor((N,), INTEGERS, optional=True, strided="any", public="ssm_state_indices")
    draft_slots = Tensor((N, DRAFTS), INTEGERS, optional=True, strided="any", public="draft_state_indices")
    accepted = Tensor((N,), INTEGERS, optional=True, strided="any", public="num_accepted_tokens")
    out = OUT
    null_slot = Count(-1, default=-1)
    output, written = Result(like="v", unless="out"), Updated(like="out", only="call")
    pool = Updated(like="initial_state")

    def expand(self) -> Sequence[Any]:
        return list(Recurrent.taking(self, slots=self.draft_slots if self.slots is None else self.slots).results)

    def check_call(self) -> None:
        super().check_call()
        given = [each for each in (self.slots, self.draft_slots) if each is not None]
        expect(len(given) == 1, "slots", f"{len(given)} tensors of indices", "one")
        shape, count = list(given[0].shape), self.size(N)
        expect(shape[0] == count, "slots", f"{shape[0]} entries", f"{count}, one for each sequence")
        expected = "[sequences, draft tokens], since num_accepted_tokens is given"
        expect(self.accepted is None or self.slots is None, "slots", f"shape {shape}", expected)

    def check_values(self) -> None:
        super().check_values()
        table = self.draft_slots if self.slots is None else self.slots[:, None]
        check_slots(self, table.tolist(), len(self.initial_state))
        if self.accepted is not None:
            counts, most = self.accepted.tolist(), table.shape[1]
            expect(all(1 <= each <= most for each in counts), "accepted", counts, f"counts from 1 to {most}")
