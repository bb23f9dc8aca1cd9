"""Four layers of a model in transformers, patched, beside the same model as transformers runs it with FLA installed.

The widths and the experts are those of transformers' default configuration, and the weights are random. The vocabulary
is cut as the depth is, so that the head keeps its share of the work.
"""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

import trilith
from bench import libraries
from bench.case import HALF_BYTES, TRILITH, Case, Contender, Draw, Error, Trial, Work
from bench.timers import COLD_L2
from trilith._torch.accuracy import relative_error

LAYER_TYPES = ["linear_attention"] * 3 + ["full_attention"]
JUDGED_TOKENS = 512
_TOLERANCE = 0.02  # A layer rounds to 16 bits five times. Its gradient gets twice this.


class Model(NamedTuple):
    name: str
    type: str  # in transformers
    prefix: str  # of its classes
    mixer: str  # the attribute of a block that holds its delta layer
    options: Mapping[str, Any]
    weights: int  # that a token meets in the four layers
    chunk: str  # transformers' name for the op
    fla_chunk: str  # and FLA's


KIMI = Model(
    *("Kimi-Linear", "kimi_linear", "KimiLinear", "self_attn"),
    options={"vocab_size": 24576},  # of 163,840, for 27 layers
    weights=404_000_000,
    chunk="chunk_kimi_delta_attention",
    fla_chunk="chunk_kda",
)
QWEN = Model(
    *("Qwen3.5", "qwen3_5", "Qwen3_5", "linear_attn"),
    options={"vocab_size": 30720},  # of 248,320, for 32 layers
    weights=865_000_000,
    chunk="torch_chunk_gated_delta_rule",
    fla_chunk="chunk_gated_delta_rule",
)


class Seen(NamedTuple):
    """What one call gave. The lists have an entry for each delta layer."""

    result: Tensor  # the loss, or the last token's logits
    inputs: list[Tensor]
    outputs: list[Tensor]
    gradients: dict[tuple[str, int], Tensor]  # of the last tokens, by "input" or "output" and the layer


def build(model: Model, length: int, draw: Draw) -> tuple[Any, Tensor]:
    kind = getattr(import_module("transformers"), f"{model.prefix}ForCausalLM")
    no_tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    config = kind.config_class(
        num_hidden_layers=len(LAYER_TYPES), layer_types=LAYER_TYPES, **no_tokens, **model.options
    )
    torch.manual_seed(0)
    with torch.device(draw.device):
        return kind._from_config(config, dtype=draw.dtype), draw.integers(config.vocab_size, 1, length)


def _trial(model: Model, training: bool, is_patched: bool, given: tuple[Any, Tensor]) -> Trial:
    network, ids = given
    layers = [getattr(block, model.mixer) for block in network.train(training).model.layers[:-1]]
    select: Callable[[], object] = trilith.unpatch_transformers
    if is_patched:
        select = partial(trilith.patch_transformers, model.type)
    select()
    if ids.is_meta:
        return Trial(partial(_one_layer, model, is_patched, layers[0], network.config, ids), lambda _: {})

    def check(seen: Seen) -> dict[str, Error]:
        trilith.unpatch_transformers()
        errors = _errors(layers, network.config, seen)
        select()
        return errors

    return Trial(partial(_run, network, layers, ids), check)


def _run(network: Any, layers: list[Any], ids: Tensor) -> Seen:
    inputs, outputs, gradients = list[Tensor](), list[Tensor](), dict[tuple[str, int], Tensor]()

    def note_gradient(key: tuple[str, int], gradient: Tensor) -> None:
        gradients[key] = gradient[:, -JUDGED_TOKENS:].clone()

    def note(layer: Any, arguments: object, keywords: Mapping[str, Any], output: Any) -> None:
        for name, tensor, kept in (("input", keywords["hidden_states"], inputs), ("output", output, outputs)):
            if network.training:
                tensor.register_hook(partial(note_gradient, (name, len(kept))))
            kept.append(tensor.detach())

    hooks = [layer.register_forward_hook(note, with_kwargs=True) for layer in layers]
    with torch.set_grad_enabled(network.training):
        if network.training:
            (result := network(ids, labels=ids, use_cache=False).loss).backward()
            network.zero_grad()
        else:
            result = network(ids, use_cache=True, logits_to_keep=1).logits
    for hook in hooks:
        hook.remove()
    return Seen(result.detach(), inputs, outputs, gradients)


