"""Patched models run the kernels, and give what transformers' own code gives on the CPU."""

import copy

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import trilith
from test.backends import Backend, on
from test.integrations.transformers import tiny
from test.launches import watch_launches
from trilith._torch.accuracy import relative_error

MODEL_TYPES = ("kimi_linear", "bailing_hybrid", "glm5_next", "qwen3_5")
EMULATOR, GPU = Backend("emulator", "sm_80"), Backend("gpu", "sm_90a")  # One target, so that they share programs.
WAYS = {"padded": {}, "beams": {"num_beams": 2}, "static": {"cache_implementation": "static", "disable_compile": True}}


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels of each program that has run."""
    programs = []
    watch_launches(monkeypatch, lambda _, kernels: programs.append(kernels))
    return programs


def patched(backend, model_type, model, work, **inputs):
    trilith.patch_transformers(model_type)
    with backend.selected():
        return work(copy.deepcopy(model).to(backend.device), **backend.place(inputs))


def count(launched, word):
    return sum(any(word in kernel for kernel in kernels) for kernels in launched)


@on(EMULATOR, GPU)
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_training(backend, model_type, launched):
    model, prompts = tiny.build(model_type), tiny.prompts(150 if backend is GPU else 12, 5)
    expected = tiny.train(model, **prompts)
    tiny.assert_same(patched(backend, model_type, model, tiny.train, **prompts), expected)
    for word in ("convolve", "scan", "gated_norm"):
        kernels = [kernel for kernels in launched for kernel in kernels if word in kernel]
        assert {"backward" in kernel for kernel in kernels} == {False, True}


@on(EMULATOR, GPU)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_generation(backend, model_type, way, launched):
    model, inputs = tiny.build(model_type), tiny.prompts(6, 2) | WAYS[way]
    expected = tiny.generate(model, **inputs)
    tiny.assert_same(patched(backend, model_type, model, tiny.generate, **inputs), expected)
    assert (count(launched, "scan"), count(launched, "recurrent")) == (1, 2)


@on(GPU)
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_bfloat16_is_as_exact_as_transformers_own(backend, model_type):
    """A padding token may see no key. Only PyTorch's plain attention gives it zeros on a GPU too, as on the CPU."""

    def logits_and_gradients(logits, **gradients):
        return logits.cpu(), torch.cat([each.cpu().flatten() for each in gradients.values()])

    model, prompts = tiny.build(model_type).bfloat16(), tiny.prompts(150, 5)
    with sdpa_kernel(SDPBackend.MATH):
        runs = [tiny.train(each, **prompts) for each in (copy.deepcopy(model).float(), model)]
        runs.append(patched(backend, model_type, model, tiny.train, **prompts))
    for exact, theirs, ours in zip(*(logits_and_gradients(**run) for run in runs), strict=True):
        assert relative_error(ours, exact) < 2 * relative_error(theirs, exact)


@on(GPU)
def test_the_cuda_graphs_that_generate_compiles_for_a_static_cache(backend, launched):
    model, prompts = tiny.build("qwen3_5"), tiny.prompts(6, 2) | {"count": 8}
    expected = tiny.generate(model, **prompts)
    found = patched(backend, "qwen3_5", model, tiny.generate, **prompts, cache_implementation="static")
    tiny.assert_same(found, expected)
    assert 0 < count(launched, "recurrent") < 7  # The other steps were replayed.
