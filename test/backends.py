"""Where a test runs: on the PyTorch reference, on the emulator, or on a GPU with one target's code."""

from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from unittest.mock import patch

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import trilith
from test.gpu_memory import A_FEW
from trilith._torch.accuracy import TOLERANCES, relative_error
from trilith.dialect.targets import TARGETS

_CAPABILITIES = {"sm_90a": (9, 0), "sm_80": (8, 0), "sm_75": (7, 5)}


@dataclass(frozen=True)
class Backend:
    kind: str
    target: str | None = None

    def __str__(self):
        return f"{self.kind}-{self.target}" if self.target else self.kind

    @property
    def device(self):
        return "cuda" if self.kind == "gpu" else "cpu"

    def takes(self, dtype):
        return dtype != torch.bfloat16 or self.target is None or "bf16" in TARGETS[self.target].half_types

    def selected(self):
        """The context in which the ops run here."""
        if self.kind == "gpu":
            found, needed = torch.cuda.get_device_capability(), _CAPABILITIES[self.target]
            if found < needed or (self.target == "sm_90a" and found != needed):
                pytest.skip(f"this GPU cannot run {self.target} code")
            return trilith.target(self.target)
        return trilith.emulate(self.target) if self.target else nullcontext()

    def place(self, tree):
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.device), tree)

    def run(self, op, *arguments, **keywords):
        """Calls an op here, and checks that it leaves its inputs as they were."""
        arguments, keywords = self.place((arguments, keywords))
        inputs = [leaf for leaf in tree_leaves((arguments, keywords)) if isinstance(leaf, torch.Tensor)]
        before = [bits(tensor).clone() for tensor in inputs]
        with self.selected():
            results = op(*arguments, **keywords)
        assert all(torch.equal(bits(tensor), old) for tensor, old in zip(inputs, before, strict=True))
        return results


REFERENCE = Backend("reference")
EMULATORS = [Backend("emulator", target) for target in TARGETS]
GPUS = [Backend("gpu", target) for target in _CAPABILITIES]


def parameter(backend, *others, quick=False, marks=()):
    """The emulator's runs are left out of the quick tier unless `quick` is set."""
    marks = [*marks, pytest.mark.gpu] if backend.kind == "gpu" else [*marks]
    if backend.kind == "emulator" and not quick:
        marks.append(pytest.mark.slow)
    return pytest.param(backend, *others, marks=marks, id="-".join(map(str, (*others, backend))))


def on(*backends, quick=False):
    return pytest.mark.parametrize("backend", [parameter(backend, quick=quick) for backend in backends])


everywhere = on(REFERENCE, *EMULATORS, *GPUS)
on_kernels = on(*EMULATORS, *GPUS)


def over(cases):
    """Runs each case on every backend that takes its dtype, as far as its tier allows.

    "quick" and "small" cases run everywhere. "single" ones run on only one of the emulator's targets, taken in turn,
    and "full" ones on GPUs alone.
    """
    parameters = []
    for number, case in enumerate(cases):
        emulators = [backend for backend in EMULATORS if backend.takes(case.dtype)]
        if case.tier == "single":
            emulators = [emulators[number % len(emulators)]]
        backends = [] if case.tier == "full" else [REFERENCE, *emulators]
        backends += [backend for backend in GPUS if backend.takes(case.dtype)]
        marks = [pytest.mark.gpu_memory(A_FEW)] * (case.tier == "full")
        parameters += [parameter(backend, case, quick=case.tier == "quick", marks=marks) for backend in backends]
    return pytest.mark.parametrize(("backend", "case"), parameters)


def bits(tensor):
    """The elements as integers, which are equal even where they spell NaN."""
    return tensor.detach().view({2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def in_float64(tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.double() if tensor.is_floating_point() else tensor, tree)


@contextmanager
def references_everywhere():
    """Within this block the ops run their references on a GPU too, which is quicker for large cases."""
    with (
        patch("trilith._torch.calls.current_target", lambda device: None),
        patch("trilith._torch.registration._runs_the_reference", lambda tensors: True),
    ):
        yield


def assert_close(found, expected, dtype=None):
    """`dtype` is that of the op's inputs, where the result has another."""
    assert found.shape == expected.shape
    assert relative_error(found, expected.to(found.device)) <= TOLERANCES[dtype or found.dtype]


def strided(tensor):
    """The same values with a gap after each."""
    return torch.stack([tensor, torch.ones_like(tensor)], -1)[..., 0]


def permuted(tensor):
    """The same values, stored with the axes in reverse order."""
    order = tuple(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


def misaligned(tensor):
    """The same values, contiguous, one element past an aligned address."""
    return torch.cat([tensor.new_ones(1), tensor.flatten()])[1:].view(tensor.shape)


def rearranged(layout, tree):
    return tree_map_only(torch.Tensor, layout, tree)
