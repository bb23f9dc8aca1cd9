"""The decoding calls of SGLang and vLLM, on tensors that lie as the engines' do. Each is one launch, with no copy."""

from unittest.mock import patch

import pytest
import torch
from torch.utils._pytree import tree_leaves

from test.backends import EMULATORS, GPUS, REFERENCE, assert_close, bits, on
from test.launches import watch_launches
from trilith import kda
from trilith._runtime import arguments

HEADS, WIDTH, TAPS, SLOTS = 2, 16, 4, 7
CHANNELS = 3 * HEADS * WIDTH
RAW = dict.fromkeys(("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"), True)


class Engine:
    """Draws the same tensors on any device. A pool's slots are parts of pages, which hold other layers' states too."""

    def __init__(self, device):
        self.device, self.drawn, self._generator = device, [], torch.Generator().manual_seed(0)

    def draw(self, *shape, dtype=torch.float16):
        self.drawn.append(torch.randn(shape, generator=self._generator).to(self.device, dtype))
        return self.drawn[-1]

    def integers(self, *values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def pool(self, *shape, dtype=torch.float16):
        return self.draw(SLOTS, 3, *shape, dtype=dtype)[:, 1]

    def projections(self, tokens):
        """qkv, the gate, the norm's gate and beta, as slices of one product."""
        return self.draw(tokens, CHANNELS + 2 * HEADS * WIDTH + HEADS).split([CHANNELS, *[HEADS * WIDTH] * 2, HEADS], 1)

    def gate(self, channels=HEADS * WIDTH):
        wide = torch.float32
        return {"A_log": self.draw(1, 1, HEADS, 1, dtype=wide), "dt_bias": self.draw(channels, dtype=wide)}

    def recurrence(self, *rows, head_gate=False, stored=torch.float32):
        _, g, _, beta = self.projections(rows[0] * rows[1])
        q, k, v = self.draw(*rows, 3, HEADS, WIDTH).unbind(2)
        g = g[:, :HEADS].view(*rows, HEADS) if head_gate else g.view(*rows, HEADS, WIDTH)
        tokens = {"q": q, "k": k, "v": v, "g": g, "beta": beta.view(*rows, HEADS)}
        pool = {"initial_state": self.pool(HEADS, WIDTH, WIDTH, dtype=stored), "state_v_first": True}
        return tokens | pool | self.gate(g[0, 0].numel()) | RAW

    def convolution(self, tokens, length=TAPS - 1, channels_last=True):
        cache = self.pool(length, CHANNELS).mT if channels_last else self.pool(CHANNELS, length)
        weight = self.draw(CHANNELS, TAPS, dtype=torch.float32)
        return {"x": self.projections(tokens)[0], "cache": cache, "weight": weight, "activation": "silu"}


def sglang_decode(e):
    packing = {"ssm_state_indices": e.integers(4, 2, -1), "cu_seqlens": e.integers(0, 1, 2, 2)}
    return kda.fused_recurrent_kda, e.recurrence(1, 3) | packing


def sglang_packed_decode(e):
    given = e.recurrence(3, 1, head_gate=True, stored=torch.float16) | {"out": e.draw(3, 1, HEADS, WIDTH)}
    return kda.fused_recurrent_gated_delta_rule, given | {"ssm_state_indices": e.integers(4, -1, 2)}


def fused_decode(e):
    qkv, g, norm_gate, beta = (each[:, None] for each in e.projections(3))
    convolution, (q, k, v) = e.convolution(3), qkv.chunk(3, 2)
    given = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "norm_gate": norm_gate, "norm_weight": e.draw(WIDTH)}
    given |= {"conv_weight": convolution["weight"], "conv_state": convolution["cache"], "out": e.draw(3, 1, g.shape[2])}
    given |= {"state": e.pool(HEADS, WIDTH, WIDTH, dtype=torch.float32), "state_indices": e.integers(4, -1, 2)}
    return kda.decode_step, given | e.gate() | {"state_v_first": True, "lower_bound": -5.0}


def sglang_target_verify(e):
    given = e.recurrence(1, 6, stored=torch.float16) | {"cu_seqlens": e.integers(0, 2, 4, 4)}
    given |= {"ssm_state_indices": e.integers(4, 2, -1), "intermediate_state_indices": e.integers(0, 1, 2, 3)[:3]}
    buffers = {"intermediate_states": e.draw(2, 4, 2, HEADS, WIDTH, WIDTH)[1], "out": e.draw(1, 6, 3, WIDTH)[:, :, 1:]}
    return kda.fused_recurrent_kda, given | buffers


