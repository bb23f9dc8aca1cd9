"""KDA on DTensors. Every rank runs each check."""

from dataclasses import replace

import pytest
import torch
from torch.distributed import get_world_size
from torch.distributed.tensor import Shard

from test.backends import in_float64
from test.integrations.distributed.sharding import (
    BATCH,
    HEADS,
    TOKENS,
    WHOLE,
    assert_as_in_one_process,
    results_and_gradients,
    sharded,
    spread,
)
from test.kda.cases import TOLERANCES, Case
from test.kda.convolution_cases import Convolution
from test.kda.test_norm import inputs as norm_inputs
from trilith.kda import (
    causal_conv1d,
    chunk_gated_delta_rule,
    chunk_kda,
    fused_kda_gate,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_kda,
    rms_norm_gated,
)

BY_TOKEN = ("q", "k", "v", "g", "beta")
RAW = Case("raw", (14, 14, 14), heads=4, value_heads=8, key_width=6, value_width=5, gate="softplus", fused=True)
# A state survives these gates from the first rank to the last. One head leaves most ranks with no chain to work out.
SLOW = Case("slow", (14,), key_width=6, value_width=5, gate=0.01, state=False)
# At four ranks the cuts are at 4, 8 and 12: sequences end on one, pass through a rank, and are empty on one.
PACKED = replace(RAW, name="packed", lengths=(0, 3, 1, 0, 9, 0, 1, 0), packed=True, v_first=True)


def inputs(case, *placements):
    return sharded(in_float64(case.inputs()), BY_TOKEN, *placements)


def check_kda_by_batch():
    assert_as_in_one_process(chunk_kda, sharded(inputs(RAW, BATCH), ["initial_state"], BATCH))
    assert_as_in_one_process(fused_recurrent_kda, inputs(RAW, BATCH))


def check_kda_by_heads():
    parameters = sharded(inputs(RAW, HEADS), ["A_log", "dt_bias"], Shard(0))
    assert_as_in_one_process(chunk_kda, sharded(parameters, ["initial_state"], Shard(1)))
    assert_as_in_one_process(chunk_kda, inputs(PACKED, HEADS))
    assert [each.placements for each in fused_recurrent_kda(**parameters)] == [(HEADS,), (Shard(1),)]


def check_kda_by_tokens():
    for case in (RAW, SLOW, PACKED, replace(PACKED, lengths=(14,), state=False)):
        assert_as_in_one_process(chunk_kda, inputs(case, TOKENS))
    assert_as_in_one_process(chunk_kda, inputs(RAW, TOKENS) | {"output_final_state": False})
    assert_as_in_one_process(chunk_kda, inputs(PACKED, TOKENS) | {"disable_recompute": True})
    assert_as_in_one_process(lambda **given: chunk_kda(**given)[1] + given["q"].sum(), inputs(SLOW, TOKENS))


def check_kda_by_tokens_with_padding():
    bounds = torch.tensor([1, 6, 10])
    assert_as_in_one_process(chunk_kda, inputs(replace(PACKED, lengths=(7, 7)), TOKENS) | {"cu_seqlens": bounds})


def check_kda_on_two_dimensions():
    for placements in [(HEADS, TOKENS), (TOKENS, BATCH), (BATCH, HEADS)]:
        assert_as_in_one_process(chunk_kda, sharded(inputs(RAW, *placements), ["A_log"], Shard(0), Shard(0)))


def check_gated_delta_rule():
    whole, packed = (replace(case, head_gate=True) for case in (RAW, PACKED))
    for given in (inputs(whole, BATCH), inputs(packed, HEADS), inputs(packed, TOKENS), inputs(whole, HEADS, TOKENS)):
        assert_as_in_one_process(chunk_gated_delta_rule, given)
    by_heads = sharded(inputs(whole, HEADS), ["A_log", "dt_bias"], Shard(0))
    assert_as_in_one_process(fused_recurrent_gated_delta_rule, by_heads)


