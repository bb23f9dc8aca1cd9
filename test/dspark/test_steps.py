"""The primitives of the draft loop: alone, and fused under `trilith.compile`."""

import math

import pytest
import torch

import trilith
from test.backends import EMULATORS, GPUS, REFERENCE, assert_close, on, parameter
from test.dspark.draft_cases import Draft, assert_drafted
from trilith.dialect.context import mlir_context
from trilith.dialect.mlir import ir
from trilith.dspark import DraftResult, add_correction, draft, embed, pick, project, stack
from trilith.lowering.composite_to_tile import CompositeToTile
from trilith.passes.base import run_passes
from trilith.passes.dspark.decompose import DsparkDecompose

FULL = Draft(vocabulary=264, length=2, sampled=True, pruned_from=400, vocab_size=260, everything=True)


def composed(base_logits, anchor_ids, token_embedding, projection_t, vocab_size, return_logits, **picking):
    del picking["return_embeddings"]
    if "d2t" in picking:
        picking["input_vocab_size"] = len(token_embedding)
    tokens, logits, rows = [anchor_ids], [], []
    for position in range(base_logits.shape[1]):
        rows.append(embed(tokens[-1], token_embedding))
        logits.append(add_correction(base_logits, project(rows[-1], projection_t), position, vocab_size=vocab_size))
        tokens.append(pick(logits[-1], position, **picking))
    return DraftResult(stack(tokens[1:]), *(stack(each) if return_logits else None for each in (logits, rows)))


def compiled(loop, arguments, target):
    """The program, and the tensors that it takes."""
    tensors = {name: value for name, value in arguments.items() if torch.is_tensor(value)}

    def function(*inputs):
        return [each for each in loop(**arguments | dict(zip(tensors, inputs, strict=True))) if each is not None]

    return trilith.compile(function, *tensors.values(), target=target), list(tensors.values())


def launched(program, inputs):
    return [launch.kernel for launch in program.launches(*inputs)]


@on(REFERENCE, EMULATORS[0], EMULATORS[3], GPUS[0])
def test_a_loop_of_eager_primitives_drafts(backend):
    arguments = backend.place(FULL.arguments())
    assert_drafted(backend.run(composed, **arguments), arguments)


@on(REFERENCE, EMULATORS[3], GPUS[0])
def test_pick_on_hard_rows(backend):
    logits = torch.full((4, 2100), -3.0, dtype=torch.float16)
    logits[0], logits[1], logits[2, 1], logits[2, [300, 2099]] = -math.inf, math.nan, math.nan, -1
    logits[3, 600], logits[3, 2050] = -0.0, 0.0
    assert backend.run(pick, logits, 0).tolist() == [0, 0, 300, 600]


@pytest.mark.slow
def test_a_compiled_loop_gets_the_kernels_of_draft():
    (own, inputs), (whole, _) = (compiled(loop, FULL.arguments(), "sm_90a") for loop in (composed, draft))
    assert launched(own, inputs) == ["draft_step"] * FULL.length + ["draft_finish"]
    assert [kernel.assembly for kernel in own.kernels] == [kernel.assembly for kernel in whole.kernels]


def assert_compiles_as_it_runs(backend, function, arguments, steps):
    """`steps` is the number of fused launches. Nothing else may hold logits."""
    expected = function(**arguments)
    program, inputs = compiled(function, backend.place(arguments), backend.target)
    names = launched(program, inputs)
    assert sum(name.startswith("draft_step") for name in names) == steps
    assert not {"dspark_project", "dspark_add", "dspark_pick"} & set(names)
    for found, wanted in zip(program(*inputs), expected, strict=True):
        assert_close(found, wanted) if wanted.is_floating_point() else torch.testing.assert_close(found.cpu(), wanted)


@on(EMULATORS[1], GPUS[0])
def test_a_loop_that_drops_row_0_and_reads_single_steps(backend):
    def function(base_logits, anchor_ids, token_embedding, projection_t, temperature, seed, **_):
        tokens = [anchor_ids]
        for row in (1, 2):
            logits = add_correction(base_logits, project(embed(tokens[-1], token_embedding), projection_t), row)
            tokens.append(pick(logits, row + 4, temperature=temperature, seed=seed))
        return *tokens[1:], logits

    assert_compiles_as_it_runs(backend, function, Draft(sampled=True, index_dtype=torch.int32).arguments(), 2)


@on(EMULATORS[0], GPUS[0])
def test_a_latent_of_the_callers_own_is_fused_with_its_product(backend):
    def function(base_logits, latent, projection_t, **_):
        logits = add_correction(base_logits, project(latent, projection_t), 2)
        return pick(logits, 0), logits

    arguments = Draft().arguments()
    arguments["latent"] = arguments.pop("token_embedding")[arguments.pop("anchor_ids")]
    assert_compiles_as_it_runs(backend, function, arguments, 1)


@pytest.mark.parametrize(
    ("backend", "head"), [parameter(EMULATORS[1], "gated"), parameter(EMULATORS[2], "rnn"), parameter(GPUS[0], "rnn")]
)
def test_a_head_that_is_not_fused_has_kernels_of_its_own(backend, head):
    arguments = backend.place(Draft(head=head, length=2, checkpoint_order=False, everything=True).arguments())
    whole, inputs = compiled(draft, arguments, backend.target)
    with mlir_context():
        module = ir.Module.parse(whole.ir("composite")).operation
        run_passes(module, [DsparkDecompose(), CompositeToTile(backend.target), "canonicalize,cse"])
        program = trilith.compile(str(module), target=backend.target)
    assert "dspark_pick" in launched(program, inputs)
    assert_drafted(DraftResult(*program(*inputs)), arguments)


@on(EMULATORS[1])
def test_torch_compile_takes_a_loop_as_one_graph(backend):
    arguments = FULL.arguments()
    assert_drafted(backend.run(torch.compile(composed, backend="aot_eager", fullgraph=True), **arguments), arguments)


LOGITS, IDS = torch.zeros(2, 3, 8), torch.zeros(2, dtype=torch.int64)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: add_correction(LOGITS, LOGITS[:, 0], 3), ValueError, "position: found 3, expected less than"),
        (lambda: add_correction(LOGITS, LOGITS[:, 0].half(), 0), TypeError, "correction: found torch.float16"),
        (lambda: add_correction(LOGITS, LOGITS[:, 0], 0, vocab_size=9), ValueError, "vocab_size: found 9"),
        (lambda: project(LOGITS[0], torch.zeros(8, 0)), ValueError, "projection_t: found vocabulary size 0"),
        (lambda: pick(LOGITS[0], 0, d2t=torch.arange(8)), ValueError, "d2t and input_vocab_size: found only one"),
        (lambda: pick(LOGITS[0], 2**40), ValueError, "position: found"),
        (lambda: stack([IDS, IDS.int()]), TypeError, r"parts\[1\]: found torch.int32"),
        (lambda: stack([]), ValueError, "parts: found an empty list"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
