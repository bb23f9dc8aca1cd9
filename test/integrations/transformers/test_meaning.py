"""Every patched model keeps transformers' meaning. The ops run their references here."""

import copy

import pytest
import torch
from torch.nn.functional import pad
from transformers import DataCollatorWithFlattening, DynamicCache

import trilith
from test.integrations.transformers import tiny
from test.kda.layers import Passes
from trilith._torch.accuracy import relative_error
from trilith._torch.recording import CallRecorder

each_model = pytest.mark.parametrize("model_type", tiny.MODELS)
each_rule = pytest.mark.parametrize("model_type", ["kimi_linear", "qwen3_5"])


def contents(cache):
    layer = cache.layers[0]
    inputs, state, count = layer.conv_states[0], layer.recurrent_states[0], layer.cumulative_length_linear
    return {"inputs": inputs.clone(), "state": state.clone(), "count": count.clone()}


def calls(model, **inputs):
    with CallRecorder() as recorder, torch.no_grad():
        model(**inputs)
    return {operator.name: fields for operator, fields in recorder.calls}


@each_model
def test_training_and_generation(model_type, patch):
    model, prompts = tiny.build(model_type), tiny.prompts(7, 2)
    expected = tiny.train(model, **prompts), tiny.generate(model, **prompts)
    patch(model_type)
    tiny.assert_same(tiny.train(model, **prompts), expected[0])
    tiny.assert_same(tiny.generate(model, **prompts), expected[1])
    rule = "kda_chunk" if tiny.MODELS[model_type].gate else "gdn_chunk"
    assert list(calls(model, **prompts)) == ["kda_convolve", rule, "kda_gated_norm"]


@pytest.mark.parametrize(
    ("model_type", "changes", "form", "is_safe"),
    [
        ("kimi_linear", {}, "softplus", False),
        ("bailing_hybrid", {}, "bounded", True),
        ("bailing_hybrid", {"kda_safe_gate": False}, "softplus", False),
        ("glm5_next", {"linear_lower_bound": -2.0}, "bounded", True),
        ("glm5_next", {"linear_lower_bound": -8.0}, "bounded", False),
        ("glm5_next", {"linear_lower_bound": None}, "softplus", False),
    ],
)
def test_the_op_gets_the_raw_gate_and_its_bound(model_type, changes, form, is_safe, patch):
    model, prompts = tiny.build(model_type, **changes), tiny.prompts(5)
    expected = {"logits": model(**prompts).logits}
    patch(model_type)
    tiny.assert_same({"logits": model(**prompts).logits}, expected)
    fields = calls(model, **prompts)["kda_chunk"]
    assert (fields["gate_form"], fields["safe_gate"]) == (form, is_safe)


@pytest.mark.parametrize("model_type", ["bailing_hybrid", "kimi_linear", "olmo_hybrid", "qwen3_5"])
def test_in_training_only_products_and_kernels_pass_over_an_activation(model_type):
    layer = tiny.delta_layer(tiny.build(model_type)).to("meta")
    x = torch.empty(2, 37, 32, device="meta", requires_grad=True)
    trilith.patch_transformers(model_type)
    with Passes(tokens=37) as passes:
        torch.autograd.grad(layer(x), [x, *layer.parameters()], x)
    assert passes.found == []


@pytest.mark.parametrize("changes", [{"hidden_act": "gelu"}, {"linear_conv_kernel_dim": 2}], ids=str)
def test_other_convolutions(changes, patch):
    model, prompts = tiny.build("qwen3_5", **changes), tiny.prompts(5)
    expected = tiny.generate(model, **prompts)
    patch("qwen3_5")
    tiny.assert_same(tiny.generate(model, **prompts), expected)


@each_rule
@pytest.mark.parametrize("patched_calls", [{0, 1, 2, 3, 4}, {0, 3}, {1, 2, 4}], ids=str)
@torch.no_grad()
def test_a_cache_passes_between_patched_and_unpatched_code(model_type, patched_calls, patch):
    model, pieces = tiny.build(model_type), tiny.prompts(11, 11)["input_ids"].split([2, 1, 5, 1, 2], 1)
    ours, theirs = DynamicCache(config=model.config), DynamicCache(config=model.config)
    for number, ids in enumerate(pieces):
        trilith.unpatch_transformers()
        expected = {"logits": model(ids, cache=theirs).logits, **contents(theirs)}
        if number in patched_calls:
            patch(model_type)
        tiny.assert_same({"logits": model(ids, cache=ours).logits, **contents(ours)}, expected)


