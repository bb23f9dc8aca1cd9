"""The benchmark's checks, isolation and report. Without a GPU, trilith's ops run their reference."""

import json
import math
import pickle
from dataclasses import replace

import pytest
import torch

import trilith
from bench import machine, precompile, timers
from bench.__main__ import _run, main
from bench.case import Contender, Draw, Timer, Trial, Work, by_folder
from bench.cases import CASES, dspark, first_call, kda, kda_intra, nsa, nsa_contenders, targets
from bench.cases.nsa_problem import Shape, inputs
from bench.jobs import attempt, check_and_time, prepare
from bench.libraries import Library
from bench.report import Report
from test.bench import faults
from trilith._runtime import program, targeting
from trilith.nsa._accuracy import selection_error

MARKOV = dspark.markov_case(8, 512, torch.float16)
PAIR = replace(MARKOV, contenders=MARKOV.contenders[:2])
SAMPLES = Timer("samples", lambda run: [index / 1e3 for index in range(21, 0, -1)], has_floor=True)


def trial_of(case, contender=0, device="cpu"):
    return prepare(case, case.contenders[contender], device)


def draw():
    return Draw("cpu", torch.bfloat16, seed=0)


def passes(errors):
    return all(error.passes for error in errors.values())


def few_heads(tokens, **changes):
    return Shape(tokens, heads=4, key_heads=2, key_width=32, value_width=32)._replace(**changes)


@pytest.mark.parametrize("contender", [0, 1])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_markov_check_tells_right_from_wrong(contender, transposed):
    trial = trial_of(dspark.markov_case(8, 512, torch.bfloat16, transposed=transposed), contender)
    logits = trial.run()
    assert passes(trial.check(logits))
    assert not passes(trial.check(logits.roll(1, 0)))


@pytest.mark.slow
@pytest.mark.parametrize("paper", [False, True])
def test_the_nsa_check_tells_right_from_wrong(paper):
    trial = trial_of(nsa.whole_case("small", few_heads(1500, paper=paper), nsa.FORWARD))
    output = trial.run()
    assert passes(trial.check(output))
    for row, value in ((-1, 0), (300, math.nan)):  # Row 300 is outside the sample.
        assert not passes(trial.check(output.index_fill(1, torch.tensor(row % 1500), value)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        nsa.whole_case("backward", few_heads(1200), nsa.BACKWARD),
        nsa.whole_case("paper", few_heads(1200, key_width=48, paper=True, batch=2), nsa.STEP),
        nsa.selection_case("selection", few_heads(1200), nsa.BACKWARD, "random"),
    ],
    ids=lambda case: case.name,
)
def test_the_gradient_check_tells_right_from_wrong(case):
    trial = trial_of(case)
    gradients = trial.run()
    assert passes(trial.check(gradients))
    for name in "qkv":
        assert not passes(trial.check(gradients | {name: gradients[name] * 1.03}))


def test_the_gradient_check_sees_an_early_key():
    x = inputs(few_heads(100), draw())

    def spoilt(x):
        k = x["k"].clone()
        if k.requires_grad:
            k.register_hook(lambda gradient: gradient.index_fill(1, torch.tensor(0), 0))
        return nsa_contenders.TRILITH_NSA.attend(x | {"k": k})

    trial = nsa_contenders.backward(nsa_contenders.TRILITH_NSA._replace(attend=spoilt), x)
    assert [name for name, error in trial.check(trial.run()).items() if not error.passes] == ["dk"]


def test_dense_attention_is_judged_as_dense():
    trial = nsa_contenders.backward(nsa_contenders.DENSE_FLASH, inputs(few_heads(600), draw()))
    assert passes(trial.check(trial.run()))


@pytest.mark.parametrize("pattern", ["random", "local"])
def test_made_up_lists_have_the_form_of_chosen_ones(pattern):
    lists = nsa.selection_case("small", few_heads(1500), nsa.FORWARD, pattern).inputs(draw())["block_indices"]
    level = torch.zeros(1, 1500, 2, 1)  # With equal scores, any list of the right form is a best one.
    assert selection_error(lists, level, level, 1500, 64) == 0


def test_every_case_can_be_sent_to_another_process():
    assert [case.name for case in pickle.loads(pickle.dumps(CASES))] == [case.name for case in CASES]


