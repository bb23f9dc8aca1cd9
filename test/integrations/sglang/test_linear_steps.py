"""The linear layers' steps on pools laid out as SGLang's. They need no SGLang, and so can run on any GPU."""

import pytest
import torch

from test.integrations.sglang.graphs import DEVICES, captured
from trilith._integrations.sglang.linear.steps import Decode, Layer, Prefill, States, Tokens, Verify
from trilith._torch.accuracy import TOLERANCES, relative_error
from trilith.kda import causal_conv1d, fused_recurrent_gated_delta_rule, fused_recurrent_kda

HEADS, WIDTH, TAPS, LENGTH = 2, 128, 4, 80
CHANNELS = 3 * HEADS * WIDTH


class Engine:
    """Every request has the same tokens."""

    def __init__(self, is_kda, device):
        torch.manual_seed(0)
        self.is_kda, self.device = is_kda, device
        self.widths = [CHANNELS, HEADS * WIDTH if is_kda else HEADS, HEADS]
        self.projected = torch.randn(LENGTH, sum(self.widths) + 8 - sum(self.widths) % 8).half()
        self.weights = torch.randn(CHANNELS, TAPS) / 2, torch.randn(HEADS) / 4, torch.randn(self.widths[1]) - 4
        weight, *gate = (each.to(device) for each in self.weights)
        self.layer = Layer(is_kda, weight, None, "silu", *gate, None, self.states(5))
        self.inputs = torch.zeros_like(self.projected, device=device)

    def states(self, *counts):
        shape = (TAPS - 1, CHANNELS) if self.is_kda else (CHANNELS, TAPS - 1)
        convolution = torch.zeros(*counts, *shape, dtype=torch.float16, device=self.device)
        recurrence = torch.zeros(*counts, HEADS, WIDTH, WIDTH, device=self.device)
        return States(convolution.mT if self.is_kda else convolution, recurrence)

    def table(self, size):
        return torch.zeros(size, dtype=torch.int32, device=self.device)

    def split(self, projected):
        return Tokens(*projected[:, : sum(self.widths)].split(self.widths, 1))

    def load(self, positions, step, *tables):
        self.inputs[: len(positions)] = self.projected[positions]
        for table, values in zip(step, tables, strict=False):
            table.copy_(torch.tensor(values))

    def expected(self, positions):
        """The outputs of a sequence of those tokens, in float64."""
        qkv, gate, beta = (each[None] for each in self.split(self.projected[positions].double()))
        weight, A_log, dt_bias = (each.double() for each in self.weights)
        q, k, v = causal_conv1d(qkv, weight, activation="silu")[0].unflatten(2, (3, HEADS, WIDTH)).unbind(2)
        recur = fused_recurrent_kda if self.is_kda else fused_recurrent_gated_delta_rule
        flags = dict.fromkeys(("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"), True)
        gate = gate.unflatten(2, (HEADS, WIDTH)) if self.is_kda else gate
        return recur(q, k, v, gate, beta=beta, A_log=A_log, dt_bias=dt_bias, **flags)[0][0]


def assert_close(output, expected):
    assert relative_error(output.cpu(), expected) <= TOLERANCES[torch.float16]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_kda", [True, False])
def test_each_step_gives_the_rows_of_one_pass(is_kda, device):
    engine = Engine(is_kda, device)
    layer, table, drafts = engine.layer, engine.table, engine.states(3, 3)
    prefill, decode = Prefill(table(3), table(4), table(3), table(3)), Decode(table(3))
    verify = Verify(table(2), table(3), table(2), table((2, 3)))
    run_prefill = captured(lambda: prefill.run(layer, engine.split(engine.inputs))[0], device)
    run_decode = captured(lambda: decode.run(layer, engine.split(engine.inputs[:3]))[0], device)
    run_verify = captured(lambda: verify.run(layer, engine.split(engine.inputs[:6]), drafts)[0], device)
    expected = engine.expected(range(LENGTH))

    # Slot 1 takes 70 tokens and leaves a snapshot in slot 3. Slot 2 takes two.
    engine.load([*range(70), 0, 1], prefill, [1, 2, 0], [0, 70, 72, 72], [64, 0, 0], [3, 0, 0])
    output = run_prefill()
    assert_close(output[:72], expected[[*range(70), 0, 1]])
    assert not output[72:].any()

    engine.load([70, 64, 9], decode, [1, 3, -1])
    output = run_decode()
    assert_close(output[:2], expected[[70, 64]])
    assert not output[2].any()

    # Both 3 and 50 follow 2. The second request is padding.
    before = [pool.clone() for pool in layer.pools]
    engine.load([2, 50, 3], verify, [2, -1], [0, 3, 3], [1, 2], [[-1, 0, 0]] * 2)
    assert_close(run_verify()[:3], torch.stack([expected[2], engine.expected([0, 1, 2, 50])[3], expected[3]]))
    assert all(map(torch.equal, before, layer.pools))

    for pool, states in zip(layer.pools, drafts, strict=True):  # as the engine commits a draft
        pool[2] = states[1, 2]
    engine.load([4], decode, [2, 0, 0])
    assert_close(run_decode()[0], expected[4])
