"""SGLang's own runner of decode graphs, on the CPU, with a tape of torch calls in place of a CUDA graph."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.model_executor.runner import decode_cuda_graph_runner
from sglang.srt.model_executor.runner_backend.base_graph_backend import BaseGraphBackend
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it repeats the recorded work on the recorded memory, and none of the Python around it."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def record(self, function):
        """Triton's interpreter goes behind torch's back, so its launches are recorded whole."""
        launch = GridExecutor.__call__

        def record_launch(*arguments, **keywords):
            with _disable_current_modes():
                launch(*arguments, **keywords)
            self.calls.append((launch, arguments, keywords, [None]))

        with self, patch.object(GridExecutor, "__call__", record_launch):
            return function()

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        assert not {torch.Tag.data_dependent_output} & set(op.tags), f"{op} reads a tensor on the host"
        results = op(*arguments, **keywords or {})
        self.calls.append((op, arguments, keywords or {}, tree_leaves(results)))
        return results

    def replay(self):
        for op, arguments, keywords, places in self.calls:
            for place, result in zip(places, tree_leaves(op(*arguments, **keywords)), strict=True):
                if isinstance(place, torch.Tensor) and place.data_ptr() != result.data_ptr():
                    place.copy_(result)


class Tapes(BaseGraphBackend):
    supports_shared_read_events = False

    def __init__(self):
        self.tapes, self.outputs, self.replays = {}, {}, []

    def capture_one(self, shape_key, forward_fn, capture_inputs=None, post_warmup_hook=None):
        forward_fn()
        self.tapes[shape_key] = Tape()
        self.outputs[shape_key] = self.tapes[shape_key].record(forward_fn)

    def can_run(self, forward_batch, shape_key):
        return shape_key in self.tapes

    def replay(self, shape_key, static_forward_batch, **keywords):
        self.replays.append((static_forward_batch.batch_size, shape_key.size))
        self.tapes[shape_key].replay()
        return self.outputs[shape_key]

    def capture_session(self, stream):
        return nullcontext()

    def replay_session(self):
        return nullcontext()

    def cleanup(self):
        pass


def capture(runner):
    """Returns the list to which each replay adds its count of requests, and the size of the graph that took them."""
    tapes = Tapes()
    ForwardMode.is_cpu_graph = ForwardMode.is_cuda_graph
    no_streams = {
        "resolve_decode_backend": lambda _: tapes,
        "get_or_create_global_graph_capture_stream": lambda: None,
        "graph_capture": lambda stream: nullcontext(SimpleNamespace(stream=None)),
    }
    with (
        patch.multiple(decode_cuda_graph_runner, **no_streams),
        patch.object(torch.cpu, "is_current_stream_capturing", lambda: False, create=True),
    ):
        runner.decode_cuda_graph_runner = decode_cuda_graph_runner.DecodeCudaGraphRunner(runner)
    return tapes.replays


def capture_prefill(runner, bucket):
    """Records each linear layer at its first prefill, on `bucket` tokens, and replays that for every later batch."""
    backend, tapes, tables = runner.attn_backend, {}, []
    run = backend.linear_attn_backend.forward_extend

    def plan(batch, eager=backend.init_forward_metadata):
        if not batch.forward_mode.is_extend():
            return eager(batch)
        if not tables:
            with patch.object(batch, "extend_num_tokens", bucket):
                tables.append(backend.init_forward_metadata_for_breakable_cuda_graph_capture(batch))
        backend.prepare_forward_metadata_for_breakable_cuda_graph_replay(tables[0], batch)
        assert backend.linear_extend_in_graph()

    def replay(layer, forward_batch, mixed_qkv, a, b, **_):
        count = len(mixed_qkv)
        inputs = [each.reshape(count, -1) for each in (mixed_qkv, a, b)]
        is_new = layer not in tapes
        if is_new:
            output = mixed_qkv.new_empty(1, bucket, layer.num_v_heads, layer.head_v_dim)
            tapes[layer] = Tape(), [each.new_empty(bucket, each.shape[1]) for each in inputs], output
        tape, places, output = tapes[layer]
        for place, each in zip(places, inputs, strict=True):
            place[:count], place[count:] = each, torch.nan
        if is_new:
            tape.record(lambda: run(layer, forward_batch, *places, linear_attn_output=output))
        else:
            tape.replay()
        assert not output[:, count:].any()
        return output[:, :count].clone()

    backend.init_forward_metadata, backend.linear_attn_backend.forward_extend = plan, replay
    return tapes
