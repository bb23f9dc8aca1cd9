"""The search, with real compilation and emulated kernels, and a stand-in for the clock."""

from functools import partial

import pytest
import torch

from test.tools import stand_ins
from test.tools.stand_ins import (
    CRASHES,
    DEEPER,
    FASTER,
    HANGS,
    SLOWER,
    TOO_LARGE,
    TREACHEROUS,
    WRONG,
    WRONG_WHEN_LONG,
    small,
)
from trilith._cli import tune
from trilith._cli.main import main
from trilith._runtime import tuned
from trilith._runtime.tuned import TunedSchedule
from trilith._tools.capture import programs_of
from trilith._tools.catalogue import ENTRIES
from trilith._tools.tune import candidates, search, trial

slow = pytest.mark.slow


def searching(steps, **options):
    def neighbours(settings):
        return steps if settings["0.columns"] == 32 and settings["0.depth"] == 2 else [FASTER, DEEPER]

    return partial(search.Search, timer=stand_ins.timer, neighbours=neighbours, **options)


def fates(tuning):
    return {str(*attempt.overrides.values()): attempt[1:] for attempt in reversed(tuning.attempts)}


@slow
def test_the_search_keeps_only_what_is_right_and_faster(monkeypatch):
    monkeypatch.setattr(search, "_SECONDS_TO_START", 3)
    steps = [WRONG, WRONG_WHEN_LONG, CRASHES, HANGS, TOO_LARGE, stand_ins.UNUSED, SLOWER, FASTER]
    [tuning] = searching(steps)(1, 120, 3).run([small(TREACHEROUS)], 600)
    found = fates(tuning)
    assert [found[str(each)][0] for each in steps] == [
        *("wrong", "wrong", "failed", "failed", "refused", "same code", "no faster", "faster")
    ]
    assert "from the reference" in found[str(WRONG)][1] and "from the usual" in found[str(WRONG_WHEN_LONG)][1]
    assert "status 3" in found[str(CRASHES)][1] and "no result in" in found[str(HANGS)][1]
    assert list(tuning.best.values()) == [FASTER | DEEPER]
    assert tuning.ratio == pytest.approx(0.72)


@slow
def test_a_schedule_that_its_body_cannot_follow_is_wrong():
    case = small(ENTRIES["nsa-decode"], heads=16)
    assert "o is" in trial.judge_and_time(case, {"nsa.decoding.fit": {"key_width": 32}}, 0, stand_ins.timer).fault


def test_no_time_means_nothing_tuned():
    [tuning] = searching([FASTER])(1, 120, 3).run([small(TREACHEROUS)], 0)
    assert (tuning.usual, tuning.best) == (None, {})


@slow
def test_an_interrupt_keeps_what_was_found():
    def interrupt(done, known):
        if done == 1 and not interrupts:
            interrupts.append(done)
            raise KeyboardInterrupt

    interrupts = []
    [tuning] = searching([FASTER], progress=interrupt)(1, 120, 3).run([small(TREACHEROUS)], 600)
    assert list(tuning.best.values()) == [FASTER]


def test_earlier_schedules_stay_until_they_are_tried_again():
    kept = [TunedSchedule("untouched", FASTER), TunedSchedule("not reached", FASTER, "a", "b")]
    kept.append(TunedSchedule("beaten", FASTER, "of another program", "b"))
    earlier = [*kept, TunedSchedule("beaten", FASTER, "a", "b"), TunedSchedule("now wrong", WRONG)]
    sites = [search.Site(name, {}, {"a"}) for name in ("beaten", "now wrong", "not reached")]
    attempts = [search.Attempt({"now wrong": WRONG}, "wrong", ""), search.Attempt({"not reached": SLOWER}, "wrong", "")]
    new = TunedSchedule("beaten", DEEPER, "a", "c")
    tuning = search.Tuning(None, sites, attempts=attempts, best={"beaten": DEEPER}, schedules=[new])
    assert search.merged(earlier, [tuning]) == [*kept, new]


