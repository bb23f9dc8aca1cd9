"""Verifying drafts: the recurrence and the convolution read a pool, and keep each token's state in a buffer."""

from dataclasses import dataclass, replace
from itertools import accumulate

import pytest
import torch

from test.backends import EMULATORS, GPUS, REFERENCE, assert_close, bits, in_float64, on, over
from test.kda.cases import Case
from test.launches import watch_launches
from test.lowering.machine_faults import module_of
from trilith import kda
from trilith.dialect import tile
from trilith.dialect.context import mlir_context
from trilith.dialect.structure import ops_of, users
from trilith.dialect.tile.types import register_layout

SLOTS, ROWS, CHANNELS = 5, 6, 40
WILD = [-1, -7, 2**32 + 1, -(2**32)]  # The last two are 1 and 0 in their low bits.
TREE = [0, 0, 0, 1, -1, 3]  # Its fifth token starts from the pool again.


@dataclass(frozen=True)
class Recurrence:
    name: str
    case: Case
    drafts: int
    stored: torch.dtype = torch.float32
    tree: bool = False
    tier: str = "single"
    tokens, pool, slots = ("q", "k", "v", "g", "beta"), "initial_state", "ssm_state_indices"

    def __str__(self):
        return self.name

    @property
    def dtype(self):
        return self.case.dtype

    @property
    def op(self):
        return kda.fused_recurrent_gated_delta_rule if self.case.head_gate else kda.fused_recurrent_kda

    def inputs(self, lengths):
        inputs = replace(self.case, lengths=lengths, packed=True).inputs()
        shape = inputs["initial_state"].shape[1:]
        pool, states = normal(SLOTS, *shape).to(self.stored), normal(ROWS, self.drafts, *shape).to(self.stored)
        return inputs | {"initial_state": pool, "intermediate_states": states}

    def laid_out(self, states):
        return states


@dataclass(frozen=True)
class Convolution:
    name: str
    form: str
    drafts: int
    stored: torch.dtype = torch.float16
    tree: bool = False
    taps: int = 4
    length: int = 3
    channels: int = CHANNELS
    dtype: torch.dtype = torch.float16
    tier: str = "single"
    tokens, pool, slots, op = ("x", "residual"), "cache", "conv_state_indices", staticmethod(kda.causal_conv1d_update)

    def __str__(self):
        return self.name

    def inputs(self, lengths):
        x, residual = normal(2, 1, sum(lengths), self.channels).to(self.dtype)
        columns = normal(ROWS, self.channels, self.drafts + self.length).to(self.stored)
        return {
            "x": x,
            "residual": residual,
            "weight": normal(self.channels, self.taps),
            "bias": normal(self.channels),
            "activation": "silu",
            "cu_seqlens": torch.tensor([0, *accumulate(lengths)], dtype=torch.int32),
            "cache": normal(SLOTS, self.length, self.channels).to(self.stored).mT,
            "intermediate_states": columns.unfold(2, self.length, 1)[:, :, 1:].transpose(1, 2).contiguous(),
        }

    def laid_out(self, states):
        """The three layouts that SGLang has."""
        if self.form != "sliding":
            return states.mT.contiguous().mT if self.form == "channels_last" else states
        columns = torch.cat([states[:, 0], states[:, 1:, :, -1].mT], 2)
        return columns.unfold(2, self.length, 1).transpose(1, 2)


RAW = Case("raw", fused=True, gate="softplus", v_first=True, key_width=48, value_width=24)
RECURRENCES = [
    Recurrence("kda-chain", replace(RAW, gate="bounded", dtype=torch.bfloat16), 3),
    Recurrence("gdn-tree", replace(RAW, head_gate=True, value_heads=2), 6, torch.float16, tree=True),
    Recurrence("k-first-tree", Case("given", key_width=20, value_width=21, dtype=torch.float32), 6, tree=True),
    Recurrence("kda-tree", RAW, 6, torch.float16, tree=True),
]
CONVOLUTIONS = [
    Convolution("channels-last-tree", "channels_last", 6, tree=True),
    Convolution("sliding", "sliding", 4, channels=264),
    Convolution("narrow-tree", "channels_first", 6, tree=True, taps=2, length=2, channels=21, dtype=torch.float32),
    Convolution("channels-first", "channels_first", 2, torch.float32, taps=3, length=5),
]
FULL = replace(RAW, heads=4, value_heads=4, key_width=128, value_width=128, dtype=torch.bfloat16)
CASES = [
    *RECURRENCES,
    *CONVOLUTIONS,
    Recurrence("kimi", FULL, 8, tier="full"),
    Recurrence("kimi-tree", FULL, 6, torch.bfloat16, tree=True, tier="full"),
    Recurrence("qwen", replace(FULL, heads=2, head_gate=True), 12, torch.bfloat16, tier="full"),
    Convolution("kimi-windows", "channels_last", 8, torch.bfloat16, channels=1536, dtype=torch.bfloat16, tier="full"),
    Convolution("qwen-windows", "sliding", 12, torch.bfloat16, channels=1024, dtype=torch.bfloat16, tier="full"),
]


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def indices(case, slots, rows, parents=TREE):
    tree = {"parents": torch.tensor([parents] * len(slots))} if case.tree else {}
    return {case.slots: torch.tensor(slots), "intermediate_state_indices": torch.tensor(rows), **tree}


