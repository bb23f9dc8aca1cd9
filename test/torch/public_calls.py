"""A call of every public op and layer, at any batch size and length, for the tests that must leave none out."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from test.backends import assert_close
from test.dspark.draft_cases import Draft
from test.dspark.markov_cases import Markov
from test.kda import cases as kda_cases
from test.kda.convolution_cases import Convolution
from test.kda.step_cases import draw_step
from test.nsa import cases as nsa_cases
from test.nsa import paged_cases
from test.nsa.general_paged_cases import NEW, GeneralCase, GeneralProblem
from trilith import dspark, kda, nsa
from trilith.dialect.nsa.decoding import GENERAL_CACHES


@dataclass(frozen=True)
class Call:
    """`make` takes a `Size` and gives the keywords. The length of a DSpark draft is static, and stays as it is."""

    name: str
    public: tuple[object, ...]  # the op, or the classes, that it stands for
    function: Callable
    make: Callable
    packed: bool = False
    trains: bool = False

    def __str__(self):
        return self.name + "-packed" * self.packed

    @property
    def is_op(self):
        return all(map(inspect.isfunction, self.public)) and self.function is not _apply

    def arguments(self, batch=2, length=37):
        torch.manual_seed(0)
        lengths = tuple(length + 3 * number * self.packed for number in range(batch))
        return self.make(SimpleNamespace(batch=batch, length=length, lengths=lengths, packed=self.packed))


def trainable(arguments, leaf=lambda tensor: tensor.detach().requires_grad_()):
    """But for caches and pools: torch lets nothing update a leaf that needs a gradient."""
    if not isinstance(arguments, dict):
        return tree_map_only(torch.Tensor, lambda each: leaf(each) if each.is_floating_point() else each, arguments)
    kept = (*_CACHE, *GENERAL_CACHES, "cache", "state", "conv_state", "intermediate_states", "snapshots", "out")
    kept += ("initial_state",) * ("ssm_state_indices" in arguments or "conv_state_indices" in arguments)
    return {name: value if name in kept else trainable(value, leaf) for name, value in arguments.items()}


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def step(call, function, arguments):
    """The results of a call, the arguments as it leaves them and, if it trains, the gradients of all of them."""
    results = tensors(function(**arguments))
    if not (outputs := [each for each in results if each.requires_grad and call.trains]):
        return [*results, *tensors(arguments)]
    layers = [each for each in arguments.values() if isinstance(each, torch.nn.Module)]
    inputs = [each for each in tensors([arguments, [list(each.parameters()) for each in layers]]) if each.requires_grad]
    upstream = [torch.full_like(each, 0.5) for each in outputs]
    return [*results, *tensors(arguments), *torch.autograd.grad(outputs, inputs, upstream)]


def place(arguments, device):
    for value in arguments.values():
        if isinstance(value, nsa.PagedCache | nsa.GeneralPagedCache):
            vars(value).update(place(vars(value), device))
    moved = tree_map_only(torch.Tensor, lambda each: each.to(device), arguments)
    return tree_map_only(torch.nn.Module, lambda each: each.to(device), moved)


def assert_all_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        if ours.is_floating_point():
            assert_close(ours, theirs.double(), torch.float16)
        else:
            assert torch.equal(ours, theirs)


def _pick(arguments, *names):
    return {name: arguments[name] for name in names}


def _nsa(size, **options):
    rows = {"keys": size.lengths} if size.packed else {"batch": size.batch, "keys": size.length}
    return nsa_cases.Case(heads=(4, 2), widths=(16, 16), **rows, **options).arguments()


def _branch(size, *names):
    return _pick(_nsa(size, given_lists=True), "q", "k", "v", "cu_seqlens", *names)


def _compressed(size):
    found = _branch(size, "block_size")
    pooled = {name: nsa.compress(found[name], 16, cu_seqlens=found["cu_seqlens"]) for name in "kv"}
    return found | pooled | {"key_length": found["k"].shape[1]}


def _selection(size):
    found = _compressed(size)
    _, found["lse"] = nsa.compressed_attention(**found)
    del found["v"]
    return found | {"block_counts": 4}


def _pooling(size):
    found = _nsa(size)
    return {"x": found["k"], **_pick(found, "block_size", "cu_seqlens")}


def _rotation(size):
    found = _nsa(size)
    return {"x": found["q"], "offsets": torch.arange(size.batch) * 1000, "cu_seqlens": found["cu_seqlens"]}


def _terms(size):
    found = _nsa(size)
    return {"branches": [found["q"], -found["q"]], "gates": [found["g_cmp"], found["g_slc"]]}


_CACHE = ("key_pages", "value_pages", "pooled_keys", "pooled_values", "page_table", "lengths")


def _paged(size, appending):
    new = tuple(range(1, size.batch + 1)) if size.packed else 1
    problem = paged_cases.Problem(paged_cases.Case("", size.lengths, new))
    if appending:
        found = dict(zip(("k", "v", *_CACHE), problem.append_arguments(), strict=True)) | {"block_size": 16}
    else:
        problem.append()
        names = ("q", *_CACHE, *nsa_cases.GATES)
        found = dict(zip(names, problem.attention_arguments(), strict=True)) | problem.case.options
    return tree_map_only(torch.Tensor, torch.nan_to_num, found) | {"cu_seqlens": problem.cu_seqlens}


def _cached(size):
    cache = nsa.PagedCache(size.batch, size.length + 1, 2, 16, block_size=16, dtype=torch.float16)
    for each in cache.tensors[:4]:
        each.zero_()
    found = _nsa(size)
    cache.append(found["k"][:, 1:], found["v"][:, 1:])
    return {"cache": cache} | {name: found[name][:, :1].clone() for name in ("q", "k", "v", "g_cmp")}


def _decode_with_cache(cache, q, k, v, g_cmp):
    cache.append(k, v)
    return cache.attend(q, g_cmp, block_counts=4), cache.lengths.clone()


def _general_paged(size, appending):
    problem = GeneralProblem(GeneralCase("", size.lengths, tuple(range(2, size.batch + 2)) if size.packed else 2))
    if not appending:
        problem.append()
    found = problem.append_arguments() if appending else problem.attention_arguments()
    return tree_map_only(torch.Tensor, torch.nan_to_num, found)


def _general_cached(size):
    sizes = {"block_size": 16, "entry_length": 8, "stride": 4, "dtype": torch.float16}
    cache, found = nsa.GeneralPagedCache(size.batch, size.length + 1, 2, 16, **sizes), _nsa(size, entries=(8, 4))
    for each in cache.tensors[:6]:
        each.zero_()
    cache.append(*(found[name] for name in NEW))
    return {"cache": cache} | {name: found[name][:, :1].clone() for name in ("q", *NEW, *nsa_cases.GATES)}


def _decode_with_general_cache(cache, q, g_cmp, g_slc, g_swa, **new):
    cache.append(**new)
    return cache.attend(q, g_cmp, g_slc, g_swa, block_counts=4, batch_invariant=True), cache.lengths.clone()


def _kda(size, **options):
    widths = {"key_width": 16, "value_width": 16, "heads": 2, "value_heads": 2}
    lengths = tuple(length // 6 for length in size.lengths)  # The reference takes a step for each token.
    return kda_cases.Case("", lengths, size.packed, **widths, **options).inputs()


def _kda_pooled(size, **options):
    return _kda(size, **options) | {"ssm_state_indices": torch.arange(size.batch).flip(0)}


def _verifying(op, pooled, pool, like=None):
    """The op on a tree of drafts, with an `out` like an argument. Its results are what it writes."""

    def make(size):
        found = pooled(size)
        count, *state = found[pool].shape
        trees = {"intermediate_state_indices": torch.arange(count) + 1, "parents": torch.full((count, 2), -1)}
        out = {"out": torch.zeros_like(found[like])} if like else {}
        return found | trees | out | {"intermediate_states": found[pool].new_zeros(count + 1, 2, *state)}

    def verify(**arguments):
        return op(**arguments)[0], arguments["intermediate_states"]

    return Call(f"{op.__name__}-drafts", (op,), verify, make)


def _links(size):
    first_child, next_sibling = (torch.tensor([row] * size.batch) for row in ([1, -1, -1], [-1, 2, -1]))
    return {"first_child": first_child, "next_sibling": next_sibling}


def _kda_prefill(size, pooled=True, **options):
    found, numbers = _kda(size, **options), torch.arange(size.batch)
    states, asked = found["initial_state"], {"snapshot_offsets": numbers % 2 - 1, "has_initial_state": numbers > 0}
    if not pooled:
        return found | asked | {"snapshots": -states, "out": -found["v"], "return_intermediate_states": True}
    slots = {"ssm_state_indices": numbers.flip(0), "snapshot_indices": numbers + size.batch}
    return found | asked | slots | {"initial_state": torch.cat([states, -states])}


def _kda_intra(size):
    found = _kda(size)
    pairs = {name: torch.randn(*found["beta"].shape, 64) for name in ("dAqk", "dAkk")}
    addends = {f"d{name[0]}": torch.randn(found[name].shape) for name in ("q", "k", "beta", "g")}
    return _pick(found, "q", "k", "g", "beta") | pairs | addends | {"cu_seqlens": found.get("cu_seqlens")}


def _norm(size, whole=True):
    x, g, residual = torch.randn(3, size.batch, size.length, 2, 16).half()
    found = {"x": x.clone(), "g": g.clone(), "activation": "sigmoid"}
    parameters = {"weight": torch.randn(16), "bias": torch.randn(16), "g_bias": torch.randn(32)}
    return found | parameters | {"residual": residual.float(), "prenorm": True} if whole else found


def _convolution(size):
    bounds = (0, *accumulate(size.lengths)) if size.packed else None
    rows = {"batch": size.batch, "tokens": sum(size.lengths) if size.packed else size.length, "bounds": bounds}
    case = Convolution("", torch.float16, channels=8, state=4, bias=True, residual=True, **rows)
    return case.inputs() | {"activation": "silu", "output_final_state": True}


def _convolution_update(size):
    found = _convolution(size)
    del found["output_final_state"]
    found["cache"] = found.pop("initial_state")
    return found | {"conv_state_indices": torch.arange(size.batch).flip(0)}


def _convolution_prefill(size):
    found, numbers = _convolution(size), torch.arange(size.batch)
    slots = {"conv_state_indices": numbers.flip(0), "snapshot_indices": numbers + size.batch}
    asked = {"snapshot_offsets": numbers * 2, "has_initial_state": numbers > 0}
    return found | slots | asked | {"initial_state": found["initial_state"].repeat(2, 1, 1)}


def _decoding_step(size, **options):
    return draw_step(batch=size.batch, widths=(16, 16), **options)


def _layer(make, size, padded=False):
    rows = (1, sum(size.lengths)) if size.packed else (size.batch, size.length)
    found = {"layer": make(), "hidden_states": torch.randn(*rows, 32), "cu_seqlens": _nsa(size)["cu_seqlens"]}
    return found | ({"attention_mask": torch.rand(rows) < 0.8} if padded else {})


def _apply(layer, **arguments):
    return layer(**arguments)


def _generation(size):
    cache = nsa.PagedCache(size.batch, size.length + 1, 2, 16, block_size=16)
    found = _layer(_NSA_LAYER, size, padded=True)
    return _pick(found, "layer", "hidden_states", "attention_mask") | {"cache": cache}


def _generate(layer, hidden_states, attention_mask, cache):
    prompts = layer.prefill(hidden_states, cache, attention_mask)
    return prompts, layer(hidden_states[:, :1].clone(), past_key_values=cache)[0]


def _drafting(size, everything=True, **options):
    return Draft(requests=size.batch, everything=everything, **options).arguments()


def _draft_by_steps(base_logits, anchor_ids, token_embedding, projection_t, temperature, seed, **_):
    latent = dspark.embed(anchor_ids, token_embedding)
    logits = dspark.add_correction(base_logits, dspark.project(latent, projection_t), 1)
    tokens = dspark.pick(logits, 1, temperature=temperature, seed=seed)
    return dspark.stack([tokens, tokens]), dspark.stack([logits, logits])


def _confidence(size):
    found = _drafting(size, head="gated")
    head = {"weight": torch.randn(1, 72 + 32), "bias": torch.randn(1), "tokens": torch.randint(9, (size.batch, 3))}
    return _pick(found, "hidden_states", "anchor_ids", "token_embedding") | head


def _scheduling(size):
    curve = torch.linspace(100, 50, 4 * size.batch + size.length)
    return {"confidence_logits": torch.randn(size.batch, 3), "step_curve": curve, "temperatures": [1.0, 1.5, 2.0]}


def _allocation(size):
    return {"confidence_logits": torch.randn(size.batch, 3), "budget": size.batch + 1}


def _verification(size):
    logits = {"target_logits": torch.randn(size.batch, 4, 40), "draft_logits": torch.randn(size.batch, 3, 40)}
    sampling = {"temperature": 1 + size.length / 100, "seed": size.length}
    return {"draft_tokens": torch.randint(40, (size.batch, 3)), **logits, **sampling}


def _serving(size):
    """Filters, a seed and a position for each request."""
    numbers = torch.arange(size.batch)
    filters = {"top_k": numbers + 5, "top_p": 0.5 + numbers / 100, "min_p": numbers / 100, "filter_order": "joint"}
    return filters | {"seed": numbers + size.length, "positions": numbers.int()}


def _served_draft(size):
    found = _drafting(size, sampled=True)
    return found | _serving(size) | {"base_logits": found["base_logits"].float()}


def _served_verification(size):
    found = _verification(size) | _serving(size) | {"cu_seqlens": torch.arange(size.batch + 1) * 3}
    return found | {"target_logits": found["target_logits"][:, :3].flatten(0, 1)}


def _truncation(size):
    return {"logits": torch.randn(size.batch, 40), "temperature": 0.7} | _pick(
        _serving(size), "top_k", "top_p", "min_p"
    )


def _acceptance(size):
    return {"draft_tokens": torch.randint(2, (size.batch, 3)), "target_tokens": torch.randint(2, (size.batch, 4))}


def _modules(size):
    scheduler = dspark.DSparkScheduler(3, confidence_head=torch.nn.Linear(72 + 32, 1))
    found = _pick(_drafting(size, head="gated", dtype=torch.float32), "base_logits", "anchor_ids", "hidden_states")
    return found | {"head": dspark.DSparkMarkovHead(136, 32), "scheduler": scheduler, "curve": torch.ones(64)}


def _round(head, scheduler, base_logits, anchor_ids, hidden_states, curve):
    tokens, logits = head.sample_block(base_logits, anchor_ids)
    chances = scheduler.confidence(hidden_states, anchor_ids, tokens, head)
    return head(base_logits[:, 0], anchor_ids), logits, scheduler(chances, curve)


def _with(make, **changes):
    return lambda size: make(size) | changes


def _op(function, make, variant="", **options):
    return Call(function.__name__ + variant, (function,), function, make, **options)


_NSA_LAYER = partial(nsa.NativeSparseAttention, 32, 4, 2, 16, block_size=16, block_counts=4, window_size=8)
_KDA_LAYER = partial(kda.KimiDeltaAttention, 32, head_dim=16, num_heads=1)
_GDN_LAYER = partial(kda.GatedDeltaNet, 32, head_dim=16, num_heads=1)

_STEPS = dspark.embed, dspark.project, dspark.add_correction, dspark.pick, dspark.stack

_PACKABLE = [
    _op(nsa.parallel_nsa, partial(_nsa, straight_through=True), trains=True),
    _op(nsa.parallel_nsa, partial(_nsa, given_lists=True, counts=True), "-given-lists", trains=True),
    _op(nsa.general_nsa, partial(_nsa, entries=(8, 4)), trains=True),
    _op(nsa.compress, _pooling, trains=True),
    _op(nsa.compressed_attention, _compressed, trains=True),
    _op(nsa.select_blocks, _selection),
    _op(nsa.selected_attention, lambda size: _branch(size, "block_indices", "block_size"), trains=True),
    _op(nsa.window_attention, lambda size: _branch(size, "window_size") | {"scale": 0.3}, trains=True),
    _op(nsa.rotate, _rotation, trains=True),
    _op(nsa.append_to_pages, partial(_paged, appending=True)),
    _op(nsa.paged_nsa, partial(_paged, appending=False)),
    _op(nsa.append_to_general_pages, partial(_general_paged, appending=True)),
    _op(nsa.paged_general_nsa, partial(_general_paged, appending=False)),
    _op(kda.chunk_kda, partial(_kda, gate="bounded", fused=True), trains=True),
    _op(kda.fused_recurrent_kda, _kda),
    _op(kda.fused_recurrent_kda, _kda_pooled, "-pooled"),
    _op(kda.chunk_kda, _kda_prefill, "-pooled"),
    _op(kda.chunk_kda_bwd_intra, _kda_intra),
    _op(kda.causal_conv1d, _convolution, trains=True),
    _op(kda.causal_conv1d_update, _convolution_update),
    _op(kda.chunk_gated_delta_rule, partial(_kda, gate="softplus", fused=True, head_gate=True), trains=True),
    Call("nsa-layer", (nsa.NativeSparseAttention,), _apply, partial(_layer, _NSA_LAYER), trains=True),
    Call("kda-layer", (kda.KimiDeltaAttention,), _apply, partial(_layer, _KDA_LAYER), trains=True),
]

CALLS = [
    *_PACKABLE,
    *(replace(call, packed=True) for call in _PACKABLE),
    _op(nsa.append_to_pages, _with(partial(_paged, appending=True), batch_invariant=True), "-invariant"),
    _op(nsa.paged_nsa, _with(partial(_paged, appending=False), batch_invariant=True), "-invariant"),
    _op(nsa.branch_gates, lambda size: {"logits": _nsa(size)["q"][..., :3].clone()}, trains=True),
    _op(nsa.gated_combine, _terms, trains=True),
    _op(kda.fused_recurrent_gated_delta_rule, partial(_kda, head_gate=True)),
    _op(kda.fused_recurrent_gated_delta_rule, partial(_kda_pooled, head_gate=True), "-pooled"),
    _verifying(kda.fused_recurrent_kda, _kda_pooled, "initial_state", "v"),
    _verifying(kda.fused_recurrent_gated_delta_rule, partial(_kda_pooled, head_gate=True), "initial_state"),
    _verifying(kda.causal_conv1d_update, _convolution_update, "cache", "x"),
    _op(kda.tree_parents, _links),
    _op(kda.causal_conv1d, _convolution_prefill, "-pooled"),
    _op(kda.chunk_kda, partial(_kda_prefill, pooled=False), "-snapshots"),
    _op(kda.chunk_gated_delta_rule, partial(_kda_prefill, head_gate=True), "-pooled"),
    _op(kda.fused_kda_gate, lambda size: _pick(_kda(size, gate="softplus"), "g", "A_log", "dt_bias"), trains=True),
    _op(kda.rms_norm_gated, _norm, trains=True),
    _op(kda.decode_step, _decoding_step),
    _op(kda.decode_step, partial(_decoding_step, convolution="joined", head_gate=True), "-joined"),
    _op(kda.decode_step, partial(_decoding_step, convolution=None), "-bare"),
    _op(dspark.markov_logits, lambda size: Markov(requests=size.batch, checkpoint_order=True).arguments()),
    _op(dspark.draft, partial(_drafting, sampled=True, head="rnn")),
    _op(dspark.draft, _served_draft, "-served"),
    _op(dspark.truncate, _truncation),
    Call("draft-by-steps", _STEPS, _draft_by_steps, partial(_drafting, sampled=True)),
    _op(dspark.confidence, _confidence),
    _op(dspark.schedule, _scheduling),
    _op(dspark.allocate, _allocation),
    _op(dspark.verify, _verification),
    _op(dspark.verify, _served_verification, "-served"),
    _op(dspark.verify_speculative, _acceptance),
    Call("nsa-layer-padded", (), _apply, partial(_layer, _NSA_LAYER, padded=True), trains=True),
    Call("gdn-layer-padded", (kda.GatedDeltaNet,), _apply, partial(_layer, _GDN_LAYER, padded=True), trains=True),
    Call("nsa-layer-generating", (nsa.NativeSparseAttention,), _generate, _generation),
    Call("paged-cache", (nsa.PagedCache,), _decode_with_cache, _cached),
    Call("general-paged-cache", (nsa.GeneralPagedCache,), _decode_with_general_cache, _general_cached),
    Call("dspark-modules", (dspark.DSparkMarkovHead, dspark.DSparkScheduler), _round, _modules),
]

_greedy, _stateless = partial(_drafting, everything=False), partial(_kda, gate="bounded", fused=True, state=False)
_head_gated = partial(_kda, head_gate=True, state=False)
_SAVING = {"disable_recompute": True, "output_final_state": False}

# With those above, every choice of results that an op offers, forward or backward.
OTHER_RESULTS = [
    _op(
        nsa.parallel_nsa, _with(partial(_nsa, straight_through=True), return_block_indices=True), "-lists", trains=True
    ),
    _op(nsa.general_nsa, _with(partial(_nsa, entries=(8, 4)), return_block_indices=True), "-lists", trains=True),
    _op(nsa.paged_nsa, _with(partial(_paged, appending=False), return_block_indices=True), "-lists"),
    _op(nsa.paged_general_nsa, _with(partial(_general_paged, appending=False), return_block_indices=True), "-lists"),
    _op(nsa.gated_combine, lambda size: {name: each[:1] for name, each in _terms(size).items()}, "-one", trains=True),
    _op(kda.chunk_kda, _with(_stateless, output_final_state=False), "-output", trains=True),
    _op(
        kda.chunk_gated_delta_rule,
        _with(_head_gated, return_intermediate_states=True),
        "-states",
    ),
    _op(kda.chunk_kda, _with(_stateless, **_SAVING), "-saving", trains=True),
    _op(kda.chunk_gated_delta_rule, _with(_head_gated, **_SAVING), "-saving", trains=True),
    _op(kda.fused_recurrent_kda, _with(_kda, output_final_state=False), "-output"),
    _op(kda.chunk_gated_delta_rule, _with(_head_gated, output_final_state=False), "-output", trains=True),
    _op(kda.fused_recurrent_gated_delta_rule, _with(_head_gated, output_final_state=False), "-output"),
    _op(kda.fused_kda_gate, lambda size: _pick(_stateless(size), "g", "lower_bound"), "-bare", trains=True),
    _op(kda.rms_norm_gated, partial(_norm, whole=False), "-bare", trains=True),
    _op(kda.causal_conv1d, lambda size: _pick(_convolution(size), "x", "weight"), "-bare", trains=True),
    _op(dspark.draft, _greedy, "-tokens"),
    _op(dspark.draft, _with(_greedy, return_logits=True), "-logits"),
    _op(dspark.draft, _with(_greedy, return_embeddings=True), "-embeddings"),
    _op(dspark.verify, _with(_verification, temperature=0.0), "-greedy"),
]
