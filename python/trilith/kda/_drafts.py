"""The arguments for verifying drafts, which the recurrence and the convolution share. docs/serving.md has them."""

from torch import Tensor

from trilith._driver.operators import declare
from trilith._driver.updating import UpdatingCall
from trilith._torch.checks import mismatch, tensor
from trilith._torch.operator import Fields
from trilith._torch.updates import update
from trilith.dialect import kda

TREE_PARENTS = declare(kda.TreeParents, UpdatingCall)


def tree_parents(first_child: Tensor, next_sibling: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The `parents` of trees that are given by each token's first child and next sibling. All three are [N, W].

    A link that does not lead to a later token, such as -1, is none. A token without a parent gets -1.
    """
    parents: Tensor = update(TREE_PARENTS, first_child, next_sibling, out)
    return parents if out is None else out


def fields(states: Tensor | None, rows: Tensor | None, parents: Tensor | None, accepted: Tensor | None) -> Fields:
    """There are none unless the call keeps its tokens' states in a buffer."""
    if states is None:
        if rows is not None or parents is not None:
            given = "intermediate_state_indices" if parents is None else "parents"
            raise ValueError(mismatch("intermediate_states", None, f"a buffer of states, since {given} is given"))
        return {}
    if accepted is not None:
        raise ValueError(mismatch("num_accepted_tokens", "a tensor", "None, since intermediate_states is given"))
    return {"intermediate_states": states, "intermediate_state_indices": rows, "parents": parents}


def with_window_form(drafts: Fields, cache: Tensor) -> Fields:
    """The convolution's buffer in the order in which it is stored, so that the kernel's stores are wide."""
    states = tensor("intermediate_states", drafts["intermediate_states"])
    if states.dim() != 4 or states.shape[2:] != tensor("cache", cache).shape[1:]:  # The op names the fault.
        return drafts
    (rows, count, channels, length), (across, step, channel, column) = states.shape, states.stride()
    if length <= 1:
        return drafts
    if count > 1 and step == column:
        if drafts["parents"] is not None:
            expected = "memory for each token's state, since parents is given"
            raise ValueError(mismatch("intermediate_states", "states that overlap", expected))
        columns = count + length - 1
        whole = states.as_strided((rows, 1, channels, columns), (across, across, channel, column))
        return drafts | {"intermediate_states": whole, "form": "sliding"}
    return drafts | {"intermediate_states": states.mT, "form": "channels_last"} if channel == 1 else drafts
