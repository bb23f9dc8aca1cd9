"""What the rules of DSpark's parameters cannot say."""

from trilith._torch.checks import mismatch
from trilith._torch.operator import Fields
from trilith._torch.precision import wide_type
from trilith.dialect.dspark_constants import LAST_POSITION, LONGEST_SCHEDULED, LONGEST_VERIFIED


def _check_shape(fields: Fields, name: str, expected: list[int], meaning: str = "") -> None:
    if fields[name] is not None and list(fields[name].shape) != expected:
        raise ValueError(mismatch(name, f"shape {list(fields[name].shape)}", f"{expected}{meaning}"))


def _check_needs(fields: Fields, given: str, *needed: str) -> None:
    for name in needed:
        if fields[given] is not None and fields[name] is None:
            raise ValueError(mismatch(name, None, f"a tensor, since {given} is given"))


def _check_columns(fields: Fields, logits: str) -> None:
    shape, valid = fields[logits].shape, fields.get("vocab_size")
    if shape[-1] == 0:
        raise ValueError(mismatch(logits, f"vocabulary size 0 in shape {list(shape)}", "1 or more"))
    if valid is not None and valid > shape[-1]:
        raise ValueError(mismatch("vocab_size", valid, f"at most the {shape[-1]} columns of {logits}"))


def _check_sampling(fields: Fields, logits: str) -> None:
    _check_columns(fields, logits)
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


def check_project(fields: Fields) -> None:
    _check_columns(fields, "projection_t")


def check_add(fields: Fields) -> None:
    _check_columns(fields, "base_logits")
    base, found = fields["base_logits"], fields["correction"].dtype
    if fields["position"] >= base.shape[1]:
        raise ValueError(mismatch("position", fields["position"], f"less than the draft length, {base.shape[1]}"))
    if found != wide_type(base):
        raise TypeError(mismatch("correction", found, f"{wide_type(base)}, as project gives it"))


def check_pick(fields: Fields) -> None:
    _check_sampling(fields, "logits")
    if fields["position"] > LAST_POSITION:
        raise ValueError(mismatch("position", fields["position"], f"at most {LAST_POSITION}"))
    if (fields["d2t"] is None) != (fields["input_vocab_size"] is None):
        raise ValueError(mismatch("d2t and input_vocab_size", "only one", "both or neither"))


def check_stack(fields: Fields) -> None:
    for number, part in enumerate(fields["parts"]):
        if part.dtype != (expected := fields["parts"][0].dtype):
            raise TypeError(mismatch(f"parts[{number}]", part.dtype, f"{expected} like parts[0]"))


def _check_length(fields: Fields, name: str, least: int, most: int) -> None:
    if not least <= (shape := fields[name].shape)[1] <= most:
        raise ValueError(mismatch(name, f"draft length {shape[1]} in shape {list(shape)}", f"{least} to {most}"))


def check_confidence(fields: Fields) -> None:
    _check_length(fields, "hidden_states", 1, LONGEST_SCHEDULED)
    for name in (together := ("anchor_ids", "tokens", "token_embedding")):
        _check_needs(fields, name, *together)
    hidden, embedding = fields["hidden_states"].shape[2], fields["token_embedding"]
    if embedding is None:
        _check_shape(fields, "weight", [1, hidden], ", which is [1, hidden width] without token_embedding")
    else:
        _check_shape(fields, "weight", [1, hidden + embedding.shape[1]], ", which is [1, hidden width + rank]")


def _check_admission(fields: Fields) -> None:
    _check_length(fields, "confidence_logits", 1, LONGEST_SCHEDULED)
    fixed, length = fields["fixed_temperatures"], fields["confidence_logits"].shape[1]
    if fixed is not None and len(fixed) != length:
        raise ValueError(mismatch("temperatures", f"{len(fixed)} numbers", f"one for each of {length} positions"))


def check_schedule(fields: Fields) -> None:
    _check_admission(fields)
    (requests, length), (found,) = fields["confidence_logits"].shape, fields["step_curve"].shape
    if found <= requests * (length + 1):
        expected = (
            f"at least {requests * (length + 1) + 1}, to cover every batch of {requests} requests with {length} drafts"
        )
        raise ValueError(mismatch("step_curve", f"{found} entries, which is too short", expected))


def check_allocate(fields: Fields) -> None:
    _check_admission(fields)
    _check_shape(fields, "budget", [1])


def _check_targets(fields: Fields, name: str) -> None:
    _check_length(fields, "draft_tokens", 0, LONGEST_VERIFIED)
    (requests, length), shape = fields["draft_tokens"].shape, fields[name].shape
    _check_shape(fields, name, [requests, length + 1, *shape[2:]], ", with one position more than draft_tokens")


def check_accept(fields: Fields) -> None:
    _check_targets(fields, "target_tokens")


def check_verify(fields: Fields) -> None:
    _check_targets(fields, "target_logits")
    _check_sampling(fields, "target_logits")
    _check_needs(fields, "draft_logits", "draft_temperature", "temperature")
    _check_needs(fields, "draft_temperature", "draft_logits")
