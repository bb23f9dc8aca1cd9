"""The checks that stand before the timings of the decoding step."""

import sys
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_map

from bench import precompile
from bench.cases.kda_decoding_step import CASES, step_case
from bench.jobs import prepare
from trilith import kda


class ShortConvolution(torch.nn.Conv1d):
    """As FLA's is built and called."""

    def __init__(self, hidden_size, kernel_size, activation):
        super().__init__(hidden_size, hidden_size, kernel_size, groups=hidden_size, bias=False)
        self.activation = activation

    def forward(self, x, cache, output_final_state):
        assert not torch.is_grad_enabled()
        return kda.causal_conv1d_update(x, cache, weight=self.weight.squeeze(1), activation=self.activation)


class FusedRMSNormGated(torch.nn.Module):
    def __init__(self, hidden_size, **options):
        super().__init__()
        self.options = options

    def forward(self, x, g):
        return kda.rms_norm_gated(x, g, self.weight, **self.options)


def test_every_contender_is_judged(monkeypatch):
    modules = SimpleNamespace(ShortConvolution=ShortConvolution, FusedRMSNormGated=FusedRMSNormGated)
    monkeypatch.setitem(sys.modules, "fla.modules", modules)
    monkeypatch.setitem(sys.modules, "fla.ops.kda", kda)
    case = step_case(2, heads=2)
    for contender in case.contenders:
        run, check = prepare(case, contender, "cpu")
        results = run()
        assert all(error.passes for error in check(results).values())
        assert not any(error.passes for error in check(tree_map(lambda each: each * 1.1, results)).values())
        assert contender.name != "copy" or 2 * results.nbytes == case.work.bytes


def test_one_program_is_compiled_ahead():
    assert len(precompile.first_uses([(case, case.contenders[0]) for case in CASES], "sm_90a")) == 1
