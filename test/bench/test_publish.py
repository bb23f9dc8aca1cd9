"""From results.json to the tables and plots of the performance page."""

import json
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

from bench import publish  # noqa: E402
from bench.cases import CASES  # noqa: E402


def result(seconds, correct=True):
    return {"correct": correct, "seconds": {"GPU, cold L2": {"median": seconds}}, "peak_bytes": seconds * 1e12}


def case(tokens, **contenders):
    peers = [name for name in contenders if name not in ("trilith", "variant")]
    return {"description": f"{tokens} tokens", "floor_seconds": 5e-4, "peers": peers, "contenders": contenders}


CASES_RUN = {
    "a-8k": case(8192, trilith=result(0.001), peer=result(0.003), other={"failure": "crashed"}),
    "a-16k": case(16384, trilith=result(0.002), peer=result(0.001, correct=False)),
    "a-32k": case(32768, trilith=result(0.001, correct=False), peer=result(0.009)),
    "c-won": case(1, trilith=result(0.002), variant=result(0.001), peer=result(0.004), other={}),
    "c-lost": case(1, trilith=result(0.002), peer=result(0.004), other=result(0.001) | {"library": "other 1.2"}),
    "b": case(1, trilith={}),
}


def published(folder, page, cards=("H200",)):
    for card in cards:
        machine = {"card": card, "versions": {"python": "3.12", "torch": "2.11"}}
        (folder / card).write_text(json.dumps({"machine": machine, "cases": CASES_RUN}))
    (folder / "page.md").write_text(page)
    publish.main([*(str(folder / card) for card in cards), "--page", str(folder / "page.md")])
    return (folder / "page.md").read_text()


def cells(page):
    return [[cell.strip() for cell in line.split("|")[2:-1]] for line in page.splitlines() if line.startswith("| `")]


def test_only_right_results_get_a_ratio(tmp_path):
    assert cells(published(tmp_path, "<!-- GPU, cold L2: a-* -->\nold\n<!-- end -->\n")) == [
        ["1 ms", "3 ms (3.00x)", "failed", "peer (3.00x)", "500 us"],
        ["2 ms", "1 ms, wrong", "", "", "500 us"],
        ["1 ms, wrong", "9 ms", "", "peer", "500 us"],
    ]
    assert cells(published(tmp_path, "<!-- memory: a-8k -->\n<!-- end -->\n")) == [
        ["1.00 GB", "3.00 GB (3.00x)", "failed"]
    ]


def test_the_fastest_peer_is_named_and_a_loss_is_bold(tmp_path):
    assert cells(published(tmp_path, "<!-- GPU, cold L2: c-* -->\n<!-- end -->\n")) == [
        ["2 ms", "1 ms (0.50x)", "4 ms (2.00x)", "not run", "", "500 us"],
        ["2 ms", "", "4 ms (2.00x)", "1 ms (0.50x)", "**other (0.50x)**", "500 us"],
    ]


def test_each_table_names_its_own_card(tmp_path):
    first = published(tmp_path, "<!-- memory: a-8k -->\n<!-- end -->\n").replace("a-8k", "gone")
    page = published(tmp_path, f"{first}<!-- memory: c-lost -->\n<!-- end -->\n", cards=("H100",))
    assert [line for line in page.splitlines() if line.startswith("Measured")] == [
        "Measured on one H200, with torch 2.11.",
        "Measured on one H100, with torch 2.11, other 1.2.",
    ]


def test_text_and_cases_that_were_not_run_stay(tmp_path):
    kept = "Before.\n<!-- host: b -->\nold\n<!-- end -->\nBetween.\n"
    page = published(tmp_path, f"{kept}<!-- memory: a-8k -->\nstale\n<!-- end -->\nAfter.\n")
    assert page.startswith(kept)
    assert page.endswith("<!-- end -->\nAfter.\n")
    assert "stale" not in page


def test_figures_from_two_cards_are_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        published(tmp_path, "", cards=("H100", "H200"))
    assert "H100 and H200" in capsys.readouterr().err


@pytest.mark.slow
def test_a_plot_has_each_length(tmp_path):
    pytest.importorskip("matplotlib")
    assert "](a.svg)" in published(tmp_path, "<!-- plot a.svg: a-* -->\n<!-- end -->\n")
    assert all(f">{label}<" in (tmp_path / "a.svg").read_text() for label in ("8k", "16k", "32k", "trilith", "peer"))


def test_the_page_names_only_cases_that_exist():
    places = publish._PLACE.findall((ROOT / "docs/performance.md").read_text())
    patterns = [pattern for _, kind, listed, _ in places if kind != "estimates" for pattern in listed.split()]
    patterns = [pattern for pattern in patterns if "learned" not in pattern]
    assert patterns
    assert [pattern for pattern in patterns if not any(fnmatchcase(each.name, pattern) for each in CASES)] == []
