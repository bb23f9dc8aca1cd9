"""When a kernel may do the work of a submodule, in place of calling it."""

from collections.abc import Callable
from typing import Any, TypeVar

from trilith._torch.linears import has_hooks

T = TypeVar("T")
Forwards = tuple[Callable[..., Any], ...]  # the methods whose code is recognised


def is_plain(module: Any, forwards: Forwards) -> bool:
    """Whether calling it would run one of `forwards` and nothing else, but for accelerate's placing of its weights."""
    is_placed = type(getattr(module, "_hf_hook", None)).__name__ == "AlignDevicesHook"
    return type(module).forward in forwards and (is_placed or "forward" not in vars(module)) and not has_hooks(module)


def with_weights(module: Any, read: Callable[..., T], *arguments: object) -> T:
    """`read(module, *arguments)`, with the weights that accelerate has offloaded from a plain module brought back."""
    if (hook := getattr(module, "_hf_hook", None)) is None:
        return read(module, *arguments)
    hook.pre_forward(module)
    result = read(module, *arguments)
    hook.post_forward(module, ())
    return result
