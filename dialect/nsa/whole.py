"""NSA as one op, in FLA's form and in the paper's, and the two ops that train them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from trilith.dialect.fields import INTEGERS, Axis, Count, Field, Flag, Gradient, Gradients, Result, Tensor
from trilith.dialect.nsa import base
from trilith.dialect.nsa.base import BLOCKS, GROUPS, HK, TK, B, Compressed, K, Scoring, V
from trilith.dialect.spec import require

_OWN_KEYS_AND_VALUES = base.POOLED_KEYS, base.POOLED_VALUES, base.KEYS, base.VALUES


class Whole(Scoring):
    """An op on all of NSA's inputs."""

    q, k, v = base.QUERIES, base.KEYS, base.VALUES
    g_cmp = g_slc = g_swa = base.GATES.or_none()
    block_indices, block_counts = base.LISTS.or_none(), base.COUNTS
    cu_seqlens_q, cu_seqlens_k = base.QUERY_PACKING, base.KEY_PACKING
    block_size, most_slots, slots = Count(1), base.MOST_GIVEN_SLOTS, base.SLOTS
    window, scale = Count(0, public="window_size"), base.SCALE
    straight_through = Flag(default=False)

    @property
    def chooses(self) -> bool:
        return self.block_indices is None

    def check(self) -> None:
        super().check()
        base.check_window_gate(self)
        if self.chooses:
            require(self.g_cmp is not None, "needs 'g_cmp' to choose blocks, or 'block_indices'")
        else:
            require(not self.straight_through, "takes 'straight_through' only for blocks that it chooses")
            self.check_slots()


class Attention(
    Whole,
    name="nsa.attention",
    torch="nsa_attention",
    reference="forward:attention",
    saving="nsa.saving_attention",
    backward="nsa.attention_backward",
):
    """The whole op: the gated sum of the compressed, selection and window branches.

    The compressed branch is off without `g_cmp`, and the window when `window` is 0. An absent `g_slc` is 1.
    `indices` is the `slots` best blocks of each query. Given `block_indices`, the first `slots` entries of each list
    take their place, and `indices` is `block_indices` itself: it may be used only if the two have one type.
    `straight_through` changes nothing but gradients.
    """

    block_indices, most_slots = replace(base.LISTS, optional=True, only="ir"), base.MOST_SLOTS
    output, indices = base.OUTPUT, base.CHOSEN


class AttentionWithIndices(
    Whole,
    torch="nsa_attention_with_indices",
    reference="forward:attention_with_indices",
    saving="nsa.saving_attention",
    backward="nsa.attention_backward",
):
    """`nsa.attention` on given lists. To torch it is an op of its own, since an op may not return an argument."""

    block_indices, straight_through = base.LISTS, Flag(default=False, only="ir")
    output = base.OUTPUT

    def expand(self) -> Sequence[Any]:
        return [Attention.taking(self).output]


class General(Whole, Compressed):
    """An op whose compressed and window branches may have keys and values of their own."""

    k_cmp, v_cmp, k_swa, v_swa = (each.or_none() for each in _OWN_KEYS_AND_VALUES)
    cu_entries, entry_length, stride = base.PACKING, base.ENTRY_LENGTH, base.STRIDE

    @property
    def compresses(self) -> bool:
        return self.g_cmp is not None

    @property
    def pools(self) -> bool:
        return self.compresses and self.k_cmp is None

    @property
    def has_window(self) -> bool:
        return self.window > 0

    @property
    def is_sum(self) -> bool:
        """Whether the output is more than the bare selection branch."""
        return self.compresses or self.has_window or self.g_slc is not None

    def key_count(self) -> Any:
        return self.size(TK)

    def compressed_keys(self) -> str | None:
        return None if self.k_cmp is None else "k_cmp"

    def check(self) -> None:
        super().check()
        base.check_nesting(self.entry_length, self.stride, self.block_size)
        own = [self.is_given(name) for name in ("k_cmp", "v_cmp", "k_swa", "v_swa")]
        if any(own):
            complete = all(own) and self.compresses and self.has_window
            require(complete, "takes 'k_cmp', 'v_cmp', 'k_swa' and 'v_swa' only together, and with both their branches")
        else:
            require(self.stride == self.block_size and self.cu_entries is None, "needs 'k_cmp' for other entries")


class GeneralAttention(
    General,
    name="nsa.general_attention",
    torch="nsa_general_attention",
    reference="forward:attention",
    saving="nsa.saving_attention",
    backward="nsa.attention_backward",
):
    """`nsa.attention` as the paper defines it: the caller compresses, and each branch has its own keys and values."""

    g_cmp = g_slc = g_swa = base.GATES
    k_cmp, v_cmp, k_swa, v_swa = _OWN_KEYS_AND_VALUES
    block_indices, most_slots = replace(base.LISTS, optional=True, only="ir"), base.MOST_SLOTS
    window, entry_length, stride = Count(1, public="window_size"), Count(1), Count(1)
    output, indices = base.OUTPUT, base.CHOSEN


class SavingAttention(
    General,
    name="nsa.saving_attention",
    torch="nsa_training_forward",
    reference="forward:saving_attention",
    backward="nsa.attention_backward",
):
    """Either whole op, which also gives what `nsa.attention_backward` reads. A branch that is off has no results."""

    output, indices = base.OUTPUT, replace(base.CHOSEN, when="chooses")
    k_pooled, v_pooled = (Result((B, BLOCKS, HK, width), when="pools") for width in (K, V))
    o_cmp, lse_cmp = (replace(each, when="compresses") for each in (base.OUTPUT, base.LSE))
    o_swa, lse_swa = (replace(each, when="has_window") for each in (base.OUTPUT, base.LSE))
    o_slc, lse_slc = replace(base.OUTPUT, when="is_sum", otherwise="output"), base.LSE


class AttentionBackward(General, name="nsa.attention_backward", torch="nsa_training_backward"):
    """The gradients of the operands of either whole op, from that of its output. An unused gate has none.

    It reads the results of `nsa.saving_attention`. Without them it computes the branches again, but not the lists,
    since choosing again could round a near-tie the other way.
    """

    indices = Tensor((*GROUPS, Axis("slot count")), INTEGERS, optional=True)
    k_pooled, v_pooled = base.POOLED_KEYS.or_none(), base.POOLED_VALUES.or_none()
    o_cmp = o_swa = o_slc = base.OUTPUTS.or_none()
    lse_cmp = lse_swa = lse_slc = base.LSES.or_none()
    d_output = base.OUTPUTS
    dq, dk, dv = (Gradient(like=name) for name in "qkv")
    d_others = Gradients(of=("k_cmp", "v_cmp", "k_swa", "v_swa", "g_cmp", "g_slc", "g_swa"))

    def variants(self) -> Mapping[str, Field[Any]]:
        return {} if self.has_window or self.g_swa is None else {"d_others": Gradients(of=("g_cmp", "g_slc"))}

    def check(self) -> None:
        super().check()
        require(not self.chooses or self.indices is not None, "needs the chosen 'indices', or 'block_indices'")
