"""A decoding step between the projections. To torch it is one op; in the IR it is the ops that it stands for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from trilith.dialect.fields import INTEGERS, Axis, Choice, Count, Flag, Number, Result, Tensor, Updated
from trilith.dialect.kda.base import BETA_FACTORS, HV, LOG_RATES, MOST_KEY_WIDTH, B, Gating, check_slots
from trilith.dialect.kda.convolution import MOST_STATE_LENGTH, MOST_TAPS, TAPS, ConvolveUpdate
from trilith.dialect.kda.elementwise import JoinChannels, Overwrite, Reshape, Silu, SliceChannels
from trilith.dialect.kda.norm import MOST_NORM_WIDTH, GatedNorm
from trilith.dialect.kda.recurrent import RecurrentUpdate
from trilith.dialect.spec import expect

_TOKEN = Axis("query length", size=lambda op: 1)
_KEYS, _GATES = Axis("key channel count"), Axis("gate channel count")
_VALUES = Axis("value channel count", size=lambda op: op.size(HV) * op.value_width)
_JOINED = Axis("channel count", size=lambda op: 2 * op.size(_KEYS) + op.size(_VALUES))
_STATES, _LENGTH = Axis("state count", dynamic=True, least=0), Axis("state length", least=0)
_CONVOLUTION_STATES = replace(_STATES, name="convolution state count")


def _token(channels: Axis, like: str | None = None) -> Tensor:
    return Tensor((B, _TOKEN, channels), like=like, strided="any")


class Stepping(Gating):
    """The convolution or just its activation, the recurrence, and perhaps the norm."""

    q, k, v = _token(_KEYS), _token(_KEYS, like="q"), _token(_VALUES, like="q")
    g, beta = _token(_GATES), _token(HV)
    state = Tensor((_STATES, HV, Axis("state row count"), Axis("state column count")), strided="aligned")
    a_log, dt_bias = LOG_RATES, Tensor((_GATES,), optional=True, typical=(-3, 2))
    norm_weight = Tensor((Axis("value width", size=lambda op: op.value_width),), optional=True, typical=(1, 0.25))
    norm_gate, norm_gate_bias = _token(_VALUES).or_none(), Tensor((_VALUES,), optional=True)
    slots = Tensor((B,), INTEGERS, optional=True, strided="any", public="state_indices")
    out = Tensor((B, _TOKEN, _VALUES), like="q", optional=True, cache=True, strided="aligned")
    silu, normalize, state_v_first = Flag(default=True), Flag(default=True), Flag(default=False)
    scale = Number(default=lambda op: op.key_width**-0.5)
    beta_form = Choice(tuple(BETA_FACTORS), default="sigmoid")
    norm_activation, norm_eps = Choice(("silu", "sigmoid"), default="silu"), Number(default=1e-6)
    null_slot = Count(-1, default=-1)
    output, written = Result(like="v", unless="out"), Updated(like="out", only="call")
    new_state = Updated(like="state")

    @property
    def key_width(self) -> Any:
        return self.shape("state")[3 if self.state_v_first else 2]

    @property
    def value_width(self) -> Any:
        return self.shape("state")[2 if self.state_v_first else 3]

    @property
    def has_norm(self) -> bool:
        return self.norm_weight is not None or self.norm_gate is not None

    def convolutions(self) -> Mapping[str, Sequence[str]]:
        """The names of each one's weight, bias and state, by the suffix that they share."""
        suffixes = (name.removeprefix("conv_weight") for name in self.specs if name.startswith("conv_weight"))
        return {each: [f"conv_{name}{each}" for name in ("weight", "bias", "state")] for each in suffixes}

    def check(self) -> None:
        super().check()
        width, heads, channels, gates = self.key_width, self.size(HV), self.size(_KEYS), self.size(_GATES)
        expect(width <= MOST_KEY_WIDTH, "state", f"key width {width}", f"at most {MOST_KEY_WIDTH}")
        expected = f"heads of the state's key width {width}, whose count divides its {heads} value heads"
        expect(channels % width == 0 and heads % (channels // width) == 0, "q", f"{channels} channels", expected)
        expected = f"{heads * width} for KDA, or {heads} for the gated delta rule"
        expect(gates in (heads, heads * width), "g", f"{gates} channels", expected)
        is_narrow = not self.has_norm or self.value_width <= MOST_NORM_WIDTH
        expect(is_narrow, "state", f"value width {self.value_width}", f"at most {MOST_NORM_WIDTH} for the norm")
        expect(self.norm_eps >= 0, "norm_eps", self.norm_eps, "0 or more")
        is_gated = self.norm_gate is not None or self.norm_gate_bias is None
        expect(is_gated, "norm_gate", None, "a gate, since norm_gate_bias is given")
        for weight, _, state in self.convolutions().values():
            taps, length = self.size(TAPS), self.size(_LENGTH)
            expect(taps <= MOST_TAPS, weight, f"{taps} taps", f"at most {MOST_TAPS}")
            expected = f"from {taps - 1} to {MOST_STATE_LENGTH}, since the convolution has {taps} taps"
            expect(taps - 1 <= length <= MOST_STATE_LENGTH, state, f"state length {length}", expected)

    def check_call(self) -> None:
        states = ["state", *(state for _, _, state in self.convolutions().values())]
        for name in states if self.slots is None else states[1:]:
            found, count = self.shape(name)[0], self.size(B if self.slots is None else _STATES)
            expected = f"{count}, one for each {'sequence' if self.slots is None else 'slot of state'}"
            expect(found == count, name, f"{found} states", expected)

    def check_values(self) -> None:
        if self.slots is not None:
            check_slots(self, self.slots[:, None].tolist(), len(self.state))
        if self.gate_form == "given" and self.g.numel():
            most = float(self.g.detach().max())
            expect(not most > 0, "g", most, "log decays of 0 or less")

    def expand(self) -> Sequence[Any]:
        (q, k, v), states = self.convolve()
        q, k, v = _in_heads(q, self.key_width), _in_heads(k, self.key_width), _in_heads(v, self.value_width)
        g = self.g if self.size(_GATES) == self.size(HV) else _in_heads(self.g, self.key_width)
        step = RecurrentUpdate.taking(self, q=q, k=k, v=v, g=g, initial_state=self.state, out=None)
        output = step.output
        if self.has_norm:
            gate = None if self.norm_gate is None else _in_heads(self.norm_gate, self.value_width)
            options = {"g_bias": self.norm_gate_bias, "activation": self.norm_activation, "eps": self.norm_eps}
            output = GatedNorm(output, gate, self.norm_weight, **options).y
        output = Reshape.to(output, self.shape("v"))
        return [output if self.out is None else Overwrite(output, self.out).result, step.final_state, *states]

    def convolve(self) -> tuple[Sequence[Any], Sequence[Any]]:
        """Builds q, k and v as the recurrence takes them, and the updated states."""
        return [Silu(x).result if self.silu else x for x in (self.q, self.k, self.v)], []

    def _update(self, x: Any, suffix: str) -> ConvolveUpdate:
        weight, bias, cache = (getattr(self, name) for name in self.convolutions()[suffix])
        return ConvolveUpdate.taking(self, x=x, cache=cache, weight=weight, bias=bias, out=None)


def _in_heads(x: Any, width: int) -> Any:
    return Reshape.to(x, (*(None if size < 0 else size for size in x.type.shape[:2]), x.type.shape[2] // width, width))


def _convolution(channels: Axis) -> tuple[Tensor, Tensor, Tensor]:
    weight, bias = Tensor((channels, TAPS), summed=TAPS), Tensor((channels,), optional=True)
    return weight, bias, Tensor((_CONVOLUTION_STATES, channels, _LENGTH), strided="aligned")


class Step(Stepping, torch="kda_step", reference="step:step"):
    """With no convolution. Torch needs an op for each set of arguments that are updated."""


class JoinedStep(Stepping, torch="kda_joined_step", reference="step:step"):
    """With one convolution over the channels of q, k and v."""

    conv_weight, conv_bias, conv_state = _convolution(_JOINED)
    new_conv_state = Updated(like="conv_state")

    def convolve(self) -> tuple[Sequence[Any], Sequence[Any]]:
        update, keys = self._update(JoinChannels.taking(self).result, ""), self.size(_KEYS)
        parts = (0, keys), (keys, keys), (2 * keys, self.size(_VALUES))
        return [SliceChannels(update.y, *part).result for part in parts], [update.updated]


class SeparateStep(Stepping, torch="kda_separate_step", reference="step:step"):
    """With a convolution for each of q, k and v."""

    conv_weight_q, conv_bias_q, conv_state_q = _convolution(_KEYS)
    conv_weight_k, conv_bias_k, conv_state_k = _convolution(_KEYS)
    conv_weight_v, conv_bias_v, conv_state_v = _convolution(_VALUES)
    new_q, new_k, new_v = (Updated(like=f"conv_state_{name}") for name in "qkv")

    def convolve(self) -> tuple[Sequence[Any], Sequence[Any]]:
        updates = [self._update(getattr(self, name), f"_{name}") for name in "qkv"]
        return [each.y for each in updates], [each.updated for each in updates]
