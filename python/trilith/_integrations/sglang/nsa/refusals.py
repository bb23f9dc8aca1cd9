"""The options under which NSA cannot be served."""

from collections.abc import Sequence
from typing import Any

from trilith._integrations.sglang import BACKEND
from trilith._integrations.sglang.refusals import FixedOption, check_fixed, refusal

_MOVES_PAGES = "it would move pages without their pooled keys and values"
_SPLITS_TOKENS = "it would split a batch's tokens between ranks"

_FIXED_OPTIONS: tuple[FixedOption, ...] = (
    ("enable_hierarchical_cache", False, _MOVES_PAGES),
    ("enable_unified_cache_external_linker", False, _MOVES_PAGES),
    ("enable_lmcache", False, _MOVES_PAGES),
    ("enable_flexkv", False, _MOVES_PAGES),
    ("enable_hisparse", False, _MOVES_PAGES),
    ("radix_cache_backend", None, "a cache of another kind may move pages without their pooled keys and values"),
    ("disaggregation_mode", "null", _MOVES_PAGES),
    ("enable_unified_memory", False, _MOVES_PAGES),
    ("enable_page_major_kv_layout", False, "each layer's pages must be contiguous"),
    ("prefill_only_disable_kv_cache", False, "every step writes the cache"),
    ("speculative_algorithm", None, "the backend has no step that verifies drafts"),
    ("dllm_algorithm", None, "NSA is causal"),
    ("enable_two_batch_overlap", False, "each half would have a pooled cache of its own"),
    ("dcp_size", 1, "a request's pages must be on one rank"),
    ("enable_kv_cache_sharding", False, "a request's pages must be on one rank"),
    ("enable_prefill_cp", False, _SPLITS_TOKENS),
    ("attn_cp_size", 1, _SPLITS_TOKENS),
    ("attn_dp_size", 1, _SPLITS_TOKENS),
)


def check_options(options: Any) -> None:
    """Needs no model, so it runs before the weights are loaded."""
    check_fixed(options, _FIXED_OPTIONS)
    if options.cuda_graph_config.prefill.backend == "full":
        reason = "a prefill chooses its kernels on the host"
        raise refusal("--cuda-graph-backend-prefill", "full", "breakable or disabled", reason)


def check_backends(names: Sequence[str | None]) -> None:
    if set(names) != {BACKEND}:
        found = "{} for prefill and {} for decode".format(*names)
        raise refusal("--attention-backend", found, f"{BACKEND} for both", "no other backend computes NSA")


def check_page_size(page_size: int, block_size: int) -> None:
    if page_size % block_size:
        raise refusal("--page-size", page_size, f"a multiple of {block_size}", "a block must lie in one page")


def check_model(options: Any, config: Any) -> None:
    """The limits of trilith's own model class."""
    check_page_size(options.page_size, config.block_size)
    if config.num_kv_heads % options.tp_size:
        reason = "the heads of a group choose their blocks together, so they must be on one rank"
        raise refusal("--tp-size", options.tp_size, f"a divisor of the {config.num_kv_heads} key heads", reason)
    if options.pp_size != 1:
        raise refusal("--pp-size", options.pp_size, 1, "the model is not split into stages")
    if quantization := options.quantization or getattr(config, "quantization_config", None):
        raise refusal("--quantization", quantization, "none, here or in the checkpoint", "the model has no such layers")
    for name, served in ("hidden_act", "swish"), ("attnres_block_size", None):
        if (found := getattr(config, name)) != served:
            raise refusal(f"{name} in config.json", found, served, "the model has no other kind of layer")
