"""The figures of `trilith explain`, against sums done by hand and against the emulator's counts."""

import re
from contextlib import nullcontext
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
import torch

import trilith
from bench import estimates, publish
from test.tools.stand_ins import MARKOV, small
from trilith._cli.main import main
from trilith._emulator import banks
from trilith._runtime.overrides import overriding
from trilith._tools.capture import programs_of
from trilith._tools.catalogue import ENTRIES, Case
from trilith._tools.explain import drawings
from trilith._tools.explain.chips import chip_for, occupancy
from trilith._tools.explain.conflicts import banks_by_kernel
from trilith._tools.explain.estimate import estimate
from trilith._tools.explain.report import explain
from trilith._tools.workers import Outcome
from trilith.dialect.layout import RegisterLayout, SharedLayout


@pytest.mark.parametrize(
    ("target", "threads", "registers", "shared", "expected"),
    [
        ("sm_90a", 384, 168, 100 << 10, (1, 12, "registers")),
        ("sm_80", 128, 65, 0, (7, 28, "registers")),
        ("sm_80", 128, 32, 82 << 10, (1, 4, "shared memory")),
        ("sm_75", 32, None, 13100, (4, 4, "shared memory")),
        ("sm_75", 32, None, 0, (16, 16, "the chip's workgroups")),
        ("gfx950", 256, 50, 16 << 10, (8, 32, "the chip's warps")),
        ("gfx950", 64, 92, 32 << 10, (4, 4, "shared memory")),
        ("gfx950", 256, 257, 0, (1, 4, "registers")),
    ],
)
def test_occupancy(target, threads, registers, shared, expected):
    assert occupancy(chip_for(target), threads, registers, shared) == expected


def test_the_card_at_hand_chooses_the_chip():
    assert [chip_for("sm_90a", card).name for card in ("NVIDIA H200", "NVIDIA H100 80GB HBM3")] == ["H200", "H100 SXM"]
    assert chip_for("sm_75", "NVIDIA H200").name == "T4"


MARKOV_ON_T4 = Case(MARKOV, {"requests": 128, "rank": 256, "vocabulary": 32000}, torch.float16, "sm_75", "meta")
MARKOV_BYTES = 2 * (2 * 128 * 32000 + 256 * 32000 + 128 * 256) + 8 * 128


def test_the_estimate_of_markov_logits():
    [(_, _, [found])] = estimate(MARKOV_ON_T4, chip_for("sm_75"))
    assert found[1:] == (1, 2 * 128 * 256 * 32000, MARKOV_BYTES, pytest.approx(MARKOV_BYTES / 320e9), "memory")


def test_the_estimate_of_calls_on_slices():
    """The convolution's pool is transposed, and q, k and v are slices of its output."""
    found = estimate(small(ENTRIES["kda-drafts"], "sm_80", "meta"), chip_for("sm_80"))
    assert [each.first.workgroups for _, _, [each] in found] == [2, 4]


class InThisProcess:
    def map(self, calls, timeout):
        return (Outcome(call()) for call in calls)


def test_the_error_of_the_estimate_reaches_the_page(tmp_path, monkeypatch, capsys):
    """The profiler misses the second op's kernel, which costs only that op."""
    [(_, _, [found])] = estimate(MARKOV_ON_T4, chip_for("sm_75"))
    cases = [MARKOV_ON_T4, small(ENTRIES["accept"], "sm_75", "meta")]
    monkeypatch.setattr("torch.cuda.get_device_name", lambda: "Tesla T4")
    monkeypatch.setattr(estimates, "runnable_target", lambda: "sm_75")
    monkeypatch.setattr(estimates, "choose_cases", lambda *options: cases)
    monkeypatch.setattr(estimates, "Pool", lambda size: nullcontext(InThisProcess()))
    monkeypatch.setattr(estimates, "seconds_by_kernel", lambda run: {found.first.kernel: 150e-6, "torch's": 1.0})
    assert estimates.main(["--out", str(tmp_path)]) == 1
    assert capsys.readouterr().err.startswith("accept: ")
    (page := tmp_path / "page.md").write_text("<!-- estimates: * -->\n<!-- end -->")
    publish.main([str(tmp_path / "estimates.json"), "--page", str(page)])
    assert re.search(r"`markov` \| 103 us +\| 150 us +\| 1.46x", text := page.read_text()) and "accept" not in text
    assert "Tesla T4" in text and text.count("1.5 to 1.5 times the estimate, with a geometric mean of 1.5") == 2


@pytest.mark.slow
@pytest.mark.parametrize(("name", "sizes"), [("nsa-decode", {"heads": 16}), ("draft", {"requests": 64})])
def test_the_flops_are_most_of_those_that_the_emulator_counts(name, sizes):
    case = small(ENTRIES[name], **sizes)
    problem = case.problem()
    with trilith.emulate("sm_80") as run:
        problem.run()
    issued = sum(2 * 16 * 8 * 16 * count for mnemonic, count in run.instructions.items() if ".m16n8k16." in mnemonic)
    *_, (_, _, found) = estimate(case, chip_for("sm_80"))
    assert all(each.first.multiplies == bool(each.flops) for each in found)
    assert issued / 2 <= sum(each.flops for each in found) <= issued


