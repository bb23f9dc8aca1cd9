"""What stands in for four of SGLang's functions. Each keeps the names of their arguments."""

from typing import Any

import torch
from sglang.srt.speculative.spec_tp_sync import SpecTpSyncSite
from torch import Tensor

from trilith import dspark
from trilith._integrations.sglang.dspark import steps

# The heads that are served, and the module with which each changes the previous token's embedding.
_HEADS = {"VanillaMarkov": None, "DSparkV4MarkovHead": None, "GatedMarkovHead": "gate", "RNNHead": "joint"}


def can_draft_with(head: Any) -> bool:
    return type(head).__name__ in _HEADS and all(
        change is None for change in (head.step_logits_activation, head.step_softcap, head.step_vocab_limit)
    )


def draft(
    *,
    markov_head: Any,
    base_logits: Tensor,
    anchor_tokens: Tensor,
    draft_hidden: Tensor | None,
    step_temperatures: Tensor,
    noise: Any,
    tp_sync: Any,
    logits_out: Tensor | None = None,
    greedy_draft: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor | None]:
    """Every rank drafts the whole block from the same noise, since by default SGLang broadcasts no tokens."""
    keywords: dict[str, Any] = {}
    if not greedy_draft:
        keywords |= {"temperature": step_temperatures, "seed": noise.offset.add_(1) ^ noise.key, "return_logits": True}
    if name := _HEADS[type(markov_head).__name__]:
        module = getattr(markov_head, f"{name}_proj")
        keywords |= {"hidden_states": draft_hidden, f"{name}_weight": module.weight, f"{name}_bias": module.bias}
    weights = markov_head.markov_w1.weight, markov_head.markov_w2.weight.t()
    tokens, logits, _embeddings = dspark.draft(base_logits, anchor_tokens.long(), *weights, **keywords)
    if logits is not None and logits_out is not None:
        logits = logits_out.copy_(logits)
    return tp_sync.sync(SpecTpSyncSite.DSPARK_DRAFT, tokens), logits


def schedule(_owner: type, *, confidence: Tensor, budget: int, **_: Any) -> Tensor:
    return steps.schedule(confidence, budget)


def accept_greedily(
    _owner: type, *, candidates: Tensor, target_logits: Tensor, cutoff_verify_lens: Tensor | None = None, **_: Any
) -> steps.Accepted:
    """A graph of the target calls this, where it records the verdict too."""
    return steps.accept(candidates, target_logits, cutoff_verify_lens)


def accept(
    *,
    candidates: Tensor,
    target_logits: Tensor,
    draft_block: Any,
    sampling_info: Any,
    cutoff_layout: Any = None,
    **_: Any,
) -> steps.Accepted:
    limits = None if cutoff_layout is None else cutoff_layout.verify_lens
    return steps.accept(candidates, target_logits, limits, **_sampling(sampling_info, draft_block))


def _sampling(info: Any, block: Any) -> dict[str, Any]:
    """SGLang marks a greedy request in a mask, and filters the target's distribution but not the draft's."""
    if info.facts.all_greedy:
        return {}
    keywords: dict[str, Any] = {"temperature": torch.where(block.greedy_mask, 0, info.temperatures.view(-1))}
    if not block.greedy_draft:
        temperatures = torch.where(block.greedy_mask, 0, block.temperatures)
        keywords |= {"draft_logits": block.corrected_logits, "draft_temperature": temperatures}
    if info.facts.truncates:
        keywords |= {"top_k": info.top_ks, "top_p": info.top_ps, "min_p": info.min_ps, "filter_order": "joint"}
    return keywords


REPLACEMENTS = {
    "sglang.srt.speculative.dspark_components.dspark_draft.draft_markov_block": draft,
    "sglang.kernels.ops.speculative.dspark.dspark_schedule.ScheduleVerifyLensTopk.execute": schedule,
    "sglang.kernels.ops.speculative.dspark.dspark_accept.AcceptGreedy.execute": accept_greedily,
    "sglang.srt.speculative.dspark_components.dspark_verify.accept_draft_tokens": accept,
}
