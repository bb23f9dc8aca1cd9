"""`trilith.compile` on functions, modules and MLIR."""

import sys
from dataclasses import replace
from functools import partial

import pytest
import torch

import trilith
from test.backends import EMULATORS, GPUS, assert_close, on
from test.dspark.markov_cases import Markov, assert_corrected
from test.nsa.cases import FLOATS, GATES, PACKED, TUNED, Case, assert_right
from trilith import nsa
from trilith._driver.builder import compile_call
from trilith._torch.declared import DECLARED
from trilith.dialect.nsa import SavingAttention
from trilith.dialect.targets import TARGETS
from trilith.dspark import markov_logits
from trilith.nsa._operators import ATTENTION

somewhere = on(EMULATORS[0], *GPUS)

PAPER_ENTRIES = {"entry_length": 32, "stride": 16}

MARKOV_IR = """
func.func @correct(%logits: tensor<?x136xf16>, %ids: tensor<?xi64>, %embedding: tensor<136x32xf16>,
                   %projection: tensor<32x136xf16>) -> tensor<?x136xf16> {
  %0 = "dspark.markov_logits"(%logits, %ids, %embedding, %projection) {vocabulary_major = false}
      : (tensor<?x136xf16>, tensor<?xi64>, tensor<136x32xf16>, tensor<32x136xf16>) -> tensor<?x136xf16>
  return %0 : tensor<?x136xf16>
}
"""


def from_primitives(q, k, v, g_cmp, g_slc, g_swa):
    keys, length = nsa.compress(k, 16), k.shape[1]
    compressed, lse = nsa.compressed_attention(q, keys, nsa.compress(v, 16), length, 16, scale=q.shape[-1] ** -0.5)
    indices = nsa.select_blocks(q, keys, lse, length, 4, 16)
    selected, _ = nsa.selected_attention(q, k, v, indices, block_size=16)
    window, _ = nsa.window_attention(q.contiguous(), k, v, 24)
    return nsa.gated_combine([compressed, selected, window], [g_cmp, g_slc, g_swa]), indices


def whole(q, k, v, g_cmp, g_slc, g_swa, cu_seqlens=None):
    return nsa.parallel_nsa(q, k, v, g_cmp, g_slc, g_swa, None, 4, 16, 24, None, cu_seqlens, return_block_indices=True)


def tensors(arguments):
    return [arguments[name] for name in ("q", "k", "v", *GATES)]


class Head(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(136, 32, dtype=torch.float16)
        self.projection = torch.nn.Linear(32, 136, bias=False, dtype=torch.float16)

    def forward(self, logits, ids):
        return markov_logits(logits, ids, self.embedding.weight, self.projection.weight.t())


@somewhere
def test_a_function_of_primitives_serves_other_batches_and_lengths(backend):
    program = trilith.compile(from_primitives, *tensors(Case(keys=1).arguments()), target=backend.target)
    arguments = backend.place(Case(batch=2, keys=99, queries=3).arguments())
    assert_right(arguments, *backend.run(program, *tensors(arguments)))


def tuned_from_primitives(q, k, v, g_cmp, g_slc, g_swa):
    return paper_from_primitives(q, k, v, nsa.compress(k), nsa.compress(v), k, v, g_cmp, g_slc, g_swa, entries={})


def paper_from_primitives(q, k, v, k_cmp, v_cmp, k_swa, v_swa, g_cmp, g_slc, g_swa, entries=PAPER_ENTRIES):
    compressed, lse = nsa.compressed_attention(q, k_cmp, v_cmp, k.shape[1], **entries)
    selected, _ = nsa.selected_attention(q, k, v, nsa.select_blocks(q, k_cmp, lse, k.shape[1], **entries))
    window, _ = nsa.window_attention(q, k_swa, v_swa)
    return nsa.gated_combine([compressed, selected, window], [g_cmp, g_slc, g_swa])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "composed", "op"),
    [
        (TUNED, tuned_from_primitives, partial(nsa.parallel_nsa, window_size=512)),
        (replace(TUNED, keys=64, widths=(192, 128), entries=(32, 16)), paper_from_primitives, nsa.general_nsa),
    ],
    ids=["parallel_nsa", "general_nsa"],
)
def test_primitives_get_the_kernels_of_the_whole_op(case, composed, op):
    arguments = case.arguments()
    examples = [arguments[name].to("meta") for name in FLOATS if name in arguments]
    first, second = (trilith.compile(function, *examples, target="sm_90a") for function in (composed, op))
    assert "nsa.gated_combine" in first.ir("composite")
    assert not any("combine" in kernel.name for kernel in first.kernels)
    assert {each.name: each.assembly for each in first.kernels} == {each.name: each.assembly for each in second.kernels}


@pytest.mark.slow
def test_training_gets_the_fusions_of_inference():
    arguments = TUNED.arguments()
    sizes = {"slots": 16, "block_size": 64, "window_size": 512, "straight_through": False}
    launched = []
    for operator in (ATTENTION, DECLARED[SavingAttention]):
        fields = (
            dict.fromkeys(operator.parameters) | {name: arguments[name] for name in ("q", "k", "v", *GATES)} | sizes
        )
        program = compile_call(operator, fields, "sm_90a")
        launched.append([launch.kernel for launch in program.launches(*tensors(arguments))])
    assert launched[0] == launched[1]


