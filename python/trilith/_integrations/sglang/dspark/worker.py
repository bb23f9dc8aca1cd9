"""SGLang's DSpark worker, with trilith's ops in its rounds."""

import time
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.sampling.sampling_batch_info import SamplingFacts
from sglang.srt.speculative.dspark_components.dspark_draft import DraftBlockResult
from sglang.srt.speculative.dspark_components.dspark_worker_v2 import DSparkWorkerV2
from sglang.srt.utils.log_utils import rank0_log

from trilith._integrations.sglang import BACKEND
from trilith._integrations.sglang.dspark import hooks, steps
from trilith._integrations.sglang.options import FLAG
from trilith._integrations.sglang.refusals import refusal


def in_place_of(worker: type) -> type:
    if worker is not DSparkWorkerV2:
        raise _refusal(f"{worker.__name__} has rounds of its own")
    return Worker


def _refusal(reason: str) -> ValueError:
    return refusal(FLAG, BACKEND, "the flag to be left out", reason)


class Worker(DSparkWorkerV2):
    def __init__(self, **arguments: Any) -> None:
        with envs.SGLANG_DSPARK_OPT_MARKOV_W2_TP_SHARD.override(False):
            super().__init__(**arguments)
        if not self._runs_rounds():
            return
        head, columns = self.draft_model.markov_head, self.draft_model.lm_head.org_vocab_size
        if not hooks.can_draft_with(head):
            raise _refusal(f"the draft's {type(head).__name__} is not a plain, gated or rnn Markov head")
        if head.vocab_size != columns:
            raise _refusal(f"the draft's Markov head corrects {head.vocab_size} of its {columns} logits")
        head.step_logits_dtype = lambda _: torch.float32  # Rounded logits are not those that a draft was drawn from.
        for target, hook in hooks.REPLACEMENTS.items():
            HookRegistry.register(target, hook, HookType.REPLACE)
        HookRegistry.apply_hooks()
        rank0_log(f"{BACKEND} replaces DSpark's drafting with {type(head).__name__}, its scheduling and verification.")

    def init_cuda_graphs(self) -> None:
        super().init_cuda_graphs()
        if self._runs_rounds():
            began = time.perf_counter()
            self._compile()
            rank0_log(f"{BACKEND} compiled DSpark's steps in {time.perf_counter() - began:.1f} s.")

    def _runs_rounds(self) -> bool:
        """Only the last stage of a pipeline has the draft, and a server that only prefills drops its Markov head."""
        return self._hosts_draft and not self._is_pd_prefill

    def _compile(self) -> None:
        """Runs a round for each kind of batch, so that no request waits for a compile."""
        head, dtype, requests = self.draft_model.markov_head, self.draft_model_runner.dtype, 2
        with torch.device(self.device):
            ones, top_ks = torch.ones(requests), torch.ones(requests, dtype=torch.int32)
            candidates = torch.zeros(requests, self.gamma + 1, dtype=torch.int64)
            base_logits = torch.zeros(requests, self.gamma, head.vocab_size, dtype=dtype)
            hidden = torch.zeros(requests, self.gamma, self.draft_model_runner.model_config.hidden_size, dtype=dtype)
            target_logits = torch.zeros(candidates.numel(), head.vocab_size)
            confidence = torch.ones(requests, self.gamma)
        tokens, logits = hooks.draft(
            markov_head=head,
            base_logits=base_logits,
            anchor_tokens=candidates[:, 0],
            draft_hidden=hidden,
            step_temperatures=ones,
            noise=self._proposer.noise,
            tp_sync=self._tp_sync,
            greedy_draft=self._greedy_draft,
        )
        if self._verify_planner.mode_value != "static":
            steps.schedule(confidence, requests)
        block = DraftBlockResult(tokens, logits, ones == 0, ones, self._greedy_draft)
        for facts in SamplingFacts(all_greedy=True), SamplingFacts(), SamplingFacts(need_top_k=True):
            info = SimpleNamespace(facts=facts, temperatures=ones, top_ks=top_ks, top_ps=ones, min_ps=ones)
            hooks.accept(candidates=candidates, target_logits=target_logits, draft_block=block, sampling_info=info)
