"""The short causal convolution ahead of the recurrence. Each channel has its own taps. All of it is computed in f32.

A state has a sequence's latest inputs along its last axis, oldest first. It needs room for one fewer than the taps.
"""

from trilith.dialect.fields import INTEGERS, Axis, Count, Flag, Gradient, Gradients, Result, Tensor, Updated
from trilith.dialect.kda.base import PACKING, B, N, Sequences, T, check_slots
from trilith.dialect.kda.prefill import Snapshotting
from trilith.dialect.spec import Declaration, expect

MOST_TAPS = 16
MOST_STATE_LENGTH = 64


def _state_length(op: Declaration) -> int:
    states = [each.field for each in op.tensors() if each.field in ("initial_state", "cache")]
    length: int = op.shape(states[0])[2] if states else op.size(TAPS)
    return length


CHANNELS = Axis("channel count", empty_in_calls=True)
TAPS = Axis("tap count")
STATE_LENGTH = Axis("state length", least=0, size=_state_length)

_TOKENS = Tensor((B, T, CHANNELS), strided="aligned")
_WEIGHT = Tensor((CHANNELS, TAPS), summed=TAPS)
_BIAS = Tensor((CHANNELS,), optional=True)
_STATES = Tensor((N, CHANNELS, STATE_LENGTH), optional=True, strided="aligned")
_POOL = Tensor((Axis("page count", dynamic=True, least=0), CHANNELS, STATE_LENGTH), strided="aligned")


class Convolving(Sequences):
    """An op on `x`, `weight`, `bias` and `residual`, and perhaps on states."""

    silu = Flag(default=False)

    def check(self) -> None:
        super().check()
        taps, length = self.size(TAPS), self.size(STATE_LENGTH)
        expect(taps <= MOST_TAPS, "weight", f"{taps} taps", f"at most {MOST_TAPS}")
        if not taps - 1 <= length <= MOST_STATE_LENGTH:
            expected = f"from {taps - 1} to {MOST_STATE_LENGTH}, since weight has {taps} taps"
            expect(False, self.holder(STATE_LENGTH), f"state length {length}", expected)

    def check_call(self) -> None:
        self.check_boundary_count()

    def check_values(self) -> None:
        self.check_boundaries()


class _WholeSequences(Convolving):
    x, weight, bias, residual = _TOKENS, _WEIGHT, _BIAS, _TOKENS.or_none()
    initial_state, cu_seqlens = _STATES, PACKING


class Convolve(
    _WholeSequences,
    name="kda.convolve",
    torch="kda_convolve",
    reference="convolution:convolve",
    backward="kda.convolve_backward",
):
    """For each sequence and channel, with `initial_state` or zeros ahead of the sequence's first token:

        z[t] = bias + sum(weight[k] * x[t - (taps - 1) + k]);   y[t] = (silu(z[t]) if silu else z[t]) + residual[t]

    A token outside every packed sequence has the output zero. `final_state` is as long as `initial_state`, or the taps.
    """

    output_final_state = Flag(default=False, only="call")
    y = Result(like="x")
    final_state = Result(_STATES.axes, like="x", when="output_final_state")


class ConvolveBackward(_WholeSequences, name="kda.convolve_backward", torch="kda_convolve_backward"):
    """The gradients of the operands of `kda.convolve`, from those of its results. Sums are taken in a fixed order."""

    d_y = Tensor(_TOKENS.axes, like="x", strided="aligned")
    d_final_state = Tensor(_STATES.axes, like="x", optional=True, strided="aligned")
    dx, d_weight = Gradient(like="x"), Gradient(like="weight")
    d_others = Gradients(of=("bias", "residual", "initial_state"))


class ConvolvePrefill(
    Snapshotting,
    _WholeSequences,
    name="kda.convolve_prefill",
    torch="kda_convolve_prefill",
    reference="prefill:convolve",
):
    """`kda.convolve` on the pool `initial_state`, with the slots of `kda.prefill`. A snapshot may follow any token."""

    initial_state = _POOL
    slots = Tensor((N,), INTEGERS, strided="any", public="conv_state_indices")
    y, pool = Result(like="x"), Updated(like="initial_state")

    def check_values(self) -> None:
        super().check_values()
        self.check_slot_values(1)


class ConvolveUpdate(
    Convolving, name="kda.convolve_update", torch="kda_convolve_update", reference="convolution:convolve_update"
):
    """What `kda.convolve` gives for a few tokens, from the states in `cache`, which move on in place.

    Sequence n has the state at slots[n], or at n. Among `slots`, `null_slot` and any number outside the cache is never
    written, and a sequence that has it gives zeros. A sequence without tokens leaves its state alone.

    With `accepted`, a state keeps drafts that may yet be rejected. The inputs before the first token are those from
    column accepted[n] - 1 on. All of them but the oldest, and then the tokens, are stored from column 0 on.

    `out`, if it is given, is overwritten with the output.
    """

    x = _TOKENS.at_any_strides()
    cache = _POOL
    weight, bias, residual, cu_seqlens = _WEIGHT, _BIAS, x.or_none(), PACKING
    slots = Tensor((N,), INTEGERS, optional=True, strided="any", public="conv_state_indices")
    accepted = Tensor((N,), INTEGERS, optional=True, strided="any", public="num_accepted_tokens")
    out = Tensor(_TOKENS.axes, like="x", optional=True, cache=True, strided="aligned")
    null_slot = Count(-1, default=-1)
    y, written = Result(like="x", unless="out"), Updated(like="out", only="call")
    updated = Updated(like="cache")

    @property
    def most_drafts(self) -> int:
        """How many tokens a state has room for, with `accepted`."""
        count: int = self.size(STATE_LENGTH) - self.size(TAPS) + 2
        return count

    def check_call(self) -> None:
        super().check_call()
        if self.slots is None:
            found, count = self.shape("cache")[0], self.size(N)
            expect(found == count, "cache", f"{found} states", f"{count}, one for each sequence")
        if self.accepted is not None and self.cu_seqlens is None:
            self._check_room(self.size(T))

    def check_values(self) -> None:
        super().check_values()
        if self.slots is not None:
            check_slots(self, self.slots[:, None].tolist(), len(self.cache))
        if self.accepted is not None:
            counts, most = self.accepted.tolist(), self.most_drafts
            expect(all(1 <= each <= most for each in counts), "accepted", counts, f"counts from 1 to {most}")
            if self.cu_seqlens is not None:
                self._check_room(max(self.cu_seqlens.diff().tolist(), default=0))

    def _check_room(self, tokens: int) -> None:
        expected = f"{self.size(TAPS) - 2 + tokens} or more, to keep {tokens} drafts for num_accepted_tokens"
        expect(tokens <= self.most_drafts, "cache", f"state length {self.size(STATE_LENGTH)}", expected)
