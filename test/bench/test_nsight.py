"""`python -m bench --ncu`, with a stand-in for ncu."""

import json
import sys
from contextlib import contextmanager

import pytest

from bench import nsight
from bench.__main__ import main
from bench.case import Trial

CASE = "kda-decode-batch-64"
NCU = f"""#!{sys.executable}
import json, sys
options = dict(zip(sys.argv[1::2], sys.argv[2::2]))
if options["--kernel-name"] == "kda_recurrent":
    json.dump(sys.argv[1:], open(options["--export"], "w"))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "ncu").write_text(NCU)
    (tmp_path / "ncu").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    return tmp_path


@pytest.mark.parametrize(("more", "contender"), [([], "trilith"), (["--ncu-contender=FLA"], "FLA")])
def test_ncu_watches_one_contender_and_leaves_the_clocks_alone(folder, more, contender):
    assert main([CASE, "--ncu=kda_recurrent", f"--out={folder}", *more]) == 0
    words = json.loads((folder / f"{CASE}-{contender}-kda_recurrent.ncu-rep").read_text())
    assert "--clock-control none --profile-from-start off" in " ".join(words)
    assert words[-5:] == [sys.executable, "-m", "bench.nsight", CASE, contender]


def test_an_old_report_does_not_hide_a_wrong_name(folder, capsys):
    (folder / f"{CASE}-trilith-kda_scan.ncu-rep").touch()
    assert main([CASE, "--ncu=kda_scan", f"--out={folder}"]) == 1
    assert "profiled no kernel 'kda_scan'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--ncu=kda_scan"], "needs the name of a case"),
        ([CASE, "--ncu-contender=FLA"], "needs --ncu"),
        ([CASE, "--ncu=kda_scan", "--ncu-contender=cuLA"], "has trilith, FLA"),
        ([CASE, "--ncu=kda_scan"], "ncu on the PATH"),
    ],
)
def test_what_is_missing_is_named(words, message, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit):
        main(words)
    assert message in capsys.readouterr().err


def test_only_a_warm_call_is_profiled(monkeypatch):
    events = []

    @contextmanager
    def profiling():
        events.append("start")
        yield
        events.append("stop")

    monkeypatch.setattr(nsight, "prepare", lambda case, each, device: Trial(lambda: events.append(each.name), None))
    monkeypatch.setattr("bench.libraries.Library.load", lambda library: "")
    monkeypatch.setattr("torch.cuda.profiler.profile", profiling)
    monkeypatch.setattr("torch.cuda.synchronize", lambda: None)
    nsight.launch(CASE, "FLA")
    assert events == ["FLA", "start", "FLA", "stop"]