def sglang_sliding_windows(e):
    given, columns = e.convolution(6, channels_last=False), e.draw(2, 4, CHANNELS, 4)[1]
    given |= {"x": given["x"].view(3, 2, CHANNELS), "conv_state_indices": e.integers(4, 2, -1)}
    windows = columns.as_strided((4, 2, CHANNELS, 3), (4 * CHANNELS, 1, 4, 1))
    return kda.causal_conv1d_update, given | {"intermediate_states": windows}


def _vllm_drafts(e):
    """Slot 0 pads. The last three counts are out of range, and stand for the nearest that is not."""
    table, bounds = e.integers([1, 5], [0, 0], [2, 6], [3, 0], [4, 0]), e.integers(0, 2, 4, 6, 7, 8)
    counts = torch.tensor([2, 1, 2**32 + 1, 0, -3], device=e.device)
    return table, {"cu_seqlens": bounds, "num_accepted_tokens": counts, "null_slot": 0}


def vllm_recurrence(e):
    table, drafts = _vllm_drafts(e)
    out = e.draw(1, 12, HEADS, WIDTH)[:, :8]
    return kda.fused_recurrent_kda, e.recurrence(1, 8) | drafts | {"ssm_state_indices": table, "out": out}


def vllm_convolution(e):
    table, drafts = _vllm_drafts(e)
    given = e.convolution(8, TAPS) | {"conv_state_indices": table[:, 0], "out": e.draw(8, CHANNELS)}
    return kda.causal_conv1d_update, given | drafts


CALLS = [
    sglang_decode,
    sglang_packed_decode,
    fused_decode,
    sglang_target_verify,
    sglang_sliding_windows,
    vllm_recurrence,
    vllm_convolution,
]


def output_of(results):
    return tree_leaves(results)[0]


def assert_served(call, engine, output):
    """As by the reference, in all the memory that the call could reach."""
    exact = Engine("cpu")
    op, given = call(exact)
    before = [each.clone() for each in exact.drawn]
    assert_close(output, output_of(op(**given)))
    for found, expected, old in zip(engine.drawn, exact.drawn, before, strict=True):
        assert_close(found, expected, torch.float16)
        is_kept = (bits(expected) == bits(old)).all(-1)
        assert torch.equal(bits(found.cpu())[is_kept], bits(old)[is_kept])


@pytest.mark.parametrize(
    ("backend", "call"),
    [pytest.param(EMULATORS[number % 4], call, marks=pytest.mark.slow) for number, call in enumerate(CALLS)]
    + [pytest.param(backend, call, marks=pytest.mark.gpu) for call in CALLS for backend in GPUS],
    ids=lambda each: getattr(each, "__name__", str(each)),
)
def test_a_call_is_one_launch_on_the_tensors_as_they_lie(backend, call, monkeypatch):
    launches, engine = [], Engine(backend.device)
    op, given = call(engine)
    watch_launches(monkeypatch, lambda program, names: launches.extend(names))
    with backend.selected(), patch.object(arguments, "contiguous_copy", None):
        output = output_of(op(**given))
    assert len(launches) == 1
    assert output is given.get("out", output)
    assert_served(call, engine, output)


@pytest.mark.parametrize("call", [sglang_sliding_windows, vllm_convolution])
@on(REFERENCE, GPUS[0])
def test_torch_compile_writes_through_the_views(backend, call):
    torch.compiler.reset()
    op, given = call(engine := Engine(backend.device))
    compiled = torch.compile(op, backend="aot_eager" if backend.device == "cpu" else "inductor", fullgraph=True)
    with backend.selected():
        output = output_of(compiled(**given))
    assert_served(call, engine, output)


@pytest.mark.gpu
@pytest.mark.parametrize("call", CALLS)
def test_a_cuda_graph_replays_the_call(call):
    (op, spare), graph = call(Engine("cuda")), torch.cuda.CUDAGraph()
    op(**spare)
    _, given = call(engine := Engine("cuda"))
    with torch.cuda.graph(graph):
        output = output_of(op(**given))
    graph.replay()
    assert_served(call, engine, output)
