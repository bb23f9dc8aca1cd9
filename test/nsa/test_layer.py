"""The `NativeSparseAttention` module."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import trilith
from test.backends import EMULATORS, GPUS, on
from trilith._torch.accuracy import relative_error
from trilith.nsa import NativeSparseAttention, PagedCache, parallel_nsa

SIZES = {"block_size": 2, "block_counts": 4, "window_size": 3}


@pytest.fixture
def layer():
    torch.manual_seed(0)
    return NativeSparseAttention(10, 4, 2, 6, qkv_bias=True, rope_theta=100.0, layer_idx=1, **SIZES).double()


def states(*shape):
    return torch.randn(*shape, 10, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("bias", [False, True])
def test_loads_the_state_dict_of_fla(bias):
    """The names and shapes are those of fla.layers.NativeSparseAttention with its defaults."""
    shapes = {"q_proj": (4096, 2048), "k_proj": (256, 2048), "v_proj": (256, 2048), "g_proj": (192, 2048)}
    state = {f"{name}.weight": shape for name, shape in (shapes | {"o_proj": (2048, 4096)}).items()}
    if bias:
        state |= {f"{name}_proj.bias": shapes[f"{name}_proj"][:1] for name in "qkv"}
    with torch.device("meta"):
        loaded = NativeSparseAttention(qkv_bias=bias).load_state_dict(
            {name: torch.empty(state[name]) for name in state}
        )
    assert loaded == ([], [])


def test_rotates_the_halves_of_a_head_and_reads_three_gates_for_each(layer):
    x = states(2, 15)
    turns = torch.polar(
        torch.ones(()).double(), torch.arange(15)[:, None, None] * 100 ** -(torch.arange(3).double() / 3)
    )

    def rotated(heads):
        turned = torch.complex(heads[..., :3], heads[..., 3:]) * turns
        return torch.cat([turned.real, turned.imag], -1)

    q, k, v = (projection(x).view(2, 15, -1, 6) for projection in (layer.q_proj, layer.k_proj, layer.v_proj))
    gates = [layer.g_proj(x)[..., branch::3].sigmoid() for branch in range(3)]
    output, weights, cache = layer(x)
    torch.testing.assert_close(
        output, layer.o_proj(parallel_nsa(rotated(q), rotated(k), v, *gates, **SIZES).flatten(2))
    )
    assert weights is cache is None


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_packed_sequences_restart_their_positions(layer, dtype):
    x = states(1, 20)
    packed, *_ = layer(x, cu_seqlens=torch.tensor([0, 7, 7, 20], dtype=dtype))
    torch.testing.assert_close(packed, torch.cat([layer(part)[0] for part in x.split([7, 13], 1)], 1))


def test_padding_may_stand_anywhere_and_hold_anything(layer):
    x, mask = states(3, 16), torch.ones(3, 16, dtype=torch.int64)
    mask[0, :3], mask[1, 11:], mask[2, 5:8] = 0, 0, 0
    output, *_ = layer(x.masked_fill(mask[..., None] == 0, torch.nan), mask)
    for found, tokens, real in zip(output, x, mask.bool(), strict=True):
        torch.testing.assert_close(found[real], layer(tokens[None, real])[0][0])
        assert not found[~real].any()


def cache_for(batch, max_length=32, block_size=2):
    return PagedCache(batch, max_length, 2, 6, block_size=block_size, dtype=torch.float64)


def test_generates_from_a_cache_what_one_pass_gives(layer):
    x, cache = states(2, 24), cache_for(2)
    layer.prefill(states(2, 5).flip(0), cache)  # Earlier requests leave nothing behind.
    parts = [layer.prefill(x[:, :13], cache)]
    for tokens in x[:, 13:].split([1, 1, 4, 5], 1):
        output, _, returned = layer(tokens, past_key_values=cache)
        parts.append(output)
    assert returned is cache and cache.lengths.tolist() == [24, 24]
    torch.testing.assert_close(torch.cat(parts, 1), layer(x)[0])


def test_padding_takes_no_place_in_a_cache(layer):
    x, mask, cache = states(3, 20), torch.ones(3, 20, dtype=torch.int64), cache_for(3)
    mask[0, :5], mask[1, 9:13], mask[2, 15:17] = 0, 0, 0
    parts = [layer.prefill(x[:, :12], cache, mask[:, :12])]
    parts += [layer(x[:, span], mask[:, span], cache)[0] for span in (slice(12, 13), slice(13, 18), slice(18, 20))]
    assert cache.lengths.tolist() == [15, 16, 18]
    torch.testing.assert_close(torch.cat(parts, 1), layer(x, mask)[0])


@pytest.mark.parametrize("max_length", [None, 24])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_search_with_beams_and_left_padding_gives_what_one_pass_gives(layer, max_length, mode):
    """Without `max_length` the cache grows several times. As in transformers, each mask covers all tokens so far."""
    cache, generator = trilith.Cache(max_length), torch.Generator().manual_seed(2)
    for batch in (2, 3):
        x, mask = states(batch, 5), (torch.arange(5) >= torch.arange(batch)[:, None] * 2).long()
        with mode():
            cache.reset()
            torch.testing.assert_close(layer(x, mask, cache)[0], layer(x, mask)[0])
            for count, beams in [(4, [0, 0, 1, 1]), (1, [1, 1, 3, 2]), (1, [3, 0, 0, 1]), (12, [2, 1]), (1, [1, 0])]:
                cache.reorder_cache(torch.tensor(beams))
                new = torch.randn(len(beams), count, 10, dtype=torch.float64, generator=generator)
                x, mask = torch.cat([x[beams], new], 1), torch.nn.functional.pad(mask[beams], (0, count), value=1)
                torch.testing.assert_close(layer(new, mask, cache)[0], layer(x, mask)[0][:, -count:])


def test_a_cache_that_moves_drops_no_gradient():
    prompt, cache = torch.randn(1, 2, 1, 4, requires_grad=True), PagedCache(1, None, 1, 4, block_size=2)
    cache.append(prompt, prompt)
    with torch.no_grad():
        cache.append(*torch.randn(2, 1, 3, 1, 4))
    with pytest.raises(NotImplementedError, match="no backward kernels"):
        cache.attend(torch.randn(1, 1, 1, 4), torch.ones(1, 1, 1)).sum().backward()


def test_an_exported_graph_refuses_a_cache_that_grows(layer):
    layer(states(1, 3), past_key_values=(cache := trilith.Cache()))
    with pytest.raises(ValueError, match="max_length: found None, expected a number"):
        trilith.compile(lambda x: layer(x.double(), None, cache)[0], torch.ones(1, 1, 10), target="sm_80")


class PassesOverActivations(TorchDispatchMode):
    """Notes PyTorch's kernels that read or write floats. Views and allocations are none, but a hidden copy is one."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        results, name = op(*arguments, **keywords or {}), op.overloadpacket.__name__
        tensors = [each for each in tree_leaves((arguments, results)) if isinstance(each, torch.Tensor)]
        is_kernel = op.namespace == "aten" and not (op.is_view or name == "_unsafe_view" or "empty" in name)
        floats = [each for each in tensors if each.is_floating_point() and each.numel()]
        is_copied = op.namespace == "trilith" and not all(each.is_contiguous() for each in floats)
        if is_copied or (is_kernel and floats):
            self.names.add(name)
        return results


