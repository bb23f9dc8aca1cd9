"""What `trilith explain` says, in words that suit a terminal and a page alike."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from trilith._runtime import Program
from trilith._runtime.kernel import Kernel
from trilith._tools.catalogue import Case
from trilith._tools.explain.chips import Chip, occupancy
from trilith._tools.explain.conflicts import Banks, banks_by_kernel
from trilith._tools.explain.estimate import Estimate, estimate
from trilith._tools.kernels import part_that_runs
from trilith._tools.text import amount, duration
from trilith.dialect.context import mlir_context
from trilith.dialect.parsing import parse_verified
from trilith.lowering.choices import Choice, stated_reasons
from trilith.lowering.pipeline import lower

CAVEAT = (
    "Times are estimates, not measurements: the longer of a kernel's useful matrix products at the chip's peak rate, "
    "and of moving its buffers once at the peak bandwidth. They leave out launches, exponentials, masked work and "
    "traffic from the L2 cache, so expect real kernels to take longer. Conflicts count the shared-memory "
    "instructions that have a bank conflict."
)
_HEADINGS = (
    *("kernel", "workgroups", "threads", "registers", "shared", "occupancy", "conflicts"),
    *("FLOPs", "bytes", "estimate", "bound by"),
)
_LISTED_CONFLICTS = 4
_LAUNCH_SECONDS = 1e-6  # No launch takes less.


class Section(NamedTuple):
    """One kernel."""

    estimate: Estimate
    row: tuple[str, ...]
    facts: dict[str, list[str]]


class Part(NamedTuple):
    """One program."""

    name: str
    program: Program
    sections: list[Section]


class Report(NamedTuple):
    case: Case
    chip: Chip
    parts: list[Part]

    @property
    def sections(self) -> list[Section]:
        return [section for part in self.parts for section in part.sections]

    @property
    def setting(self) -> str:
        chip = self.chip
        peaks = f"{amount(chip.flops, 'FLOP/s')} and {amount(chip.bandwidth, 'B/s')}"
        figures = f"{chip.multiprocessors} multiprocessors, {peaks} at peak"
        return f"{self.case.target}, estimated for the {chip.name}: {figures}"

    @property
    def rows(self) -> list[tuple[str, ...]]:
        """With the headings first, and the total last."""
        estimates = [section.estimate for section in self.sections]
        flops, moved, seconds = map(
            sum, zip(*((each.flops, each.bytes, each.seconds) for each in estimates), strict=True)
        )
        total = ("total", *[""] * 6, amount(flops, ""), amount(moved, "B"), _time(seconds), "")
        return [_HEADINGS, *(section.row for section in self.sections), total]


def explain(case: Case, chip: Chip) -> Report:
    parts = []
    for call, program, estimates in estimate(case, chip):
        kernels, banks = {kernel.name: kernel for kernel in program.kernels}, banks_by_kernel(program.ir("simt"))
        with mlir_context(), stated_reasons() as why:
            lower(parse_verified(program.ir("composite")), "tile", case.target)
        sections = [
            _section(each, kernels[each.first.kernel], banks[each.first.kernel], why, chip) for each in estimates
        ]
        parts.append(Part(call.operator.name, program, sections))
    return Report(case, chip, parts)


def _section(each: Estimate, kernel: Kernel, banks: Banks, why: dict[str, list[str]], chip: Chip) -> Section:
    launch = each.first
    resident = occupancy(chip, launch.threads, kernel.registers, kernel.shared_bytes)
    row = (
        kernel.name + f" x{each.launches}" * (each.launches > 1),
        f"{launch.workgroups:,}",
        str(launch.threads),
        f"{kernel.registers or '?'}{' (spills)' * bool(kernel.spill_bytes)}",
        f"{kernel.shared_bytes / 1024:.3g} KiB" if kernel.shared_bytes >= 1024 else f"{kernel.shared_bytes} B",
        f"{resident.warps / chip.warps:.0%}",
        f"{len(banks.conflicts)} of {banks.accesses}",
        "?" if launch.multiplies and not each.flops else amount(each.flops, ""),
        amount(each.bytes, "B"),
        _time(each.seconds),
        each.bound if each.seconds >= each.launches * _LAUNCH_SECONDS else "launching",
    )
    facts = {"schedule": ["none: its sizes are fixed in its body"]}
    if launch.choice:
        facts = {"schedule": list(_schedule(launch.choice, launch.warps)), "why": why[launch.choice.site]}
    waves = launch.workgroups / (max(resident.workgroups, 1) * chip.multiprocessors)
    facts["occupancy"] = [
        f"{resident.workgroups} on a multiprocessor, with {resident.warps} of its {chip.warps} warps, "
        f"limited by {resident.limit}; waves: {waves:,.2f}"
    ]
    if kernel.registers is None:
        facts["registers"] = ["unknown without ptxas, and left out of the occupancy: install nvidia-cuda-nvcc"]
    elif kernel.spill_bytes:
        facts["registers"] = [f"{kernel.spill_bytes} bytes are spilled"]
    if banks.conflicts:
        facts["conflicts"] = _conflicts(banks)
    if each.flops:
        ridge = chip.flops / chip.bandwidth
        facts["roofline"] = [f"{each.flops / each.bytes:,.1f} FLOPs a byte; products bound it from {ridge:.0f} on"]
    return Section(each, row, facts)


def _time(seconds: float) -> str:
    return duration(seconds) if seconds >= _LAUNCH_SECONDS else f"< {duration(_LAUNCH_SECONDS)}"


def _schedule(choice: Choice, warps: int) -> Iterator[str]:
    yield choice.site
    settings = part_that_runs(choice.settings, warps) or choice.settings
    yield " ".join(f"{path}={value}" for path, value in settings.items())
    if choice.overridden:
        yield f"tuned on this card: {', '.join(choice.overridden)}"


def _conflicts(banks: Banks) -> list[str]:
    counts = sorted(Counter(banks.conflicts).items(), key=lambda pair: (not pair[0].in_loop, -pair[0].passes * pair[1]))
    lines = [
        f"{each.place}: {count} x {each.op}{' in a loop' * each.in_loop}, extra passes: {each.passes} each"
        for each, count in counts[:_LISTED_CONFLICTS]
    ]
    return lines + [f"and at {len(counts) - len(lines)} more places"] * (len(counts) > len(lines))
