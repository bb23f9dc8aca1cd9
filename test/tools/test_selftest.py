"""The catalogue's judges, and `trilith selftest`."""

import re
from unittest.mock import patch

import pytest
import torch

from test.tools import stand_ins
from test.tools.stand_ins import small
from trilith._cli import shapes
from trilith._cli.main import main
from trilith._tools.capture import calls_of
from trilith._tools.catalogue import ENTRIES, Case, entries_named
from trilith._torch.registration import OPERATORS
from trilith._torch.tile_operator import TILE_OPERATORS

each_entry = pytest.mark.parametrize("entry", ENTRIES.values(), ids=ENTRIES)
OPTIONS = {"packed": 1, "sampled": 1, "split": 1, "initial": 1, "v_first": 1, "batch": 2, "heads": 10}


def spoiled(result):
    return result * 1.05 if result.is_floating_point() else result + 1


@each_entry
def test_the_judge_passes_the_reference_and_sees_a_fault_in_any_result(entry):
    """Outside `running`, CPU tensors run the reference."""
    problem = small(entry, **{name: size for name, size in OPTIONS.items() if name in entry.shape}).problem()
    found = problem.run()
    errors = problem.judge(found)
    assert found.keys() <= errors.keys() and all(error.passes for error in errors.values())
    assert not any(
        error.passes
        for name, error in problem.judge({name: spoiled(each) for name, each in found.items()}).items()
        if name in found
    )


@each_entry
def test_the_checked_shape_runs_the_programs_of_the_timed_one(entry, monkeypatch):
    monkeypatch.setattr("trilith._driver.builder.tuned_program", lambda graph, *rest: graphs.append(graph))
    case, graphs = Case(entry, entry.shape, torch.bfloat16, "sm_90a", "meta"), []
    for call in (*calls_of(case), *calls_of(case.shortened())):
        call.compile(case.target)
    assert graphs and graphs[: len(graphs) // 2] == graphs[len(graphs) // 2 :]


@pytest.mark.parametrize("family", ["nsa", "kda", "dspark"])
def test_every_op_goes_by_its_public_name(family):
    for name, function in shapes._ops(family).items():
        entries = entries_named(name)
        assert entries and entries == entries_named(f"{family}.{name}") == entries_named(f"trilith.{family}.{name}")
        for entry in entries:
            with patch(f"trilith.{family}.{name}", wraps=function) as called:
                calls_of(small(entry))
            assert called.called, (name, entry.name)
    assert entries_named("nsa.chunk_kda") == entries_named("other.draft") == []


def test_the_catalogue_has_every_operator():
    """Those left out are other ways in to kernels that are in it."""
    left_out = {"dspark_stack_rows", "kda_recurrent", "gdn_recurrent", "kda_step", "kda_joined_step"}
    left_out |= {"nsa_attention_with_indices", "nsa_general_attention"}
    left_out |= {"kda_prefill", "gdn_prefill", "gdn_pooled_prefill"}
    left_out |= {f"{rule}_{op}" for rule in ("kda", "gdn") for op in ("saving_chunk", "saved_chunk_backward")}
    called = {call.operator.name for entry in ENTRIES.values() for call in calls_of(small(entry))}
    assert {operator.name for operator in OPERATORS.values()} - TILE_OPERATORS.keys() - called == left_out


@pytest.mark.slow
def test_right_ops_pass(capsys):
    assert main(["selftest", "--emulate", "kda.fused_kda_gate", "kda-decode", "verify", "--target", "sm_75"]) == 0
    output = capsys.readouterr().out
    assert "sm_75, float16, on the emulator" in output and "All 3 checks passed." in output
    assert output.endswith("The code for sm_75 ran only on the emulator.\n")
    assert re.findall(r"(?m)^  (\S+) +ok +\w+ +\d\.\de", output) == ["kda-gate", "kda-decode", "verify"]


@pytest.mark.slow
def test_a_wrong_result_and_a_crash_fail_and_the_rest_go_on(monkeypatch, capsys):
    for entry in (stand_ins.BROKEN, stand_ins.CRASHING):
        monkeypatch.setitem(ENTRIES, entry.name, entry)
    assert main(["selftest", "--emulate", "broken", "crashing", "markov", "--target", "sm_80"]) == 1
    output = capsys.readouterr().out
    assert re.search(r"broken +WRONG +logits +2.0e-02 +0.005.*\n  crashing +FAILED .*status 3\n  markov +ok", output)
    assert "2 of 3 checks failed." in output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("selftest nas", "found the op 'nas', expected one of parallel_nsa, nsa,"),
        ("selftest kda --shape groups=2", "found 'groups', expected one of batch, tokens"),
        ("selftest --timeout nan", "expected a positive number"),
        ("explain nsa --shape block=0", "found 'block=0'"),
        ("explain nsa --shape tokens", "found 'tokens', expected NAME=SIZE"),
        ("explain nsa --shape heads=6", "nsa: "),
        ("explain markov --target sm_75 --dtype bfloat16", "float16"),
    ],
)
def test_a_wrong_choice_is_named(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(words.split())
    assert message in capsys.readouterr().err.partition("error:")[2]


@pytest.mark.gpu
def test_selftest_on_the_gpu(capsys):
    assert main(["selftest"]) == 0, capsys.readouterr().out
    assert "emulator" not in capsys.readouterr().out