@on(EMULATORS[1], GPUS[0])
def test_pytorch_only_multiplies_matrices_and_adds_gradients(backend):
    """The sizes are those of the test under autocast, whose kernels these are."""
    layer = NativeSparseAttention(32, 16, 1, 32, block_size=16, block_counts=4, window_size=24, layer_idx=0)
    layer, exact = layer.half().to(backend.device), copy.deepcopy(layer).cpu().double()
    x, upstream = torch.randn(2, 2, 7, 32).half().to(backend.device)
    mask, cache = backend.place(torch.arange(7) >= torch.tensor([[0], [3]])), trilith.Cache(max_length=16)
    prompts, token = x[:, :6].clone(), x[:, 6:].clone()
    with backend.selected():
        with PassesOverActivations() as training:
            output = layer(x.requires_grad_(), mask)[0]
            gradients = torch.autograd.grad(output, [x, *layer.parameters()], upstream)
        with PassesOverActivations() as generating, torch.no_grad():
            generated = layer(prompts, mask[:, :6], cache)[0], layer(token, mask, cache)[0]
    assert training.names - {"add_", "add"} == generating.names == {"mm"}
    expected = exact(wide := x.detach().cpu().double().requires_grad_(), mask.cpu())[0]
    wanted = expected, expected, torch.autograd.grad(expected, wide, upstream.cpu().double())[0]
    for found, right in zip((output, torch.cat(generated, 1), gradients[0]), wanted, strict=True):
        assert relative_error(found.cpu(), right) <= 0.005


@on(EMULATORS[1], GPUS[0])
def test_trains_on_the_kernels_under_autocast(backend):
    torch.manual_seed(0)
    # Every block fits in a list, so rounding cannot change the choice.
    layer = NativeSparseAttention(32, 16, 1, 32, block_size=16, block_counts=4, window_size=24)
    exact, x = copy.deepcopy(layer).double(), torch.randn(1, 18, 32)
    with backend.selected(), torch.autocast(backend.device, torch.float16):
        output, *_ = layer.to(backend.device)(x.to(backend.device))
    output.float().square().sum().backward()
    exact(x.double())[0].square().sum().backward()
    for found, expected in zip(layer.parameters(), exact.parameters(), strict=True):
        assert relative_error(found.grad.cpu(), expected.grad) <= 0.01


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: NativeSparseAttention(num_kv_heads=5), "num_heads: found 64, expected a multiple of the 5"),
        (lambda _: NativeSparseAttention(head_dim=7), "head_dim: found 7, expected an even number"),
        (lambda _: NativeSparseAttention(block_counts=0), "block_counts: found 0"),
        (lambda layer: layer(states(4)), r"hidden_states: found shape \[4, 10\]"),
        (lambda layer: layer(states(1, 4), torch.ones(1, 4, 4)), r"attention_mask: found shape \[1, 4, 4\]"),
        (lambda layer: layer(states(1, 4), torch.ones(1, 4), cu_seqlens=torch.tensor([0, 4])), "have no padding"),
        (lambda layer: layer(states(1, 4), past_key_values=[]), "past_key_values: found list"),
        (lambda layer: layer.prefill(states(1, 4), cache_for(2)), r"block size of \(2, 2\), expected \(1, 2\)"),
        (lambda layer: layer.prefill(states(1, 4), cache_for(1, block_size=4)), r"block size of \(1, 4\)"),
        (lambda layer: layer.prefill(states(1, 33), cache_for(1)), "found 33 tokens, expected at most the cache's 32"),
        (lambda layer: layer(states(1, 4), None, cache_for(1), cu_seqlens=torch.tensor([0, 4])), "cu_seqlens: found"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_named(layer, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(layer)
