"""A `PagedCache` loses no token and no gradient without saying so."""

import copy
import weakref

import pytest
import torch

import trilith
from test.backends import EMULATORS, GPUS, REFERENCE, assert_close, bits, on
from trilith import nsa

NO_BACKWARD = "has no backward kernels"


@pytest.fixture
def layer():
    torch.manual_seed(0)
    return nsa.NativeSparseAttention(8, 2, 1, 8, block_size=4, block_counts=4, window_size=3)


def cache_for(batch, capacity=8, device="cpu"):
    return nsa.PagedCache(batch, capacity, 1, 8, block_size=4, device=device)


def contents(cache):
    return [bits(each).tolist() for each in cache.tensors]


@on(REFERENCE, EMULATORS[1], GPUS[0])
@torch.no_grad()
def test_padding_takes_no_room_even_during_its_call(backend, layer):
    """The prompts are wider than the cache, and the first request ends on its last row."""
    mask = torch.tensor([[0, 0, 1, 1, 1, 0, 1, 1, 1, 0, 1, 0, 1, 0, 0], [1, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 0, 1, 1]])
    x = torch.randn(2, 15, 8).masked_fill(mask[..., None] == 0, torch.nan)
    expected, _, _ = copy.deepcopy(layer).double()(x.double(), mask)
    (x, mask), cache, layer = backend.place((x, mask)), cache_for(2, 8, backend.device), layer.to(backend.device)
    with backend.selected():
        parts = [layer.prefill(x[:, :9], cache, mask[:, :9])]
        parts += [layer(x[:, span], mask[:, span], cache)[0] for span in (slice(9, 13), slice(13, 15))]
    assert cache.lengths.tolist() == [8, 7]
    assert_close(torch.cat(parts, 1), expected)


@on(REFERENCE, EMULATORS[1])
@pytest.mark.parametrize(
    "overflow",
    [
        lambda layer, cache: cache.append(*torch.randn(2, 2, 3, 1, 8)),
        lambda layer, cache: layer(torch.randn(2, 3, 8), past_key_values=cache),
        lambda layer, cache: layer(torch.randn(2, 3, 8), torch.tensor([[1, 0, 0], [1, 1, 1]]), cache),
        lambda layer, cache: layer.prefill(torch.randn(2, 9, 8), cache, torch.arange(9) < torch.tensor([[2], [9]])),
    ],
    ids=["append", "step", "padded-step", "padded-prefill"],
)
def test_cpu_tensors_show_an_overflow_which_leaves_the_cache_as_it_was(backend, layer, overflow):
    cache = cache_for(2)
    with backend.selected():
        cache.append(*torch.randn(2, 2, 6, 1, 8))
        before = contents(cache)
        with pytest.raises(ValueError, match=r"lengths: found 9 for request \d, expected from 0 to the 8 tokens"):
            overflow(layer, cache)
    assert contents(cache) == before


def test_shapes_show_an_overflow():
    with pytest.raises(ValueError, match="k: found 9 tokens, expected at most the 8 that the cache holds"):
        cache_for(1, device="meta").append(*torch.empty(2, 1, 9, 1, 8, device="meta"))


def test_a_rollback_past_the_start_is_not_hidden_by_the_next_tokens():
    cache = cache_for(1)
    cache.lengths -= 2
    with pytest.raises(ValueError, match="lengths: found -2"):
        cache.append(*torch.randn(2, 1, 3, 1, 8))


@on(EMULATORS[1], GPUS[0])
def test_an_overflow_that_no_one_can_read_gives_nan_until_it_is_taken_back(backend):
    """A compiled program reads nothing on the host."""
    x, cache = torch.randn(2, 10, 1, 8, device=backend.device), cache_for(2, 8, backend.device)
    gate = x[..., 0]

    def step(x, gate, *tensors):
        nsa.append_to_pages(x, x, *tensors, 4)
        return nsa.paged_nsa(x, *tensors, gate, block_size=4)

    with backend.selected():
        program = trilith.compile(step, x[:, :6], gate[:, :6], *cache.tensors)
        cache.lengths += 6
        program(x[:, :6], gate[:, :6], *cache.tensors)
        cache.lengths.copy_(torch.tensor([10, 0]))
        output = program(x[:, 6:], gate[:, 6:], *cache.tensors)
        assert output[0].isnan().all() and not output[1].any()
        cache.lengths.copy_(torch.tensor([8, 6]))
        output = cache.attend(x[:, 7:8], gate[:, 7:8])
    for request, length in enumerate((8, 6)):
        q, keys, g_cmp = (each[request, None].double().cpu() for each in (x[:, 7:8], x[:, :length], gate[:, 7:8]))
        assert_close(output[request, None], nsa.parallel_nsa(q, keys, keys, g_cmp, block_size=4))


def _step(layer, x, cache):
    return layer(x, past_key_values=cache)[0]


def _prefill(layer, x, cache):
    return layer.prefill(x, cache)


@pytest.mark.parametrize("call", [_step, _prefill])
@pytest.mark.parametrize("wanted", ["x", "q_proj", "k_proj", "v_proj", "g_proj"])
def test_a_backward_pass_through_a_cached_layer_raises(layer, call, wanted):
    x = torch.randn(1, 5, 8)
    layer.requires_grad_(False)
    source = (x if wanted == "x" else getattr(layer, wanted).weight).requires_grad_()
    loss = call(layer, x, cache_for(1)).sum() + source.sum()
    with pytest.raises(NotImplementedError, match=NO_BACKWARD):
        torch.autograd.grad(loss, source)


def test_a_backward_pass_raises_under_torch_compile(layer):
    """In the second step, only the cached tokens need a gradient."""
    torch.compiler.reset()
    step, cache = torch.compile(_step, backend="aot_eager", fullgraph=True), cache_for(1)
    prompt = torch.randn(1, 3, 8, requires_grad=True)
    for x in (prompt, torch.randn(1, 3, 8)):
        output = step(layer.requires_grad_(False), x, cache)
        with pytest.raises(NotImplementedError, match=NO_BACKWARD):
            torch.autograd.grad(output.sum() + prompt.sum(), prompt)


@pytest.mark.parametrize("write", [_step, _prefill, lambda layer, x, cache: cache.append(x[:, :, None], x[:, :, None])])
@pytest.mark.parametrize("read", [_step, lambda layer, x, cache: cache.attend(x[:, :, None], x[..., :1])])
def test_a_backward_pass_raises_if_only_earlier_tokens_need_a_gradient(layer, write, read):
    prompt, cache = torch.randn(1, 5, 8, requires_grad=True), cache_for(1)
    write(layer.requires_grad_(False), prompt, cache)
    with torch.no_grad():
        _step(layer, torch.randn(1, 1, 8), cache)
    with pytest.raises(NotImplementedError, match=NO_BACKWARD):
        torch.autograd.grad(read(layer, torch.randn(1, 1, 8), cache).sum() + prompt.sum(), prompt)


def test_a_cache_filled_outside_no_grad_can_be_copied(layer):
    cache, x = cache_for(1), torch.randn(1, 5, 8)
    layer.prefill(x, cache)
    twin = copy.deepcopy(cache)
    assert torch.equal(_step(layer, x[:, :1], twin), _step(layer, x[:, :1], cache))


def test_generation_outside_no_grad_keeps_no_earlier_activations(layer):
    cache, x = cache_for(1), torch.randn(1, 5, 8)
    activations = weakref.ref(x.untyped_storage())
    layer.prefill(x, cache)
    del x
    assert _step(layer, torch.randn(1, 1, 8), cache).isfinite().all()
    assert activations() is None
