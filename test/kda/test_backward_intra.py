"""`chunk_kda_bwd_intra` against its formulas in float64. lit/kda/backward.mlir shows which kernel a call gets."""

import math
from dataclasses import dataclass, replace
from itertools import accumulate

import pytest
import torch

from test.backends import EMULATORS, GPUS, REFERENCE, Backend, bits, in_float64, on, over
from trilith._torch.accuracy import relative_error
from trilith.kda import chunk_kda_bwd_intra

TOLERANCES = {"dq": 0.008, "dk": 0.008, "db": 0.02, "dg": 0.02}


@dataclass(frozen=True)
class Case:
    name: str
    lengths: tuple[int, ...] = (64, 0, 7, 81)
    packed: bool = True
    heads: int = 2
    value_heads: int = 2
    width: int = 128
    chunk_size: int = 64
    dtype: torch.dtype = torch.bfloat16
    safe_gate: bool = True
    output_dtype: torch.dtype | None = torch.bfloat16
    tier: str = "small"

    def __str__(self):
        return self.name

    def inputs(self):
        """Dense noise everywhere, even above the diagonals, and a G that does not fall."""
        generator = torch.Generator().manual_seed(0)
        rows = (1, sum(self.lengths)) if self.packed else (len(self.lengths), self.lengths[0])

        def normal(*shape):
            return torch.randn(*rows, *shape, generator=generator)

        found = {name: normal(self.heads, self.width).to(self.dtype) for name in "qk"}
        found |= {"g": normal(self.value_heads, self.width) / 10, "beta": normal(self.value_heads).to(self.dtype)}
        found |= {name: normal(self.value_heads, self.chunk_size) for name in ("dAqk", "dAkk")}
        found |= {name: normal(self.value_heads, self.width) for name in ("dq", "dk", "dg")}
        if self.packed:
            found["cu_seqlens"] = torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32)
        options = {"chunk_size": self.chunk_size, "safe_gate": self.safe_gate, "output_dtype": self.output_dtype}
        return found | {"db": normal(self.value_heads)} | options


TUNED = Case("tuned")
# Sliced key channels, grouped heads and FLA's dtypes.
GENERAL = Case("general", (70, 70), False, 1, 2, 100, 32, torch.float16, False, None)
FLOAT32 = replace(GENERAL, name="float32", width=40, chunk_size=64, dtype=torch.float32)
HOPPER, TURING = Backend("emulator", "sm_90a"), Backend("emulator", "sm_75")
tuned_kernel = on(HOPPER, GPUS[0])


def expected_results(inputs):
    return chunk_kda_bwd_intra(**in_float64(inputs) | {"output_dtype": None})


def check(backend, inputs, tolerances=TOLERANCES):
    found = backend.run(chunk_kda_bwd_intra, **inputs)
    for name, result, expected in zip(TOLERANCES, found, expected_results(inputs), strict=True):
        assert result.dtype == ((name in ("dq", "dk") and inputs["output_dtype"]) or torch.float32)
        assert relative_error(result.cpu(), expected) <= tolerances[name], name
    return found


@over([replace(TUNED, tier="single"), replace(TUNED, name="many-chunks", lengths=(1203, 638, 4000, 129), tier="full")])
def test_tuned_kernel(backend, case):
    check(backend, case.inputs())


@on(GPUS[0])
def test_dense_batch_on_the_tuned_kernel(backend):
    check(backend, replace(TUNED, lengths=(70, 70), packed=False, output_dtype=None).inputs())


@on(REFERENCE, TURING, GPUS[0], GPUS[2])
def test_general_kernel(backend):
    check(backend, GENERAL.inputs())


@on(REFERENCE, GPUS[0])
def test_float32_keeps_its_accuracy(backend):
    check(backend, FLOAT32.inputs(), dict.fromkeys(TOLERANCES, 2e-5))


def test_reference_is_the_derivative_of_the_pairs():
    x = in_float64(Case("one", (9,), width=5, output_dtype=None).inputs())
    q, k, beta, g = (x[name].requires_grad_() for name in ("q", "k", "beta", "g"))
    decays = (g[0, :, None] - g[0, None]).exp2()
    weights = [x[name][0, :, :, :9].transpose(0, 1).tril() for name in ("dAqk", "dAkk")]
    pairs = zip(weights, (q[0], beta[0, ..., None] * k[0]), strict=True)
    loss = sum(torch.einsum("hij,ihd,jhd,ijhd->", weight, left, k[0], decays) for weight, left in pairs)
    dq, dk, db, dg = torch.autograd.grad(loss, (q, k, beta, g))
    for name, found, added in zip(TOLERANCES, expected_results(x), (dq, dk, db, dg / math.log(2)), strict=True):
        assert relative_error(found, x[name] + added) < 1e-13


