"""Prefill as servers call it: on a pool, with snapshots, and with the state of every chunk."""

from dataclasses import dataclass, replace
from itertools import pairwise

import pytest
import torch

from test.backends import EMULATORS, GPUS, REFERENCE, assert_close, bits, in_float64, on, over
from test.kda.cases import TOLERANCES, Case, chunked
from test.kda.convolution_cases import Convolution
from test.lowering.headline import KDA_FLAGS, compile_calls
from test.lowering.machine_faults import faults_of, module_of, needs_ptxas
from trilith._torch.accuracy import relative_error
from trilith.dialect import tile
from trilith.dialect.context import mlir_context
from trilith.dialect.structure import ops_of
from trilith.kda import causal_conv1d, chunk_kda
from trilith.lowering.choices import choices_of

TOKENS = ("q", "k", "v", "g", "beta")
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


@dataclass(frozen=True)
class Served(Case):
    slots: tuple[int, ...] | None = None  # of a pool of eight
    pool: torch.dtype = F32
    has_state: tuple[bool, ...] | None = None
    offsets: tuple[int, ...] | None = None
    targets: tuple[int, ...] | None = None
    apart: bool = False  # whether the snapshots have a buffer of their own
    out: bool = False

    def inputs(self, seed=0):
        found = super().inputs(seed)
        torch.manual_seed(seed)
        widths = self.key_width, self.value_width
        shape = self.value_heads, *(widths[::-1] if self.v_first else widths)
        if self.slots:
            found["initial_state"] = torch.randn(8, *shape).to(self.pool)
        if self.apart:
            found["snapshots"] = torch.randn(8 if self.targets else len(self.lengths), *shape)
        if self.out:
            found["out"] = torch.full_like(found["v"], torch.nan)
        names = "ssm_state_indices", "has_initial_state", "snapshot_offsets", "snapshot_indices"
        vectors = zip(names, (self.slots, self.has_state, self.offsets, self.targets), strict=True)
        return found | {name: torch.tensor(each) for name, each in vectors if each}


def serve(backend, inputs):
    """The results of a call on copies, with gaps between the slots and the rows that it writes, and its snapshots."""
    inputs = backend.place(inputs)
    for name in {"initial_state", "snapshots", "out"} & inputs.keys():
        axis = 2 if name == "out" else 1
        inputs[name] = torch.stack([inputs[name]] * 2, axis).select(axis, 1)
    with backend.selected():
        results = chunked(**inputs)
    assert results[0] is inputs.get("out", results[0])
    assert "ssm_state_indices" not in inputs or results[1] is inputs["initial_state"]
    return [None if each is None else each.cpu() for each in (*results, inputs.get("snapshots"))]