def test_a_target_holds_for_the_preparation_the_call_and_the_check():
    def spy(x):
        seen.append((x.base_logits.dtype, targeting._gpu_target.get()))
        return Trial(lambda: spy(x), lambda result: spy(x))

    seen, other = [], replace(MARKOV, contenders=(Contender("trilith", spy),), dtype=torch.bfloat16)
    for contender in range(3):
        trial = trial_of(targets.on_each_target(other), contender)
        trial.check(trial.run())
    assert seen == [(torch.float16, target) for target in (None, "sm_80", "sm_75") for _ in range(3)]


@pytest.mark.parametrize(
    ("runnable", "dtype", "names"),
    [
        (["sm_90a", "sm_80", "sm_75"], torch.bfloat16, ["trilith", "sm_80", "sm_75"]),
        (["sm_75"], torch.float16, ["trilith", "sm_75"]),
        (["gfx950"], torch.bfloat16, ["trilith"]),
    ],
)
def test_a_card_gets_only_what_it_can_run(runnable, dtype, names, monkeypatch):
    monkeypatch.setattr(machine, "runnable_target", lambda name=runnable[0]: name if name in runnable else None)
    assert machine.for_this_gpu(nsa.CASES[0]).dtype == dtype
    assert [each.name for each in machine.for_this_gpu(targets.CASES[0]).contenders] == names
    assert ("cuDNN" in [each.name for each in machine.for_this_gpu(kda.CASES[0]).contenders]) == ("sm_90a" in runnable)


def test_the_window_check_judges_both_results():
    trial = trial_of(nsa.window_case("small", few_heads(700)))
    output, lse = trial.run()
    assert passes(trial.check((output, lse)))
    assert not passes(trial.check((output * 1.02, lse)))
    assert not passes(trial.check((output, lse / math.log(2))))


def test_nsa_work_counts_the_visible_keys():
    tokens = 1200
    queries, keys = torch.arange(tokens)[:, None], torch.arange(tokens)
    causal, blocks_back = keys <= queries, queries // 64 - keys // 64
    window, selected = causal & (queries - keys < 512), causal & (blocks_back < 16)
    pooled = causal & (keys % 64 == 63)
    pair = 4 * 128 * 64
    assert nsa.window_case("small", Shape(tokens)).work.flops == pair * window.sum()
    whole = nsa.whole_case("small", Shape(tokens), nsa.FORWARD)
    assert whole.work.flops == pair * (window.sum() + selected.sum() + pooled.sum())


@pytest.mark.slow
def test_a_first_call_runs_in_a_new_process():
    case = first_call.first_call_case(70, warm=True)
    checked, timed = check_and_time(case, case.contenders[0], "cpu")
    assert checked["correct"] and set(checked["errors"]) == {"o", "lists"}
    assert timed["seconds"]["new process"]["median"] > 0


def test_a_failed_job_costs_only_its_own_results():
    jobs = [faults.succeeds, faults.succeeds, faults.raises, faults.crashes, faults.hangs, faults.succeeds]
    results = [{} for _ in jobs]
    list(_run([("", job, result) for job, result in zip(jobs, results, strict=True)], "cpu", timeout=3))
    failures = ["ValueError: no such kernel", "the process ended with status 3", "no result in 3 s"]
    assert "in raises" in results[2]["traceback"]
    assert [result.get("failure") for result in results] == [None, None, *failures, None]
    assert all(result["before"] for result in results[2:5])
    assert results[0]["process"] == results[1]["process"] != results[5]["process"]


def test_a_peer_that_raises_keeps_its_process():
    peer = Contender("peer", None, library=Library("pytest", "pytest"))
    library, before, failed = attempt(faults.raises, peer, "cpu")
    assert (library, before) == ({"library": f"pytest {pytest.__version__}"}, {"before": True})
    assert failed["failure"] == "ValueError: no such kernel"


@pytest.mark.parametrize("library", [Library("no_such_peer", "peer"), Library("pytest", "pytest", "no/such/folder")])
def test_a_missing_library_is_reported_and_is_no_failure(library):
    peer = Contender("peer", None, library=library)
    report = Report([case := replace(PAIR, contenders=(peer,))])
    [finding] = attempt(faults.raises, peer, "cpu")
    report.result(case, peer).update(finding)
    assert report.succeeded
    assert cells(report, "peer")[3] == "unavailable"


def test_two_releases_of_a_library_never_share_a_process():
    groups = by_folder([(case, each) for case in kda_intra.CASES for each in case.contenders])
    assert [{each.name for _, each in group} for group in groups] == [{"trilith", "FLA"}, {"FLA 0.5.0"}]


