"""DSpark's draft loop."""

import math

import pytest
import torch

import trilith
from test.backends import EMULATORS, GPUS, REFERENCE, everywhere, on, over
from test.dspark.draft_cases import Draft, assert_drafted
from test.lowering.headline import compile_calls
from trilith._runtime.overrides import overriding
from trilith.dialect import tile
from trilith.dialect.context import mlir_context
from trilith.dialect.parsing import parse_verified
from trilith.dialect.structure import ops_of
from trilith.dialect.tile.structure import KernelOp
from trilith.dspark import draft

BF16, FP32 = {"dtype": torch.bfloat16}, {"dtype": torch.float32}

CASES = [
    Draft("tiny", "quick"),
    Draft("sampled", requests=70, vocabulary=200, rank=256, length=2, sampled=True, everything=True),
    Draft("rank-512", "single", rank=512, vocabulary=128, length=2, checkpoint_order=False),
    Draft("rnn", rank=40, head="rnn", everything=True),
    Draft("gated", "single", head="gated", everything=True, **BF16),
    Draft("pruned-and-padded", "single", pruned_from=300, vocab_size=101, index_dtype=torch.int32, everything=True),
    Draft("odd-sizes", "single", rank=13, vocabulary=67, checkpoint_order=False),
    Draft("fp32", "single", rank=80, vocabulary=70, sampled=True, **FP32),
    Draft("no-head", "single", rank=0, length=1),
    Draft("benchmark", "full", 128, 256, 32000, 7),
    Draft("qwen", "full", 64, 256, 151936, 7, sampled=True, **BF16),
    Draft("shard", "full", 300, 512, 16160, 5, vocab_size=16001, everything=True),
    Draft("odd-vocabulary", "full", 1, 256, 50257, 15, pruned_from=151936),
    Draft("rnn-large", "full", 130, 256, 32000, 7, head="rnn", hidden=2560, everything=True),
]


@over(CASES)
def test_draft(backend, case):
    arguments = backend.place(case.arguments())
    assert_drafted(backend.run(draft, **arguments), arguments)


def worked_example():
    """Its vocabulary of 4 and its rank of 2 are padded with zeros, so as to share the program of the tiny case."""
    arguments = {name: torch.zeros_like(value) for name, value in Draft().arguments().items() if torch.is_tensor(value)}
    arguments["token_embedding"][:4, :2] = torch.tensor([[1, 0], [0, 1], [1, 1], [-1, 0]])
    arguments["projection_t"][:2, :4] = torch.tensor([[0, 0], [2, 0], [0, 2], [1, 1]]).t()
    arguments["base_logits"][:, :, :4] = torch.tensor([[1, 0, 0, 0], [1, 0, 0, 1], [0, 0, 0, 0]])
    return arguments


@everywhere
def test_worked_example_and_hard_rows(backend):
    arguments = worked_example()
    base = arguments["base_logits"]
    base[1, 0], base[2, 0] = -math.inf, math.nan  # Token 0 is drafted, and the next step runs as usual.
    base[3, 0, 1], base[3, 0, [70, 135]] = math.nan, 9  # A NaN loses, and so does the later of two tiles.
    arguments["anchor_ids"][4], base[4, 0] = -1, -3  # No correction, and a tie of the two zeros.
    base[4, 0, 5], base[4, 0, 100] = -0.0, 0.0
    expected = [[1, 2, 1], [0, 1, 2], [0, 1, 2], [70, 0, 1], [5, 0, 1]]
    assert backend.run(draft, **arguments).tokens.tolist() == expected


@on(EMULATORS[0], EMULATORS[2], *GPUS)
def test_schedules_that_spare_the_l2_cache_draft_the_same(backend):
    """Each workgroup has several tiles. Row 0 ties everywhere, and row 1 has only NaN and -inf."""
    vocabulary = 2440 if backend.kind == "emulator" else 151936
    arguments = Draft(vocabulary=vocabulary, vocab_size=vocabulary - 70, rank=256, length=2).arguments()
    arguments["token_embedding"][0], arguments["anchor_ids"][0] = 0, 0
    arguments["base_logits"][0], arguments["base_logits"][1] = 1, -math.inf
    arguments["base_logits"][1, :, :64] = math.nan
    with overriding({"dspark.for_draft": {"0.alternating": True, "0.cached_megabytes": 1, "0.skips_padding": True}}):
        found = backend.run(draft, **arguments)
    assert_drafted(found, backend.place(arguments))
    assert found.tokens[:2].tolist() == [[0, 0], [0, 0]]


