"""The hooks through which SGLang finds the attention backend and the model."""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.choices import add_attention_backend_choices
from sglang.srt.arg_groups.model_override_base import (
    attention_backends_of,
    model_config_of,
    register_model_override,
    resolving_view,
)
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from transformers import AutoConfig

from trilith._integrations.sglang import BACKEND
from trilith._integrations.sglang.nsa import ARCHITECTURE
from trilith._integrations.sglang.nsa.config import NSAConfig
from trilith._integrations.sglang.nsa.refusals import check_backends, check_model, check_options


def register() -> None:
    add_attention_backend_choices([BACKEND])
    register_attention_backend(BACKEND)(_create_backend)
    AutoConfig.register(NSAConfig.model_type, NSAConfig, exist_ok=True)
    register_model_override(ARCHITECTURE)(_defaults)
    register_resolution_hook("handle_other_validations")(_validate)
    # Importing SGLang's registry imports every model that it has, so ours joins only when one is looked up.
    HookRegistry.register("sglang.srt.model_loader.utils.get_model_architecture", _offer_model, HookType.BEFORE)


def _create_backend(runner: Any) -> Any:
    from trilith._integrations.sglang.nsa.backend import create_backend

    return create_backend(runner)


def _defaults(server_args: Any, config: NSAConfig) -> dict[str, object]:
    """The record holds what the user asked for, so these also replace a platform's defaults."""
    defaults = {"attention_backend": BACKEND, "page_size": config.block_size}
    return {name: value for name, value in defaults.items() if getattr(server_args, name) is None}


def _validate(server_args: Any, previous: Callable[[Any], None]) -> None:
    previous(server_args)
    options, model = resolving_view(server_args), model_config_of(server_args)
    if BACKEND in (backends := attention_backends_of(options)) or _is_ours(model):
        check_backends(backends)
        check_options(options)
    if _is_ours(model):
        check_model(options, model.hf_config)


def _offer_model(model_config: Any) -> None:
    if _is_ours(model_config):
        from sglang.srt.models.registry import ModelRegistry

        from trilith._integrations.sglang.nsa.model import NSAForCausalLM

        ModelRegistry.models.setdefault(ARCHITECTURE, NSAForCausalLM)


def _is_ours(model_config: Any) -> bool:
    return ARCHITECTURE in (model_config.hf_config.architectures or ())
