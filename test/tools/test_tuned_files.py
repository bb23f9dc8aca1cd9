"""Later calls use the stored schedules, and no file, however wrong, harms them."""

import json
from pathlib import Path

import pytest
import torch

import trilith
from test.tools.stand_ins import MARKOV, small
from trilith._runtime import older_files, tuned
from trilith._runtime.tuned import TunedSchedule
from trilith._tools.capture import calls_of
from trilith._tools.catalogue import ENTRIES
from trilith._tools.kernels import launches_of
from trilith._tools.tune.trial import tuned_schedules
from trilith._torch.calls import forget_calls
from trilith.dialect import simt
from trilith.dialect.context import mlir_context
from trilith.dialect.parsing import parse_module
from trilith.dialect.structure import ops_of
from trilith.dspark import markov_logits
from trilith.lowering.nsa.schedules import Schedule

SAMPLE = (Path(__file__).parent / "tuned-version-1.json").read_bytes()
CARD, CASE = "NVIDIA A100-SXM4-80GB", small(MARKOV)


@pytest.fixture
def path(monkeypatch, tmp_path):
    monkeypatch.setenv("TRILITH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuned, "card_of", lambda device: CARD)
    (tmp_path / "tuned").mkdir()
    forget_calls()
    yield tmp_path / "tuned/NVIDIA-A100-SXM4-80GB.sm_80.json"
    forget_calls()


def choice(case=CASE):
    [call] = calls_of(case)
    [launch] = launches_of(call, call.compile(case.target), 3)
    assert case.errors()["logits"].passes
    return launch.choice


def deeper(case=CASE):
    return tuned_schedules(case, {choice(case).site: {"0.depth": 3}})


def overridden(case):
    launches = [each for call in calls_of(case) for each in launches_of(call, call.compile(case.target), 3)]
    return {field for each in launches if each.choice for field in each.choice.overridden}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_is_read_and_rewritten_whole(path, encoding):
    path.write_bytes(SAMPLE.decode().replace("\n", "\r\n").encode(encoding))
    tuned.write(path, CARD, "sm_80", tuned.for_device(torch.device("cpu"), "sm_80"))
    assert tuned.read(path, CARD, "sm_80") == [TunedSchedule(*each) for each in json.loads(SAMPLE)["winners"].items()]


def test_version_1_names_a_field_as_its_release_did():
    [entry] = older_files.tuned_entries({"winners": {"nsa.for_sweep/nsa.local_attention/0": {"skewed": False}}})
    assert entry["changes"] == {"software_pipelined": False}
    assert entry["changes"].keys() <= Schedule.__annotations__.keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "fields"), [("markov", {"0.depth"}), ("nsa", {"keys", "workgroup.warps"}), ("kda", set())]
)
def test_version_1_applies_to_the_kernels_that_have_not_changed(path, op, fields):
    path.write_bytes(SAMPLE)
    case = small(ENTRIES[op])
    assert overridden(case) == fields
    assert not fields or all(error.passes for error in case.errors().values())


def test_version_1_applies_to_no_kernel_of_gfx950():
    site = "nsa.for_sweep/nsa.local_attention/0"
    assert [older_files.has_its_first_kernels(site, target) for target in ("sm_80", "gfx950")] == [True, False]


# Threads, shared bytes and simt ops, from the release that wrote version 1.
FIRST_KERNELS = {
    "dspark.for_markov/dspark.markov_logits/2820d03d0ec1": (128, 16384, 67),
    "nsa.for_sweep/nsa.ranked_attention/c0fc63df8a99": (128, 32768, 249),
    "nsa.for_sweep/nsa.local_attention/3ee869623828": (128, 32768, 451),
    "nsa.for_selection/nsa.selected_attention/24718d54ff92": (32, 8192, 139),
    "nsa.for_sweep_gradient/nsa.compressed_attention_backward/b9163fc3afc0": (128, 16384, 120),
    "nsa.for_sweep_gradient/nsa.window_attention_backward/401ef81d4db4": (128, 16384, 126),
}


