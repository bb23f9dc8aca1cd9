"""SGLang's own runner of decode graphs, on the CPU, with a tape of torch calls in place of a CUDA graph."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
from sglang.srt.model_executor.runner import decode_cuda_graph_runner
from sglang.srt.model_executor.runner_backend.base_graph_backend import BaseGraphBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it repeats the recorded work on the recorded memory, and none of the Python around it."""

    def __init__(self):
        super().__init__()
        self.calls = []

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
        with Tape() as tape:
            self.outputs[shape_key] = forward_fn()
        self.tapes[shape_key] = tape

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
