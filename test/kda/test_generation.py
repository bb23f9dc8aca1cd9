"""The layers with a cache."""

import copy

import pytest
import torch

import trilith
from test.kda.layers import BOTH, Passes, make_layer, with_kernels
from trilith._torch.accuracy import relative_error
from trilith.kda import GatedDeltaNet, KimiDeltaAttention
from trilith.nsa import NativeSparseAttention

# Left padding, a hole, a sequence with no token in the second call, and padding in a step.
MASK = torch.tensor([[0, 0, 1, 1, 1, 1, 1, 1, 1], [1, 1, 0, 1, 0, 0, 1, 0, 1], [1] * 9])
CALLS = 4, 2, 1, 1, 1


class FlaCache:
    """The protocol of FLA's: it keeps what it is given, and counts the tokens."""

    def __init__(self):
        self.states, self.seen = [], 0

    def __len__(self):
        return len(self.states)

    def __getitem__(self, layer_idx):
        return self.states[layer_idx]

    def update(self, recurrent_state=None, attn_state=None, conv_state=None, layer_idx=0, offset=1):
        self.states += [None] * (layer_idx + 1 - len(self.states))
        self.states[layer_idx] = {"recurrent_state": recurrent_state, "attn_state": None, "conv_state": conv_state}
        self.seen += offset


def hidden(batch=3, length=9):
    return torch.randn(batch, length, 128).half().double()


def generate(layer, x, cache, mask=None, calls=CALLS):
    """Each call's mask covers the tokens before it too, as a model's does."""
    outputs, seen = [], 0
    for part in x.split(calls, 1):
        seen += part.shape[1]
        outputs.append(layer(part.contiguous(), None if mask is None else mask[:, :seen], cache)[0])
    return torch.cat(outputs, 1)


def addresses(cache):
    return [each.data_ptr() for each in (cache[0]["recurrent_state"], *cache[0]["conv_state"])]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (KimiDeltaAttention, {"conv_bias": True, "lower_bound": -5.0, "allow_neg_eigval": True, "expand_v": 2}),
        (KimiDeltaAttention, {"use_short_conv": False}),
        (GatedDeltaNet, {"conv_size": 1}),
        (GatedDeltaNet, {"use_gate": False, "conv_size": 7}),
    ],
)
@pytest.mark.parametrize("mask", [None, MASK], ids=["whole", "padded"])
@torch.no_grad()
def test_prompts_and_steps_equal_one_call(kind, options, mask):
    layer, x = make_layer(kind, **options).double(), hidden()
    x = x if mask is None else x.masked_fill(mask[..., None] == 0, torch.nan)
    torch.testing.assert_close(generate(layer, x, trilith.Cache(), mask), layer(x, mask)[0])


@with_kernels(emulated=GatedDeltaNet)
@torch.no_grad()
def test_the_kernels_generate(kind, backend):
    layer, x = make_layer(kind), hidden()
    expected = layer.double()(x, MASK)[0]
    with backend.selected():
        found = generate(layer.half().to(backend.device), *backend.place((x.half(), trilith.Cache(), MASK)))
    assert relative_error(found.cpu(), expected) < 0.005


@BOTH
@torch.no_grad()
def test_no_op_of_pytorch_passes_over_a_step(kind):
    layer, x, cache = make_layer(kind).to("meta"), torch.empty(37, 1, 128, device="meta"), trilith.Cache()
    masks = None, torch.ones(37, 1, device="meta").bool()
    with Passes(tokens=37) as passes:
        for mask in masks * 2:
            layer(x, mask, cache)
    assert passes.found == []


@pytest.mark.parametrize("hooked", [False, True])
@torch.no_grad()
def test_flas_cache_gets_flas_states_and_steps_update_them_in_place(hooked):
    layer, x, cache = make_layer(KimiDeltaAttention, expand_v=2).double(), hidden(), FlaCache()
    if hooked:
        layer.k_conv1d.register_forward_hook(lambda *_: None)
    prompts, before = layer(x[:, :6], past_key_values=cache, use_cache=True)[0], addresses(cache)
    torch.testing.assert_close(torch.cat([prompts, generate(layer, x[:, 6:], cache, calls=1)], 1), layer(x)[0])
    assert (cache.seen, addresses(cache), cache[0]["recurrent_state"].shape) == (9, before, (3, 2, 32, 16))
    torch.testing.assert_close(cache[0]["conv_state"][2], layer.v_proj(x)[:, -4:].mT)


@BOTH
@torch.no_grad()
def test_packed_prompts_go_on_as_a_batch(kind):
    layer, x, cache = make_layer(kind).double(), hidden(2, 5), trilith.Cache()
    layer(torch.cat([x[:1, :2], x[1:, :3]], 1), past_key_values=cache, cu_seqlens=torch.tensor([0, 2, 5]))
    layer(x[:1, 2:4], past_key_values=cache, cu_seqlens=torch.tensor([0, 2, 2]))
    found = layer(torch.stack([x[0, 4:], x[1, 3:4]]), past_key_values=cache)[0]
    torch.testing.assert_close(found[:, 0], layer(x)[0][[0, 1], [4, 3]])


