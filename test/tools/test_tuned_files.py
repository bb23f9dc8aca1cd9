"""Later calls use the stored winners, and no file, however wrong, harms them."""

import json
from pathlib import Path

import pytest
import torch

from test.tools.stand_ins import MARKOV, small
from trilith._runtime import tuned as winners
from trilith._tools.capture import calls_of
from trilith._tools.catalogue import ENTRIES, Case
from trilith._tools.kernels import launches_of
from trilith._torch.calls import forget_calls
from trilith.dialect import tile
from trilith.dialect.context import mlir_context
from trilith.dialect.parsing import parse_module
from trilith.dialect.structure import ops_of
from trilith.dialect.targets import find_target
from trilith.lowering.choices import choice_of, set_overrides
from trilith.lowering.pipeline import lower
from trilith.passes.rewriting import erase

SAMPLE = (Path(__file__).parent / "tuned-version-1.json").read_bytes()
CARD, CASE = "NVIDIA A100-SXM4-80GB", small(MARKOV)


@pytest.fixture
def path(monkeypatch, tmp_path):
    monkeypatch.setenv("TRILITH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(winners, "card_of", lambda device: CARD)
    (tmp_path / "tuned").mkdir()
    forget_calls()
    yield tmp_path / "tuned/NVIDIA-A100-SXM4-80GB.sm_80.json"
    forget_calls()


def choice(case=CASE):
    [call] = calls_of(case)
    [launch] = launches_of(call, call.compile(case.target), 3)
    assert case.errors()["logits"].passes
    return launch.choice


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_sample_is_read_and_written(path, encoding):
    path.write_bytes(SAMPLE.decode().replace("\n", "\r\n").encode(encoding))
    winners.write(path, CARD, "sm_80", winners.for_device(torch.device("cpu"), "sm_80"))
    assert path.read_bytes() == SAMPLE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "fields"), [("markov", {"0.depth"}), ("nsa", {"keys", "workgroup.warps"}), ("kda", {"depth"})]
)
def test_the_winners_of_the_first_release_still_apply(path, op, fields):
    path.write_bytes(SAMPLE)
    case = small(ENTRIES[op])
    [call] = calls_of(case)
    launches = launches_of(call, call.compile(case.target), 3)
    assert {field for each in launches if each.choice for field in each.choice.overridden} == fields
    assert all(error.passes for error in case.errors().values())


def test_a_winner_serves_only_the_kernel_that_was_tuned(path):
    winners.write(path, CARD, "sm_80", {choice().site: {"0.depth": 3}})
    tuned = choice(CASE.resized({"requests": 3}))
    assert (tuned.overridden, tuned.settings["0.depth"]) == (("0.depth",), 3)
    assert choice(CASE.resized({"vocabulary": 128})).overridden == ()


def test_a_winner_that_does_not_compile_is_ignored(path):
    winners.write(path, CARD, "sm_80", {choice().site: {"0.depth": 20}})
    with pytest.warns(UserWarning, match="does not compile"):
        assert choice().overridden == ()


def test_a_winner_that_does_not_compile_leaves_the_others(path):
    site = choice().site
    winners.write(path, CARD, "sm_80", {site: {"0.depth": 3}, site.partition("/")[0]: {"0.columns": 4096}})
    with pytest.warns(UserWarning, match="does not compile"):
        assert choice().overridden == ("0.depth",)


FAULTS = {
    "cannot be read": [
        lambda text: text[:-9],
        lambda text: b"",
        lambda text: b"\xff\x00\x80",
        lambda text: b"[" * 10**5,
    ],
    "not a file of tuned": [lambda text: b"[]", lambda text: text.replace(b'"version": 1', b'"version": "1"')],
    "found version 2, expected 1": [lambda text: text.replace(b'"version": 1', b'"version": 2')],
    "changed or damaged": [
        lambda text: text.replace(b'depth": 3', b'depth": 4'),
        lambda text: json.dumps(json.loads(text) | {"winners": None}).encode(),
    ],
}


@pytest.mark.parametrize(("message", "damage"), [(message, each) for message in FAULTS for each in FAULTS[message]])
def test_a_faulty_file_is_ignored(path, message, damage):
    winners.write(path, CARD, "sm_80", {choice().site: {"0.depth": 3}})
    path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(UserWarning, match=message) as caught:
        assert choice().overridden == ()
    assert len(caught) == 1 and str(path) in str(caught[0].message)


@pytest.mark.parametrize(("other", "card", "target"), [("card", "T4", "sm_80"), ("target", CARD, "sm_75")])
def test_a_file_for_another_chip_is_ignored(path, other, card, target):
    winners.write(path, card, target, {choice().site: {"0.depth": 3}})
    with pytest.warns(UserWarning, match=f"another {other}"):
        assert choice().overridden == ()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "width", "site", "change"),
    [
        ("sm_90a", 256, "kda.backward.for_scan", {"workgroup.warps": 2}),
        ("sm_90a", 256, "kda.backward.for_scan", {"channels": 128}),
        ("sm_80", 256, "kda.for_scan", {"workgroup.warps": 1}),
        ("sm_80", 256, "kda.for_prepare", {"channels": 128}),
        ("gfx950", 128, "kda.backward.for_inputs", {"values": 128}),
    ],
)
def test_winners_that_do_not_suit_a_later_default_still_fit(monkeypatch, target, width, site, change):
    """Each leaves too few warps, or too little shared memory, for another field's usual value."""
    entry = ENTRIES["kda-training"]
    backward = calls_of(Case(entry, entry.shape | {"width": width}, torch.bfloat16, target, "cpu"))[-1]
    monkeypatch.setattr("trilith._driver.builder.tuned_program", lambda key, build, *_: build())
    with mlir_context():
        module = parse_module(backward.compile(target), "<built>")
        set_overrides(module, {site: change})
        lower(module, "tile", target)
        kernels = {each.sym_name: (each, choice_of(each)) for each in ops_of(module, tile.Kernel)}
        tuned = [name for name, (_, choice) in kernels.items() if choice and choice.overridden == tuple(change)]
        assert len(tuned) == 1
        erase([each for each in ops_of(module, tile.Launch) if each.kernel not in tuned])
        erase([kernel for name, (kernel, _) in kernels.items() if name not in tuned])
        lower(module, "scheduled")
        assert 0 < ops_of(module, tile.Kernel)[0].shared_bytes <= find_target(target).shared_bytes