def by_plain_calls(inputs):
    """What `serve` gives, in float64, from a plain call for each stretch of 64 tokens."""
    given = in_float64(inputs)
    (batch, length), v_first = given["v"].shape[:2], given["state_v_first"]
    edges = given["cu_seqlens"].tolist() if "cu_seqlens" in given else range(0, batch * length + 1, length)
    tokens = {name: given[name].flatten(0, 1)[None] for name in TOKENS}
    options = {name: given[name] for name in given if name.startswith(("use_", "A_log", "dt_bias", "lower_bound"))}
    widths = given["k"].shape[3], given["v"].shape[3]
    zeros = torch.zeros(len(edges) - 1, given["v"].shape[2], *(widths[::-1] if v_first else widths)).double()
    pool, apart = (
        given.get("initial_state", zeros).clone(),
        given["snapshots"].clone() if "snapshots" in given else None,
    )
    output, listed, kept = torch.zeros_like(tokens["v"]), [], pool if apart is None else apart

    def entry(name, number, default):
        return int(given[name][number]) if name in given else default

    def is_real(slot, states):
        return 0 <= slot < len(states) and slot != given.get("null_slot")

    for number, (start, stop) in enumerate(pairwise(edges)):
        if not is_real(slot := entry("ssm_state_indices", number, number), pool):
            listed += [zeros[0]] * len(range(start, stop, 64))
            continue
        states = {0: pool[slot].clone() if entry("has_initial_state", number, True) else zeros[0]}
        for first in range(start, stop, 64):
            rows, state = slice(first, min(first + 64, stop)), states[first - start]
            piece = {name: each[:, rows] for name, each in tokens.items()} | {"initial_state": state[None]}
            output[:, rows], [pool[slot]] = chunked(**piece, **options, state_v_first=v_first, output_final_state=True)
            states[rows.stop - start], listed = pool[slot].clone(), [*listed, state]
        offset, target = entry("snapshot_offsets", number, -1), entry("snapshot_indices", number, number)
        has_place = "snapshot_indices" not in given or (is_real(target, kept) and (kept is apart or target != slot))
        if offset in states and offset % 64 == 0 and has_place:
            kept[target] = states[offset]
    results = [output.view(given["v"].shape), pool if given["output_final_state"] else None]
    if given.get("return_intermediate_states"):
        count = batch * -(-length // 64) + (len(edges) - 2) * ("cu_seqlens" in given)
        results.append(torch.stack(listed + [zeros[0]] * (count - len(listed))).unflatten(0, (batch, -1)))
    return [*results, apart]


def assert_served(found, inputs):
    """Each state is judged alone. What the call should leave alone, or zero, must be exactly so."""
    tolerance = max(TOLERANCES[inputs[name].dtype] for name in ("q", "initial_state") if name in inputs)
    before = [each for name in ("initial_state", "snapshots") for each in inputs.get(name, [])]
    (output, *states), (expected_output, *expected_states) = found, by_plain_calls(inputs)
    assert relative_error(output, expected_output) <= tolerance
    assert not output[expected_output == 0].any()
    for ours, theirs in zip(states, expected_states, strict=True):
        assert (ours is None and theirs is None) or ours.shape == theirs.shape
        for state, expected in [] if ours is None else zip(ours.flatten(0, -4), theirs.flatten(0, -4), strict=True):
            if not expected.any() or any(torch.equal(expected, each.double()) for each in before):
                assert torch.equal(state, expected.to(state.dtype))
            else:
                assert relative_error(state, expected) <= tolerance


LISTED, SPLIT = ("return_intermediate_states", True), ("split_sequences", True)
RAW = {"packed": True, "v_first": True, "fused": True, "tier": "single"}
CASES = [
    Served(
        "sglang",
        (130, 0, 64, 20),
        **RAW,
        gate="bounded",
        dtype=BF16,
        slots=(5, -1, 2, 9),
        offsets=(64, 0, 64, 0),
        targets=(1, 3, 7, 4),
    ),
    Served(
        "vllm",
        (70, 3, 66, 0),
        **RAW,
        gate="softplus",
        head_gate=True,
        value_heads=2,
        pool=F16,
        slots=(3, 0, 6, 1),
        has_state=(False, True, True, False),
        offsets=(64, 0, 65, -1),
        apart=True,
        out=True,
        options=(("null_slot", 0),),
    ),
    Served(
        "batch",
        (70, 70),
        dtype=F32,
        key_width=16,
        value_width=24,
        offsets=(0, 128),
        apart=True,
        options=(LISTED,),
        tier="single",
    ),
    Served(
        "split",
        (330, 70, 5),
        packed=True,
        slots=(4, -1, 0),
        offsets=(256, 64, 0),
        targets=(6, 1, 2),
        options=(SPLIT, LISTED),
        tier="single",
    ),
    Served(
        "full",
        (1500, 0, 64, 700),
        **RAW | {"tier": "full"},
        heads=2,
        value_heads=2,
        key_width=128,
        value_width=128,
        gate="bounded",
        dtype=BF16,
        pool=BF16,
        slots=(5, -1, 2, 0),
        offsets=(1024, 0, 64, 640),
        targets=(1, 3, 7, 4),
        options=(LISTED,),
    ),
]


@over(CASES)
def test_a_call_gives_what_plain_calls_give(backend, case):
    inputs = case.inputs()
    assert_served(serve(backend, inputs), inputs)


def rows_from(inputs, first, stop=None):
    return inputs | {name: inputs[name][:, first:stop] for name in TOKENS}


RESUMED = [
    Served("f16-softplus", (150,), gate="softplus", fused=True, tier="single"),
    Served("f16-by-head", (150,), gate="softplus", fused=True, head_gate=True, state=False, tier="single"),
    Served("f32-given", (150,), dtype=F32, key_width=16, value_width=16, tier="full"),
    Served("bf16-bounded", (150,), gate="bounded", fused=True, dtype=BF16, tier="single"),
    *(
        Served(
            f"{dtype}-{gate}-{by_head}",
            (900,),
            key_width=128,
            value_width=128,
            dtype=dtype,
            gate=gate,
            head_gate=by_head,
            tier="full",
        )
        for dtype, gate, by_head in ((F16, "bounded", False), (BF16, "softplus", False), (BF16, 3.0, True))
    ),
]


@over(RESUMED)
def test_resuming_from_a_snapshot_gives_the_bits_of_the_unbroken_run(backend, case):
    inputs = case.inputs()
    asked = {"snapshot_offsets": torch.tensor([64]), "snapshots": torch.zeros(1, 1, case.key_width, case.value_width)}
    output, final_state, snapshots = serve(backend, inputs | asked)
    resumed = backend.run(chunked, **rows_from(inputs, 64) | {"initial_state": snapshots})
    assert torch.equal(bits(resumed[0].cpu()), bits(output[:, 64:]))
    assert torch.equal(bits(resumed[1].cpu()), bits(final_state))
    if case.dtype != F16:
        assert torch.equal(bits(backend.run(chunked, **inputs)[0].cpu()), bits(output))


@on(EMULATORS[0], *GPUS)
def test_float16_is_right_where_its_first_attempt_fails(backend):
    """The states are huge, tiny until the snapshot, huge before a tiny decay, and ordinary."""
    case = replace(CASES[1], lengths=(70,) * 4, slots=(3, 5, 6, 1), has_state=(True,) * 4, offsets=(64,) * 4)
    inputs = replace(case, gate="softplus", pool=F32).inputs()
    pool, v, g = inputs["initial_state"], inputs["v"][0], inputs["g"][0]
    pool[3] *= 1e6
    inputs["q"][0, :70] = 0
    pool[5] *= 1e-7
    v[70:134] *= 1e-6
    pool[6] *= 1e9
    g[140] = 30
    assert_served(serve(backend, inputs), inputs)


SMALL = Served("", (70, 5), packed=True, key_width=16, value_width=16, slots=(1, 2), offsets=(64, 0), targets=(3, 4))
REFUSED = [
    ({"return_intermediate_states": True, "chunk_size": 32}, "chunk_size: found 32, expected 64, since"),
    ({"initial_state": None}, "initial_state: found NoneType, expected a tensor"),
    ({"ssm_state_indices": torch.tensor([1])}, "snapshot_offsets: found request count 2 .* like ssm_state_indices"),
    ({"snapshot_indices": None}, "snapshot_indices: found None, expected a slot of the pool"),
    ({"snapshot_offsets": None}, "snapshot_offsets: found None, expected the number of tokens"),
    ({"ssm_state_indices": None, "initial_state": None}, "snapshots: found None, expected a buffer"),
    ({"snapshot_indices": None, "snapshots": torch.zeros(3, 1, 16, 16)}, "snapshots: found 3 states, expected 2"),
    ({"snapshots": torch.zeros(3, 1, 16, 8)}, "snapshots: found state column count 8"),
    ({"out": torch.zeros(1, 75, 1, 16)}, "out: found torch.float32, expected torch.float16"),
    ({"has_initial_state": torch.ones(2)}, "has_initial_state: found torch.float32"),
    ({"snapshot_offsets": torch.tensor([32, -1])}, "snapshot_offsets: found .* expected multiples of 64"),
    ({"snapshot_offsets": torch.tensor([64, 64])}, r"snapshot_offsets: found .* up to the lengths \[70, 5\]"),
    ({"snapshot_indices": torch.tensor([2, 4])}, "snapshot_indices: found slot 2 in two sequences"),
    ({"ssm_state_indices": torch.tensor([1, 8])}, "ssm_state_indices: found 8, expected slots below"),
]


@pytest.mark.parametrize(("changes", "message"), REFUSED)
def test_bad_arguments_are_named(changes, message, monkeypatch):
    monkeypatch.setenv("TRILITH_CHECK_INPUTS", "1")
    with pytest.raises((TypeError, ValueError), match=message):
        chunk_kda(**SMALL.inputs() | changes)


def test_the_pool_may_be_named_as_the_snapshots_buffer_but_a_part_of_it_may_not():
    inputs = SMALL.inputs()
    pool = inputs["initial_state"].clone()
    chunk_kda(**inputs | {"initial_state": pool, "snapshots": pool})
    assert torch.equal(pool, serve(REFERENCE, inputs)[1])
    with pytest.raises(ValueError, match="initial_state: found memory that snapshots shares"):
        chunk_kda(**inputs | {"initial_state": pool, "snapshots": pool[1:]})


BOUNDS = (2, 40, 40, 42, 60, 61, 70)
CONVOLUTIONS = [
    Convolution("packed", BF16, tokens=75, bounds=BOUNDS, state=3),
    Convolution("batch", F16, batch=6, tokens=5, taps=3, state=6, bias=True, residual=True, parameters=F32),
    Convolution("wide", BF16, channels=4608, tokens=75, bounds=BOUNDS, state=3, tier="full"),
]


@over(CONVOLUTIONS)
def test_the_convolution_prefills_on_a_pool(backend, case):
    """The pool has its channels last, and columns for drafts that the call must leave alone."""
    inputs, held = case.inputs(), case.state
    torch.manual_seed(0)
    before = torch.randn(12, held + 2, case.channels).to(inputs.pop("initial_state").dtype)
    rows = [(5, True, 5, 6), (1, True, -1, 7), (2, True, 1, 8), (0, True, 4, 9), (3, False, 2, 10), (4, True, 0, 11)]
    names = "conv_state_indices", "has_initial_state", "snapshot_offsets", "snapshot_indices"
    given = backend.place(inputs | dict(zip(names, map(torch.tensor, zip(*rows, strict=True)), strict=True)))
    pool = before.to(backend.device, copy=True)
    with backend.selected():
        y, _ = causal_conv1d(**given, initial_state=pool.mT[..., :held], activation="silu", null_slot=0)

    exact, expected = in_float64(inputs), before.clone().mT
    edges = exact.pop("cu_seqlens", torch.arange(7) * case.tokens).tolist()
    streams = {name: exact.pop(name).flatten(0, 1)[None] for name in ("x", "residual") if name in exact}
    expected_y = torch.zeros_like(streams["x"])
    for (slot, resumes, offset, target), (start, stop) in zip(rows, pairwise(edges), strict=True):
        options = exact | {"initial_state": before.mT[None, slot, :, :held].double() * resumes, "activation": "silu"}
        for end, place in ((start + offset, target), (stop, slot)):
            if slot != 0 and start <= end <= stop:
                tokens = {name: each[:, start:end] for name, each in streams.items()}
                expected_y[:, start:end], [expected[place, :, :held]] = causal_conv1d(
                    **tokens, **options, output_final_state=True
                )
    assert_close(y.cpu(), expected_y.view(y.shape))
    assert not y.cpu()[expected_y.view(y.shape) == 0].any()
    assert torch.equal(pool.cpu(), expected.mT)


def test_the_convolutions_schedule_is_noted_on_the_kernel_that_follows_it():
    def workload(empty):
        slots = empty(1, dtype=torch.int32)
        causal_conv1d(empty(1, 8, 8), empty(8, 2), initial_state=empty(2, 8, 1), conv_state_indices=slots)

    [program] = compile_calls(workload, "sm_80")
    with mlir_context():
        module = module_of(program._program, "tile")
        assert [each.sym_name for each in ops_of(module, tile.Kernel) if choices_of(each)] == ["kda_convolve_tokens"]


@pytest.mark.slow
@needs_ptxas
def test_the_scan_on_a_pool_spills_nothing_and_overlaps_its_products():
    def workload(empty):
        vectors = "ssm_state_indices", "has_initial_state", "snapshot_offsets", "snapshot_indices"
        inputs = {name: empty(1, 8192, 12, 128) for name in "qkvg"} | {"beta": empty(1, 8192, 12)}
        inputs |= {name: empty(8, dtype=torch.int32) for name in vectors} | {"cu_seqlens": empty(9, dtype=torch.int32)}
        chunk_kda(**inputs, initial_state=empty(64, 12, 128, 128, dtype=F32), **KDA_FLAGS, split_sequences=False)

    [program] = compile_calls(workload, "sm_90a")
    assert faults_of(program._program, ["kda_prefill_scan"]) == {}