def with_decay(case, gate):
    """One chunk that decays by about `gate` a token, with nothing in the sums to hide an error behind."""
    inputs = replace(case, lengths=(case.chunk_size,)).inputs()
    gates = gate * (1 - inputs["g"].abs()) / math.log(2)
    return inputs | {"g": gates.cumsum(1)} | {name: torch.zeros_like(inputs[name]) for name in TOLERANCES}


@on(HOPPER, TURING, GPUS[0])
def test_dg_survives_the_cancellation_of_the_diagonal(backend):
    inputs = with_decay(TUNED if backend.takes(torch.bfloat16) else GENERAL, -5.0)
    *_, dg = check(backend, inputs)
    # Each pair gives to one token what it takes from another, so a chunk's dg sums to zero.
    assert dg.sum(1).norm() <= 1e-5 * dg.norm()


@on(TURING, GPUS[0])
def test_unbounded_gates(backend):
    inputs = with_decay(GENERAL, -0.1)
    inputs["g"][:, 5:] -= 300
    inputs["g"][:, 22:, :, ::2] -= 1000
    check(backend, inputs)


@tuned_kernel
def test_what_lies_above_the_diagonals_is_ignored(backend):
    inputs = replace(TUNED, lengths=(50,)).inputs()
    above = torch.ones(50, 64, dtype=torch.bool).triu(1)[:, None]
    check(backend, inputs | {name: inputs[name].masked_fill(above, math.nan) for name in ("dAqk", "dAkk")})


@tuned_kernel
def test_a_later_gate_leaves_earlier_tokens_alone(backend):
    inputs = with_decay(TUNED, -2.0)
    inputs["dAqk"][:, 21:] = inputs["dAkk"][:, 21:] = 0
    changed = inputs | {"g": torch.cat([inputs["g"][:, :21], inputs["g"][:, 21:] - 1], 1)}
    for first, second in zip(*(backend.run(chunk_kda_bwd_intra, **each) for each in (inputs, changed)), strict=True):
        assert torch.equal(bits(first[:, :21]), bits(second[:, :21]))


@on(REFERENCE, HOPPER, GPUS[0])
@pytest.mark.parametrize("boundaries", [[3, 20, 30], [0, 0]])
def test_tokens_outside_every_sequence_get_zeros(backend, boundaries):
    inputs = replace(TUNED, lengths=(50,)).inputs() | {"cu_seqlens": torch.tensor(boundaries, dtype=torch.int32)}
    for result in check(backend, inputs):
        assert not result[:, : boundaries[0]].any()
        assert not result[:, boundaries[-1] :].any()


@on(REFERENCE, *EMULATORS, GPUS[0], quick=True)
def test_no_tokens(backend):
    inputs = replace(GENERAL, lengths=(0,), packed=True).inputs()
    found = backend.run(chunk_kda_bwd_intra, **inputs, chunk_indices=torch.zeros(0, 2, dtype=torch.int32))
    assert [each.shape for each in found] == [inputs[name].shape for name in TOLERANCES]


@on(GPUS[0])
def test_twenty_repeats_give_the_same_bits(backend):
    inputs = backend.place(replace(TUNED, lengths=(1203, 638, 9000)).inputs())
    first, *others = (backend.run(chunk_kda_bwd_intra, **inputs) for _ in range(20))
    assert all(torch.equal(bits(a), bits(b)) for other in others for a, b in zip(first, other, strict=True))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"chunk_size": 16}, ValueError, "chunk_size: found 16, expected 32 or 64"),
        ({"chunk_size": 32}, ValueError, "dAqk: .* a last axis of chunk_size"),
        ({"chunk_indices": torch.zeros(3)}, ValueError, "chunk_indices: found shape"),
        ({"lower_bound": -6.0}, ValueError, "lower_bound: found -6.0"),
        ({"output_dtype": torch.float16}, TypeError, "output_dtype: found torch.float16"),
        ({"db": torch.zeros(1, 5, 3)}, ValueError, "db: found value head count 3"),
        ({"dAkk": None}, TypeError, "dAkk: found NoneType"),
        (dict.fromkeys("qk", torch.zeros(1, 5, 3, 128, dtype=torch.bfloat16)), ValueError, "a multiple of the 3 heads"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        chunk_kda_bwd_intra(**replace(TUNED, lengths=(5,)).inputs() | changes)
