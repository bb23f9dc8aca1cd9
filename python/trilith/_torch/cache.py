"""What a model's layers remember between calls. docs/layers.md describes its use."""

from typing import Any, Protocol, Self, TypeAlias

import torch
from torch import Tensor

from trilith._torch.checks import INTEGERS, integer, mismatch, tensor

States: TypeAlias = dict[str, Any]  # one layer's, by FLA's names: `recurrent_state`, `conv_state` and so on


class AnyCache(Protocol):
    """The part of flash-linear-attention's `Cache` that the layers use."""

    def __len__(self) -> int: ...

    def __getitem__(self, layer_idx: int) -> States | None: ...

    def update(self, *, layer_idx: int, offset: int, **states: Any) -> States: ...


class Owner:
    """Stands for a layer and its copies, so that a copy of a model goes on with the original's cache.

    torch.compile has no guard on such an object's identity, as it would on a number, so equal models share graphs.
    """

    def __deepcopy__(self, memo: object) -> Self:
        return self


class Cache:
    """The states of all of a model's layers, for one batch. Each layer finds its own by its `layer_idx`.

    A state is a tensor with a row for each sequence, a tuple of states, or an object that has `reorder_cache` and
    `reset` of its own. Tensors keep their addresses while the batch keeps its size and nothing needs their gradients,
    so a decoding step that was captured in a CUDA graph serves one prompt after another.

    `max_length` is the most tokens in a sequence. Without it, a layer that keeps every token, as NSA's does, grows its
    state, which no CUDA graph can then hold.
    """

    def __init__(self, max_length: int | None = None) -> None:
        self.max_length = None if max_length is None else integer("max_length", max_length, 0)
        self._layers: list[States | None] = []
        self._owners: dict[int | None, Owner] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy belongs to no layers yet, so it may go to another process, or to a model that was built apart."""
        return vars(self) | {"_owners": {}}

    def __len__(self) -> int:
        return len(self._layers)

    def __getitem__(self, layer_idx: int) -> States | None:
        return self._layers[layer_idx]

    def update(self, *, layer_idx: int, offset: int = 1, **states: Any) -> States:
        """A state that is None or left out stays as it was. FLA counts `offset` tokens, which a graph could not."""
        while len(self._layers) <= layer_idx:
            self._layers.append(None)
        held = self._layers[layer_idx] or {}
        held = held | {name: overwrite(held.get(name), new) for name, new in states.items() if new is not None}
        self._layers[layer_idx] = held
        return held

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Sequence n continues from what sequence `beam_idx[n]` was. Sequences may be repeated or dropped."""
        check_beams(beam_idx)
        self._change("reorder_cache", lambda state: state.index_select(0, beam_idx.to(state.device)), beam_idx)

    def reset(self) -> None:
        """Forgets every token, and keeps the size of the batch."""
        self._change("reset", torch.zeros_like)
        self._owners = {}

    def _change(self, method: str, function: Any, *arguments: Tensor) -> None:
        def changed(state: Any) -> Any:
            if isinstance(state, tuple):
                return tuple(map(changed, state))
            if isinstance(state, Tensor):
                return overwrite(state, function(state))
            getattr(state, method)(*arguments)
            return state

        self._layers = [held and {name: changed(state) for name, state in held.items()} for held in self._layers]


def check_beams(beam_idx: Tensor) -> None:
    if tensor("beam_idx", beam_idx).dim() != 1 or beam_idx.dtype not in INTEGERS:
        found = f"{beam_idx.dtype} of shape {list(beam_idx.shape)}"
        raise ValueError(mismatch("beam_idx", found, "a vector of integers"))


def overwrite(held: Any, new: Any) -> Any:
    """The state `new`, in the memory of `held` where it fits and autograd follows neither."""
    if isinstance(held, tuple) and isinstance(new, tuple) and len(held) == len(new):
        return tuple([overwrite(*pair) for pair in zip(held, new, strict=True)])
    if held is new or not (isinstance(held, Tensor) and isinstance(new, Tensor)):
        return new
    fits = held.shape == new.shape and held.dtype == new.dtype and held.device == new.device
    return held.copy_(new) if fits and not (held.requires_grad or new.requires_grad) else new


def held_states(cache: AnyCache, layer_idx: int | None) -> States:
    """Those of one layer. Before its first call there are none."""
    if not (hasattr(cache, "update") and hasattr(cache, "__getitem__")) or isinstance(cache, dict):
        raise TypeError(mismatch("past_key_values", type(cache).__name__, "a trilith.Cache, or FLA's Cache"))
    if layer_idx is None:
        raise ValueError(mismatch("layer_idx", None, "the layer's place in past_key_values, given to its constructor"))
    return (cache[layer_idx] if integer("layer_idx", layer_idx, 0) < len(cache) else None) or {}


def claim(cache: AnyCache, layer_idx: int | None, owner: Owner) -> None:
    """A place in a `Cache` belongs to the first layer that uses it."""
    if not isinstance(cache, Cache):
        return
    if layer_idx not in cache._owners:
        cache._owners[layer_idx] = owner
    elif cache._owners[layer_idx] is not owner:
        expected = "one of its own for each layer. To hand a cache to another model, pass copy.deepcopy(cache)"
        raise ValueError(mismatch("layer_idx", f"{layer_idx}, which another layer has in past_key_values", expected))