def test_each_program_is_compiled_ahead_once(monkeypatch):
    """The second case differs from the first only in its batch."""
    cases = [targets.on_each_target(MARKOV), dspark.markov_case(16, 512, torch.float16), dspark.CASES[0]]
    uses = precompile.first_uses([(case, each) for case in cases for each in case.contenders], "sm_80")
    assert [(use.case, use.contender.name) for use in uses] == [
        (cases[0], "trilith"),
        (cases[0], "sm_75"),
        (cases[2], "trilith"),
    ]
    loaded = []
    monkeypatch.setattr(program, "_programs", {})
    monkeypatch.setattr(program.Program, "_launcher", lambda self, device: loaded.append(self))
    monkeypatch.setattr("torch.cuda.current_device", lambda: 0)
    precompile._compile_and_load(uses[1], "sm_80")
    with trilith.emulate("sm_75"):
        trial_of(MARKOV).run()
    assert program.programs_in_use() == loaded


def report_of(spoil=None):
    case = replace(PAIR, timers=(SAMPLES,), work=Work(flops=4 * 10**9, bytes=10**9))
    report = Report([case])
    report.machine.update(card="Card", versions={"torch": "2.11"}, bytes_per_second=1e12, flops_per_second=2e12)
    for contender in case.contenders:
        for finding in check_and_time(case, contender, "cpu"):
            report.result(case, contender).update(finding)
    ours, peer = (report.result(case, contender) for contender in case.contenders)
    peer["seconds"]["samples"]["median"] *= 3
    ours["breakdown"] = {"kernels": {"markov": 2e-6}}
    ours.update(spoil or {})
    return report


def cells(report, contender):
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in report.markdown().splitlines()]
    return next(row[3:] for row in rows if row[2:3] == [contender])


def test_the_report_sets_peers_and_the_floor_beside_trilith(tmp_path):
    report = report_of()
    assert report.succeeded
    assert cells(report, "trilith")[:3] == ["11 ms", "3 ms to 19 ms", "1.00x"]
    assert cells(report, "gather + addmm")[2] == "3.00x"
    assert cells(report, "floor")[:3] == ["2 ms", "", "0.18x"]
    report.write(tmp_path)
    assert all(text in (tmp_path / "results.md").read_text() for text in ("Card", "torch 2.11", "2 us"))
    document = json.loads((tmp_path / "results.json").read_text())
    assert document["machine"]["card"] == "Card"
    assert document["cases"][MARKOV.name]["contenders"]["trilith"]["seconds"]["samples"]["median"] == 0.011


def test_peak_memory_has_a_table_only_if_it_was_measured():
    assert "peak memory" not in report_of().markdown()
    assert "| trilith   | 2.50 GB" in report_of({"peak_bytes": 25 * 10**8}).markdown()


def test_a_wrong_result_gets_no_ratio(tmp_path):
    report = report_of({"correct": False, "errors": {"logits": {"found": math.inf, "tolerance": 0.005}}})
    assert not report.succeeded
    assert cells(report, "trilith")[2:] == ["", "WRONG, logits inf"]
    assert cells(report, "gather + addmm")[2] == ""
    report.write(tmp_path)
    assert "Infinity" not in (tmp_path / "results.json").read_text()


def test_a_failure_is_reported_beside_the_other_results():
    report = report_of({"failure": "RuntimeError: illegal address\nand more", "seconds": {}})
    assert not report.succeeded
    assert cells(report, "trilith")[3].startswith("FAILED")
    assert cells(report, "gather + addmm")[0] == "33 ms"
    assert report.markdown().endswith("trilith failed: RuntimeError: illegal address\n")


@pytest.mark.parametrize(
    ("patterns", "names"),
    [
        (["nsa-forward"], ["nsa-forward-64k", "nsa-forward-8k"]),
        (["*-cold", "markov-64x151936"], ["markov-64x151936", "first-call-cold"]),
        ([], [case.name for case in CASES]),
    ],
)
def test_cases_are_chosen_by_name(patterns, names, capsys):
    assert main([*patterns, "--list"]) == 0
    assert [line.partition(":")[0] for line in capsys.readouterr().out.splitlines()] == names


def test_an_unknown_case_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["mla"])
    assert "found the case 'mla', expected one of nsa-forward-64k" in capsys.readouterr().err


@pytest.mark.gpu
def test_every_timer_runs_on_a_gpu():
    run = trial_of(MARKOV, contender=1, device="cuda").run
    for timer in (timers.COLD_L2, timers.HOST, timers.GRAPH):
        assert min(timer.measure(run)) > 0
    assert len(timers.seconds_by_kernel(run)) >= 2  # the gather and the product
