"""KDA inputs, and how results on them are judged."""

import math
from dataclasses import dataclass
from itertools import accumulate

import torch

from test.backends import in_float64
from trilith._torch.accuracy import relative_error
from trilith.kda import chunk_gated_delta_rule, chunk_kda

TOLERANCES = {torch.float16: 0.005, torch.bfloat16: 0.01, torch.float32: 1e-5}


@dataclass(frozen=True)
class Case:
    """`gate` is "softplus" or "bounded" for raw gates, and else the largest size of the given ones."""

    name: str
    lengths: tuple[int, ...] = (70,)
    packed: bool = False
    heads: int = 1
    value_heads: int = 1
    key_width: int = 32
    value_width: int = 32
    dtype: torch.dtype = torch.float16
    gate: str | float = 0.1
    fused: bool = False  # the norm and beta's sigmoid
    head_gate: bool = False  # the gated delta rule
    state: bool = True
    v_first: bool = False
    options: tuple[tuple[str, object], ...] = ()
    tier: str = "small"

    def __str__(self):
        return self.name

    def inputs(self, seed=0):
        """Keyword arguments for `chunk_kda` and `fused_recurrent_kda`."""
        generator = torch.Generator().manual_seed(seed)
        rows = (1, sum(self.lengths)) if self.packed else (len(self.lengths), self.lengths[0])
        heads, widths = self.value_heads, (self.key_width, self.value_width)

        def normal(*shape):
            return torch.randn(shape, generator=generator)

        def uniform(*shape):
            return torch.rand(shape, generator=generator)

        q, k = (normal(*rows, self.heads, self.key_width) for _ in range(2))
        beta = normal(*rows, heads)
        if not self.fused:
            q, k, beta = q / q.norm(dim=3, keepdim=True), k / k.norm(dim=3, keepdim=True), beta.sigmoid()
        tokens = {"q": q, "k": k, "v": normal(*rows, heads, self.value_width), "beta": beta}
        found = {name: tensor.to(self.dtype) for name, tensor in tokens.items()}
        if isinstance(self.gate, str):
            found |= {
                "g": normal(*rows, heads, self.key_width).to(self.dtype),
                "A_log": uniform(heads) * math.log(16 if self.gate == "softplus" else 2),
                "dt_bias": uniform(heads * self.key_width) * 10 - 8,  # some channels remember, and some forget
                "use_gate_in_kernel": True,
                "lower_bound": -5.0 if self.gate == "bounded" else None,
            }
        else:
            found["g"] = uniform(*rows, heads, self.key_width) * -self.gate
        if self.head_gate:
            found["g"] = found["g"][..., 0].clone()
            if found.pop("lower_bound", False) is None:
                found["dt_bias"] = torch.linspace(-6, 0, heads)
        if self.state:
            found["initial_state"] = normal(len(self.lengths), heads, *(widths[::-1] if self.v_first else widths))
        if self.packed:
            found["cu_seqlens"] = torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32)
        flags = dict.fromkeys(("use_qk_l2norm_in_kernel", "use_beta_sigmoid_in_kernel"), self.fused)
        return found | flags | {"state_v_first": self.v_first, "output_final_state": True} | dict(self.options)


def chunked(**inputs):
    """The op that takes such a gate."""
    return (chunk_gated_delta_rule if inputs["g"].dim() == 3 else chunk_kda)(**inputs)


def expected_results(inputs):
    """The recurrence in float64, on the CPU."""
    return chunked(**in_float64(inputs))


def assert_matches(found, expected, dtype, tolerance=None):
    """Judges an output and a final state."""
    (output, state), (expected_output, expected_state) = found, expected
    assert output.dtype == dtype
    assert relative_error(output.cpu(), expected_output) <= (tolerance or TOLERANCES[dtype])
    if expected_state is None:
        assert state is None
    else:
        assert state.dtype == torch.float32
        assert relative_error(state.cpu(), expected_state) <= (tolerance or TOLERANCES[dtype])


def check(backend, op, inputs, tolerance=None):
    found = backend.run(op, **inputs)
    assert_matches(found, expected_results(inputs), inputs["q"].dtype, tolerance)
    return found
