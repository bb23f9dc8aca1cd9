"""Every op at the shapes that it is tuned for, compiled for a target with no tensor allocated."""

from functools import partial

import torch

from trilith import dspark, kda, nsa
from trilith._torch.recording import CallRecorder
from trilith.dialect.targets import find_target

F32, I64 = torch.float32, torch.int64
NSA_SIZES = {"block_counts": 16, "block_size": 64, "window_size": 512}
KDA_FLAGS = dict.fromkeys(("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"), True)
KDA_FLAGS |= {"state_v_first": True, "output_final_state": True, "lower_bound": -5.0}


def _nsa_inputs(empty, tokens=65536):
    return [empty(1, tokens, heads, 128) for heads in (64, 4, 4)] + [empty(1, tokens, 64) for _ in range(3)]


def _kda_inputs(empty, tokens=8192, heads=64):
    inputs = {name: empty(1, tokens, heads, 128) for name in "qkvg"} | {"beta": empty(1, tokens, heads)}
    shapes = {"A_log": [heads], "dt_bias": [heads * 128], "initial_state": [1, heads, 128, 128]}
    return inputs | {name: empty(*shape, dtype=F32) for name, shape in shapes.items()}


def _markov_weights(empty, vocabulary):
    return empty(vocabulary, 256), empty(256, vocabulary)


def _differentiate(output):
    output.backward(torch.empty_like(output))


def nsa_prefill(empty):
    nsa.parallel_nsa(*_nsa_inputs(empty), **NSA_SIZES)


def nsa_training(empty):
    _differentiate(nsa.parallel_nsa(*_nsa_inputs(partial(empty, requires_grad=True)), **NSA_SIZES))


def nsa_layer_inputs(empty):
    _differentiate(nsa.rotate(empty(1, 32768, 64, 128, requires_grad=True)))
    gates = nsa.branch_gates(empty(1, 32768, 64, 3, requires_grad=True))
    torch.autograd.backward(gates, list(map(torch.empty_like, gates)))


def nsa_decoding(empty):
    q, k, v, *gates = _nsa_inputs(empty, 1)
    cache = nsa.PagedCache(1, 65536, 4, 128, dtype=q.dtype, device="meta")
    nsa.append_to_pages(k, v, *cache.tensors)
    nsa.paged_nsa(q, *cache.tensors, *gates, window_size=512)


def kda_training(empty):
    _differentiate(kda.chunk_kda(**_kda_inputs(partial(empty, requires_grad=True)), **KDA_FLAGS, safe_gate=True)[0])


def gdn_training(empty):
    leaf, flags = partial(empty, requires_grad=True), {name: True for name in KDA_FLAGS if name != "lower_bound"}
    inputs = _kda_inputs(leaf, heads=32) | {name: leaf(1, 8192, 16, 128) for name in "qk"}
    inputs |= {"g": leaf(1, 8192, 32), "dt_bias": leaf(32, dtype=F32)}
    _differentiate(kda.chunk_gated_delta_rule(**inputs, **flags)[0])


def kda_intra(empty):
    rows, wide = (1, 8192, 96), partial(empty, dtype=F32)
    inputs = {name: empty(*rows, 128) for name in "qk"} | {name: wide(*rows, 128) for name in ("g", "dq", "dk", "dg")}
    inputs |= {"beta": empty(*rows), "db": wide(*rows), "dAqk": wide(*rows, 64), "dAkk": wide(*rows, 64)}
    kda.chunk_kda_bwd_intra(**inputs, safe_gate=True, output_dtype=inputs["q"].dtype)


def kda_decoding(empty):
    kda.fused_recurrent_kda(**_kda_inputs(empty, tokens=1), **KDA_FLAGS)


def kda_drafts(empty):
    indices = {"intermediate_state_indices": empty(1, dtype=I64)}
    states = {"intermediate_states": empty(4, 8, 64, 128, 128, dtype=F32), "ssm_state_indices": empty(1, dtype=I64)}
    kda.fused_recurrent_kda(**_kda_inputs(empty, tokens=8), **KDA_FLAGS, **states, **indices)
    windows = {"intermediate_states": empty(4, 8, 3, 4096).mT, "activation": "silu"}
    kda.causal_conv1d_update(empty(1, 8, 4096), empty(1, 3, 4096).mT, weight=empty(4096, 4), **windows, **indices)


def kda_norm(empty):
    x, weight, g_bias = (empty(*shape, requires_grad=True) for shape in ((1, 8192, 32, 128), (128,), (4096,)))
    _differentiate(kda.rms_norm_gated(x, x, weight, activation="sigmoid", g_bias=g_bias))


def kda_convolution(empty):
    x, weight = empty(1, 8192, 4096, requires_grad=True), empty(4096, 4, requires_grad=True)
    _differentiate(kda.causal_conv1d(x, weight, activation="silu", output_final_state=True)[0])
    kda.causal_conv1d_update(empty(64, 4096), empty(64, 4096, 4), weight=weight.detach(), activation="silu")


def markov(empty):
    for requests, vocabulary, like in ((128, 32000, partial(empty, dtype=torch.float16)), (64, 151936, empty)):
        dspark.markov_logits(like(requests, vocabulary), empty(requests, dtype=I64), *_markov_weights(like, vocabulary))


def speculation(empty):
    base, anchors, seed = empty(64, 7, 151936), empty(64, dtype=I64), empty(1, dtype=I64)
    embedding, projection = _markov_weights(empty, 151936)
    drafted = dspark.draft(base, anchors, embedding, projection, temperature=1.0, seed=seed, return_logits=True)
    heard = {"anchor_ids": anchors, "tokens": drafted.tokens, "token_embedding": embedding}
    logits = dspark.confidence(empty(64, 7, 4096), empty(1, 4096 + 256), **heard)
    lengths = dspark.schedule(logits, empty(64 * 8 + 1, dtype=F32)).lengths
    dspark.verify(
        drafted.tokens, empty(64, 8, 151936), lengths, temperature=1.0, draft_logits=drafted.logits, seed=seed
    )
    dspark.verify_speculative(drafted.tokens, empty(64, 8, dtype=I64), lengths)


NSA = nsa_prefill, nsa_training, nsa_layer_inputs, nsa_decoding
# Training starts with the kernels of prefill.
KDA = kda_training, gdn_training, kda_intra, kda_decoding, kda_drafts, kda_norm, kda_convolution
WORKLOADS = {each.__name__: each for each in (*NSA, *KDA, markov, speculation)}


def programs(name, target):
    return compile_calls(WORKLOADS[name], target)


def compile_calls(workload, target):
    """A program for each call that the workload makes, those of autograd included."""
    half = torch.bfloat16 if "bf16" in find_target(target).half_types else torch.float16

    def empty(*shape, dtype=half, **options):
        return torch.empty(shape, dtype=dtype, device="meta", **options)

    with CallRecorder() as recorder:
        workload(empty)
    return [operator.compile(operator, fields, target) for operator, fields in recorder.calls]