def verify(backend, case, inputs):
    """The output, and the buffer afterwards. `inputs` stays as it is."""
    placed = backend.place(inputs)
    states = placed["intermediate_states"] = case.laid_out(placed["intermediate_states"].clone())
    pool = placed[case.pool] = placed[case.pool].clone()
    with backend.selected():
        output, returned = case.op(**placed)
    assert returned is pool
    assert torch.equal(bits(pool.cpu()), bits(inputs[case.pool]))
    return output.cpu(), states.cpu()


def path_to(token, parents):
    parent = parents[token] if token < len(parents) else token - 1
    return [*path_to(parent, parents), token] if 0 <= parent < token else [token]


def decoded(case, inputs, slot, places):
    """The last output and state of decoding these tokens one at a time, from the pool. The arithmetic is float64."""
    pool = inputs[case.pool].clone()
    plain = {name: each for name, each in inputs.items() if name not in ("intermediate_states", "cu_seqlens")}
    for place in places:
        token = in_float64(plain | {name: inputs[name][:, place, None] for name in case.tokens})
        output, _ = case.op(**token | {case.pool: pool, case.slots: torch.tensor([slot])})
    return output[0, 0], pool[slot]


@over(CASES)
def test_each_token_has_what_decoding_its_ancestors_gives(backend, case):
    lengths, slots, rows = (case.drafts, 0, 1, case.drafts + 2), [3, 1, 0, 3], [4, 0, 2, 1]
    inputs = case.inputs((1, *lengths, 1))
    inputs["cu_seqlens"] = inputs["cu_seqlens"][1:-1].clone()
    output, states = verify(backend, case, inputs | indices(case, slots, rows))

    expected_output, expected = torch.zeros(output.shape), case.laid_out(inputs["intermediate_states"].clone())
    is_kept = case.laid_out(torch.ones(states.shape, dtype=torch.bool))
    for first, length, slot, row in zip(inputs["cu_seqlens"].tolist(), lengths, slots, rows, strict=False):
        for token in range(length):
            places = [first + each for each in path_to(token, TREE if case.tree else [])]
            expected_output[0, first + token], state = decoded(case, inputs, slot, places)
            expected[row, token : token + 1], is_kept[row, token : token + 1] = state, False
    assert_close(output, expected_output)
    assert_close(states, expected)
    assert not output[0, [0, -1]].any()
    assert torch.equal(bits(states)[is_kept], bits(expected)[is_kept])


def runs(*wanted):
    """Some of the cases, on the backends that `over` gives them among all, so that no further program is compiled."""
    mark = over(CASES)
    return pytest.mark.parametrize(mark.args[0], [each for each in mark.args[1] if each.values[1].name in wanted])


@runs("gdn-tree", "k-first-tree", "narrow-tree", "kimi-tree")
def test_a_token_in_a_tree_has_the_bits_of_the_chain_of_its_ancestors(backend, case):
    inputs, path = case.inputs((6,)), path_to(5, TREE)
    output, states = verify(backend, case, inputs | indices(case, [2], [1]))
    chain = {name: inputs[name][:, path] for name in case.tokens} | {"cu_seqlens": torch.tensor([0, len(path)]).int()}
    chain_output, chain_states = verify(backend, case, inputs | chain | indices(replace(case, tree=False), [2], [1]))
    assert torch.equal(bits(output[:, path]), bits(chain_output))
    assert torch.equal(bits(states[1, path]), bits(chain_states[1, : len(path)]))


@runs("kda-chain", "kda-tree", "channels-last-tree", "sliding", "channels-first")
def test_a_stale_slot_or_row_gives_zeros_and_writes_nothing(backend, case):
    slots, rows = [*WILD, SLOTS, 2, 2, 2, 2, 2, 2], [0, 1, 2, 3, 4, *WILD, ROWS, 5]
    inputs = case.inputs((2,) * len(slots))
    inputs[case.tokens[-1]][:, :-2] = torch.nan
    output, states = verify(backend, case, inputs | indices(case, slots, rows))
    assert not output[:, :-2].any()
    assert_close(output[0, -1], decoded(case, inputs, 2, [-2, -1])[0])
    assert torch.equal(bits(states[:5]), bits(inputs["intermediate_states"][:5]))


