"""A bad call raises before any launch, with the argument's name, what was found and what is expected."""

import math
import re
from dataclasses import replace

import pytest
import torch

import trilith
from test.backends import EMULATORS, GPUS, REFERENCE, on, on_kernels
from test.dspark.markov_cases import Markov
from test.nsa.cases import GIVEN, OVERLAPPING, PACKED, TINY
from trilith import nsa
from trilith.dspark import markov_logits

anywhere = on(REFERENCE, EMULATORS[0], GPUS[-1], quick=True)


def zeros(*shape, dtype=torch.float16):
    return torch.zeros(shape, dtype=dtype)


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


def assert_refused(backend, op, arguments, error, message):
    with backend.selected() as run, pytest.raises(error, match="^" + re.escape(message)):
        op(**backend.place(arguments))
    if backend.kind == "emulator":
        assert not run.instructions


def refusals(*rows):
    return pytest.mark.parametrize(("changes", "error", "message"), rows, ids=[row[2] for row in rows])


@anywhere
@refusals(
    ({"q": None}, TypeError, "q: found NoneType, expected a tensor"),
    ({"v": [1.0]}, TypeError, "v: found list, expected a tensor"),
    ({"g_slc": 1.0}, TypeError, "g_slc: found float, expected a tensor"),
    ({"q": zeros(20, 16, 32)}, ValueError, "q: found shape [20, 16, 32], expected [batch, query length, query head"),
    ({"k": zeros(2, 20, 1, 32)}, ValueError, "k: found batch 2 in shape [2, 20, 1, 32], expected 1 like q"),
    ({"k": zeros(1, 20, 1, 16)}, ValueError, "k: found key width 16 in shape [1, 20, 1, 16], expected 32 like q"),
    ({"v": zeros(1, 21, 1, 32)}, ValueError, "v: found key length 21 in shape [1, 21, 1, 32], expected 20 like k"),
    ({"v": zeros(1, 20, 1, 0)}, ValueError, "v: found value width 0 in shape [1, 20, 1, 0], expected 1 or more"),
    ({"g_cmp": zeros(1, 20, 1)}, ValueError, "g_cmp: found query head count 1 in shape [1, 20, 1], expected 16"),
    (dict.fromkeys("kv", zeros(1, 20, 3, 32)), ValueError, "q: found 16 heads, expected a multiple of the 3 heads"),
    (dict.fromkeys("kv", zeros(1, 9, 1, 32)), ValueError, "q: found query length 20, expected at most the key length"),
    ({"q": zeros(1, 20, 16, 32).int()}, TypeError, "q: found torch.int32, expected torch.float16 or"),
    ({"k": zeros(1, 20, 1, 32).float()}, TypeError, "k: found torch.float32, expected torch.float16 like q"),
    ({"k": zeros(1, 20, 1, 32).to_sparse()}, TypeError, "k: found torch.sparse_coo, expected a dense tensor"),
    ({"g_cmp": None}, ValueError, "g_cmp: found None, expected a tensor"),
    ({"g_swa": None}, ValueError, "g_swa: found None, expected a gate for the window of 24 keys"),
    ({"block_indices": zeros(1, 20, 1, 4)}, TypeError, "block_indices: found torch.float16, expected torch.int32 or"),
    ({"block_indices": zeros(1, 20, 16, 4).int()}, ValueError, "block_indices: found key head count 16 in shape"),
    ({"block_counts": 0}, ValueError, "block_counts: found 0, expected an integer from 1"),
    ({"block_counts": 4.0}, TypeError, "block_counts: found float, expected an integer"),
    ({"block_counts": integers(4)}, ValueError, "block_counts: found shape [1], expected [batch, query length, key"),
    ({"max_block_count": 2}, ValueError, "block_counts: found 4, expected at most max_block_count, which is 2"),
    ({"block_size": 0}, ValueError, "block_size: found 0, expected an integer from 1"),
    ({"block_size": True}, TypeError, "block_size: found bool, expected an integer"),
    ({"window_size": -1}, ValueError, "window_size: found -1, expected an integer from 0"),
    ({"window_size": 2**32}, ValueError, "window_size: found 4294967296, expected an integer from 0 to 2147483647"),
    ({"scale": math.nan}, ValueError, "scale: found nan, expected a finite number"),
    ({"scale": "1"}, TypeError, "scale: found str, expected a number"),
    ({"cu_seqlens": [0, 5, 20]}, TypeError, "cu_seqlens: found list, expected a tensor or a (query, key) pair"),
    ({"cu_seqlens": [0, 20]}, TypeError, "cu_seqlens[0]: found int, expected a tensor"),
    ({"cu_seqlens": zeros(2)}, TypeError, "cu_seqlens: found torch.float16, expected torch.int32 or torch.int64"),
    ({"cu_seqlens": integers()}, ValueError, "cu_seqlens: found boundary count 0 in shape [0], expected 1 or more"),
    ({"cu_seqlens": (integers(0, 20), integers(0, 5, 20))}, ValueError, "cu_seqlens_k: found boundary count 3"),
    (
        {"cu_seqlens": integers(0, 20), **dict.fromkeys("kv", zeros(1, 30, 1, 32))},
        ValueError,
        "cu_seqlens: found one tensor, expected a (query, key) pair of them for 20 queries and 30 keys",
    ),
    (
        replace(TINY, batch=2).arguments() | {"cu_seqlens": integers(0, 20)},
        ValueError,
        "q: found batch 2, expected 1, since cu_seqlens packs the sequences",
    ),
    ({"straight_through": 1}, TypeError, "straight_through: found int, expected True or False"),
    (GIVEN.arguments() | {"straight_through": True}, ValueError, "straight_through: found True, expected False"),
    ({"head_first": True}, TypeError, "parallel_nsa() got an unexpected keyword argument 'head_first'"),
)
def test_parallel_nsa(backend, changes, error, message):
    assert_refused(backend, nsa.parallel_nsa, TINY.arguments() | changes, error, message)


