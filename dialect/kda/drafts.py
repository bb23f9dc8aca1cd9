"""Verifying drafts: ops that only read their pool, and keep the state after each token in a buffer of its own.

Sequence n starts from the pool's state at slots[n], and its state after token t goes to states[rows[n], t], if the
buffer is that long. Without `slots` or `rows`, that number is n. If the slot is `null_slot`, or either number is
outside its tensor, the sequence has the output zero and writes nothing.

Token t follows the token parents[n, t] or, if that is not an earlier one, the pool's state. Without `parents`, and past
their end, it follows token t - 1. What goes from token to token is rounded as the buffer holds it, so a token in a tree
has the bits that the chain of its ancestors gives.
"""

from collections import Counter
from dataclasses import replace

from trilith.dialect.fields import INTEGERS, Axis, Choice, Count, Result, Tensor, Updated
from trilith.dialect.kda.base import GATES, KEYS, PACKING, QUERIES, STATE, VALUES, Attention, B, N, Sequences, T
from trilith.dialect.kda.convolution import CHANNELS, MOST_STATE_LENGTH, STATE_LENGTH, ConvolveUpdate, Convolving
from trilith.dialect.kda.recurrent import DRAFTS, OUT, POOL
from trilith.dialect.spec import Declaration, expect, require

_ROWS = Axis("intermediate row count", dynamic=True, least=0)
_INDICES = Tensor((N,), INTEGERS, optional=True, strided="either")
_BUFFER_ROWS = replace(_INDICES, public="intermediate_state_indices")
_PARENTS = Tensor((N, DRAFTS), INTEGERS, optional=True, strided="either")


class Drafting(Sequences):
    """An op with a pool that `pool_name` names, and with the operands `slots`, `states`, `rows` and `parents`."""

    null_slot = Count(-1, default=-1)

    @property
    def pool_name(self) -> str:
        return "cache" if "cache" in self.specs else "initial_state"

    def check_call(self) -> None:
        super().check_call()
        count, slots, rows = self.size(N), self.shape(self.pool_name)[0], self.size(_ROWS)
        expected = f"{count}, one for each sequence"
        expect(self.slots is not None or slots == count, self.pool_name, f"{slots} states", expected)
        expect(self.rows is not None or rows >= count, "states", f"{rows} rows", f"at least {expected}")

    def check_values(self) -> None:
        """Sequences may start from one slot, and those that only pad may have one row."""
        super().check_values()
        slots, rows = (range(self.size(N)) if each is None else each.tolist() for each in (self.slots, self.rows))
        for name, numbers, holder in ("slots", slots, self.pool_name), ("rows", rows, "states"):
            most, size = max(numbers, default=-1), self.shape(holder)[0]
            expect(most < size, name, most, f"numbers below {size}, the size of what they index")
        null = None if self.slots is None else self.null_slot
        written = Counter(row for slot, row in zip(slots, rows, strict=True) if min(slot, row) >= 0 and slot != null)
        for row, count in written.items():
            expect(count == 1, "rows", f"row {row} in two sequences", "rows of their own")


class RecurrentDrafts(
    Drafting, Attention, name="kda.recurrent_drafts", torch="kda_recurrent_drafts", reference="drafts:recurrent"
):
    """`kda.recurrent` on drafts. It only reads `initial_state`, and overwrites some of `states`."""

    q, k, v, g, initial_state = (replace(each, strided="either") for each in (QUERIES, KEYS, VALUES, GATES, POOL))
    slots = replace(_INDICES, public="ssm_state_indices")
    states = Tensor((_ROWS, DRAFTS, *STATE), strided="aligned", public="intermediate_states")
    rows, parents, out = _BUFFER_ROWS, _PARENTS, OUT
    output, written = Result(like="v", unless="out"), Updated(like="out", only="call")
    new_states = Updated(like="states")


class ConvolveDrafts(
    Drafting, Convolving, name="kda.convolve_drafts", torch="kda_convolve_drafts", reference="drafts:convolve"
):
    """`kda.convolve_update` on drafts. It only reads `cache`, and overwrites some of `states`.

    `form` is the order in which a row of `states` is stored:

        "channels_first"  [drafts, channels, state length]
        "channels_last"   [drafts, state length, channels]
        "sliding"         [1, channels, drafts + state length - 1], where state t starts at column t. It has no trees.
    """

    x = Tensor((B, T, CHANNELS), strided="either")
    cache = Tensor((POOL.axes[0], CHANNELS, STATE_LENGTH), strided="either")
    weight, bias = ConvolveUpdate.specs["weight"], ConvolveUpdate.specs["bias"]
    residual, cu_seqlens = x.or_none(), PACKING
    slots = replace(_INDICES, public="conv_state_indices")
    states = Tensor(
        (_ROWS, DRAFTS, Axis("window row count", least=0), Axis("window column count", least=0)),
        strided="aligned",
        public="intermediate_states",
    )
    rows, parents, out = _BUFFER_ROWS, _PARENTS, ConvolveUpdate.specs["out"]
    form = Choice(("channels_first", "channels_last", "sliding"), default="channels_first")
    y, written = Result(like="x", unless="out"), Updated(like="out", only="call")
    new_states = Updated(like="states")

    @property
    def draft_count(self) -> int:
        shape = self.shape("states")
        count: int = shape[3] - self.size(STATE_LENGTH) + 1 if self.form == "sliding" else shape[1]
        return count

    def check(self) -> None:
        super().check()
        (_, steps, *sizes), channels, length = self.shape("states"), self.size(CHANNELS), self.size(STATE_LENGTH)
        if self.form == "sliding":
            fits = steps == 1 and sizes[0] == channels and length <= sizes[1] <= MOST_STATE_LENGTH
            expected = f"{channels} channels that slide through {length} to {MOST_STATE_LENGTH} columns"
        else:
            state = [channels, length] if self.form == "channels_first" else [length, channels]
            fits, expected = sizes == state, f"[rows, drafts, {state[0]}, {state[1]}] like the states in cache"
        expect(fits, "states", f"shape {self.shape_text('states')}", expected)
        found, held = self.element("states"), self.element("cache")
        expect(found == held, "states", f"{found} elements", f"{held} like cache")
        require(self.parents is None or self.form != "sliding", "takes no 'parents' for sliding states")


class TreeParents(Declaration, name="kda.tree_parents", torch="kda_tree_parents", reference="drafts:tree_parents"):
    """Each token's parent, or -1. Only a link to a later token counts."""

    first_child = next_sibling = Tensor((B, DRAFTS), INTEGERS, strided="either")
    out = Tensor((B, DRAFTS), INTEGERS, optional=True, strided="aligned")
    parents, written = Result(like="first_child", unless="out"), Updated(like="out", only="call")