def check_kda_gate():
    given = in_float64({name: RAW.inputs()[name] for name in ("g", "A_log", "dt_bias")})
    for placement in (BATCH, TOKENS, HEADS):
        assert_as_in_one_process(fused_kda_gate, sharded(given, ["g"], placement))


def check_kda_norm():
    given = norm_inputs((4, 6, 4, 5), torch.float64, "weight", "bias", "g_bias", "residual") | {"prenorm": True}
    for placement in (BATCH, TOKENS, HEADS):
        assert_as_in_one_process(rms_norm_gated, sharded(given, ["x", "g", "residual"], placement))
    for shape in ((6, 5), (4, 6, 5)):
        assert_as_in_one_process(rms_norm_gated, sharded(norm_inputs(shape, torch.float64, "weight"), "xg", Shard(0)))


def check_kda_convolution():
    batch = Convolution("batch", torch.float64, channels=7, batch=3, tokens=14, bias=True, residual=True)
    # The state is longer than a rank's tokens, and the sequences are those of PACKED with tokens outside them.
    packed = replace(batch, bounds=(1, 1, 3, 4, 4, 12, 12, 13), state=9)
    options = {"activation": "silu", "output_final_state": True}
    for case, placement in ((batch, BATCH), (batch, TOKENS), (packed, TOKENS), (packed, Shard(2))):
        assert_as_in_one_process(causal_conv1d, sharded(case.inputs(), ["x"], placement) | options)
    assert_as_in_one_process(causal_conv1d, sharded(batch.inputs(), ["x"], Shard(2), TOKENS))


def check_kda_parameters_in_any_shape():
    given = inputs(RAW, HEADS)
    given |= {"A_log": given["A_log"].view(1, 1, 8, 1), "dt_bias": given["dt_bias"].view(8, 6)}
    assert_as_in_one_process(chunk_kda, given)
    for rates, biases in ((Shard(2), Shard(0)), (Shard(0), Shard(1)), (WHOLE, WHOLE)):
        assert_as_in_one_process(chunk_kda, sharded(sharded(given, ["A_log"], rates), ["dt_bias"], biases))


def check_kda_under_autocast():
    given = replace(SLOW, dtype=torch.bfloat16).inputs()
    expected = results_and_gradients(chunk_kda, sharded(given, BY_TOKEN, TOKENS))
    with torch.autocast("cpu", torch.bfloat16):
        found = results_and_gradients(chunk_kda, sharded(given | {"q": given["q"].float()}, BY_TOKEN, TOKENS))
    assert all(torch.equal(found[name].to(each.dtype), each) for name, each in expected.items())


def check_kda_refusals():
    with pytest.raises(ValueError, match=r"q: found the placement Shard\(dim=1\), expected .* for its heads$"):
        fused_recurrent_kda(**inputs(RAW, TOKENS))
    with pytest.raises(ValueError, match=f"q: found 1 heads, expected a multiple of the {get_world_size()} ranks"):
        chunk_kda(**inputs(replace(RAW, heads=1), HEADS))
    with pytest.raises(TypeError, match="q: found a DTensor, expected its local tensor, since kda_pooled has no"):
        fused_recurrent_kda(**inputs(RAW, HEADS), ssm_state_indices=torch.arange(3))
    given = inputs(SLOW, TOKENS)
    output, _ = chunk_kda(**given | {"v": given["v"].requires_grad_()})
    with pytest.raises(NotImplementedError, match="cannot be differentiated"):
        torch.autograd.grad(output, given["v"], spread(torch.ones(output.shape).double(), TOKENS), create_graph=True)


def check_kda_kernels_by_tokens():
    case = Case("kernels", (3, 12), packed=True, heads=2, value_heads=2, gate=0.05)
    assert_as_in_one_process(chunk_kda, sharded(case.inputs(), BY_TOKEN, TOKENS), "gfx950", TOLERANCES[case.dtype])
