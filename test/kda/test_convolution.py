"""The short causal convolution and its update. Kernels are judged by the float64 reference, and that by torch's own."""

from dataclasses import dataclass

import torch

from test.backends import assert_close, in_float64, over
from trilith.kda import causal_conv1d, causal_conv1d_update

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


@dataclass(frozen=True)
class Case:
    name: str
    dtype: torch.dtype
    taps: int = 4
    channels: int = 40
    batch: int = 2
    tokens: int = 21
    bounds: tuple[int, ...] | None = None
    state: int | None = None  # its length
    bias: bool = False
    residual: bool = False
    final: bool = False
    activation: str | None = "silu"
    parameters: torch.dtype | None = None  # of the weight, the bias and the state
    tier: str = "single"

    def __str__(self):
        return self.name

    def inputs(self):
        generator = torch.Generator().manual_seed(0)

        def draw(*shape, dtype=self.parameters or self.dtype):
            return torch.randn(shape, generator=generator).to(dtype)

        shape = (1 if self.bounds else self.batch, self.tokens, self.channels)
        count = len(self.bounds) - 1 if self.bounds else self.batch
        x = {"x": draw(*shape, dtype=self.dtype), "weight": draw(self.channels, self.taps) / 2}
        x |= {"bias": draw(self.channels)} if self.bias else {}
        x |= {"residual": draw(*shape, dtype=self.dtype)} if self.residual else {}
        x |= {"initial_state": draw(count, self.channels, self.state)} if self.state is not None else {}
        return x | ({"cu_seqlens": torch.tensor(self.bounds)} if self.bounds else {})


def with_gradients(case, **x):
    """The results, and then the gradients. The results' own gradients are exact in every dtype."""
    x = {name: each.detach().requires_grad_(each.is_floating_point()) for name, each in x.items()}
    y, state = causal_conv1d(**x, activation=case.activation, output_final_state=case.final)
    results = {"y": y} | ({"state": state} if case.final else {})
    generator = torch.Generator().manual_seed(1)
    given = [(torch.randint(-8, 9, each.shape, generator=generator) / 4).to(each) for each in results.values()]
    leaves = {f"d{name}": each for name, each in x.items() if each.requires_grad}
    found = torch.autograd.grad(list(results.values()), list(leaves.values()), given)
    return {name: each.detach() for name, each in results.items()} | dict(zip(leaves, found, strict=True))


RAGGED = (2, 2, 3, 5, 22, 22, 23, 60, 60)  # with empty sequences, short ones, and tokens outside at both ends
EVERYTHING = {"bias": True, "residual": True, "final": True}
CASES = [
    Case("layer", BF16, channels=264, tokens=37, tier="quick"),
    Case("everything", F16, tokens=70, bounds=RAGGED, state=4, parameters=F32, **EVERYTHING),
    Case("odd", F32, taps=3, channels=5, state=2, activation=None, **EVERYTHING),
    Case("long-state", BF16, taps=2, tokens=3, state=7, final=True),
    Case("one-tap", F16, taps=1, channels=1, state=0, final=True, bias=True),
    Case("many-taps", F32, taps=7, channels=6, tokens=70, bounds=RAGGED, final=True),
    Case("most-taps", BF16, taps=16, channels=300, tokens=700, state=64, tier="full", **EVERYTHING),
    Case("wide", BF16, channels=4096, batch=3, tokens=1001, parameters=F32, bias=True, tier="full"),
    Case(
        "wide-packed", F16, channels=1100, tokens=3000, bounds=(*RAGGED, 1999, 2990), state=3, tier="full", **EVERYTHING
    ),
]


@over(CASES)
def test_results_and_gradients(backend, case):
    x = case.inputs()
    found, expected = backend.run(with_gradients, case, **x), with_gradients(case, **in_float64(x))
    for name, each in expected.items():
        assert found[name].dtype == x.get(name[1:], x["x"]).dtype
        assert_close(found[name], each)


UPDATES = [
    Case("token", BF16, channels=264, batch=3, tokens=1, state=4),
    Case("tokens", F16, tokens=6, state=3, bias=True, residual=True, parameters=F32),
    Case("packed", F32, taps=3, channels=5, tokens=12, bounds=(1, 2, 2, 10), state=9, activation=None),
    Case("one-tap", F16, taps=1, tokens=2, state=0),
    Case("wide", BF16, channels=12288, batch=64, tokens=1, state=4, tier="full"),
]


@over(UPDATES)
def test_update_is_the_convolution_from_the_cache(backend, case):
    x = case.inputs()
    expected, state = causal_conv1d(**in_float64(x), activation=case.activation, output_final_state=True)
    x = backend.place(x)
    cache = x.pop("initial_state")
    with backend.selected():
        y, returned = causal_conv1d_update(**x, cache=cache, activation=case.activation)
    assert returned is cache
    assert_close(y, expected)
    assert torch.equal(cache.cpu(), state.to(cache.dtype))