def test_earlier_schedules_are_starting_points():
    own, renamed = TunedSchedule("f/op/1", {"depth": 3, "gone": 1}, "stale"), TunedSchedule("g/op/2", {"depth": 4})
    site, other = search.Site("f/op/1", {"depth": 2}, {"a"}), TunedSchedule("f/other/3", {"depth": 5})
    assert search.starting_points([own, renamed, other], site) == [{"depth": 3}]
    assert search.starting_points([renamed, other], site) == [{"depth": 4}]


def test_neighbours():
    settings = {
        "key_width": 128,
        "tuning.warps": 4,
        "multiply.column_warps": 4,
        "depths.q": 1,
        "software_pipelined": True,
    }
    assert list(candidates.neighbours(settings)) == [
        {"depths.q": 2},
        {"tuning.warps": 8, "multiply.column_warps": 8},
        {"tuning.warps": 2, "multiply.column_warps": 2},
        {"software_pipelined": False},
    ]


@pytest.mark.parametrize(("requests", "prefix"), [(8, "0."), (100, "1.")])
def test_only_the_schedule_that_a_trial_runs_is_tuned(requests, prefix):
    [settings] = trial.survey(small(stand_ins.MARKOV, "sm_75", requests=requests), 3)[1].values()
    assert f"{prefix}depth" in settings
    assert all(path.startswith(prefix) and not path.endswith(".warps") for path in settings)


@pytest.fixture
def pretend_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("TRILITH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tune, "_gpu", lambda target: ("cpu", "Test Card", "sm_80", 3))
    monkeypatch.setattr(tune, "Search", searching([WRONG, FASTER]))
    monkeypatch.setitem(ENTRIES, "markov", TREACHEROUS)
    monkeypatch.setitem(ENTRIES, "broken", stand_ins.BROKEN)
    path = tuned.path_of("Test Card", "sm_80")
    path.parent.mkdir()
    return path


@slow
def test_the_command_stores_the_best_for_later_calls(pretend_gpu, monkeypatch, capsys):
    pretend_gpu.write_text("{")
    assert main(["tune", "markov", "--dtype", "float16", "--shape", "requests=8,rank=64,vocabulary=256"]) == 0
    output, log = capsys.readouterr()
    assert "1 ms as shipped; 720 us tuned, 1.39x" in output
    assert "wrong: dspark.for_markov/dspark.markov_logits 0.columns=64 (logits is" in output
    assert "Replacing" in log and "0 of 0 candidates" in log
    assert [each.changes for each in tuned.read(pretend_gpu, "Test Card", "sm_80")] == [FASTER | DEEPER]
    monkeypatch.setattr(tuned, "card_of", lambda device: "Test Card")
    [program] = programs_of(small(stand_ins.MARKOV))
    assert "trilith.overrides" in program.ir("composite")


@slow
def test_nothing_is_tuned_if_the_usual_schedule_is_wrong(pretend_gpu, capsys):
    assert main(["tune", "broken", "--shape", "requests=8,rank=64,vocabulary=256"]) == 1
    assert "FAILED with the usual schedules: logits is 2.0e-02" in capsys.readouterr().out
    assert tuned.read(pretend_gpu, "Test Card", "sm_80") == []


def test_a_newer_file_is_left_alone(pretend_gpu, capsys):
    pretend_gpu.write_text(newer := '{"format": "trilith-tuned", "version": 3}')
    with pytest.raises(SystemExit, match="2"):
        main(["tune", "markov"])
    assert "found version 3, expected 2" in capsys.readouterr().err and pretend_gpu.read_text() == newer


def test_without_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        main(["tune"])
    assert "needs a GPU" in capsys.readouterr().err


@pytest.mark.gpu
def test_tuning_on_the_gpu(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("TRILITH_CACHE_DIR", str(tmp_path))
    assert main(["tune", "markov", "--shape", "vocabulary=32000", "--seconds", "25", "--jobs", "4"]) == 0
    output = capsys.readouterr().out
    assert "us as shipped" in output and "candidates: none" not in output
