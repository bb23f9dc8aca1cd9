"""KDA's ops, called as Kimi Linear's layer calls them: with raw gates, and the norms and the sigmoid fused."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from trilith import kda
from trilith._tools.catalogue.entry import Entry
from trilith._tools.catalogue.problem import (
    Draw,
    Error,
    Errors,
    Function,
    Problem,
    References,
    Tensors,
    Work,
    by_reference,
    compare,
    widened,
    with_gradients,
)
from trilith._torch.accuracy import TOLERANCES
from trilith.dialect import kda as ops
from trilith.dialect.fields import Axis
from trilith.kda import _convolution_cases, _drafts_cases, _prefill_cases, _step_cases

_LOWER_BOUND = float(ops.SAFE_GATE)
_HEADS_AT_A_TIME = 8  # Autograd keeps several states for each token of the reference.
_TOKENS = ("q", "k", "v", "g", "beta")
_GATE = ("A_log", "dt_bias")
_FUSED: dict[str, Any] = dict.fromkeys(
    ("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"), True
)
_BOUNDED: dict[str, Any] = {"lower_bound": _LOWER_BOUND}
# FLA's, for float16.
_TOLERANCES = {"o": 0.005, "state": 0.005, "gates": 0.005, "dq": 0.007, "dk": 0.008, "dv": 0.007, "ddt_bias": 0.005}
_TOLERANCES |= dict.fromkeys(("dg", "dbeta", "dA_log"), 0.015) | {"dinitial_state": 0.007}
INTRA_TOLERANCES = {"dq": 0.008, "dk": 0.008, "db": 0.02, "dg": 0.02}


def allowance(dtype: torch.dtype) -> int:
    """The factor on a tolerance for float16."""
    return 1 if dtype == torch.float16 else 2


def _tolerances(draw: Draw) -> dict[str, float]:
    return {name: each * allowance(draw.dtype) for name, each in _TOLERANCES.items()}


def _sizes(batch: int, tokens: int, heads: int, width: int) -> dict[Axis, int]:
    return {ops.B: batch, ops.T: tokens, ops.H: heads, ops.HV: heads, ops.K: width, ops.V: width}


def _inputs(draw: Draw, batch: int, tokens: int, heads: int, width: int, head_gate: bool = False) -> Tensors:
    """`dt_bias` has an axis for the heads, so that they can be judged a few at a time."""
    sizes, parameters = _sizes(batch, tokens, heads, width), ("a_log", "dt_bias")
    x = draw.operands(ops.GdnChunk if head_gate else ops.Chunk, sizes, *_TOKENS, *parameters, wide=parameters)
    return x | {"dt_bias": x["dt_bias"].view(x["g"].shape[2:])}


def _gate_of(x: Tensors) -> dict[str, Any]:
    return {"A_log": x["A_log"], "dt_bias": x["dt_bias"].flatten()}


def _head_axis(name: str) -> int:
    return 0 if name.endswith(_GATE) else 1 if name.endswith("state") else 2


def _judge(function: Function, x: Tensors, tolerances: Mapping[str, float], found: Tensors) -> Errors:
    parts = []
    for first in range(0, len(x["A_log"]), _HEADS_AT_A_TIME):
        count = min(len(x["A_log"]) - first, _HEADS_AT_A_TIME)
        with References():
            parts.append(function(widened({name: x[name].narrow(_head_axis(name), first, count) for name in x})))
    expected = {name: torch.cat([part[name] for part in parts], _head_axis(name)) for name in parts[0]}
    errors = compare(found, expected, tolerances)
    if "dA_log" in found:  # It is a sum that may cancel to nearly nothing, so it is judged by the size of its terms.
        size = max(expected["dA_log"].norm(), (expected["dg"] * (x["g"] + x["dt_bias"])).norm())
        errors["dA_log"] = Error(float((found["dA_log"] - expected["dA_log"]).norm() / size), tolerances["dA_log"])
    return errors


def _chunked(
    draw: Draw,
    batch: int,
    tokens: int,
    heads: int,
    width: int,
    packed: int,
    split: int,
    initial: int,
    v_first: int,
    backward: bool = False,
    head_gate: bool = False,
) -> Problem:
    x = _inputs(draw, batch, tokens, heads, width, head_gate)
    attend = kda.chunk_gated_delta_rule if head_gate else partial(kda.chunk_kda, safe_gate=True, **_BOUNDED)
    options: dict[str, Any] = {"output_final_state": not backward, "split_sequences": bool(split)}
    options["cu_seqlens"] = draw.boundaries(batch, tokens) if packed else None
    options["state_v_first"] = bool(v_first)
    if initial:
        x["initial_state"] = draw.normal(batch, heads, width, width, dtype=torch.float32)

    def forward(x: Tensors) -> Tensors:
        given: dict[str, Any] = {name: x[name].flatten(0, 1)[None] if packed else x[name] for name in _TOKENS}
        output, state = attend(**given, **_gate_of(x), **_FUSED, **options, initial_state=x.get("initial_state"))
        return {"o": output.view(x["v"].shape)} | ({} if state is None else {"state": state})

    function = with_gradients(forward, list(x)) if backward else forward
    if backward:
        x["d_o"] = draw.normal(batch, tokens, heads, width)
    # The products of a token with its chunk, of which half are causal, and those with the state.
    within, through = (2 * batch * tokens * heads * width * each for each in (ops.CHUNK / 2, width))
    flops = {"kda.prepare": 2 * within, "kda.scan": 3 * through + 2 * within, "kda.segment_starts": 4 * through}
    flops |= {"scan_backward": 3 * through + 2 * within, "kda.inputs_backward": 3 * through + 6 * within}
    return Problem(partial(function, x), partial(_judge, function, x, _tolerances(draw)), Work(flops))


def _decode(
    draw: Draw, batch: int, tokens: int, heads: int, width: int, v_first: int, head_gate: bool = False
) -> Problem:
    x, slots = _inputs(draw, batch, tokens, heads, width, head_gate), draw.order(batch)
    recur = kda.fused_recurrent_gated_delta_rule if head_gate else partial(kda.fused_recurrent_kda, **_BOUNDED)
    x["state"] = draw.normal(batch, heads, width, width, dtype=torch.float32)

    def step(x: Tensors) -> Tensors:
        given: dict[str, Any] = {name: x[name] for name in _TOKENS} | _gate_of(x) | _FUSED
        given["state_v_first"] = bool(v_first)
        output, _ = recur(**given, initial_state=x["state"], ssm_state_indices=slots)
        return {"o": output, "state": x["state"]}

    judge = partial(_judge, step, x | {"state": x["state"].clone()}, _tolerances(draw))
    return Problem(partial(step, x), judge, Work(touched={("*", "initial_state"): 2}))


def _gate(draw: Draw, batch: int, tokens: int, heads: int, width: int) -> Problem:
    x = {name: each for name, each in _inputs(draw, batch, tokens, heads, width).items() if name in ("g", *_GATE)}
    function = with_gradients(
        lambda x: {"gates": kda.fused_kda_gate(x["g"], **_gate_of(x), lower_bound=_LOWER_BOUND)}, list(x)
    )
    x["d_gates"] = draw.normal(batch, tokens, heads, width, dtype=torch.float32)
    return Problem(partial(function, x), partial(_judge, function, x, _tolerances(draw)))


def intra_inputs(draw: Draw, batch: int, tokens: int, heads: int, width: int) -> Tensors:
    sizes = _sizes(batch, tokens, heads, width) | {ops.INTRA_CHUNK: ops.CHUNK}
    gradients = "d_scores", "d_overlaps", "dq", "dk", "db", "dg"
    x = draw.operands(ops.IntraBackward, sizes, "q", "k", "g", "beta", *gradients, wide=("g", *gradients))
    return x | {"g": x["g"] / 10}


def _intra(draw: Draw, batch: int, tokens: int, heads: int, width: int) -> Problem:
    def function(x: Tensors) -> Tensors:
        given: dict[str, Any] = dict(x)
        return dict(zip(INTRA_TOLERANCES, kda.chunk_kda_bwd_intra(**given, safe_gate=True), strict=True))

    work = Work({"kda.intra_backward": 4 * ops.CHUNK * width * batch * tokens * heads})
    x = intra_inputs(draw, batch, tokens, heads, width)
    return replace(by_reference(function, x, INTRA_TOLERANCES), work=work)


def _norm(draw: Draw, batch: int, tokens: int, heads: int, width: int, silu: int) -> Problem:
    def forward(x: Tensors) -> Tensors:
        return {"y": kda.rms_norm_gated(x["x"], x["g"], x["weight"], activation="silu" if silu else "sigmoid")}

    x = draw.operands(ops.GatedNorm, _sizes(batch, tokens, heads, width), "x", "g", "weight", wide=("weight",))
    function = with_gradients(forward, list(x))
    x["d_y"] = draw.normal(batch, tokens, heads, width)
    return by_reference(function, x, dict.fromkeys(("y", "dx", "dg", "dweight"), TOLERANCES[draw.dtype]))


_SHAPE = {"batch": 1, "tokens": 8192, "heads": 64, "width": 128}
_CHECKED, _SMALL = {"batch": 2, "tokens": 330}, {"batch": 1, "tokens": 70, "heads": 1, "width": 32}
_WHOLE = _SHAPE | {"packed": 0, "split": 0, "initial": 0, "v_first": 0}

ENTRIES = (
    Entry("kda", "chunk_kda", _chunked, _WHOLE, _CHECKED, _SMALL, ("chunk_kda",), in_demo=True, tuning_turn=4),
    Entry(
        "kda-training",
        "chunk_kda, forward and backward",
        partial(_chunked, backward=True),
        _WHOLE,
        _CHECKED,
        _SMALL,
        ("chunk_kda",),
        tuning_turn=5,
    ),
    Entry(
        "kda-decode",
        "fused_recurrent_kda on a pool of states",
        _decode,
        _SHAPE | {"batch": 64, "tokens": 1, "v_first": 0},
        checked={"batch": 3},
        emulated=_SMALL | {"batch": 2, "tokens": 2},
        functions=("fused_recurrent_kda",),
        tuning_turn=3,
    ),
    Entry(
        "gdn-training",
        "chunk_gated_delta_rule, forward and backward",
        partial(_chunked, backward=True, head_gate=True),
        _WHOLE | {"heads": 32},
        _CHECKED,
        _SMALL,
        ("chunk_gated_delta_rule",),
    ),
    Entry(
        "gdn-decode",
        "fused_recurrent_gated_delta_rule on a pool of states",
        partial(_decode, head_gate=True),
        _SHAPE | {"batch": 64, "tokens": 1, "heads": 32, "v_first": 0},
        checked={"batch": 3},
        emulated=_SMALL | {"batch": 2, "tokens": 2},
        functions=("fused_recurrent_gated_delta_rule",),
    ),
    Entry("kda-gate", "fused_kda_gate, forward and backward", _gate, _SHAPE, _CHECKED, _SMALL, ("fused_kda_gate",)),
    Entry(
        "kda-norm",
        "rms_norm_gated, forward and backward",
        _norm,
        _SHAPE | {"heads": 32, "silu": 0},
        _CHECKED,
        _SMALL,
        ("rms_norm_gated",),
    ),
    Entry(
        "kda-intra",
        "chunk_kda_bwd_intra",
        _intra,
        _SHAPE,
        {"batch": 1, "tokens": 200},
        _SMALL,
        ("chunk_kda_bwd_intra",),
    ),
    *_convolution_cases.ENTRIES,
    *_step_cases.ENTRIES,
    *_prefill_cases.ENTRIES,
    *_drafts_cases.ENTRIES,
)
