"""How NSA meets autograd: what is recorded, what runs, and that the wiring is the true derivative."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from test.backends import EMULATORS, GPUS, REFERENCE, on
from test.nsa.cases import (
    FLOATS,
    GATES,
    PACKED,
    Case,
    assert_gradients,
    exact_output,
    gradients,
    train,
    trainable,
    upstream,
    whole_op,
)
from trilith import nsa
from trilith._torch import registration

SMALL = Case(keys=15, heads=(4, 2), widths=(3, 2), block_size=2, window=3, dtype=torch.float64)
CHUNK = Case(keys=98, queries=2)
WIRINGS = [
    replace(SMALL, name="batch", batch=2, scale=0.7),
    replace(SMALL, name="packed", keys=(3, 0, 13), counts=True),
    replace(SMALL, name="packed-decode", keys=(3, 13), queries=(1, 4)),
    replace(SMALL, name="ungated-selection", gates=("g_cmp", "g_swa")),
    replace(SMALL, name="unused-gate", window=0),
    replace(SMALL, name="given-lists", given_lists=True, counts=True),
    replace(SMALL, name="selection-alone", given_lists=True, gates=(), window=0),
    replace(SMALL, name="selection-and-window", given_lists=True, gates=("g_slc", "g_swa")),
    replace(SMALL, name="overlapping", keys=27, queries=6, block_size=4, entries=(4, 2)),
    replace(SMALL, name="overlapping-packed", keys=(1, 23), block_size=4, entries=(2, 1), entry_boundaries=True),
]


@pytest.fixture
def recorded(monkeypatch):
    """CPU tensors take the kernels' way through autograd, with each op's reference in place of its kernel."""
    monkeypatch.setattr(registration, "_runs_the_reference", lambda tensors: False)


@pytest.fixture(params=["followed", "recorded"])
def either_way(request):
    if request.param == "recorded":
        request.getfixturevalue("recorded")


def gradcheck(function, arguments):
    names = [name for name in FLOATS if name in arguments]

    def of_tensors(*tensors):
        return function(**arguments | dict(zip(names, tensors, strict=True)))

    inputs = [arguments[name].requires_grad_() for name in names]
    return torch.autograd.gradcheck(of_tensors, inputs, eps=1e-6, atol=1e-4, rtol=1e-3, fast_mode=True)


@pytest.mark.parametrize("case", WIRINGS, ids=str)
def test_gradcheck(either_way, case):
    arguments = case.arguments()
    assert gradcheck(whole_op(arguments), arguments)


def test_gradcheck_of_the_primitives_and_their_lses(either_way):
    def composed(q, k, v, g_cmp, g_slc, g_swa, **_):
        keys = nsa.compress(k, 2)
        compressed = nsa.compressed_attention(q, keys, nsa.compress(v, 2), 15, 2)
        lists = nsa.select_blocks(q, keys, compressed[1], 15, 4, 2)
        selected, window = nsa.selected_attention(q, k, v, lists, block_size=2), nsa.window_attention(q, k, v, 3)
        outputs, lses = zip(compressed, selected, window, strict=True)
        return nsa.gated_combine(outputs, [g_cmp, g_slc, g_swa]), *lses

    assert gradcheck(composed, replace(SMALL, queries=9).arguments())


def test_the_straight_through_estimator_adds_the_terms_of_its_definition():
    case = replace(SMALL, keys=16, queries=1, heads=(4, 1), slots=5)
    plain, estimated = (train(REFERENCE, replace(case, straight_through=each).arguments()) for each in (False, True))
    assert torch.equal(plain[0], estimated[0])

    arguments, lists, scale = case.arguments(), plain[1].flatten().long(), 3**-0.5
    q, k, v = arguments["q"][0, 0], arguments["k"].view(8, 2, 3), arguments["v"].view(8, 2, 2)
    d_selected = (arguments["g_slc"][..., None] * upstream(plain[0]))[0, 0]
    weights = (scale * q @ k[lists].flatten(0, 1).T).softmax(-1)
    d_weights = d_selected @ v[lists].flatten(0, 1).T
    by_slot = (weights * (d_weights - (weights * d_weights).sum(-1, keepdim=True))).view(4, 5, 2).sum((0, 2))
    by_block = torch.zeros(8, dtype=torch.float64).index_put((lists[1:3],), by_slot[1:3] / 4)  # the two free slots
    shares = (scale * q @ k.mean(1).T).softmax(-1)
    d_logits = scale * shares * (by_block - (shares * by_block).sum(-1, keepdim=True))

    added = {name: estimated[2][name] - plain[2][name] for name in plain[2]}
    assert d_logits.abs().max() > 1e-4
    torch.testing.assert_close(added.pop("q")[0, 0], d_logits @ k.mean(1))
    torch.testing.assert_close(added.pop("k")[0, :, 0], (d_logits.T @ q).repeat_interleave(2, 0) / 2)
    assert all(each.abs().max() < 1e-14 for each in added.values())


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op is not torch.ops.aten.detach.default:
            self.seen.append(str(op))
        return op(*arguments, **keywords or {})


def test_each_pass_is_one_program_and_no_torch_kernel(recorded):
    arguments = trainable(SMALL.arguments())
    d_output = upstream(arguments["q"][..., :2])
    with Recorder() as recorder:
        gradients(arguments, nsa.parallel_nsa(**arguments), d_output)
    assert recorder.seen == ["trilith.nsa_training_forward.default", "trilith.nsa_training_backward.default"]


def test_only_the_branches_their_lses_the_pooled_blocks_and_the_lists_are_kept(recorded):
    arguments, kept = trainable(SMALL.arguments()), []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        nsa.parallel_nsa(**arguments)
    made = [tuple(each.shape) for each in kept if not any(each is given for given in arguments.values())]
    assert sorted(made) == sorted([*[(1, 15, 4, 2), (1, 15, 4)] * 3, (1, 8, 2, 3), (1, 8, 2, 2), (1, 15, 2, 4)])


def test_gradients_accumulate_and_survive_checkpointing(recorded):
    arguments = trainable(SMALL.arguments())
    once = gradients(arguments, nsa.parallel_nsa(**arguments).sum(), None)
    for _ in range(2):
        checkpoint(nsa.parallel_nsa, **arguments, use_reentrant=False).sum().backward()
    assert all(torch.equal(arguments[name].grad, 2 * once[name]) for name in ("q", "k", "v", *GATES))


def test_a_second_derivative_is_refused(recorded):
    arguments = trainable(SMALL.arguments())
    (dq,) = torch.autograd.grad(nsa.parallel_nsa(**arguments).sum(), arguments["q"], create_graph=True)
    with pytest.raises(NotImplementedError, match="nsa_training_backward has no backward"):
        dq.sum().backward()


def test_a_write_to_an_input_before_the_backward_pass_is_caught(recorded):
    arguments = SMALL.arguments()
    arguments["q"].requires_grad_()
    output = nsa.parallel_nsa(**arguments)
    arguments["k"].neg_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@on(EMULATORS[1])
def test_the_backward_pass_runs_on_the_target_of_the_forward(backend):
    arguments = trainable(CHUNK.arguments())
    with backend.selected() as run:
        output = nsa.parallel_nsa(**arguments)
        forward = run.instructions.total()
        inside = gradients(arguments, output, upstream(output))
        assert run.instructions.total() > forward
    output = backend.run(nsa.parallel_nsa, **arguments)
    with EMULATORS[3].selected() as other:
        outside = gradients(arguments, output, upstream(output))
    assert not other.instructions
    assert all(torch.equal(inside[name], outside[name]) for name in inside)


@pytest.mark.slow
@on(REFERENCE, EMULATORS[1], GPUS[0])
def test_torch_compile_trains_in_one_graph(backend):
    torch.compiler.reset()
    compiled = torch.compile(nsa.parallel_nsa, backend="aot_eager", fullgraph=True, dynamic=True)
    arguments = trainable(backend.place(CHUNK.arguments()))
    with backend.selected():
        output, indices = compiled(**arguments, return_block_indices=True)
        found = gradients(arguments, output, upstream(output))
    assert_gradients(found, gradients(arguments, exact_output(arguments, indices), upstream(output)), CHUNK.dtype)


@on(GPUS[0])
def test_a_cuda_graph_replays_a_training_step_with_other_boundaries(backend):
    first, second = (backend.place(replace(PACKED, keys=keys).arguments()) for keys in ((100, 3, 97), (0, 150, 50)))
    d_output, graph = upstream(first["q"]), torch.cuda.CUDAGraph()

    def step(arguments):
        arguments = trainable(arguments)
        return gradients(arguments, nsa.parallel_nsa(**arguments), d_output)

    with backend.selected():
        expected = step(second)
        with torch.cuda.graph(graph):
            found = step(first)
    first["cu_seqlens"].copy_(second["cu_seqlens"])
    graph.replay()
    assert all(torch.equal(found[name], expected[name]) for name in expected)