@anywhere
@refusals(
    ({"g_slc": None}, TypeError, "g_slc: found NoneType, expected a tensor"),
    ({"k_swa": zeros(1, 114, 1, 48)}, ValueError, "k_swa: found key length 114 in shape [1, 114, 1, 48], expected 115"),
    ({"v_cmp": zeros(1, 28, 1, 32)}, ValueError, "v_cmp: found pooled length 28 in shape [1, 28, 1, 32], expected 27"),
    ({"stride": 2}, ValueError, "k_cmp: found 27 pooled entries, expected at least 54 for key_length 115"),
    ({"stride": 16}, ValueError, "stride: found 16, expected at most the entry length 8"),
    ({"stride": 3}, ValueError, "stride: found 3, expected a divisor of entry_length 8 and block_size 16"),
    ({"entry_length": 32}, ValueError, "entry_length: found 32, expected at most block_size, which is 16"),
    ({"cu_entries": integers(0, 27)}, ValueError, "cu_seqlens: found None, expected the tokens' boundaries beside"),
)
def test_general_nsa(backend, changes, error, message):
    assert_refused(backend, nsa.general_nsa, OVERLAPPING.arguments() | changes, error, message)


@anywhere
@refusals(
    ({"base_logits": zeros(136)}, ValueError, "base_logits: found shape [136], expected [request count, vocabulary"),
    ({"previous_token_ids": [1, 2]}, TypeError, "previous_token_ids: found list, expected a tensor"),
    ({"previous_token_ids": zeros(5)}, TypeError, "previous_token_ids: found torch.float16, expected torch.int32 or"),
    ({"previous_token_ids": integers(1)}, ValueError, "previous_token_ids: found request count 1 in shape [1], expe"),
    ({"token_embedding": zeros(0, 32)}, ValueError, "token_embedding: found input vocabulary size 0 in shape [0, 32]"),
    ({"token_embedding": zeros(9, 32).float()}, TypeError, "token_embedding: found torch.float32, expected torch.f"),
    ({"projection_t": zeros(136, 32)}, ValueError, "projection_t: found rank 136 in shape [136, 32], expected 32 like"),
    ({"projection_t": zeros(32, 128)}, ValueError, "projection_t: found vocabulary size 128 in shape [32, 128], expe"),
)
def test_markov_logits(backend, changes, error, message):
    assert_refused(backend, markov_logits, Markov().arguments() | changes, error, message)


Q, K, GATE = zeros(1, 20, 16, 32), zeros(1, 20, 1, 32), zeros(1, 20, 16)
POOLED = {"q": Q, "k": K[:, :1], "block_size": 16}


