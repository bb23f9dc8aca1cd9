"""Calls of NSA, and how their results are judged."""

from dataclasses import dataclass, replace
from itertools import accumulate

import torch

from test.backends import assert_close, in_float64
from trilith._torch.accuracy import GRADIENT_TOLERANCES, TOLERANCES, relative_error
from trilith.nsa import general_nsa, parallel_nsa
from trilith.nsa._accuracy import selection_error
from trilith.nsa._reference import forward as reference

GATES = ("g_cmp", "g_slc", "g_swa")
FLOATS = ("q", "k", "v", "k_cmp", "v_cmp", "k_swa", "v_swa", *GATES)


@dataclass(frozen=True)
class Case:
    """Cases that differ only in batch and lengths share one compiled program."""

    name: str = "tiny"
    tier: str = "small"
    batch: int = 1
    keys: int | tuple[int, ...] = 20  # a tuple means packed sequences
    queries: int | tuple[int, ...] | None = None  # by default, as many as keys
    heads: tuple[int, int] = (16, 1)
    widths: tuple[int, int] = (32, 32)
    block_size: int = 16
    slots: int = 4
    window: int = 24
    dtype: torch.dtype = torch.float16
    gates: tuple[str, ...] = GATES
    gate_dtype: torch.dtype | None = None
    index_dtype: torch.dtype = torch.int32
    given_lists: bool = False
    counts: bool = False  # a count for each list
    scale: float | None = None
    entries: tuple[int, int] | None = None  # their length and stride, which make it a call of `general_nsa`
    entry_boundaries: bool = False  # packed entries with no spare ones between sequences
    straight_through: bool = False

    def __str__(self):
        return self.name

    def arguments(self):
        """The keywords of `parallel_nsa` or `general_nsa`, as CPU tensors."""
        generator = torch.Generator().manual_seed(0)

        def normal(*shape):
            return torch.randn(self.batch, *shape, generator=generator)

        queries, keys = _lengths(self.keys if self.queries is None else self.queries), _lengths(self.keys)
        (query_heads, key_heads), (key_width, value_width) = self.heads, self.widths
        found = {
            "q": normal(sum(queries), query_heads, key_width).to(self.dtype),
            "k": normal(sum(keys), key_heads, key_width).to(self.dtype),
            "v": normal(sum(keys), key_heads, value_width).to(self.dtype),
            "block_counts": self.slots,
            "block_size": self.block_size,
            "window_size": self.window,
            "scale": self.scale,
            "cu_seqlens": None,
        }
        for gate in self.gates:
            found[gate] = normal(sum(queries), query_heads).sigmoid().to(self.gate_dtype or self.dtype)
        if isinstance(self.keys, tuple):
            pair = tuple(torch.tensor([0, *accumulate(each)], dtype=self.index_dtype) for each in (queries, keys))
            found["cu_seqlens"] = pair[0] if self.queries is None else pair
        groups = (self.batch, sum(queries), key_heads)
        if self.counts:
            found["block_counts"] = torch.randint(self.slots + 1, groups, generator=generator, dtype=self.index_dtype)
            found["max_block_count"] = self.slots
        if self.given_lists:
            # Distinct and in no order, with some entries that are negative or in the future.
            choices = max(self.slots, max(keys) // self.block_size + 2)
            order = torch.rand(*groups, choices, generator=generator).argsort(-1)
            found["block_indices"] = (order[..., : self.slots] - 1).to(self.index_dtype)
        if self.entries:
            length, stride = found["entry_length"], found["stride"] = self.entries
            tight = self.entry_boundaries or not isinstance(self.keys, tuple)
            sizes = [max(0, (each - length) // stride + 1) if tight else -(-each // stride) for each in keys]
            if self.entry_boundaries:
                found["cu_entries"] = torch.tensor([0, *accumulate(sizes)], dtype=self.index_dtype)
            for branch, count in (("cmp", sum(sizes)), ("swa", sum(keys))):
                found[f"k_{branch}"] = normal(count, key_heads, key_width).to(self.dtype)
                found[f"v_{branch}"] = normal(count, key_heads, value_width).to(self.dtype)
        if self.straight_through:
            found["straight_through"] = True
        return found


def _lengths(lengths):
    return lengths if isinstance(lengths, tuple) else (lengths,)


def common(arguments):
    """The keywords that every reference takes."""
    bounds = arguments["cu_seqlens"]
    queries, keys = bounds if isinstance(bounds, tuple) else (bounds, bounds)
    return {"scale": arguments["scale"], "cu_seqlens": queries, "cu_seqlens_k": keys}


def list_counts(arguments):
    return arguments["block_counts"] if isinstance(arguments["block_counts"], torch.Tensor) else None


def entries(arguments):
    return {name: arguments.get(name) for name in ("entry_length", "stride", "cu_entries")}


def whole_op(arguments):
    return general_nsa if "k_cmp" in arguments else parallel_nsa


def pooled(arguments, name):
    if f"{name}_cmp" in arguments:
        return arguments[f"{name}_cmp"]
    return reference.compress(arguments[name], arguments["block_size"], common(arguments)["cu_seqlens_k"])


def assert_best_blocks(indices, arguments):
    q, k = arguments["q"], arguments["k"]
    slots = arguments.get("max_block_count") or arguments["block_counts"]
    assert (indices.dtype, indices.shape) == (torch.int32, (*q.shape[:2], k.shape[2], slots))
    sizes = (k.shape[1], arguments["block_size"], list_counts(arguments))
    error = selection_error(indices, q, pooled(arguments, "k"), *sizes, **common(arguments), **entries(arguments))
    assert error <= TOLERANCES[q.dtype]


def exact_output(arguments, indices):
    names = (*FLOATS, "block_size", "window_size", "straight_through")
    fields = in_float64({name: arguments[name] for name in names if name in arguments})
    lists = {"block_indices": indices, "block_counts": list_counts(arguments)}
    return reference.attention(**fields, **lists, **common(arguments), **entries(arguments))[0]


def assert_right(arguments, output, indices):
    """The lists are judged by their scores, and the output against the reference with those same lists."""
    if "block_indices" in arguments:
        assert torch.equal(indices, arguments["block_indices"])
    else:
        assert_best_blocks(indices, arguments)
    assert output.dtype == arguments["q"].dtype
    assert_close(output, exact_output(arguments, indices))


def run_and_judge(backend, arguments):
    arguments = backend.place(arguments)
    output, indices = backend.run(whole_op(arguments), **arguments, return_block_indices=True)
    assert_right(arguments, output, indices)
    return output, indices


def trainable(arguments):
    return arguments | {name: arguments[name].detach().requires_grad_() for name in FLOATS if name in arguments}


def upstream(result):
    """A gradient for a result."""
    generator = torch.Generator().manual_seed(result.dim())
    return torch.randn(result.shape, generator=generator).to(result.device, result.dtype)


def gradients(arguments, results, d_results):
    """By the name of each argument that gets one."""
    inputs = {name: arguments[name] for name in FLOATS if name in arguments}
    found = torch.autograd.grad(results, list(inputs.values()), d_results, allow_unused=True)
    return {name: gradient for name, gradient in zip(inputs, found, strict=True) if gradient is not None}


def assert_gradients(found, expected, dtype):
    assert found.keys() == expected.keys()
    errors = {name: relative_error(found[name], expected[name]) for name in found}
    assert max(errors.values()) <= GRADIENT_TOLERANCES[dtype], errors


def train(backend, arguments, d_output=None):
    """The output, the lists and the gradients. The backward pass starts outside the block that chose the target."""
    arguments = trainable(backend.place(arguments))
    output, indices = backend.run(whole_op(arguments), **arguments, return_block_indices=True)
    d_output = upstream(output) if d_output is None else backend.place(d_output)
    return output.detach(), indices, gradients(arguments, output, d_output)


def train_and_judge(backend, arguments):
    arguments = backend.place(arguments)
    output, indices, found = train(backend, arguments)
    assert_right(arguments, output, indices)
    exact = trainable(in_float64(arguments))
    assert_gradients(found, gradients(exact, exact_output(exact, indices), upstream(output).double()), output.dtype)
    return output, indices, found


TINY = Case()
PACKED = Case("packed", keys=(17, 0, 1, 19))
PACKED_DECODE = Case("packed-decode", keys=(100, 5, 33, 90), queries=(3, 0, 2, 1))
GIVEN = Case("given-lists", keys=75, queries=9, given_lists=True, gates=(), window=0)
OVERLAPPING = Case("overlapping", keys=115, queries=6, widths=(48, 32), entries=(8, 4))
BF16, FP32 = {"dtype": torch.bfloat16}, {"dtype": torch.float32}

# The paper's geometry, which the kernels are tuned for.
TUNED = Case(heads=(16, 1), widths=(128, 128), block_size=64, slots=16, window=512)


def _full(name, **changes):
    return replace(TUNED, name=name, tier="full", **{"keys": 1500, "heads": (32, 2)} | changes)


WHOLE = [
    Case("chunk", "quick", keys=115, queries=6),
    Case("prefill", keys=35),
    Case("one-token", keys=1),
    Case("one-past-a-block", keys=17),
    Case("second-token", keys=2, queries=1),
    Case("batch", batch=2, keys=98, queries=4),
    Case("many-pooled-entries", keys=2200, queries=2),
    PACKED,
    PACKED_DECODE,
    GIVEN,
    replace(TUNED, name="tuned", tier="single", keys=1282, queries=3),
    Case("bf16", keys=115, queries=6, heads=(16, 2), gate_dtype=torch.float32, **BF16),
    Case("fp32", "single", keys=100, queries=5, heads=(4, 2), widths=(16, 16), **FP32),
    Case("group-3-odd-widths", keys=100, queries=7, heads=(6, 2), widths=(20, 12), scale=0.4),
    Case("group-1", "single", keys=100, queries=5, heads=(2, 2), slots=5),
    Case("group-48", "single", keys=100, queries=2, heads=(48, 1), slots=2),
    Case("counts", "single", keys=130, queries=12, counts=True, index_dtype=torch.int64),
    Case("block-24-no-window", "single", keys=150, queries=8, block_size=24, window=0, gates=("g_cmp",)),
    Case("given-lists-all-branches", "single", keys=(40, 50), queries=(3, 4), given_lists=True, counts=True),
    _full("tuned-4k", keys=4096, heads=(64, 4)),
    _full("tuned-ragged-batch", batch=3, keys=1357, heads=(64, 4)),
    _full("tuned-bf16", keys=2500, heads=(64, 4), **BF16),
    _full("tuned-packed", keys=(1, 1400, 0, 63, 64, 65, 1111), index_dtype=torch.int64),
    _full("tuned-packed-decode", keys=(3000, 70, 1400, 64), queries=(5, 70, 0, 1)),
    _full("tuned-counts", counts=True),
    _full("tuned-given-lists", given_lists=True),
    _full("chunk-at-64k", keys=65536, queries=64, heads=(128, 8)),
    _full("decode-at-8k", batch=2, keys=8192, queries=1, heads=(128, 8)),
    _full("group-8-width-64", keys=1024, heads=(32, 4), widths=(64, 64), block_size=32, slots=8, window=128),
    _full("group-4-block-128", heads=(8, 2), block_size=128, slots=6, window=1024),
    _full("group-32-width-100", keys=700, heads=(32, 1), widths=(100, 100), block_size=32, slots=5, window=1),
    _full("widths-192-128", widths=(192, 128)),
    _full("width-256", heads=(16, 1), widths=(256, 256)),
    _full("64-blocks", keys=2500, heads=(16, 1), widths=(64, 64), block_size=32, slots=64),
    _full("tuned-fp32", keys=1300, heads=(16, 1), **FP32),
]

# Prefill gives each key many queries, and a chunk gives each query blocks to choose from.
TRAINING = [
    Case("prefill", keys=35),
    Case("chunk", batch=2, keys=98, queries=4),
    Case("one-past-a-block", "single", keys=17),
    Case("packed", "single", keys=(17, 0, 1, 19)),
    replace(PACKED_DECODE, tier="single"),
    replace(GIVEN, tier="single"),
    replace(TUNED, name="tuned", tier="single", keys=1090, queries=2),
    Case("bf16-group-4", "single", keys=100, queries=9, heads=(8, 2), gate_dtype=torch.float32, **BF16),
    Case("fp32-group-3", "single", keys=100, queries=7, heads=(6, 2), widths=(20, 12), scale=0.4, slots=5, **FP32),
    Case("group-1-counts", "single", keys=130, queries=12, heads=(2, 2), counts=True, index_dtype=torch.int64),
    Case("block-24-no-window", "single", keys=150, queries=8, block_size=24, window=0, gates=("g_cmp",)),
    Case("given-lists-all-branches", "single", keys=(40, 50), queries=(3, 4), given_lists=True, counts=True),
    replace(OVERLAPPING, tier="single"),
    Case("window-over-forced-blocks", "single", keys=90, heads=(2, 1), window=40),
    _full("tuned-prefill", keys=2560),
    _full("tuned-ragged-batch", batch=3, keys=1357),
    _full("tuned-bf16", keys=1700, heads=(64, 4), **BF16),
    _full("tuned-packed", keys=(1, 1400, 0, 63, 64, 65, 1111), index_dtype=torch.int64),
    _full("tuned-given-lists", given_lists=True),
    _full("chunk-at-64k", keys=65536, queries=64),
    _full("group-8-width-64", keys=1024, heads=(32, 4), widths=(64, 64), block_size=32, slots=8, window=128),
    _full("group-4-block-128", heads=(8, 2), block_size=128, slots=6, window=1024),
    _full("group-48-width-100", keys=700, heads=(48, 1), widths=(100, 100), block_size=32, slots=5, window=2),
    _full("width-256", heads=(16, 1), widths=(256, 256)),
    _full("64-blocks", keys=2500, heads=(16, 1), widths=(64, 64), block_size=32, slots=64),
    _full("paper", widths=(192, 128), entries=(32, 16), **BF16),
]

GENERAL = [
    OVERLAPPING,
    Case("shorter-than-an-entry", "single", keys=7, widths=(48, 32), entries=(8, 4)),
    Case("packed", "single", keys=(90, 0, 7, 100), queries=(3, 0, 7, 2), entries=(16, 4), entry_boundaries=True),
    Case("packed-with-spare-entries", "single", keys=(90, 7, 100), queries=(3, 7, 2), entries=(8, 8), counts=True),
    _full("paper", batch=2, widths=(192, 128), entries=(32, 16), **BF16),
    _full("paper-packed", keys=(31, 1400, 0, 1111), widths=(192, 128), entries=(32, 16), entry_boundaries=True),
]

PRIMITIVE = [
    Case("chunk", batch=2, keys=99, queries=5),
    Case("packed", "single", keys=(18, 0, 83), queries=(18, 0, 3), heads=(6, 2), counts=True, scale=0.3),
    _full("tuned", batch=2),
    _full("tuned-packed-bf16", keys=(1, 1400, 0, 63, 700), **BF16),
    _full("fp32", keys=333, heads=(6, 2), widths=(60, 24), block_size=16, slots=7, window=100, **FP32),
]
