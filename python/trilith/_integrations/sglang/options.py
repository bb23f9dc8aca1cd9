"""What `--linear-attn-backend trilith` means for the server's other options. This runs before any weight is loaded."""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.environ import envs

from trilith._integrations.sglang import BACKEND
from trilith._integrations.sglang.refusals import FixedOption, check_fixed, flag_of, refusal

FLAG = "--linear-attn-backend"
DELTA_RULE_BACKENDS = ("KDAAttnBackend", "GDNAttnBackend")  # those of SGLang's classes that are replaced
_PHASES = tuple(f"linear_attn_{phase}_backend" for phase in ("prefill", "decode", "verify"))

_OWN_KERNELS = "it runs kernels of its own in place of trilith's"
_FOR_ALL: tuple[FixedOption, ...] = (
    ("enable_nvidia_megakernel", False, _OWN_KERNELS),
    ("enable_amd_monokernel", False, _OWN_KERNELS),
    ("enable_deterministic_inference", False, "a request's last bits may depend on the rest of its batch"),
)
_FOR_LINEAR_LAYERS: tuple[FixedOption, ...] = (
    ("enable_linear_replayssm", False, "the kernels keep whole states, and no ring of tokens"),
    ("enable_linear_replayssm_spec", False, "the kernels keep whole states, and no ring of tokens"),
    ("enable_unified_memory", False, "each kind of state needs a pool of its own"),
    ("enable_page_major_kv_layout", False, "each kind of state needs a pool of its own"),
    ("enable_mis", False, "the backend has no step that scores several items after one prompt"),
    ("enable_two_batch_overlap", False, "the backend plans a batch as a whole"),
)
_FOR_DSPARK: tuple[FixedOption, ...] = (
    ("speculative_use_block_verification", False, "drafts are verified one by one"),
)


def is_chosen(options: Any) -> bool:
    return bool(options.linear_attn_decode_backend == BACKEND)


def choose(server_args: Any, previous: Callable[[Any], None]) -> None:
    """Moves the choice to the flags of the three phases, before SGLang gives those defaults of its own.

    SGLang turns overlap scheduling off for any `--linear-attn-backend` but Triton, taking it to have no snapshots.
    """
    previous(server_args)
    options = resolving_view(server_args)
    chosen = {name: getattr(options, name) or options.linear_attn_backend for name in _PHASES}
    if BACKEND not in (options.linear_attn_backend, *chosen.values()):
        return
    for name, found in chosen.items():
        if found != BACKEND:
            raise refusal(flag_of(name), found, f"only {FLAG} {BACKEND}", "one backend serves all three phases")
    declare_resolution(server_args, BACKEND, linear_attn_backend="triton", **chosen)


def check_early(server_args: Any, previous: Callable[[Any], None]) -> None:
    """Before SGLang's own checks of these options, which would have the user change other flags first."""
    if is_chosen(options := resolving_view(server_args)):
        check_fixed(options, _FOR_ALL + (_FOR_LINEAR_LAYERS if _has_linear_layers(server_args) else ()))
    previous(server_args)


def check_late(server_args: Any, previous: Callable[[Any], None]) -> None:
    """Once SGLang has settled the kind of draft."""
    previous(server_args)
    if not is_chosen(options := resolving_view(server_args)):
        return
    if options.speculative_algorithm == "DSPARK":
        check_fixed(options, _FOR_DSPARK)
        _check_off(envs.SGLANG_DSPARK_OPT_INT8_MARKOV_WALK, _OWN_KERNELS)
        _check_off(envs.SGLANG_DSPARK_OPT_MARKOV_W2_TP_SHARD, "each rank drafts over the whole vocabulary")
    elif not _has_linear_layers(server_args):
        raise nothing_to_replace()


def nothing_to_replace() -> ValueError:
    reason = "the model has no layer of KDA or of the gated delta rule that it can replace, and no DSpark draft"
    return refusal(FLAG, BACKEND, "the flag to be left out", reason)


def _has_linear_layers(server_args: Any) -> bool:
    from sglang.srt.configs.hybrid_arch import hybrid_gdn_config, hybrid_kda_config, linear_attn_model_spec

    model = model_config_of(server_args)
    if registered := linear_attn_model_spec(model):  # Such a model, as GigaChat is, names its backend itself.
        return registered.backend_class_name.rpartition(".")[2] in DELTA_RULE_BACKENDS
    return bool(hybrid_kda_config(model) or hybrid_gdn_config(model))


def _check_off(variable: Any, reason: str) -> None:
    if variable.is_set() and variable.get():
        raise refusal(variable.name, 1, "the variable to be unset", reason)