@anywhere
@pytest.mark.parametrize(
    ("op", "arguments", "error", "message"),
    [
        (nsa.compress, {"x": K[0]}, ValueError, "x: found shape [20, 1, 32], expected [batch,"),
        (nsa.compress, {"x": zeros(2, 4, 1, 8), "cu_seqlens": integers(0, 4)}, ValueError, "x: found batch 2"),
        (nsa.compressed_attention, POOLED | {"v": K[:, :1], "key_length": 19}, ValueError, "q: found query length 20"),
        (nsa.compressed_attention, POOLED | {"v": K[:, :1], "key_length": 32}, ValueError, "k: found 1 pooled entries"),
        (nsa.select_blocks, POOLED | {"lse": GATE, "key_length": 20}, TypeError, "lse: found torch.float16, expected"),
        (nsa.selected_attention, {"q": Q, "k": K, "v": K, "block_indices": None}, TypeError, "block_indices: found"),
        (nsa.window_attention, {"q": Q, "k": K, "v": K, "window_size": 0}, ValueError, "window_size: found 0"),
        (nsa.gated_combine, {"branches": [], "gates": []}, ValueError, "branches: found an empty list"),
        (nsa.gated_combine, {"branches": Q, "gates": GATE}, TypeError, "branches: found Tensor, expected a list"),
        (nsa.gated_combine, {"branches": [Q, Q], "gates": [GATE]}, ValueError, "gates: found 1 tensors, expected 2"),
        (nsa.gated_combine, {"branches": [Q, K], "gates": [GATE] * 2}, ValueError, "branches[1]: found query head"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_primitives(backend, op, arguments, error, message):
    assert_refused(backend, op, arguments, error, message)


@anywhere
def test_tensors_on_two_devices(backend):
    arguments = backend.place(TINY.arguments())
    other = "cpu" if backend.kind == "gpu" else "meta"
    message = f"v: found device {other}, expected {arguments['q'].device} like q"
    with backend.selected(), pytest.raises(ValueError, match=message):
        nsa.parallel_nsa(**arguments | {"v": arguments["v"].to(other)})


@on(EMULATORS[2], GPUS[2], quick=True)
def test_bfloat16_for_sm_75(backend):
    advice = "expected float16 or float32: sm_75 has no bfloat16, so cast it with .to(torch.float16), and likewise"
    for op, case, name, others in (
        (nsa.parallel_nsa, TINY, "q", "k, v, g_cmp, g_slc, g_swa"),
        (markov_logits, Markov(), "base_logits", "token_embedding, projection_t"),
    ):
        message = f"{name}: found torch.bfloat16, {advice} {others}"
        assert_refused(backend, op, replace(case, dtype=torch.bfloat16).arguments(), TypeError, message)


@on_kernels
def test_float64_for_a_kernel(backend):
    arguments = replace(TINY, dtype=torch.float64).arguments()
    assert_refused(backend, nsa.parallel_nsa, arguments, TypeError, "q: found torch.float64, expected float16")


@pytest.mark.parametrize("context", ["target", "emulate"])
def test_unknown_target(context):
    message = "target: found 'sm_70', expected one of sm_90a, sm_80, sm_75, gfx950"
    with pytest.raises(ValueError, match=message), getattr(trilith, context)("sm_70"):
        markov_logits(**Markov().arguments())


@pytest.mark.gpu
def test_a_target_that_this_gpu_cannot_run():
    foreign = "sm_90a" if torch.version.hip else "gfx950"
    with pytest.raises((ValueError, RuntimeError), match=foreign), trilith.target(foreign):
        markov_logits(**GPUS[0].place(Markov().arguments()))


def test_a_nested_tensor():
    nested = torch.nested.nested_tensor([K[0], K[0, :5]], layout=torch.jagged)
    with pytest.raises(TypeError, match="x: found a nested tensor, expected a dense tensor"):
        nsa.compress(nested)


def test_a_good_call_does_not_let_a_similar_bad_one_through():
    arguments = TINY.arguments()
    nsa.parallel_nsa(**arguments)
    with pytest.raises(TypeError, match="block_size: found float"):
        nsa.parallel_nsa(**arguments | {"block_size": 16.0})


@anywhere
@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        (GIVEN, {"block_indices": integers(2, -1, 2, -1).expand(1, 9, 1, 4)}, "block_indices: found block 2 twice"),
        (PACKED, {"cu_seqlens": integers(0, 20, 10, 37)}, "cu_seqlens: found [0, 20, 10, 37], expected boundaries"),
        (PACKED, {"cu_seqlens": integers(0, 30)}, "cu_seqlens: found [0, 30], expected boundaries that ascend from"),
        (PACKED, {"cu_seqlens": (integers(0, 9, 37), integers(0, 5, 37))}, "cu_seqlens: found a sequence of 9 queries"),
        (TINY, {"block_counts": integers(5).expand(1, 20, 1), "max_block_count": 4}, "block_counts: found 5, expected"),
    ],
    ids=["repeated-block", "descending", "short", "more-queries-than-keys", "count-above-bound"],
)
def test_values_are_checked_on_request(backend, monkeypatch, case, changes, message):
    monkeypatch.setenv("TRILITH_CHECK_INPUTS", "1")
    assert_refused(backend, nsa.parallel_nsa, case.arguments() | changes, ValueError, message)


@anywhere
@refusals(
    ({"cu_entries": integers(0, 3, 8)}, ValueError, "cu_entries: found [0, 3, 8], expected boundaries within the 8"),
    ({"cu_entries": integers(0, 5, 9)}, ValueError, "cu_entries: found [0, 5, 9], expected boundaries within the 8"),
    ({"cu_entries": None}, ValueError, "k_cmp: found 8 pooled entries, expected at least 9 for these cu_seqlens"),
)
def test_packed_entries_are_checked_on_request(backend, monkeypatch, changes, error, message):
    monkeypatch.setenv("TRILITH_CHECK_INPUTS", "1")
    arguments = replace(OVERLAPPING, keys=(20, 20), queries=None, entry_boundaries=True).arguments()
    nsa.general_nsa(**arguments)
    assert_refused(backend, nsa.general_nsa, arguments | changes, error, message)


def test_checking_values_lets_repeated_padding_through(monkeypatch):
    arguments = GIVEN.arguments()
    arguments["block_indices"][:] = integers(1, 75, 75, -1)
    expected = nsa.parallel_nsa(**arguments)
    monkeypatch.setenv("TRILITH_CHECK_INPUTS", "1")
    assert torch.equal(nsa.parallel_nsa(**arguments), expected)
