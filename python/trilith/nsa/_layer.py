"""An attention layer around NSA, with the parameters of flash-linear-attention's."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from trilith._driver.padding import Padding
from trilith._torch.cache import AnyCache, Cache, Owner, claim, held_states
from trilith._torch.calls import call
from trilith._torch.checks import integer, mismatch
from trilith._torch.layers import check_inputs
from trilith.nsa._cache import PagedCache
from trilith.nsa._inputs import branch_gates, rotate
from trilith.nsa._operators import ATTENTION
from trilith.nsa._page_owner import is_recording

_STATE = "recurrent_state"  # FLA's Cache would take an `attn_state` for tensors, and join them.


class NativeSparseAttention(nn.Module):
    """Projections, rotary position encoding, sigmoid gates and `parallel_nsa`. It loads the state dict of FLA's layer.

    The arguments are FLA's. `num_kv_heads=None` gives each query head its own keys, and `window_size=None` leaves the
    window out. `max_position_embeddings` is only kept, since the rotation has no tables.
    """

    def __init__(
        self,
        hidden_size: int = 2048,
        num_heads: int = 64,
        num_kv_heads: int | None = 4,
        head_dim: int = 64,
        qkv_bias: bool = False,
        block_size: int = 64,
        block_counts: int = 16,
        window_size: int | None = 512,
        rope_theta: float = 10000.0,
        max_position_embeddings: int | None = None,
        layer_idx: int | None = None,
        *,
        straight_through: bool = False,
    ) -> None:
        super().__init__()
        self.hidden_size = integer("hidden_size", hidden_size, 1)
        self.num_heads = integer("num_heads", num_heads, 1)
        self.num_kv_heads = num_heads if num_kv_heads is None else integer("num_kv_heads", num_kv_heads, 1)
        self.head_dim = integer("head_dim", head_dim, 2)
        self.block_size = integer("block_size", block_size, 1)
        self.block_counts = integer("block_counts", block_counts, 1)
        self.window_size = 0 if window_size is None else integer("window_size", window_size, 0)
        self.rope_theta, self.straight_through = rope_theta, straight_through
        self.max_position_embeddings, self.layer_idx, self._owner = max_position_embeddings, layer_idx, Owner()
        if num_heads % self.num_kv_heads:
            raise ValueError(mismatch("num_heads", num_heads, f"a multiple of the {num_kv_heads} of num_kv_heads"))
        if head_dim % 2:
            raise ValueError(mismatch("head_dim", head_dim, "an even number, since the encoding rotates pairs"))

        self.q_proj = nn.Linear(hidden_size, num_heads * head_dim, bias=qkv_bias)
        self.k_proj = nn.Linear(hidden_size, self.num_kv_heads * head_dim, bias=qkv_bias)
        self.v_proj = nn.Linear(hidden_size, self.num_kv_heads * head_dim, bias=qkv_bias)
        self.g_proj = nn.Linear(hidden_size, num_heads * 3, bias=False)
        self.o_proj = nn.Linear(num_heads * head_dim, hidden_size, bias=False)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        past_key_values: PagedCache | AnyCache | None = None,
        output_attentions: bool = False,
        use_cache: bool = False,
        *,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, None, PagedCache | AnyCache | None]:
        """Takes [B, T, hidden_size], and returns the like first in FLA's triple of output, weights and cache.

        `attention_mask` is [B, T] with 0 for padding, which may stand anywhere and gives rows of zeros.
        With a cache, the tokens follow those that it holds, and are added to it. A backward pass then raises.
        The cache is a `trilith.Cache` for all of a model's layers, or a `PagedCache` for this one.
        """
        mask = check_inputs(hidden_states, self.hidden_size, attention_mask, past_key_values, cu_seqlens)
        if past_key_values is not None and cu_seqlens is not None:
            raise ValueError(mismatch("cu_seqlens", "a tensor", "None, since a cache has a row for each request"))
        return self._run(hidden_states, mask, cu_seqlens, past_key_values, afresh=False), None, past_key_values

    def prefill(
        self, hidden_states: Tensor, past_key_values: PagedCache | AnyCache, attention_mask: Tensor | None = None
    ) -> Tensor:
        """Starts the cache afresh with these prompts, and returns their output, from the kernels of `parallel_nsa`."""
        mask = check_inputs(hidden_states, self.hidden_size, attention_mask, None, None)
        if past_key_values is None:
            raise TypeError(mismatch("past_key_values", None, "a cache"))
        return self._run(hidden_states, mask, None, past_key_values, afresh=True)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, gates: tuple[Tensor, ...], cu_seqlens: Tensor | None) -> Tensor:
        """The op alone, for a subclass to replace. The gates are the compressed, selection and window branches'."""
        attributes = (self.block_size, self.block_counts, self.window_size, None, self.straight_through)
        output: Tensor = call(ATTENTION, q, k, v, *gates, None, cu_seqlens, None, *attributes)[0]
        return output

    def extra_repr(self) -> str:
        return f"block_size={self.block_size}, block_counts={self.block_counts}, window_size={self.window_size}"

    def _run(self, x: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None, past: Any, afresh: bool) -> Tensor:
        padding = None if mask is None else Padding.of(mask)
        x = x if padding is None else padding.to_the_end(x)
        if past is None:
            heads = self.attend(*self._activate(self._project(x), cu_seqlens=cu_seqlens), cu_seqlens)
        else:
            heads = self._attend_with_cache(x, None if padding is None else padding.counts, past, afresh)
        output: Tensor = self.o_proj(heads.flatten(2))
        return output if padding is None else padding.back(output)

    def _attend_with_cache(self, x: Tensor, counts: Tensor | None, past: PagedCache | AnyCache, afresh: bool) -> Tensor:
        """The first `counts` rows of each request are tokens, and the rest padding."""
        projected = self._project(x)
        cache = past if isinstance(past, PagedCache) else self._own_cache(past, projected[0])
        if (found := (len(cache.lengths), cache.block_size)) != (expected := (len(x), self.block_size)):
            raise ValueError(mismatch("past_key_values", f"a batch and block size of {found}", expected))
        capacity = cache.page_table.shape[1] * cache.block_size
        if counts is None and not cache._grows and x.shape[1] > capacity:
            raise ValueError(mismatch("hidden_states", f"{x.shape[1]} tokens", f"at most the cache's {capacity}"))
        # The owner of a PagedCache may have filled it by other means.
        afresh = afresh or (cache is not past and cache._is_new and x.shape[1] > 1 and not is_recording(x))
        with torch.no_grad():
            q, k, v, gates = self._activate(projected, offsets=None if afresh else cache.lengths)
            step = cache._append(k, v, counts, afresh)
            if afresh:
                heads = self.attend(q, k, v, gates, None)
            else:
                heads = cache._attend(step, q, gates, block_counts=self.block_counts, window_size=self.window_size)
        cache._note_origins((x, *self.k_proj.parameters(), *self.v_proj.parameters()), afresh)
        if not isinstance(past, PagedCache):
            past.update(layer_idx=cast(int, self.layer_idx), offset=x.shape[1], **{_STATE: cache})
        return cache._refusing_backward(heads, *projected)

    def _own_cache(self, past: AnyCache, q: Tensor) -> PagedCache:
        """The first call makes it, and so does the first after a reset if the batch has changed."""
        cache: PagedCache | None = held_states(past, self.layer_idx).get(_STATE)
        if cache is not None and not isinstance(cache, PagedCache):
            found = f"{self.layer_idx}, which another kind of layer has"
            raise ValueError(mismatch("layer_idx", found, "a place of its own in past_key_values"))
        claim(past, self.layer_idx, self._owner)
        if cache is None or (cache._is_new and len(cache.lengths) != len(q)):
            sizes = len(q), past.max_length if isinstance(past, Cache) else None, self.num_kv_heads, self.head_dim
            return PagedCache(*sizes, block_size=self.block_size, dtype=q.dtype, device=q.device)
        return cache

    def _project(self, x: Tensor) -> list[Tensor]:
        heads = [each(x).unflatten(2, (-1, self.head_dim)) for each in (self.q_proj, self.k_proj, self.v_proj)]
        return [*heads, self.g_proj(x).unflatten(2, (-1, 3))]

    def _activate(
        self, projected: list[Tensor], **places: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, tuple[Tensor, ...]]:
        q, k, v, logits = projected
        return rotate(q, self.rope_theta, **places), rotate(k, self.rope_theta, **places), v, branch_gates(logits)