@pytest.mark.parametrize("target", ["sm_80", "gfx950"])
def test_real_addresses_are_followed(target, monkeypatch):
    """They conflict only if the emulator's do, or if most of the banks are taken away."""
    case, phases = small(MARKOV, target), banks._phases
    [program], problem = programs_of(case), case.problem()
    with trilith.emulate(target) as run:
        problem.run()
    [found] = banks_by_kernel(program.ir("simt")).values()
    assert bool(found.conflicts) == bool(run.bank_conflicts)
    monkeypatch.setattr(banks, "_phases", lambda *access: (phases(*access)[0], 8))
    [found] = banks_by_kernel(program.ir("simt")).values()
    assert len(found.conflicts) > found.accesses / 2


def test_a_column_of_words_conflicts_in_every_lane():
    source = """module attributes {trilith.stage = "simt", trilith.target = "sm_80"} { "simt.kernel"() ({
        %t = "simt.thread_id"() : () -> i32
        %c4 = arith.constant 4 : i32
        %c128 = arith.constant 128 : i32
        %row = arith.muli %t, %c4 : i32
        %column = arith.muli %t, %c128 : i32
        %0 = "simt.shared_load"(%row) : (i32) -> vector<1xf32>
        %1 = "simt.shared_load"(%column) : (i32) -> vector<1xf32>
    }) {sym_name = "k", threads = 64 : i64, shared_bytes = 8192 : i64, resident = 1 : i64} : () -> () }"""
    assert banks_by_kernel(source) == {"k": (2, [("<simt>:8", "shared_load", 31, False)])}


@pytest.mark.parametrize(("target", "answer"), [("sm_90a", "two warpgroups"), ("sm_80", "ring of two slots")])
def test_the_reasons_follow_the_schedule(target, answer):
    with overriding({"dspark.for_markov": {"0.depth": 1}}):
        [section] = explain(small(MARKOV, target, "meta"), chip_for(target)).sections
    reason, origin = section.facts["why"]
    assert answer in reason and origin == "See for_markov in lowering/dspark/schedules.py."
    assert section.facts["schedule"][-1] == "tuned on this card: 0.depth"
    assert "0.depth=1" in section.facts["schedule"][1] and "1.depth" not in section.facts["schedule"][1]
    assert section.row[-2:] == ("< 1 us", "launching")


def numbers(svg):
    return [int(each.text) for each in ElementTree.fromstring(svg).iter("text")]


def test_the_drawings_show_an_accumulator_and_a_swizzle():
    accumulator = RegisterLayout.of((16, 8), (2, 4, 8, 16, 32), ())
    assert numbers(drawings.lanes(accumulator)) == [
        row % 8 * 4 + column // 2 for row in range(16) for column in range(8)
    ]
    swizzled = SharedLayout.swizzled((16, 64), 2)
    assert numbers(drawings.banks(swizzled, 2, 128)) == [row % 8 ^ chunk for row in range(16) for chunk in range(8)]
    assert numbers(drawings.banks(swizzled, 2, 256))[8:16] == [9, 8, 11, 10, 13, 12, 15, 14]
    quarters = ElementTree.fromstring(drawings.warps(RegisterLayout.of((32, 16), (2, 4, 16, 32, 64), (256, 8))))
    assert [each.text for each in quarters.iter("title")] == ["warp 0", "warp 2", "warp 1", "warp 3"]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.open, self.links, self.tags = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.open += [tag] * (tag not in ("meta", "link", "br"))
        self.links += [value for name, value in attributes if name in ("href", "src")]

    def handle_endtag(self, tag):
        assert self.open.pop() == tag


@pytest.mark.slow
def test_the_command_and_its_page(tmp_path, capsys):
    path = tmp_path / "draft.html"
    assert (
        main(["explain", "draft", "--target", "sm_80", "--shape", "rank=64,vocabulary=256", "--html", str(path)]) == 0
    )
    output = capsys.readouterr().out
    assert "estimated for the A100" in output and "estimates, not measurements" in output
    assert re.search(r"draft_\w+ .* \d+% +\d+ of \d+ .* us +launching", output)
    page = Page(text := path.read_text())
    assert not page.open and "script" not in page.tags and page.tags.count("figure") >= 2
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert re.findall(r"The (\w+) stage", text) == ["composite", "tile", "scheduled", "simt", "llvm"]


@pytest.mark.gpu
def test_estimates_beside_the_gpu(tmp_path, capsys):
    assert estimates.main(["markov", "--out", str(tmp_path)]) == 0
    assert "| `markov` |" in capsys.readouterr().out
