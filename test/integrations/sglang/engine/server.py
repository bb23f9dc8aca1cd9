"""SGLang's scheduler, with its own pools, radix cache and model runner, in the test's own process."""

from array import array

import torch
from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import PortArgs, ServerArgs

OPTIONS = {
    "device": "cpu",
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "grammar_backend": "none",
    "max_total_tokens": 1024,
    "max_running_requests": 8,
    "log_level": "error",
    # By default these follow the machine's memory, its load or chance.
    "mem_fraction_static": 0.8,
    "chunked_prefill_size": 4096,
    "watchdog_timeout": 86_400,
    "random_seed": 0,
    "nccl_port": 29_500,  # Nothing listens there, since the ranks meet through a file.
}

load_plugins()


def resolved(checkpoint, **options):
    arguments = ServerArgs(model_path=checkpoint, **OPTIONS | options)
    arguments.resolve_once()
    return arguments


class Server:
    def __init__(self, checkpoint, **options):
        arguments = resolved(checkpoint, **{"disable_overlap_schedule": True} | options)
        publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0))
        self.scheduler = Scheduler(arguments, PortArgs.init_new(arguments))
        self.runner = self.scheduler.tp_worker.model_runner
        self.requests, self.logits = {}, {}  # by name; the logits then by position

    def submit(self, name, prompt, new_tokens, **sampling):
        sampling = SamplingParams(max_new_tokens=new_tokens, **{"temperature": 0} | sampling)
        sampling.normalize(None)
        absent = dict.fromkeys(("input_text", "input_embeds", "mm_inputs", "token_type_ids", "token_ids_logprob"))
        unwanted = {"return_logprob": False, "logprob_start_len": -1, "top_logprobs_num": 0, "stream": False}
        request = TokenizedGenerateReqInput(
            rid=name, input_ids=array("q", prompt), sampling_params=sampling, **absent, **unwanted
        )
        self.scheduler.process_input_requests([request])

    @torch.no_grad()
    def step(self):
        """One turn of the scheduler's loop. False if there was nothing to run."""
        scheduler = self.scheduler
        plan = scheduler.get_next_batch_to_run(running_batch=scheduler.running_batch, last_batch=scheduler.last_batch)
        scheduler.running_batch, batch = plan.running_batch, plan.batch_to_run
        if batch:
            result = scheduler.run_batch(batch)
            rows = zip(batch.reqs, batch.seq_lens.tolist(), result.logits_output.next_token_logits, strict=True)
            for request, length, logits in rows:
                self.requests[request.rid] = request
                self.logits.setdefault(request.rid, {})[length - 1] = logits.clone()
            scheduler.process_batch_result(batch, result)
        scheduler.last_batch = batch
        return bool(batch)

    def finish(self):
        while self.step():
            pass

    def tokens(self, name):
        return [*self.requests[name].origin_input_ids, *self.requests[name].output_ids]
