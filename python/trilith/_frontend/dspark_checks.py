"""What the rules of DSpark's parameters cannot say."""

from trilith._frontend.checks import mismatch
from trilith._frontend.operator import Fields


def _check_shape(fields: Fields, name: str, expected: list[int], meaning: str = "") -> None:
    if fields[name] is not None and list(fields[name].shape) != expected:
        raise ValueError(mismatch(name, f"shape {list(fields[name].shape)}", f"{expected}{meaning}"))


def _check_needs(fields: Fields, given: str, *needed: str) -> None:
    for name in needed:
        if fields[given] is not None and fields[name] is None:
            raise ValueError(mismatch(name, None, f"a tensor, since {given} is given"))


def _check_sampling(fields: Fields, logits: str) -> None:
    shape, valid = fields[logits].shape, fields["vocab_size"]
    if shape[2] == 0:
        raise ValueError(mismatch(logits, f"vocabulary size 0 in shape {list(shape)}", "1 or more"))
    if valid is not None and valid > shape[2]:
        raise ValueError(mismatch("vocab_size", valid, f"at most the {shape[2]} columns of {logits}"))
    _check_needs(fields, "temperature", "seed")
    _check_needs(fields, "seed", "temperature")
    _check_shape(fields, "seed", [1])


def check_draft(fields: Fields) -> None:
    _check_sampling(fields, "base_logits")
    for prefix in ("gate", "joint"):
        _check_needs(fields, f"{prefix}_weight", f"{prefix}_bias", "hidden_states")
        _check_needs(fields, f"{prefix}_bias", f"{prefix}_weight")
    if fields["hidden_states"] is None:
        return
    if (fields["gate_weight"] is None) == (fields["joint_weight"] is None):
        found = "neither" if fields["gate_weight"] is None else "both"
        raise ValueError(mismatch("gate_weight and joint_weight", found, "one of them, since hidden_states is given"))
    rank, hidden = fields["token_embedding"].shape[1], fields["hidden_states"].shape[2]
    if rank == 0:
        raise ValueError(mismatch("token_embedding", "rank 0", "1 or more for a gated or rnn head"))
    _check_shape(fields, "gate_weight", [rank, hidden + rank], ", which is [rank, hidden width + rank]")
    _check_shape(
        fields, "joint_weight", [3 * rank, 2 * rank + hidden], ", which is [3 * rank, 2 * rank + hidden width]"
    )
