"""A server of a hybrid model with SGLang's default scheduling, in its own loop."""

import os
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from hybrid_models import VOCABULARY, save
from plain_model import prompt
from server import Server
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead
from torch.nn import functional

from trilith._torch.accuracy import relative_error

OPTIONS = {
    "linear_attn_backend": "trilith",
    "attention_backend": "plain",
    "disable_overlap_schedule": False,
    "max_mamba_cache_size": 40,
    "max_total_tokens": 2048,
    "mamba_track_interval": 64,
}

_SHARED = prompt(200, 0)
# By turn of the loop: a name, a prompt, and how many tokens to generate.
TRAFFIC = {
    0: [("first", _SHARED[:140], 9), ("short", prompt(2, 1), 7)],
    3: [("fork", _SHARED[:130] + prompt(20, 2), 6), ("whole chunk", prompt(64, 3), 2), ("crosses", prompt(60, 4), 8)],
    14: [("longer", _SHARED, 3), ("earlier fork", _SHARED[:70] + prompt(70, 5), 2)],
    20: [("one past a snapshot", _SHARED[:129], 3), ("after the fork", _SHARED[:66], 3)],
}


class HybridServer(Server):
    def __init__(self, model, folder, **options):
        loading, in_transformers = save(model, folder / "target")
        options = OPTIONS | loading | options
        os.environ["SGLANG_MAMBA_CONV_DTYPE"] = options.get("dtype", "float32")
        os.environ["TRILITH_CACHE_DIR"] = str(folder / "cache")
        super().__init__(str(folder / "target"), **options)
        self.plain_logits = in_transformers or self._one_pass
        for module in self.runner.model.modules():
            if isinstance(module, ParallelLMHead):
                module.to(self.runner.dtype)  # Ling's is bfloat16 in any model.
        self.accepted = []  # how many drafts, in each round of each request
        self._run_batch, self.scheduler.run_batch = self.scheduler.run_batch, self._run_and_record

    @torch.no_grad()
    def serve(self, traffic):
        scheduler, turns = self.scheduler, iter(range(10_000))
        wanted = {name: new for requests in traffic.values() for name, _, new, *_ in requests}

        def arrive():
            turn = next(turns)
            for name, tokens, new, *sampling in traffic.get(turn, ()):
                self.submit(name, tokens, new, **dict(*sampling))
            is_done = all(name in self.requests and self.requests[name].finished() for name in wanted)
            scheduler.gracefully_exit = is_done and not scheduler.last_batch

        scheduler.ingest_requests, scheduler.gracefully_exit = arrive, False
        scheduler.run_event_loop()
        assert {name: len(self.output(name)) for name in wanted} == wanted

    def cached(self):
        return {name: request.cached_tokens for name, request in self.requests.items() if request.cached_tokens}

    def output(self, name):
        return list(self.requests[name].output_ids_through_stop)

    def assert_plain_logits(self, tolerance=1e-4):
        for name, rows in list(self.logits.items()):
            tokens = self.tokens(name)
            expected = self.plain_logits(tokens)
            assert set(rows) >= {
                len(self.requests[name].origin_input_ids) + n - 1 for n in range(len(self.output(name)))
            }
            for position in rows.keys() & range(len(tokens)):
                error = relative_error(rows[position], expected[position])
                assert error <= tolerance, (name, position, error)

    def _one_pass(self, tokens):
        """The logits of SGLang's own model on a whole sequence, with nothing cached and the plain recurrence."""
        model, hidden, name = self.runner.model, [], f"one pass {len(self.requests)}"
        assert self.scheduler.flush_cache()
        processor = next(module for module in model.modules() if isinstance(module, LogitsProcessor))
        with (
            patch.object(RadixLinearAttention, "forward", plain_recurrence),
            processor.register_forward_pre_hook(lambda _, arguments: hidden.append(arguments[1:3])),
        ):
            self.serve({0: [(name, tokens, 1)]})
        del self.logits[name]
        states, head = (torch.cat([states for states, _ in hidden]), hidden[0][1])
        return states[: len(tokens)].float() @ head.weight[:VOCABULARY].float().T

    def _run_and_record(self, batch, *arguments, **keywords):
        requests, lengths = list(batch.reqs), batch.seq_lens.tolist()
        result = self._run_batch(batch, *arguments, **keywords)
        logits, counts = result.logits_output.next_token_logits, [1] * len(requests)
        if result.accept_lens is not None:
            counts = result.accept_lens.tolist()
            lengths = (result.new_seq_lens - result.accept_lens + 1).tolist()
            self.accepted += [count - 1 for count in counts]
        for request, length, count, rows in zip(requests, lengths, counts, logits.chunk(len(requests)), strict=True):
            self.requests[request.rid] = request
            self.logits.setdefault(request.rid, {}).update(enumerate(rows[:count].clone(), length - 1))
        return result


def plain_recurrence(layer, forward_batch, mixed_qkv, a, b):
    """KDA on one sequence, token by token in float64."""
    count, heads, taps = len(mixed_qkv), layer.num_v_heads, layer.conv_weights.shape[1]
    windows = functional.pad(mixed_qkv.double(), (0, 0, taps - 1, 0)).unfold(0, taps, 1)
    q, k, v = functional.silu((windows * layer.conv_weights).sum(2)).view(count, 3, heads, -1).unbind(1)
    q, k = (each / (each.square().sum(2, keepdim=True) + 1e-6).sqrt() for each in (q, k))
    gate, rate = a.double().reshape(count, heads, -1) + layer.dt_bias.view(heads, -1), layer.A_log.view(heads, 1).exp()
    log_decay = layer.lower_bound * (rate * gate).sigmoid()
    beta, state, outputs = b.double().reshape(count, heads, 1).sigmoid(), 0, []
    for t in range(count):
        state = state * log_decay[t, :, :, None].exp()
        update = beta[t] * (v[t] - (k[t, :, :, None] * state).sum(1))
        state = state + k[t, :, :, None] * update[:, None]
        outputs.append((q[t, :, :, None] * state).sum(1) * layer.head_k_dim**-0.5)
    return torch.stack(outputs)[None].to(mixed_qkv.dtype)


@contextmanager
def no_compiling():
    """The test's cache began empty, so each compile adds to it."""
    cache = Path(os.environ["TRILITH_CACHE_DIR"])
    before = set(cache.rglob("*"))
    yield
    assert before and set(cache.rglob("*")) == before
