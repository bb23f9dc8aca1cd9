"""What the layers around the delta rule share: everything but their gates. docs/layers.md describes them."""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from trilith._driver.padding import MOVE_TOKENS, Padding
from trilith._torch.cache import AnyCache, Owner, States, claim, held_states, overwrite
from trilith._torch.calls import call
from trilith._torch.checks import finite_number, integer, mismatch
from trilith._torch.layers import check_inputs
from trilith._torch.linears import is_plain
from trilith._torch.operator import Fields
from trilith.dialect.kda.convolution import MOST_TAPS
from trilith.kda._convolution import causal_conv1d
from trilith.kda._norm import rms_norm_gated
from trilith.kda._step import decode_step

Recurred: TypeAlias = tuple[Tensor, Tensor | None]  # the output, and perhaps the final state


class ShortConvolution(nn.Conv1d):
    """`causal_conv1d` with SiLU. Like FLA's, it gives the output and the final state or None."""

    def __init__(self, width: int, taps: int, bias: bool) -> None:
        super().__init__(width, width, taps, groups=width, bias=bias)

    def forward(  # type: ignore[override]
        self, x: Tensor, cache: Tensor | None = None, output_final_state: bool = False, cu_seqlens: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        states: dict[str, Any] = {"initial_state": cache, "output_final_state": output_final_state}
        return causal_conv1d(x, self.weight.squeeze(1), self.bias, activation="silu", cu_seqlens=cu_seqlens, **states)


class GatedNorm(nn.RMSNorm):
    def __init__(self, width: int, eps: float, activation: str) -> None:
        super().__init__(width, eps=finite_number("norm_eps", eps))
        self.activation = activation

    def forward(self, x: Tensor, g: Tensor | None = None, g_bias: Tensor | None = None) -> Tensor:
        eps: Any = self.eps
        y: Tensor = rms_norm_gated(x, g, self.weight, activation=self.activation, eps=eps, g_bias=g_bias)
        return y


class Projected(NamedTuple):
    """Each is [B, T, channels]."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    gate: Tensor | None  # what `_output_gate` takes


class DeltaLayer(nn.Module, ABC):
    """Projections, short convolutions, the recurrence, a gated norm and a last projection."""

    A_log: nn.Parameter
    dt_bias: nn.Parameter
    o_norm: GatedNorm
    o_proj: nn.Linear
    lower_bound: float | None = None

    def __init__(
        self,
        hidden_size: int,
        expand_v: float,
        head_dim: int,
        num_heads: int,
        num_v_heads: int | None,
        mode: str,
        use_short_conv: bool,
        allow_neg_eigval: bool,
        layer_idx: int | None,
    ) -> None:
        super().__init__()
        self.hidden_size = integer("hidden_size", hidden_size, 1)
        self.head_dim = integer("head_dim", head_dim, 1)
        self.num_heads = integer("num_heads", num_heads, 1)
        self.num_v_heads = num_heads if num_v_heads is None else integer("num_v_heads", num_v_heads, 1)
        self.head_v_dim = round(head_dim * finite_number("expand_v", expand_v))
        self.key_dim, self.value_dim = num_heads * head_dim, self.num_v_heads * self.head_v_dim
        self.use_short_conv, self.allow_neg_eigval = use_short_conv, allow_neg_eigval
        self.mode, self.layer_idx, self._owner = mode, layer_idx, Owner()
        if self.num_v_heads % num_heads:
            raise ValueError(mismatch("num_v_heads", num_v_heads, f"a multiple of the {num_heads} of num_heads"))
        if self.head_v_dim < 1 or not math.isclose(self.head_v_dim, head_dim * expand_v, rel_tol=1e-5):
            raise ValueError(mismatch("expand_v", expand_v, f"a factor that makes a whole width of {head_dim}"))
        widths = self.key_dim, self.key_dim, self.value_dim
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(hidden_size, width, bias=False) for width in widths)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        past_key_values: AnyCache | None = None,
        use_cache: bool | None = False,
        output_attentions: bool | None = False,
        *,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, None, AnyCache | None]:
        """Takes [B, T, hidden_size], and returns the like first in FLA's triple of output, weights and cache.

        `attention_mask` is [B, T] with 0 for padding, which may stand anywhere and gives rows of zeros.
        With a cache, the tokens follow those that it has seen, and it moves on past them, whatever `use_cache` is.
        """
        x = hidden_states
        mask = check_inputs(x, self.hidden_size, attention_mask, past_key_values, cu_seqlens)
        if past_key_values is not None:
            return self._generate(x, mask, past_key_values, cu_seqlens), None, past_key_values
        if mask is None:
            return self._transform(x, cu_seqlens)[0], None, None
        padding = Padding.of(mask)
        return padding.back(self._transform(padding.to_the_end(x), None)[0]), None, None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor | None) -> Tensor:
        """The op alone, on raw inputs, for a subclass to replace."""
        return self._recur({"q": q, "k": k, "v": v, "g": g, "beta": beta, "cu_seqlens": cu_seqlens})[0]

    @abstractmethod
    def _project(self, x: Tensor) -> Projected: ...

    @abstractmethod
    def _recur(self, tokens: Fields, initial_state: Tensor | None = None, output_final_state: bool = False) -> Recurred:
        """The chunked op on the arguments of `attend`, with a state whose values come first."""

    def _in_heads(self, g: Tensor) -> Tensor:
        return g

    def _output_gate(self, projected: Tensor, with_bias: bool) -> tuple[Tensor, Tensor | None]:
        """The norm's gate, and a bias that the norm is to add to it."""
        return projected, None

    def _add_convolutions(self, conv_size: int, conv_bias: bool) -> None:
        if self.use_short_conv:
            taps, widths = integer("conv_size", conv_size, 1), (self.key_dim, self.key_dim, self.value_dim)
            if taps > MOST_TAPS:
                raise ValueError(mismatch("conv_size", taps, f"at most {MOST_TAPS}"))
            self.q_conv1d, self.k_conv1d, self.v_conv1d = (ShortConvolution(each, taps, conv_bias) for each in widths)

    def _add_decays(self, log_rates: Tensor, gates: int) -> None:
        steps = torch.empty(gates, dtype=torch.float32).uniform_(math.log(0.001), math.log(0.1)).exp()
        self.A_log = nn.Parameter(log_rates)
        self.dt_bias = nn.Parameter(steps.expm1().log())  # the inverse of softplus
        for parameter in (self.A_log, self.dt_bias):
            vars(parameter)["_no_weight_decay"] = True  # as FLA marks them, for the trainers that look

    def _convolutions(self) -> tuple[ShortConvolution, ...]:
        return (self.q_conv1d, self.k_conv1d, self.v_conv1d) if self.use_short_conv else ()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any, **options: Any) -> None:
        """`A_log` and `dt_bias` may come in any shape. `state_dict` is torch's copy of the caller's."""
        for name, own in (("A_log", self.A_log), ("dt_bias", self.dt_bias)):
            given = state_dict.get(prefix + name)
            if isinstance(given, Tensor) and given.shape != own.shape and given.numel() == own.numel():
                state_dict[prefix + name] = given.reshape(own.shape)
        super()._load_from_state_dict(state_dict, prefix, *rest, **options)

    def _transform(self, x: Tensor, cu_seqlens: Tensor | None, held: States | None = None) -> tuple[Tensor, States]:
        """Whole sequences. With `held`, they start from those states, and the new ones come with the output."""
        q, k, v, g, beta, gate = self._project(x)
        (q, k, v), conv_state = self._convolve((q, k, v), cu_seqlens, held)
        q, k = (torch.unflatten(each, 2, (-1, self.head_dim)) for each in (q, k))
        v = self._in_value_heads(v)
        tokens: Fields = {"q": q, "k": k, "v": v, "g": self._in_heads(g), "beta": beta, "cu_seqlens": cu_seqlens}
        if held is None:
            heads, state = self.attend(*tokens.values()), None
        else:
            heads, state = self._recur(tokens, held.get("recurrent_state"), output_final_state=True)
        output = self.o_proj(self._normalize(heads, gate).to(v.dtype).flatten(2))
        return output, {"recurrent_state": state, "conv_state": conv_state}

    def _in_value_heads(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, 2, (-1, self.head_v_dim))

    def _normalize(self, heads: Tensor, projected: Tensor | None) -> Tensor:
        """The gate is made last, so that its gradient is gone before the op's backward pass needs its memory."""
        arguments = [heads]
        if projected is not None:
            gate, bias = self._output_gate(projected, with_bias=not is_plain(self.o_norm, GatedNorm))
            arguments += [self._in_value_heads(gate)] if bias is None else [self._in_value_heads(gate), bias]
        normed: Tensor = self.o_norm(*arguments)
        return normed

    def _convolve(
        self, tokens: tuple[Tensor, ...], cu_seqlens: Tensor | None, held: States | None
    ) -> tuple[list[Tensor], tuple[Tensor, ...] | None]:
        if not self.use_short_conv:  # One tap of 1 leaves the SiLU.
            return [causal_conv1d(each, each.new_ones(each.shape[2], 1), activation="silu")[0] for each in tokens], None
        starts = (held or {}).get("conv_state") or (None, None, None)
        found = [
            convolution(x, cache=start, output_final_state=held is not None, cu_seqlens=cu_seqlens)
            for convolution, x, start in zip(self._convolutions(), tokens, starts, strict=True)
        ]
        return [y for y, _ in found], tuple([state for _, state in found])

    def _generate(self, x: Tensor, mask: Tensor | None, cache: AnyCache, cu_seqlens: Tensor | None) -> Tensor:
        held = held_states(cache, self.layer_idx)
        self._check_cache(held, x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1)
        claim(cache, self.layer_idx, self._owner)
        is_step = cu_seqlens is None and x.shape[1] == 1 and held.get("recurrent_state") is not None
        states = {name: held.get(name) for name in ("recurrent_state", "conv_state")}
        if is_step and self._steps_in_one_launch(x, held):
            output, new = self._step(x, mask, held), states
        elif mask is None:
            output, new = self._transform(x, cu_seqlens, held)
        else:  # A state is taken where its sequence ends, so the tokens are packed.
            padding = Padding.of(_as_one_row(mask))
            boundaries = functional.pad((mask != 0).sum(1).cumsum(0), (1, 0))
            output, new = self._transform(padding.to_the_end(_as_one_row(x)), boundaries, held)
            output = padding.back(output).view(x.shape)
        if is_step:  # FLA's cache would keep new tensors, which a CUDA graph would never read.
            new = {name: overwrite(states[name], state) for name, state in new.items()}
        cache.update(layer_idx=self.layer_idx or 0, offset=x.shape[1], **new)
        return output

    def _check_cache(self, held: States, sequences: int) -> None:
        if type(self).attend is not DeltaLayer.attend or "attend" in vars(self):
            raise TypeError(mismatch("past_key_values", "a cache", "None, since the layer's own `attend` has no state"))
        state = held.get("recurrent_state")
        if state is not None and not isinstance(state, Tensor):
            found = f"a {type(state).__name__} at layer_idx {self.layer_idx}"
            raise TypeError(mismatch("past_key_values", found, "this layer's states"))
        if state is not None and state.shape[0] != sequences:
            found = f"{state.shape[0]} sequences"
            raise ValueError(mismatch("past_key_values", found, f"the {sequences} of this call"))

    def _steps_in_one_launch(self, x: Tensor, held: States) -> bool:
        """That launch has no backward pass, and calls neither the convolutions nor the norm."""
        if any([state.requires_grad for state in (held["recurrent_state"], *(held.get("conv_state") or ()))]):
            return False
        if torch.is_grad_enabled() and any([each.requires_grad for each in (x, *self.parameters())]):
            return False
        convolutions = [is_plain(each, ShortConvolution) for each in self._convolutions()]
        return all(convolutions) and is_plain(self.o_norm, GatedNorm)

    def _step(self, x: Tensor, mask: Tensor | None, held: States) -> Tensor:
        q, k, v, g, beta, gate = self._project(x)
        options: Fields = {
            "A_log": self.A_log,
            "dt_bias": self.dt_bias,
            "lower_bound": self.lower_bound,
            "allow_neg_eigval": self.allow_neg_eigval,
            "state_v_first": True,
            "norm_weight": self.o_norm.weight,
            "norm_gate": None if gate is None else self._output_gate(gate, with_bias=True)[0],
            "norm_activation": self.o_norm.activation,
            "norm_eps": self.o_norm.eps,
        }
        if self.use_short_conv:
            options["conv_weight"] = [each.weight.squeeze(1) for each in self._convolutions()]
            options["conv_bias"] = [each.bias for each in self._convolutions()]
            options["conv_state"] = held["conv_state"]
        # Padding gets no slot, which leaves its states alone.
        slots = None if mask is None else torch.arange(x.shape[0], device=x.device).where(mask[:, 0] != 0, -1)
        heads = decode_step(q, k, v, g, beta, held["recurrent_state"], state_indices=slots, **options)
        output: Tensor = self.o_proj(heads)
        if slots is not None:  # And its row of zeros, whatever its gate was.
            output = call(MOVE_TOKENS, _as_one_row(output), slots[None], slots[None]).view(x.shape)
        return output


def _as_one_row(x: Tensor) -> Tensor:
    return x.flatten(0, 1)[None]