@on(EMULATORS[2])
def test_warps_without_requests_multiply_nothing(backend):
    def products(skips):
        with overriding({"dspark.for_draft": {"0.skips_padding": skips}}), trilith.emulate(backend.target) as run:
            assert_drafted(draft(**arguments), arguments)
        return sum(count for name, count in run.instructions.items() if name.startswith("mma"))

    arguments = Draft(requests=17).arguments()
    assert products(False) == 2 * products(True) > 0


def test_only_a_producer_starts_before_the_position_before_has_ended():
    """The emulator runs one launch at a time, and so cannot see this."""

    def call(empty):
        draft(empty(2, 3, 128), empty(2, dtype=torch.int64), empty(128, 16), empty(16, 128))

    [program] = compile_calls(call, "sm_90a")
    with mlir_context():
        module = parse_verified(program.ir("scheduled"))
        consumer, producer = (ops_of(role, KernelOp) for role in ops_of(module, tile.Role))
        accesses = tile.AwaitPrevious | tile.View | tile.Gather
        waits = [next(op for op in role if isinstance(op, accesses)) for role in (consumer, producer)]
        assert [(op.for_producer, op.parent.name) for op in waits] == [(False, "tile.role"), (True, "scf.if")]
        early, late = ({op.buffer for op in role if isinstance(op, tile.View)} for role in (producer, consumer))
        assert len(early) == 2  # the projection and the base logits
        assert not early & late


@on(REFERENCE, EMULATORS[3], *GPUS)
def test_padding_is_never_drafted(backend):
    arguments = Draft(vocabulary=8, vocab_size=6, sampled=True).arguments()
    arguments["base_logits"][..., 7], arguments["base_logits"][0] = 1000, math.nan
    tokens = backend.run(draft, **arguments).tokens
    assert tokens[0].tolist() == [0, 0, 0]
    assert ((tokens >= 0) & (tokens < 6)).all()


@on(REFERENCE, EMULATORS[0], *GPUS)
@pytest.mark.parametrize(("requests", "length"), [(0, 3), (5, 0)])
def test_an_empty_block(backend, requests, length):
    found = backend.run(draft, **Draft(requests=requests, length=length, everything=True).arguments())
    assert [each.shape for each in found] == [(requests, length), (requests, length, 136), (requests, length, 32)]


@on(EMULATORS[2], *GPUS)
@pytest.mark.gpu_memory(4)
def test_rows_that_lie_2_to_the_31_elements_apart(backend):
    arguments = backend.place(Draft(requests=2).arguments())
    storage = torch.empty(2**31 + 3 * 136, dtype=torch.float16, device=backend.device)  # Untouched pages cost nothing.
    arguments["base_logits"] = storage.as_strided((2, 3, 136), (2**31, 136, 1)).copy_(arguments["base_logits"])
    assert_drafted(backend.run(draft, **arguments), arguments)


@pytest.mark.gpu
@pytest.mark.gpu_memory(16)
def test_logits_of_more_than_2_to_the_31_elements():
    base = torch.zeros(2100, 7, 151936, dtype=torch.float16, device="cuda")
    expected = torch.randint(151936, (2100, 7), device="cuda")
    weight = torch.zeros(151936, 256, dtype=torch.float16, device="cuda")
    assert torch.equal(
        draft(base.scatter_(2, expected[..., None], 1), expected[:, 0], weight, weight.t()).tokens, expected
    )


@pytest.mark.slow
def test_logits_reach_memory_only_if_they_are_used():
    case = Draft()
    with trilith.emulate("sm_90a") as run:
        draft(**case.arguments())
    assert run.bytes_stored < case.requests * case.length * case.vocabulary * 2


def test_without_a_seed_torchs_generator_decides():
    arguments = Draft().arguments()
    draws = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        draws.append([draft(**arguments, temperature=2.0).tokens.tolist() for _ in range(2)])
    assert draws[0] == draws[1] != draws[2]
    assert draws[0][0] != draws[0][1]
