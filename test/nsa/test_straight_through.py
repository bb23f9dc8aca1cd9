"""The straight-through estimator, from autograd on its surrogate, through the formulas of its steps, to the kernels."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves

from test.backends import GPUS, REFERENCE, in_float64, over
from test.composite_programs import run_op
from test.nsa import straight_through_steps as steps
from test.nsa.cases import (
    BF16,
    FP32,
    TUNED,
    Case,
    assert_gradients,
    common,
    exact_output,
    gradients,
    pooled,
    train,
    trainable,
    upstream,
)
from trilith._torch import registration
from trilith._torch.accuracy import GRADIENT_TOLERANCES, relative_error
from trilith.dialect import nsa
from trilith.nsa._reference import forward as reference

SMALL = Case(keys=15, heads=(4, 2), widths=(3, 2), block_size=2, slots=5, window=3, dtype=torch.float64)
WIRINGS = [
    replace(SMALL, name="batch", batch=2, scale=0.7),
    replace(SMALL, name="packed", keys=(3, 0, 17), queries=(1, 0, 9), counts=True),
    replace(SMALL, name="ungated-selection", gates=("g_cmp", "g_swa")),
    replace(SMALL, name="overlapping", keys=(1, 33), block_size=4, entries=(4, 2), entry_boundaries=True),
]

STEPS = [
    Case("chunk", batch=2, keys=130, queries=3, slots=5),
    Case("prefill", "single", keys=60, heads=(4, 2), block_size=8, gates=("g_cmp",)),
    Case("packed", "single", keys=(100, 5, 0, 90), queries=(3, 0, 0, 2), heads=(20, 1), index_dtype=torch.int64),
    Case("overlapping", "single", keys=(115, 7), queries=(6, 1), entries=(8, 4), entry_boundaries=True),
    Case("many-entries-and-slots", "single", keys=(9, 170), queries=(1, 2), block_size=4, entries=(4, 2), slots=35),
    Case("fp32-group-3", "single", keys=200, queries=7, heads=(6, 2), widths=(20, 12), block_size=24, **FP32),
    Case("fp32-width-256", keys=70, queries=1, heads=(1, 1), widths=(256, 256), **FP32),
    Case("bf16", "single", keys=100, queries=9, heads=(8, 2), widths=(48, 32), gate_dtype=torch.float32, **BF16),
    replace(TUNED, name="tuned", tier="full", keys=1300, heads=(32, 2)),
    replace(TUNED, name="paper", tier="full", keys=(31, 1700), widths=(192, 128), entries=(32, 16), **BF16),
]

# The estimator's terms shrink with the group's size and the number of blocks, so these keep both small.
WHOLE = [
    Case("pooled", "single", keys=(22, 19), queries=(9, 3), heads=(2, 2), block_size=4),
    Case("overlapping", "single", keys=80, queries=9, heads=(2, 1), entries=(8, 4)),
]


@pytest.mark.parametrize("case", WIRINGS, ids=str)
def test_the_backward_op_gives_the_gradient_of_the_surrogate(case, monkeypatch):
    arguments = replace(case, straight_through=True).arguments()
    _, _, expected = train(REFERENCE, arguments)
    monkeypatch.setattr(registration, "_runs_the_reference", lambda tensors: False)
    torch.testing.assert_close(train(REFERENCE, arguments)[2], expected)


def on_kernels(cases):
    """As `over`, but with no reference, and "single" cases on one GPU target too."""

    def wanted(backend, case):
        return backend != REFERENCE and not (case.tier == "single" and backend in GPUS[1:])

    names, parameters = over(cases).args
    return pytest.mark.parametrize(names, [each for each in parameters if wanted(*each.values)])


def judge(backend, kind, formulas, tensors, results, arguments, **sizes):
    shared = common(arguments) | {"scale": 0.1}
    bounds = {"cu_seqlens_q": shared["cu_seqlens"], "cu_seqlens_k": shared["cu_seqlens_k"]}
    run = partial(run_op, backend, kind, tensors | bounds, results, scale=0.1, **sizes)
    found, expected = tree_leaves(run()), tree_leaves(formulas(**in_float64(tensors), **shared, **sizes))
    assert all(each.abs().max() > 0 for each in expected)
    assert_gradients(
        dict(zip(results, found, strict=True)), dict(zip(results, expected, strict=True)), arguments["q"].dtype
    )
    assert backend.kind != "gpu" or all(map(torch.equal, found, tree_leaves(run())))


@on_kernels(STEPS)
def test_the_gradient_of_the_weights(backend, case):
    """The lists are in no order, and hold forced blocks, padding and blocks of the future."""
    arguments = replace(case, given_lists=True).arguments()
    tensors = {name: arguments[name] for name in ("q", "k", "v", "block_indices")}
    shared = common(arguments) | {"scale": 0.1, "block_size": case.block_size}
    attention, lse = reference.selected_attention(**tensors, **shared)
    tensors |= {"attention": attention, "lse": lse, "d_output": upstream(attention), "gate": arguments.get("g_slc")}
    results, formulas = {"d_weights": tensors["block_indices"].float()}, steps.block_weights_backward
    judge(backend, nsa.BlockWeightsBackward, formulas, tensors, results, arguments, block_size=case.block_size)


@on_kernels(STEPS)
def test_the_gradients_of_the_importance(backend, case):
    arguments = replace(case, given_lists=True).arguments()
    length, stride = case.entries or (case.block_size, case.block_size)
    sizes = {
        "key_length": arguments["k"].shape[1],
        "block_size": case.block_size,
        "entry_length": length,
        "stride": stride,
    }
    tensors = {"q": arguments["q"], "k": pooled(arguments, "k"), "cu_entries": arguments.get("cu_entries")}
    _, lse = reference.compressed_attention(**tensors, v=tensors["k"], **sizes, **common(arguments) | {"scale": 0.1})
    lists = arguments["block_indices"]
    tensors |= {"lse": lse, "block_indices": lists, "d_weights": upstream(lists.float())}
    results = {"dq": "q", "dk": "k", "d_lse": "lse"}
    judge(backend, nsa.ImportanceBackward, steps.importance_backward, tensors, results, arguments, **sizes)


@on_kernels(WHOLE)
def test_the_whole_op(backend, case):
    arguments = backend.place(replace(case, straight_through=True).arguments())
    output, indices, found = train(backend, arguments)

    def exact(**changes):
        inputs = trainable(in_float64(arguments)) | changes
        return gradients(inputs, exact_output(inputs, indices), upstream(output).double())

    assert_gradients(found, exact(), case.dtype)
    assert relative_error(exact(straight_through=False)["q"], exact()["q"]) > 2 * GRADIENT_TOLERANCES[case.dtype]