@each_rule
def test_gradients_flow_through_a_cache(model_type, patch):
    model, ids = tiny.build(model_type), tiny.prompts(8)["input_ids"]

    def gradient(*lengths):
        cache = DynamicCache(config=model.config)
        logits = torch.cat([model(each, cache=cache).logits for each in ids.split(lengths, 1)], 1)
        return {"gradient": torch.autograd.grad(logits.square().sum(), model.get_input_embeddings().weight)[0]}

    expected = gradient(8)
    patch(model_type)
    tiny.assert_same(gradient(4, 1, 3), expected)


@each_rule
@pytest.mark.parametrize("kept", [0, 3])
@torch.no_grad()
def test_a_rollback(model_type, kept, patch):
    model, ids = tiny.build(model_type), tiny.prompts(9, 9)["input_ids"]

    def run():
        cache, results = DynamicCache(config=model.config), {}
        cache.activate_past_recording(recurrent_states_to_keep=kept)
        for step, (length, removed) in enumerate([(2, 1), (9, 3), (3, 3), (1, 1), (1, 0), (4, 2)]):
            results[f"logits {step}"] = model(ids[:, :length], cache=cache).logits
            cache.crop(-min(removed, kept))
            results |= {f"{name} {step}": each for name, each in contents(cache).items()}
        cache.layers[0].record_past = False
        return results | {"last": model(ids[:, :1], cache=cache).logits, **contents(cache)}

    expected = run()
    patch(model_type)
    tiny.assert_same(run(), expected)


@each_rule
def test_assisted_decoding(model_type, patch):
    model, prompts = tiny.build(model_type), tiny.prompts(5)
    assistant = copy.deepcopy(model)
    assistant.lm_head.weight.data += 0.1 * torch.randn_like(assistant.lm_head.weight)  # It is right now and then.
    assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
    expected = tiny.generate(model, 8, **prompts)
    patch(model_type)
    tiny.assert_same(tiny.generate(model, 8, **prompts, assistant_model=assistant), expected)


def packed(keyword, rows):
    """Inputs for rows of sequences of these lengths."""
    lengths = torch.tensor([length for row in rows for length in row])
    shape = len(rows), sum(rows[0])
    inputs = {"position_ids": torch.cat([torch.arange(length) for length in lengths]).view(shape)}
    if keyword == "position_ids":
        return inputs
    if keyword == "seq_idx":
        return inputs | {keyword: torch.stack([torch.repeat_interleave(torch.tensor(row)) for row in rows]).int()}
    return inputs | {keyword: pad(lengths.cumsum(0), (1, 0)).int()}


def without_attention(model_type):
    """transformers keeps packed sequences apart in its attention only with some implementations."""
    model = tiny.build(model_type)
    for module in model.modules():
        if hasattr(module, "o_proj") and module is not tiny.delta_layer(model):
            module.o_proj.weight.data.zero_()
    return model


@each_model
@pytest.mark.parametrize(
    ("keyword", "rows"),
    [("cu_seq_lens_q", [[4, 1, 2]]), ("seq_idx", [[5, 2], [1, 6]]), ("position_ids", [[1, 1, 5], [7]])],
    ids=["boundaries", "numbers", "positions"],
)
@torch.no_grad()
def test_packed_sequences_are_as_if_alone_and_a_cache_goes_on_from_the_last(model_type, keyword, rows):
    model, ids = without_attention(model_type), tiny.prompts(*[8] * len(rows))["input_ids"]
    sequences = (
        each for row, lengths in zip(ids, rows, strict=True) for each in row.split([*lengths[:-1], lengths[-1] + 1])
    )
    expected = torch.cat([model(each[None]).logits[0] for each in sequences]).view(*ids.shape, -1)
    trilith.patch_transformers(model_type)
    first = model(ids[:, :-1], use_cache=True, **packed(keyword, rows))
    assert first.cache.layers[0].get_seq_length() == 7
    logits = torch.cat([first.logits, model(ids[:, -1:], cache=first.cache).logits], 1)
    tiny.assert_same({"logits": logits}, {"logits": expected})


@each_rule
def test_the_default_flattening_collator_trains_each_sequence_alone(model_type):
    model, rows = tiny.build(model_type), [[5, 6, 7, 8], [9, 10, 11]]
    expected = {"logits": torch.cat([model(torch.tensor([row])).logits for row in rows], 1)}
    trilith.patch_transformers(model_type)
    batch = DataCollatorWithFlattening()([{"input_ids": row} for row in rows])
    tiny.assert_same({"logits": model(**batch, use_cache=False).logits}, expected)
    with trilith.emulate("sm_80") as run:
        tiny.assert_same({"logits": model(**batch, use_cache=False).logits}, expected)
    assert run.instructions