def _one_layer(model: Model, is_patched: bool, layer: Any, config: Any, ids: Tensor) -> None:
    """The calls of a whole run, for compiling ahead. On meta tensors transformers cannot route, and skips FLA."""
    x = torch.empty(*ids.shape, config.hidden_size, dtype=config.dtype, device=ids.device, requires_grad=layer.training)
    ops = {} if is_patched else {model.chunk: getattr(import_module("fla.ops"), model.fla_chunk)}
    with patch.dict(vars(import_module(type(layer).__module__)), ops), torch.set_grad_enabled(layer.training):
        y = layer(x, None if layer.training else import_module("transformers").DynamicCache(config=config))
        if layer.training:
            y.backward(torch.empty_like(y))


def _errors(layers: list[Any], config: Any, seen: Seen) -> dict[str, Error]:
    """Each delta layer is judged on the inputs that it had, since a last bit may send a token to other experts."""
    errors = {"result": Error(relative_error(seen.result, seen.result.nan_to_num()), 0)}  # It must be finite.
    for index, (layer, x, y) in enumerate(zip(layers, seen.inputs, seen.outputs, strict=True)):
        output, gradient = _in_float32(layer, config, x, seen.gradients.get(("output", index)))
        errors[f"layer {index}"] = Error(relative_error(y, output), _TOLERANCE)
        if gradient is not None:
            found = seen.gradients["input", index]
            errors[f"gradient {index}"] = Error(relative_error(found, gradient), 2 * _TOLERANCE)
    return errors


def _in_float32(layer: Any, config: Any, x: Tensor, d_output: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The output, and the last tokens' gradient, by transformers' PyTorch code. It takes the tokens in pieces."""
    layer, cache = copy.deepcopy(layer).float(), import_module("transformers").DynamicCache(config=config)
    earlier, last = x[:, :-JUDGED_TOKENS].float(), x[:, -JUDGED_TOKENS:].float().requires_grad_()
    # transformers leaves FLA out of an export.
    with patch("transformers.integrations.hub_kernels.is_torchdynamo_exporting", return_value=True):
        with torch.no_grad():
            outputs = [layer(piece, cache) for piece in torch.split(earlier, JUDGED_TOKENS, 1)]
        cache.update_recurrent_state = lambda *_: None  # It would overwrite what the backward pass needs.
        outputs.append(layer(last, cache))
    gradient = None if d_output is None else torch.autograd.grad(outputs[-1], last, d_output.float())[0]
    return torch.cat(outputs, 1).detach(), gradient


def model_case(model: Model, length: int, *, training: bool) -> Case:
    trial, vocabulary = partial(_trial, model, training), model.options["vocab_size"]
    return Case(
        name=f"model-{'step' if training else 'prefill'}-{model.name.lower()}",
        description=(
            f"{'loss and gradients' if training else 'prefill'} of four layers of {model.name} in transformers, "
            f"{length} tokens, a vocabulary of {vocabulary}"
        ),
        inputs=partial(build, model, length),
        contenders=(
            Contender(TRILITH, partial(trial, True)),
            Contender("FLA", partial(trial, False), slow=True, library=libraries.FLA),
        ),
        timers=(COLD_L2,),
        work=Work(flops=(6 if training else 2) * model.weights * length, bytes=HALF_BYTES * model.weights),
        measures_memory=training,
    )


CASES = tuple(model_case(model, 8192, training=training) for training in (True, False) for model in (KIMI, QWEN))