@runs("kda-tree", "channels-last-tree")
def test_a_parent_that_is_no_earlier_token_stands_for_the_pool(backend, case):
    inputs, parents = case.inputs((6, 6)), [3, 1, 5, -2, 6, 2**32 + 1]
    inputs["intermediate_states"].fill_(torch.nan)
    inputs[case.pool][[0, 1, 3, 4]] = inputs[case.tokens[0]][:, :6] = torch.nan
    output, states = verify(backend, case, inputs | indices(case, [-1, 2], [0, 1], parents))
    expected = [decoded(case, inputs, 2, [place]) for place in range(6, 12)]
    assert_close(output[0, 6:], torch.stack([each for each, _ in expected]))
    assert_close(states[1], torch.stack([each for _, each in expected]))
    assert states[[0, 2, 3, 4, 5]].isnan().all()


@pytest.mark.slow
@pytest.mark.parametrize("number", [1, 2, 3])
def test_a_thread_loads_back_only_what_it_stored_itself(number, monkeypatch):
    """No barrier stands between the two, and the emulator finds no race in global memory."""
    case, programs = RECURRENCES[number], []
    watch_launches(monkeypatch, lambda program, names: programs.append(program))
    verify(EMULATORS[number], case, case.inputs((1,)) | indices(case, [0], [0]))
    with mlir_context():
        module = module_of(programs[0], "scheduled")
        accesses = [each for view in ops_of(module, tile.View) if len(view.extents) == 5 for each in users(view.result)]
        assert {type(each) for each in accesses} == {tile.Load, tile.Store}
        [layout] = {register_layout(each.result if isinstance(each, tile.Load) else each.value) for each in accesses}
        assert all(layout.threads.bases)


@on(REFERENCE, EMULATORS[0], *GPUS)
def test_parents_follow_from_children_and_siblings(backend):
    first_child = torch.tensor([[1, 3, -1, 5, -1, -1], [1, 0, 2, 2**32 + 4, 6, -5]])
    next_sibling = torch.tensor([[4, 2, -1, -1, -1, -1], [-1, 3, 1, 9, 0, 5]])
    out = backend.place(torch.full((2, 8), 7, dtype=torch.int32))
    with backend.selected():
        kda.tree_parents(*backend.place((first_child, next_sibling)), out=out[:, 1:7])
    assert out.tolist() == [[7, -1, 0, 0, 1, -1, 3, 7], [7, -1, 0, -1, 0, -1, -1, 7]]


KDA, SLIDING = RECURRENCES[0], CONVOLUTIONS[1]


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        (KDA, {"intermediate_states": None}, "intermediate_states: found None, .* intermediate_state_indices is given"),
        (KDA, {"num_accepted_tokens": torch.ones(2).int()}, "num_accepted_tokens: found a tensor, expected None"),
        (KDA, {"ssm_state_indices": torch.ones(2, 3).int()}, r"ssm_state_indices: found shape \[2, 3\]"),
        (KDA, {"ssm_state_indices": None}, "initial_state: found 5 states, expected 2"),
        (KDA, {"parents": torch.ones(2, 4).int()}, "parents: found draft length 4 .* 3 like intermediate_states"),
        (KDA, {"intermediate_states": torch.ones(6, 3, 1, 48, 24)}, "intermediate_states: found state row count 48"),
        (KDA, {"intermediate_states": torch.ones(1, 1, 1, 24, 48).expand(6, 3, -1, -1, -1)}, "memory for each element"),
        (KDA, {"out": torch.ones(1, 3, 1, 24)}, "out: found torch.float32, expected torch.bfloat16"),
        (KDA, {"intermediate_state_indices": torch.tensor([1, 1])}, "_indices: found row 1 in two sequences"),
        (KDA, {"intermediate_state_indices": torch.tensor([1, 6])}, "_indices: found 6, expected numbers below 6"),
        (SLIDING, {"parents": torch.ones(2, 4).int()}, "intermediate_states: found states that overlap"),
        (SLIDING, {"intermediate_states": torch.ones(6, 4, 264, 3)}, "found f32 elements, expected f16 like cache"),
        (SLIDING, {"intermediate_states": torch.ones(6, 4, 3, 264)}, r"expected \[rows, drafts, 264, 3\]"),
    ],
)
def test_errors_name_the_argument(case, changes, message, monkeypatch):
    monkeypatch.setenv("TRILITH_CHECK_INPUTS", "1")
    inputs = case.inputs((1, 2)) | indices(case, [0, 0], [0, 1])
    inputs["intermediate_states"] = case.laid_out(inputs["intermediate_states"])
    with pytest.raises((TypeError, ValueError), match=message):
        case.op(**inputs | changes)


def test_the_output_of_a_call_without_a_pool_goes_to_out_too():
    inputs = Case("given", (2,)).inputs()
    out = torch.empty_like(inputs["v"])
    assert kda.fused_recurrent_kda(**inputs, out=out)[0] is out
    assert torch.equal(out, kda.fused_recurrent_kda(**inputs)[0])
    with pytest.raises(ValueError, match=r"out: found shape \[3, 2, 1, 32\], expected \[1, 2, 1, 32\] like v"):
        kda.fused_recurrent_kda(**inputs, out=out.repeat(3, 1, 1, 1))