@torch.no_grad()
def test_beams_and_new_prompts_keep_the_caches_memory():
    layers = [make_layer(GatedDeltaNet, layer_idx=2).double(), make_layer(KimiDeltaAttention).double()]
    x, cache = hidden(3, 5), trilith.Cache()

    def model(x, cache=None):
        for layer in layers:
            x = layer(x, past_key_values=cache)[0]
        return x

    model(hidden(3, 2), cache)
    before = addresses(cache)
    cache.reset()
    model(x[:, :3], cache)
    for position, beams in ((3, [2, 0, 0]), (4, [1, 2])):
        assert addresses(cache) == before
        cache.reorder_cache(torch.tensor(beams))
        x = torch.cat([x[beams, :position], x[: len(beams), position:]], 1)
        found = model(x[:, position : position + 1], copy.deepcopy(cache) if position == 4 else cache)
        torch.testing.assert_close(found[:, 0], model(x)[:, position])


@BOTH
def test_gradients_flow_through_the_cache(kind):
    layer, x = make_layer(kind).double(), hidden().requires_grad_()
    outputs = generate(layer, x, trilith.Cache(), MASK), layer(x, MASK)[0]
    torch.testing.assert_close(
        *(torch.autograd.grad(each.square().sum(), [x, *layer.parameters()]) for each in outputs)
    )


def test_a_step_without_gradients_cuts_the_cache_off_from_its_past():
    layer, x, cache = make_layer(GatedDeltaNet).double(), hidden().requires_grad_(), trilith.Cache()
    layer(x[:, :7], past_key_values=cache)
    with torch.no_grad():
        layer(x[:, 7:8], past_key_values=cache)
    (gradient,) = torch.autograd.grad(layer(x[:, 8:], past_key_values=cache)[0].sum(), x)
    assert gradient[:, 8].any() and not gradient[:, :8].any()


@pytest.mark.slow
@torch.no_grad()
def test_torch_compile_makes_one_graph_of_every_step():
    layer, x, cache = make_layer(KimiDeltaAttention).double(), hidden(), trilith.Cache()
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    outputs = [compiled(x[:, :6], MASK[:, :6], cache)[0]]
    before = addresses(cache)
    for position in range(6, 9):
        with torch.compiler.set_stance("default" if position == 6 else "fail_on_recompile"):
            outputs.append(compiled(x[:, position, None].clone(), MASK[:, position, None].clone(), cache)[0])
    torch.testing.assert_close(torch.cat(outputs, 1), layer(x, MASK)[0])
    assert addresses(cache) == before


@pytest.mark.gpu
@BOTH
@torch.no_grad()
def test_a_captured_step_serves_one_prompt_after_another(kind):
    layer, cache, graph = make_layer(kind).half().cuda(), trilith.Cache(), torch.cuda.CUDAGraph()
    token, is_token = hidden(3, 1).half().cuda(), MASK[:, :1].cuda()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        for _ in ("states", "warm-up"):
            layer(token, is_token, cache)
    with torch.cuda.graph(graph, stream=stream):
        output = layer(token, is_token, cache)[0]
    for x in (hidden(), hidden()):
        cache.reset()
        found = [layer(x[:, :6].half().cuda(), MASK[:, :6].cuda(), cache)[0]]
        for position in range(6, 9):
            token.copy_(x[:, position, None]), is_token.copy_(MASK[:, position, None])
            graph.replay()
            found.append(output.clone())
        assert relative_error(torch.cat(found, 1).cpu(), make_layer(kind).double()(x, MASK)[0]) < 0.005


@torch.no_grad()
def test_a_cache_that_cannot_serve_is_refused_before_it_changes():
    class Replaced(KimiDeltaAttention):
        def attend(self, q, k, v, g, beta, cu_seqlens):
            return v

    layer, x, cache = make_layer(KimiDeltaAttention), hidden().float(), trilith.Cache()
    layer(x, past_key_values=cache)
    before = copy.deepcopy(cache[0])
    for call, message in [
        (lambda: layer(x, past_key_values=[]), "past_key_values: found list"),
        (lambda: layer(x[:2], past_key_values=cache), "past_key_values: found 3 sequences, expected the 2"),
        (lambda: layer(x, MASK[:, 1:], cache), r"attention_mask: found shape \[3, 8\]"),
        (lambda: make_layer(KimiDeltaAttention, layer_idx=None)(x, past_key_values=cache), "layer_idx: found None"),
        (
            lambda: make_layer(Replaced, num_heads=1, num_v_heads=2)(x, past_key_values=cache),
            "past_key_values: .*attend",
        ),
        (lambda: cache.reorder_cache(torch.zeros(3)), "beam_idx: found torch.float32"),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"^{message}"):
            call()
    torch.testing.assert_close(cache[0], before)


@pytest.mark.parametrize(
    "make", [lambda: make_layer(KimiDeltaAttention), lambda: NativeSparseAttention(128, 2, 1, 16, layer_idx=0)]
)
@torch.no_grad()
def test_a_place_in_a_cache_belongs_to_one_layer_and_its_copies(make):
    first, second, x, cache = make(), make(), hidden(1, 2).float(), trilith.Cache()
    for layer in (first, first, copy.deepcopy(first)):
        layer(x, past_key_values=cache)
    with pytest.raises(ValueError, match=r"^layer_idx: found 0, which another layer has"):
        second(x, past_key_values=cache)
    second(x, past_key_values=(handed := copy.deepcopy(cache)))
    with pytest.raises(ValueError, match=r"^layer_idx: found 0, which another layer has"):
        first(x, past_key_values=handed)
    cache.reset()
    second(x, past_key_values=cache)