@pytest.mark.slow
def test_the_kernels_that_version_1_applies_to_have_not_changed():
    """When one does, its function leaves both lists."""
    found = {}
    for call in (call for op in ("markov", "nsa-training") for call in calls_of(small(ENTRIES[op]))):
        launches = launches_of(call, program := call.compile("sm_80"), 3)
        with mlir_context():
            module = parse_module(program.ir("simt"), "<simt>")
            kernels = {each.sym_name: each for each in ops_of(module, simt.Kernel)}
            for site, kernel in ((each.choice.site, kernels[each.kernel]) for each in launches if each.choice):
                found[site] = kernel.threads, kernel.shared_bytes, str(kernel).count('"simt.')
    assert {site: found.get(site) for site in FIRST_KERNELS} == FIRST_KERNELS
    assert {site.partition("/")[0] for site in FIRST_KERNELS} == older_files.UNCHANGED_SINCE_VERSION_1


def test_a_schedule_serves_only_the_kernel_that_was_tuned(path):
    tuned.write(path, CARD, "sm_80", deeper())
    found = choice(CASE.resized({"requests": 3}))
    assert (found.overridden, found.settings["0.depth"]) == (("0.depth",), 3)
    assert choice(CASE.resized({"vocabulary": 128})).overridden == ()


def test_a_kernel_is_known_in_another_program(path):
    tuned.write(path, CARD, "sm_80", deeper())

    def twice(logits, ids, embedding, projection):
        return markov_logits(markov_logits(logits, ids, embedding, projection), ids, embedding, projection)

    [call] = calls_of(CASE)
    program = trilith.compile(twice, *(torch.empty_like(x, device="cpu") for x in call.fields.values()), target="sm_80")
    assert "trilith.overrides" in program.ir("composite")


@pytest.mark.slow
@pytest.mark.parametrize("stale", [{"usual": "0"}, {"tuned": "0"}, {"changes": {"gone": 1}}])
def test_a_changed_kernel_loses_its_schedule_and_leaves_the_others(path, stale):
    case, changes = small(ENTRIES["nsa"]), {"local_attention": {"keys": 32}, "selected_attention": {"depth": 1}}
    [call] = calls_of(case)
    sites = [each.choice.site for each in launches_of(call, call.compile("sm_80"), 3) if each.choice]
    one, other = tuned_schedules(case, {site: changes[op] for site in sites for op in changes if op in site})
    tuned.write(path, CARD, "sm_80", [one._replace(**stale), other])
    assert overridden(case) == set(other.changes)


def test_a_schedule_that_does_not_compile_is_ignored(path):
    tuned.write(path, CARD, "sm_80", [deeper()[0]._replace(changes={"0.depth": 20})])
    with pytest.warns(UserWarning, match="do not compile"):
        assert choice().overridden == ()


FAULTS = {
    "cannot be read": [
        lambda text: text[:-9],
        lambda text: b"",
        lambda text: b"\xff\x00\x80",
        lambda text: b"[" * 10**5,
    ],
    "not a file of tuned": [lambda text: b"[]", lambda text: text.replace(b'"version": 2', b'"version": "2"')],
    "found version 3, expected 2": [lambda text: text.replace(b'"version": 2', b'"version": 3')],
    "changed or damaged": [
        lambda text: text.replace(b'depth": 3', b'depth": 4'),
        lambda text: json.dumps(json.loads(text) | {"schedules": None}).encode(),
    ],
}


@pytest.mark.parametrize(("message", "damage"), [(message, each) for message in FAULTS for each in FAULTS[message]])
def test_a_faulty_file_is_ignored(path, message, damage):
    tuned.write(path, CARD, "sm_80", deeper())
    path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(UserWarning, match=message) as caught:
        assert choice().overridden == ()
    assert len(caught) == 1 and str(path) in str(caught[0].message)


@pytest.mark.parametrize(("other", "card", "target"), [("card", "T4", "sm_80"), ("target", CARD, "sm_75")])
def test_a_file_for_another_chip_is_ignored(path, other, card, target):
    tuned.write(path, card, target, deeper())
    with pytest.warns(UserWarning, match=f"another {other}"):
        assert choice().overridden == ()