@somewhere
def test_packed_sequences(backend):
    examples = Case(keys=(2, 3)).arguments()
    program = trilith.compile(whole, *tensors(examples), examples["cu_seqlens"], target=backend.target)
    arguments = backend.place(PACKED.arguments())
    assert_right(arguments, *backend.run(program, *tensors(arguments), arguments["cu_seqlens"]))


@somewhere
def test_a_module_keeps_its_weights_by_reference(backend):
    head = Head().to(backend.device)
    logits, ids, *_ = backend.place(Markov().arguments()).values()
    program = trilith.compile(head, logits[:2], ids[:2], target=backend.target)
    assert "vocabulary_major = true" in program.ir("composite")
    with torch.no_grad():
        head.projection.weight.neg_()
    assert_corrected(backend.run(program, logits, ids), logits, ids, head.embedding.weight, head.projection.weight.t())
    with pytest.raises(TypeError, match=r"found 1 arguments, expected 2 \(logits, ids\)"):
        program(logits)


@somewhere
def test_an_op_compiles_as_it_is(backend):
    arguments = backend.place(Markov(checkpoint_order=True).arguments())
    with backend.selected():
        program = trilith.compile(markov_logits, *arguments.values())
    assert program.target == backend.target
    assert_corrected(program(*arguments.values()), **arguments)


@pytest.mark.parametrize("block_size", [lambda x: x.shape[1] // 2, lambda x: 10 if len(x) < 5 else 4])
def test_a_function_that_looks_at_a_size_holds_for_that_size_alone(block_size):
    x = Case().arguments()["k"]
    program = trilith.compile(lambda x: nsa.compress(x, block_size(x)), x, target="sm_80")
    assert_close(program(x), nsa.compress(x.double(), 10))
    with pytest.raises(ValueError, match=r"x: found shape \[6, 30, 1, 32\], expected \[1, 20, 1, 32\]"):
        program(x.new_zeros(6, 30, 1, 32))


@somewhere
def test_mlir_text(backend):
    arguments = backend.place(Markov().arguments())
    program = trilith.compile(MARKOV_IR, target=backend.target)
    assert_corrected(backend.run(program, *arguments.values()), **arguments)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("stage", ["composite", "tile", "scheduled", "simt"])
def test_the_ir_of_each_stage_compiles_the_rest_of_the_way(target, stage):
    arguments = Markov().arguments()
    program = trilith.compile(trilith.compile(MARKOV_IR, target=target).ir(stage), target=target)
    assert_corrected(program(*arguments.values()), **arguments)


def test_examples_are_checked_against_mlir():
    with pytest.raises(ValueError, match=r"found shape \[5, 70\], expected \[any, 136\]"):
        trilith.compile(MARKOV_IR, *Markov(vocabulary=70).arguments().values(), target="sm_80")


def test_a_fault_in_a_file_is_located(tmp_path):
    path = tmp_path / "head.mlir"
    path.write_text(MARKOV_IR.replace("false", "true"))
    with pytest.raises(trilith.CompileError, match=r"head\.mlir:4:8: error: 'dspark\.markov_logits' op 'projection'"):
        trilith.compile(path, target="sm_80")


X = torch.zeros(1, 8, 1, 8, dtype=torch.float16)


@pytest.mark.parametrize(
    ("source", "examples", "target", "error", "message"),
    [
        (lambda x: None, [X], "sm_80", trilith.CompileError, "result: found NoneType"),
        (nsa.compress, [X[0]], "sm_80", ValueError, r"x: found shape \[8, 1, 8\]"),
        (nsa.compress, [X.bfloat16()], "sm_75", TypeError, "x: found torch.bfloat16, expected float16 or float32"),
        (nsa.compress, [X, 4], "sm_80", TypeError, r"example_inputs\[1\]: found int, expected a tensor"),
        (nsa.compress, [], "sm_80", TypeError, "example_inputs: found 0"),
        (nsa.compress, [X], None, ValueError, "target: found None, expected one of sm_90a"),
        (nsa.compress, [X], "sm_70", ValueError, "target: found 'sm_70'"),
        (7, [X], "sm_80", TypeError, "source: found int, expected MLIR text"),
        ("func.func @", [], "sm_80", trilith.CompileError, r"<input>:1:\d+: error"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_compiled_says_why(source, examples, target, error, message):
    with pytest.raises(error, match=message):
        trilith.compile(source, *examples, target=target)


@pytest.mark.slow
def test_a_function_may_fill_a_tensor_of_its_own_in_place(monkeypatch):
    def pooled(x):
        boundaries = torch.zeros(3, dtype=torch.int32)
        boundaries[1:] = torch.tensor([20, 30])
        return nsa.compress(x, 16, cu_seqlens=boundaries.cumsum_(0))

    monkeypatch.setitem(sys.modules, "trilith._driver.graphs.exporting", None)  # so that the program is kernels alone
    x = torch.randn(1, 50, 1, 32)
    torch.testing.assert_close(trilith.compile(pooled, x, target="sm_80")(x), pooled(x))