def test_positions_that_rise_or_lie_beside_a_mask_mark_no_boundary():
    model, prompts = tiny.build("qwen3_5"), tiny.prompts(5, 2)
    rising = {"input_ids": prompts["input_ids"], "position_ids": torch.tensor([[0, 1, 7, 8, 9]])}
    padded = prompts | {"position_ids": (prompts["attention_mask"].cumsum(1) - 1).clamp(min=0)}
    expected = [model(**inputs).logits for inputs in (rising, padded)]
    trilith.patch_transformers("qwen3_5")
    assert all(map(torch.equal, [model(**inputs).logits for inputs in (rising, padded)], expected))


@pytest.mark.slow
@torch.no_grad()
def test_torch_compile_takes_boundaries_that_it_cannot_count():
    layer, x = tiny.delta_layer(tiny.build("qwen3_5")), torch.randn(2, 4, 32)
    inputs = packed("seq_idx", [[1, 3], [2, 2]])
    trilith.patch_transformers("qwen3_5")
    torch.compiler.reset()
    assert torch.equal(torch.compile(layer, backend="eager", fullgraph=True)(x, **inputs), layer(x, **inputs))


@each_rule
@pytest.mark.parametrize("keyword", ["cu_seq_lens_q", "cu_seqlens", "seq_idx"])
def test_no_gradient_reaches_another_packed_sequence(model_type, keyword):
    layer, x = tiny.delta_layer(tiny.build(model_type)), torch.randn(2, 6, 32, requires_grad=True)
    trilith.patch_transformers(model_type)
    layer(x, **packed(keyword, [[2, 4], [3, 3]]))[:, -1].sum().backward()
    assert x.grad.any(2).int().tolist() == [[0, 0, 1, 1, 1, 1], [0, 0, 0, 1, 1, 1]]


def test_packing_that_cannot_be_served_is_refused():
    model, x = tiny.build("qwen3_5"), torch.randn(2, 6, 32)
    layer, filled, recording = tiny.delta_layer(model), *(DynamicCache(config=model.config) for _ in range(2))
    layer(x, filled)
    recording.activate_past_recording()
    trilith.patch_transformers("qwen3_5")
    with pytest.raises(ValueError, match=r"seq_idx: found shape \[2, 5\], expected \[2, 6\]"):
        layer(x, seq_idx=torch.zeros(2, 5))
    with pytest.raises(ValueError, match="cu_seq_lens_q: found the last boundary 6, expected 12"):
        layer(x, cu_seq_lens_q=torch.tensor([0, 2, 6]))
    for cache in (filled, recording):
        with pytest.raises(ValueError, match="cache: found"):
            layer(x, cache, **packed("seq_idx", [[2, 4], [6]]))


@each_rule
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_gradient_checkpointing(model_type, is_reentrant, patch):
    model, prompts = tiny.build(model_type), tiny.prompts(7, 2)
    expected = tiny.train(model, **prompts)
    patch(model_type)
    model.activation_checkpointing_enable({"use_reentrant": is_reentrant})
    tiny.assert_same(tiny.train(model, **prompts), expected)


@pytest.mark.parametrize("model_type", ["bailing_hybrid", "qwen3_5"])
def test_autocast(model_type, patch):
    model, x = tiny.build(model_type), torch.randn(2, 7, 32)
    layer, cache = tiny.delta_layer(model), DynamicCache(config=model.config)
    exact = layer(x)
    with torch.autocast("cpu", torch.bfloat16):
        theirs = layer(x)
        patch(model_type)
        first = layer(x[:, :6], cache)
        with torch.no_grad():
            ours = torch.cat([first, layer(x[:, 6:], cache)], 1)
    assert ours.dtype == theirs.dtype
    assert relative_error(ours, exact) < 1.5 * relative_error(theirs, exact)


@pytest.mark.slow
@each_rule
def test_torch_compile_takes_a_whole_layer_and_follows_the_patch(model_type):
    model, x, graphs = tiny.build(model_type), torch.randn(2, 4, 32), []
    layer = tiny.delta_layer(model)

    def note(graph, inputs):
        graphs.append(" ".join(str(node.target) for node in graph.graph.nodes))
        return graph

    def run(forward):
        cache = DynamicCache(config=model.config)
        with torch.no_grad():
            outputs = {"prefill": forward(x, cache), "step": forward(x[:, :1], cache)}
        return outputs | contents(cache)

    expected = run(layer)
    torch.compiler.reset()
    compiled = torch.compile(layer, backend=note, fullgraph=True, dynamic=False)
    trilith.patch_transformers(model_type)
    tiny.assert_same(run(compiled), expected)
    trilith.unpatch_transformers()
    cache = DynamicCache(config=model.config)
    with torch.no_grad():
        layer(x, cache)
        compiled(x[:, :1], cache)
    assert ["trilith" in graph for graph in graphs] == [True, True, False]
