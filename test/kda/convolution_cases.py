"""Inputs for the short causal convolution, and the check of its results and gradients."""

from dataclasses import dataclass

import torch

from test.backends import assert_close, in_float64
from trilith.kda import causal_conv1d


@dataclass(frozen=True)
class Convolution:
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


def check(backend, case):
    x = case.inputs()
    found, expected = backend.run(with_gradients, case, **x), with_gradients(case, **in_float64(x))
    for name, each in expected.items():
        assert found[name].dtype == x.get(name[1:], x["x"]).dtype
        assert_close(found[name], each)
