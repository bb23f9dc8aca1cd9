"""DSpark's modules, checkpoints and offline helpers, and what its functions refuse."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import trilith
from test.backends import EMULATORS, GPUS, REFERENCE, on
from test.dspark.draft_cases import Draft, assert_drafted
from trilith import dspark
from trilith.dspark import DSparkMarkovHead, DSparkScheduler, load_deepspec_checkpoint
from trilith.dspark import _tuning as tuning


def checkpoint_of(arguments, prefix=""):
    names = {"token_embedding": "markov_w1.weight"} | {
        f"{layer}_{part}": f"{layer}_proj.{part}" for layer in ("gate", "joint") for part in ("weight", "bias")
    }
    found = {f"markov_head.{key}": arguments[name] for name, key in names.items() if name in arguments}
    found["markov_head.markov_w2.weight"] = arguments["projection_t"].t()
    found |= {"d2t": arguments["d2t"]} if "d2t" in arguments else {}
    return {prefix + key: value for key, value in found.items()}


@on(REFERENCE, EMULATORS[1], GPUS[0])
@pytest.mark.parametrize(
    "case", [Draft("vanilla"), Draft("gated", head="gated", pruned_from=300), Draft("rnn", head="rnn")], ids=str
)
def test_a_head_from_a_sharded_checkpoint(backend, case, tmp_path):
    arguments = case.arguments()
    for number, (key, value) in enumerate(checkpoint_of(arguments, "mtp.2.").items()):
        save_file({key: value}, tmp_path / f"model-{number}.safetensors")
    head, arguments = DSparkMarkovHead.from_checkpoint(tmp_path).to(backend.device), backend.place(arguments)
    with backend.selected():
        found = head.draft(
            arguments["base_logits"], arguments["anchor_ids"], hidden_states=arguments.get("hidden_states")
        )
    assert_drafted(found, arguments)


def test_the_names_of_deepseek_v4_1(tmp_path):
    """The model's own embedding and output layer have like names, also under the prefix."""
    weights = {f"mtp.2.markov_head.{name}.weight": torch.randn(9, 4).bfloat16() for name in ("embed", "head")}
    w1, w2 = weights.values()
    decoys = {f"{prefix}{name}.weight": torch.zeros(9, 4) for prefix in ("", "mtp.2.") for name in ("embed", "head")}
    save_file(decoys | weights | {"mtp.2.confidence_head.proj.weight": torch.ones(1, 10)}, tmp_path / "a.safetensors")
    for head in (
        DSparkMarkovHead.from_checkpoint(tmp_path),
        DSparkMarkovHead.from_checkpoint(weights, prefix="mtp.2."),
        load_deepspec_checkpoint(DSparkMarkovHead(9, 4).bfloat16(), tmp_path),
    ):
        assert torch.equal(head.token_embedding, w1) and torch.equal(head.projection_t, w2.t())
    assert DSparkScheduler.from_checkpoint(tmp_path).confidence_head.in_features == 10
    for checkpoint, message in (
        (decoys, "found no such key"),
        (decoys | {"mtp.2.markov_head.embed.weight": w1}, "found no such key, expected .*markov_head.head.weight"),
        (weights | {"mtp.2.markov_head.markov_w2.weight": w1}, "found the keys .*head.weight, .*markov_w2.weight"),
        (weights | {"mtp.2.markov_head.head.weight": w2.to(torch.float8_e4m3fn)}, "head.weight: found torch.float8"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            DSparkMarkovHead.from_checkpoint(checkpoint)


@on(REFERENCE, EMULATORS[1], GPUS[0])
def test_the_cuda_packages_interface(backend, tmp_path):
    arguments = backend.place(Draft().arguments())
    base, anchors, embedding, projection = list(arguments.values())[:4]
    save_file(checkpoint_of(Draft().arguments()), path := tmp_path / "model.safetensors")
    head = DSparkMarkovHead(136, rank=32).to(backend.device).half().load_deepspec_(embedding, projection.t())
    loaded = load_deepspec_checkpoint(DSparkMarkovHead(136, 32).to(backend.device).half(), path)
    assert list(loaded.state_dict()) == ["token_embedding", "projection_t"]
    assert all(map(torch.equal, head.parameters(), loaded.parameters()))

    def sample(seed):
        return head.sample_block(base, anchors, temperature=2.0, generator=torch.Generator().manual_seed(seed))

    with backend.selected(), torch.no_grad():
        block, again, other = sample(0), sample(0), sample(1)
        torch.testing.assert_close(head(base[:, 1], block.token_ids[:, 0]), block.corrected_logits[:, 1].half())
    assert block.token_ids.tolist() == again.token_ids.tolist() != other.token_ids.tolist()


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    head, weights = DSparkMarkovHead(136, 32), checkpoint_of(Draft().arguments())
    before = head.token_embedding.clone()
    (tmp_path / "broken").write_bytes(b"not a checkpoint")
    for checkpoint, message in (
        (
            weights | {"markov_head.markov_w2.weight": torch.zeros(32, 136)},
            r"markov_w2.weight: found shape \[32, 136\]",
        ),
        (weights | {f"other.{key}": value for key, value in weights.items()}, "choose one with prefix="),
        (checkpoint_of(Draft(head="rnn").arguments()), "joint_proj.weight, expected .* use from_checkpoint"),
        (tmp_path, "found no such key"),
        (tmp_path / "broken", "expected safetensors files"),
    ):
        with pytest.raises(ValueError, match=message):
            load_deepspec_checkpoint(head, checkpoint)
    assert torch.equal(head.token_embedding, before)


@pytest.mark.parametrize("rank", [0, 4])
def test_a_scheduler_from_a_checkpoint(rank):
    weight, head = torch.randn(1, 6 + rank).half(), DSparkMarkovHead(9, 4)
    scheduler = (
        DSparkScheduler.from_checkpoint({"confidence_head.proj.weight": weight}, 2, [0.3, 1.7]).bfloat16().float()
    )
    states, anchors, tokens = torch.randn(1, 2, 6), torch.tensor([3]), torch.tensor([[5, 7]])
    features = torch.cat([states[0], head.token_embedding[[3, 5], :rank]], 1)
    logits = scheduler.confidence(states, anchors, tokens, head)
    torch.testing.assert_close(logits[0], features @ weight[0].bfloat16().float())
    expected = (logits / torch.tensor([0.3, 1.7])).sigmoid().cumprod(1)
    torch.testing.assert_close(scheduler(logits, [1] * 4).survival, expected)


def test_fitted_temperatures_undo_a_miscalibration():
    generator, truth = torch.Generator().manual_seed(0), torch.tensor([2.0, 0.5, 1.0])
    logits = torch.randn(200_000, 3, generator=generator) + 1
    accepted = torch.bernoulli(logits.sigmoid(), generator=generator).cumprod(1).sum(1).int()
    torch.testing.assert_close(dspark.fit_temperatures(logits * truth, accepted), truth, rtol=0.05, atol=0)


def test_a_step_curve_interpolates_the_time_of_a_step(monkeypatch):
    calls = []
    monkeypatch.setattr(tuning.time, "perf_counter", lambda: sum(calls))
    curve = dspark.measure_step_curve(lambda size: calls.append(10 + size), 11, repeats=2)
    assert calls == [10 + size for size in (1, 2, 4, 8, 11) for _ in range(3)]
    torch.testing.assert_close(curve, 1 / (10 + torch.arange(12.0).clamp(min=1)))


BLOCK, IDS, TOKENS = torch.zeros(2, 3, 8), torch.zeros(2, dtype=torch.int64), torch.zeros(2, 3, dtype=torch.int64)
DRAFT, SCORES, CURVE = (BLOCK, IDS, torch.zeros(8, 4), torch.zeros(4, 8)), torch.zeros(2, 3), torch.ones(9)
GATE = {"hidden_states": BLOCK, "gate_weight": torch.zeros(4, 11), "gate_bias": torch.zeros(4)}

REFUSED = {
    "step_curve: found 8 entries, which is too short, expected at least 9": lambda: dspark.schedule(SCORES, CURVE[1:]),
    r"temperatures: found \[0.0, 0.0, 0.0\], expected positive": lambda: dspark.schedule(SCORES, CURVE, 0.0),
    r"temperatures: found \[1, -1, 1\], expected positive": lambda: dspark.allocate(SCORES, 2, [1, -1, 1]),
    r"temperatures: found \[-1.0\], expected positive": lambda: DSparkScheduler(1, torch.tensor([-1.0])),
    "temperatures: found 2 numbers": lambda: dspark.schedule(SCORES, CURVE, [1, 1]),
    "confidence_logits: found draft length 33": lambda: dspark.schedule(torch.zeros(1, 33), torch.ones(99)),
    "confidence_logits: found list": lambda: dspark.schedule([[0.0]], [1, 1, 1]),
    "budget: found -1": lambda: dspark.allocate(SCORES, -1),
    r"budget: found shape \[2\]": lambda: dspark.allocate(SCORES, IDS),
    "temperature: found -1": lambda: dspark.draft(*DRAFT, temperature=-1),
    "temperature: found nan": lambda: dspark.draft(*DRAFT, temperature=float("nan")),
    "temperature: found 1e.39": lambda: dspark.draft(*DRAFT, temperature=1e39),
    "confidence_logits: .* proposal_length, 5": lambda: DSparkScheduler(5)(SCORES, CURVE),
    "seed: found float": lambda: dspark.draft(*DRAFT, temperature=1, seed=0.5),
    r"seed: found shape \[4\]": lambda: dspark.draft(*DRAFT, temperature=1, seed=IDS.repeat(2)),
    "vocab_size: found 9": lambda: dspark.draft(*DRAFT, vocab_size=9),
    r"gate_weight: found shape \[4, 11\], expected \[4, 12\]": lambda: dspark.draft(*DRAFT, **GATE),
    "gate_bias: found None": lambda: dspark.draft(*DRAFT, **GATE | {"gate_bias": None}),
    "joint_weight: found neither": lambda: dspark.draft(*DRAFT, hidden_states=BLOCK),
    r"weight: found shape \[1, 9\]": lambda: dspark.confidence(BLOCK, torch.zeros(1, 9)),
    "anchor_ids: found None": lambda: dspark.confidence(BLOCK, torch.zeros(1, 8), tokens=TOKENS),
    "target_logits: .* one position more": lambda: dspark.verify(TOKENS, BLOCK),
    "target_tokens: .* one position more": lambda: dspark.verify_speculative(TOKENS, TOKENS),
}


@on(REFERENCE, EMULATORS[0], quick=True)
@pytest.mark.parametrize("message", REFUSED)
def test_refused(backend, message):
    with backend.selected(), pytest.raises((TypeError, ValueError), match=message):
        REFUSED[message]()


def test_the_reference_refuses_a_tensor_of_temperatures_that_are_not_positive():
    with pytest.raises(ValueError, match="expected positive"):
        dspark.schedule(SCORES, CURVE, torch.zeros(3))


@on(REFERENCE, GPUS[0])
@pytest.mark.parametrize("kind", [torch.tensor, np.array])
def test_a_curve_and_temperatures_on_the_host(backend, kind):
    logits, curve = backend.place(torch.tensor([[2.0, 0.0]])), kind([0, 100, 90, 60])
    found = dspark.schedule(logits, curve, kind([2.0, 1.0]))
    assert found.expected_throughput.item() == pytest.approx(90 * (1 + 1 / (1 + math.exp(-1))))
    with pytest.raises(ValueError, match="expected positive"):
        dspark.schedule(logits, curve, kind([2.0, 0.0]))


def test_sample_block_takes_a_temperature_for_each_request():
    head, base = DSparkMarkovHead(64, 4), torch.zeros(2, 9, 64)
    mixed = head.sample_block(base, IDS, temperature=torch.tensor([0.0, 1.0]), generator=torch.Generator()).token_ids
    assert (mixed == head.sample_block(base, IDS).token_ids).all(1).tolist() == [True, False]


@pytest.mark.slow
@pytest.mark.iree
def test_a_compiled_function_takes_numbers_and_draws_a_seed_at_each_call():
    def sample(seed, *given):
        return dspark.draft(*given, temperature=1.0, seed=seed).tokens

    program = trilith.compile(partial(sample, 5), *DRAFT, target="sm_80")
    assert torch.equal(program(*DRAFT), sample(5, *DRAFT))
    drawing = trilith.compile(partial(sample, None), *DRAFT, target="sm_80")
    for start in range(2):
        found, expected = ((torch.manual_seed(start), each(*DRAFT))[1] for each in (drawing, partial(sample, None)))
        assert torch.equal(found, expected)


@on(EMULATORS[1])
def test_torch_compile_takes_a_round_as_one_graph(backend):
    def whole_round(base, target):
        tokens, logits, _ = dspark.draft(base, *DRAFT[1:], temperature=0.8, seed=1, return_logits=True)
        scores = dspark.confidence(base, torch.ones(1, 8))
        lengths = dspark.schedule(scores, CURVE, 2.0).lengths.minimum(dspark.allocate(scores, 4).lengths)
        return dspark.verify(tokens, target, lengths, temperature=0.8, draft_logits=logits, seed=1)

    inputs = torch.randn(2, 3, 8), torch.randn(2, 4, 8)
    found = backend.run(torch.compile(whole_round, backend="aot_eager", fullgraph=True), *inputs)
    assert all(map(torch.equal, found, backend.run(whole_round, *inputs)))
