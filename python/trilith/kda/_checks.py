"""The rules on KDA's arguments that go beyond each tensor's rank, dtype and shared axes."""

from collections import Counter
from itertools import pairwise

from trilith._torch.checks import mismatch
from trilith._torch.operator import Fields
from trilith._torch.precision import wide_type

_SAFE_GATE = -5
_MOST_KEY_WIDTH = 256


def count_sequences(fields: Fields) -> int:
    count: int = fields["q"].shape[0] if fields["cu_seqlens"] is None else fields["cu_seqlens"].shape[0] - 1
    return count


def state_shape(fields: Fields) -> tuple[int, int, int]:
    key_width, (_, _, heads, width) = fields["q"].shape[3], fields["v"].shape
    return (heads, width, key_width) if fields["state_v_first"] else (heads, key_width, width)


def check_gate(fields: Fields) -> None:
    (_, _, heads, width), bias, bound = fields["g"].shape, fields["dt_bias"], fields["lower_bound"]
    if bound is None and fields["A_log"] is None:
        raise ValueError(mismatch("A_log", None, "each head's log rate, unless lower_bound selects the bounded gate"))
    if bound is not None and bound >= 0:
        raise ValueError(mismatch("lower_bound", bound, "a negative number"))
    if bias is not None and bias.shape[0] != heads * width:
        expected = f"[{heads * width}], with {width} channels for each of {heads} heads"
        raise ValueError(mismatch("dt_bias", f"shape {list(bias.shape)}", expected))
    if fields.get("safe_gate") and (bound is None or bound < _SAFE_GATE):
        raise ValueError(mismatch("lower_bound", bound, f"a number from {_SAFE_GATE} to 0, since safe_gate is set"))


def check_tokens(fields: Fields) -> None:
    (batch, _, heads, width), value_heads = fields["q"].shape, fields["v"].shape[2]
    if value_heads % heads:
        raise ValueError(mismatch("v", f"{value_heads} heads", f"a multiple of the {heads} heads of q"))
    if width > _MOST_KEY_WIDTH:
        raise ValueError(mismatch("q", f"key width {width}", f"at most {_MOST_KEY_WIDTH}"))
    if fields["cu_seqlens"] is not None and batch != 1:
        raise ValueError(mismatch("q", f"batch {batch}", "1, since cu_seqlens packs the sequences"))
    if fields["cu_seqlens"] is not None and count_sequences(fields) == 0 and fields["q"].shape[1]:
        raise ValueError(mismatch("cu_seqlens", "one boundary", "at least two, since there are tokens"))
    if fields["beta_factor"] > 2:
        raise ValueError(mismatch("beta_factor", fields["beta_factor"], "0 for a given beta, 1 or 2"))
    if fields["activate_gate"]:
        check_gate(fields)


def check_state(fields: Fields, count: int | None) -> None:
    """`count` is None for a pool, which may have any number of states."""
    state, shape = fields["initial_state"], state_shape(fields)
    if state is not None and (tuple(state.shape[1:]) != shape or (count is not None and state.shape[0] != count)):
        layout = "[sequences, heads, V, K]" if fields["state_v_first"] else "[sequences, heads, K, V]"
        expected = f"{layout}, which is {[state.shape[0] if count is None else count, *shape]}"
        raise ValueError(mismatch("initial_state", f"shape {list(state.shape)}", expected))


def check_attention(fields: Fields) -> None:
    check_tokens(fields)
    check_state(fields, count_sequences(fields))
    state, dtype = fields["initial_state"], wide_type(fields["q"])
    if state is not None and state.dtype != dtype:
        raise TypeError(mismatch("initial_state", state.dtype, dtype))


def check_values(fields: Fields) -> None:
    if fields["cu_seqlens"] is not None:
        bounds, length = fields["cu_seqlens"].tolist(), fields["q"].shape[1]
        if any(first > second for first, second in pairwise([0, *bounds, length])):
            raise ValueError(mismatch("cu_seqlens", bounds, f"boundaries that ascend within the length {length}"))
    if not fields["activate_gate"] and fields["g"].numel():
        least, most = (float(each) for each in fields["g"].detach().aminmax())
        if most > 0:
            raise ValueError(mismatch("g", most, "log decays of 0 or less"))
        if fields.get("safe_gate") and least < _SAFE_GATE:
            raise ValueError(mismatch("g", least, f"log decays of {_SAFE_GATE} or more, since safe_gate is set"))


def check_pool(fields: Fields) -> None:
    check_tokens(fields)
    check_state(fields, None)
    given = [each for each in (fields["ssm_state_indices"], fields["draft_state_indices"]) if each is not None]
    if len(given) != 1:
        raise ValueError(mismatch("ssm_state_indices", f"{len(given)} tensors of indices", "one"))
    if given[0].shape[0] != count_sequences(fields):
        expected = f"{count_sequences(fields)}, one for each sequence"
        raise ValueError(mismatch("ssm_state_indices", f"{given[0].shape[0]} entries", expected))
    if fields["num_accepted_tokens"] is not None and given[0].dim() == 1:
        expected = "[sequences, draft tokens], since num_accepted_tokens is given"
        raise ValueError(mismatch("ssm_state_indices", f"shape {list(given[0].shape)}", expected))


def check_pool_values(fields: Fields) -> None:
    check_values(fields)
    drafts, accepted, size = fields["draft_state_indices"], fields["num_accepted_tokens"], len(fields["initial_state"])
    table = fields["ssm_state_indices"][:, None] if drafts is None else drafts
    if (table >= size).any():
        raise ValueError(mismatch("ssm_state_indices", int(table.max()), f"slots below the pool's size {size}"))
    if accepted is not None and ((accepted < 1) | (accepted > table.shape[1])).any():
        raise ValueError(mismatch("num_accepted_tokens", accepted.tolist(), f"counts from 1 to {table.shape[1]}"))
    real = [slot for row in table.tolist() for slot in set(row) if slot >= 0 and slot != fields["null_slot"]]
    if repeated := [slot for slot, count in Counter(real).items() if count > 1]:
        raise ValueError(mismatch("ssm_state_indices", f"slot {repeated[0]} in two sequences", "slots of their own"))
