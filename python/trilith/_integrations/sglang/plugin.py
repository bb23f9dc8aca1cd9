"""The entry point. SGLang calls it in each of its processes, whichever model they serve, so it only leaves hooks."""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.choices import add_linear_attn_kernel_backend_choices
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.layers.attention.linear.utils import LinearAttnBackends, LinearAttnKernelBackend
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_exec

from trilith._integrations.sglang import BACKEND, options
from trilith._integrations.sglang.nsa import plugin as nsa


def register() -> None:
    nsa.register()
    add_linear_attn_kernel_backend_choices([BACKEND])
    register_resolution_hook("handle_missing_default_values")(options.choose)
    register_resolution_hook("handle_deterministic_inference")(options.check_early)
    register_resolution_hook("handle_other_validations")(options.check_late)
    for target, hook in {
        "layers.attention.linear.selection.select_linear_attn_backends": _select_kernels,
        "layers.attention.attention_registry._create_linear_attention_backend": _create_backend,
        "speculative.spec_info.SpeculativeAlgorithm.create_worker": _worker_class,
    }.items():
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)


def _select_kernels(select: Callable[..., Any], *, launch: Any, **facts: Any) -> Any:
    """SGLang would verify with Triton in place of a kernel that it does not know."""
    if launch.decode_backend != BACKEND:
        return select(launch=launch, **facts)
    custom = LinearAttnKernelBackend.CUSTOM
    return LinearAttnBackends(decode=custom, prefill=custom, verify=custom)


def _create_backend(create: Callable[..., Any], runner: Any, usual: type) -> Any:
    if not (options.is_chosen(get_exec().mamba) and usual.__name__ in options.DELTA_RULE_BACKENDS):
        return create(runner, usual)
    from trilith._integrations.sglang.linear.backend import LinearBackend

    return LinearBackend(runner, is_kda=usual.__name__ == "KDAAttnBackend")


def _worker_class(usual: Callable[..., Any], algorithm: Any, server_args: Any) -> Any:
    worker = usual(algorithm, server_args)
    if not (algorithm.is_dspark() and options.is_chosen(get_exec().mamba)):
        return worker
    from trilith._integrations.sglang.dspark.worker import in_place_of

    return in_place_of(worker)
