"""Calls that reach the schedules. Each says which schedules its shape takes, and runs on lengths that are short but
fill every ring of theirs more than once and end in part of a tile."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import NamedTuple

import torch

from test.backends import assert_close, in_float64
from test.dspark import draft_cases, markov_cases
from test.kda import cases as kda_cases
from test.kda import convolution_cases, step_cases
from test.kda import test_backward as kda_backward
from test.kda import test_backward_intra as kda_intra
from test.kda import test_norm as kda_norm
from test.nsa import cases as nsa_cases
from test.nsa import paged_cases
from test.nsa import test_gradients as nsa_gradients
from trilith import dspark, kda, nsa
from trilith._runtime.program import EMULATED_MULTIPROCESSORS
from trilith.dialect.kda import CHUNK
from trilith.dialect.mlir import ir
from trilith.dialect.nsa import FORCED_BLOCKS, RANKED_GROUP_SIZES
from trilith.dialect.scalars import scalar
from trilith.lowering.dspark import schedules as dspark_schedules
from trilith.lowering.kda import schedules as kda_schedules
from trilith.lowering.kda.backward import schedules as kda_backward_schedules
from trilith.lowering.kda.backward.norm import for_gated_norm_backward
from trilith.lowering.kda.convolution import schedules as convolution_schedules
from trilith.lowering.kda.norm import for_gated_norm
from trilith.lowering.nsa import schedules as nsa_schedules
from trilith.lowering.nsa.branch import Heads
from trilith.lowering.nsa.decoding.schedules import fit

DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}


class Use(NamedTuple):
    """A schedule as one composite op takes it."""

    op: str
    function: Callable
    schedule: object


def use(op, function, *arguments):
    return Use(op, function, function(*arguments))


@dataclass(frozen=True)
class Call:
    element: str
    widths: tuple[int, ...]

    def __str__(self):
        kind, (element, widths, *others) = type(self).__name__, vars(self).items()
        rest = (name if value is True else f"{name}{value}" for name, value in others if value is not False)
        return "-".join([kind, element[1], "x".join(map(str, widths[1])), *rest])

    @property
    def dtype(self):
        return DTYPES[self.element]

    def uses(self, target):
        raise NotImplementedError

    def check(self, backend, uses):
        """Compares with the float64 reference. It need run no more than reaches `uses`, which are some of its own."""
        raise NotImplementedError


def _select(given):
    inputs = (given[name] for name in ("q", "k", "v", "block_indices"))
    return nsa.selected_attention(*inputs, block_size=given["block_size"], cu_seqlens=given["cu_seqlens"])


def _slide(given):
    inputs = (given[name] for name in ("q", "k", "v", "window_size"))
    return nsa.window_attention(*inputs, cu_seqlens=given["cu_seqlens"])


@dataclass(frozen=True)
class Nsa(Call):
    group: int
    block: int
    slots: int

    def uses(self, target):
        heads = Heads(scalar(self.element), self.group, 1, *self.widths)
        if self.group in RANKED_GROUP_SIZES:
            yield use("nsa.ranked_attention", nsa_schedules.for_sweep, target, heads)
        if self.widths[1] <= 128:
            yield use("nsa.local_attention", nsa_schedules.for_sweep, target, heads, 2)
        yield use("nsa.window_attention_backward", nsa_schedules.for_sweep_gradient, target, heads)
        yield use("nsa.window_attention_backward", nsa_schedules.for_keys, target, heads)
        lists = target, heads, self.block, self.slots
        yield use("nsa.selected_attention", nsa_schedules.for_selection, *lists)
        yield use("nsa.selected_attention_backward", nsa_schedules.for_selection_gradient, *lists)
        yield use("nsa.selected_attention_backward", nsa_schedules.for_listed_keys, target, heads, self.block)

    def check(self, backend, uses):
        """The whole op has the fused kernels, and adds to its gradients. A branch alone takes less to compile."""
        ops, case = {each.op for each in uses}, self._case(uses)
        window, selection = (f"nsa.{branch}_attention_backward" in ops for branch in ("window", "selected"))
        if window and (selection or any(getattr(each.schedule, "prefetch_addend", False) for each in uses)):
            nsa_cases.train_and_judge(backend, case.arguments())
            return
        listed = replace(case, given_lists=True).arguments()
        if ops & {"nsa.ranked_attention", "nsa.local_attention"}:
            nsa_cases.run_and_judge(backend, case.arguments())
        elif "nsa.selected_attention" in ops:
            for found, exact in zip(backend.run(_select, listed), _select(in_float64(listed)), strict=True):
                assert_close(found, exact, self.dtype)
        if window or selection:
            nsa_gradients.judge(backend, _slide if window else _select, listed)

    def _case(self, uses):
        def ring(field, *functions):
            schedules = [each.schedule for each in uses if each.function in functions]
            return max((max(each.depth, 1) * getattr(each, field) for each in schedules), default=0)

        swept = ring("keys", nsa_schedules.for_sweep, nsa_schedules.for_sweep_gradient)
        listed = ring("keys", nsa_schedules.for_selection, nsa_schedules.for_selection_gradient)
        rows = ring("rows", nsa_schedules.for_keys, nsa_schedules.for_listed_keys)
        window = max(swept, 2 * self.block) + 9  # A shorter one would not be joined with the forced blocks.
        keys = max(window, listed + FORCED_BLOCKS * self.block) + 7
        queries = rows // self.group + 2
        lengths = {"keys": (3, max(keys, queries)), "queries": (1, queries)}
        sizes = {"heads": (self.group, 1), "widths": self.widths, "block_size": self.block, "slots": self.slots}
        return nsa_cases.Case(**lengths, **sizes, window=window, dtype=self.dtype)


@dataclass(frozen=True)
class Ranking(Call):
    """The paper's overlapping entries, of which four start in each block."""

    group: int

    def uses(self, target):
        heads = Heads(scalar(self.element), self.group, 1, *self.widths, *self.widths)
        yield use("nsa.select_blocks", nsa_schedules.for_ranking, target, heads)

    def check(self, backend, uses):
        lengths = {"keys": (3, (uses[0].schedule.blocks + 9) * 8), "queries": (1, 3)}
        sizes = {"heads": (self.group, 1), "widths": (*self.widths, 8), "block_size": 8, "slots": 16, "entries": (4, 2)}
        given = nsa_cases.Case(**lengths, **sizes, dtype=self.dtype).arguments()
        q, keys, length = given["q"], given["k_cmp"], given["k"].shape[1]
        options = nsa_cases.entries(given) | {"cu_seqlens": given["cu_seqlens"], "block_size": 8}
        _, lse = nsa.compressed_attention(*in_float64((q, keys, keys)), length, **options)
        found = backend.run(nsa.select_blocks, q, keys, lse.float(), length, 16, **options)
        nsa_cases.assert_best_blocks(found.cpu(), given)


@dataclass(frozen=True)
class Paged(Call):
    group: int

    def uses(self, target):
        yield use("nsa.paged_attention", fit, target, Heads(scalar(self.element), self.group, 1, *self.widths))

    def check(self, backend, uses):
        sizes = {"heads": (self.group, 1), "widths": self.widths, "block_size": 64, "slots": 16, "window": 200}
        problem = paged_cases.Problem(paged_cases.Case("", (300, 3), (2, 1), **sizes, dtype=self.dtype), backend.device)
        problem.caches = problem.filled(problem.case.lengths)
        with backend.selected():
            results = problem.attend()
        problem.check_attention(*results)


def _tensor(element, width):
    """All that a schedule reads of an op's operand."""
    return SimpleNamespace(type=ir.RankedTensorType.get([1, 1, 1, width], scalar(element)))


@dataclass(frozen=True)
class Kda(Call):
    """The defaults are the form that takes the most registers. A gate that is not `raw` comes as float32."""

    raw: bool = True
    bounded: bool = False
    norm: bool = True
    packed: bool = True
    split: bool = True

    def uses(self, target):
        element, (keys, values) = scalar(self.element), (_tensor(self.element, width) for width in self.widths)
        gates = keys if self.raw else _tensor("f32", self.widths[0])
        yield use("kda.prepare", kda_schedules.for_prepare, target, element, self.widths[0])
        yield use("kda.scan", kda_schedules.for_scan, target, element, *self.widths)
        if self.split and self.widths[0] == 128:
            yield use("kda.segment_starts", kda_schedules.for_scan, target, element, *self.widths)
        scan = "kda.split_scan_backward" if self.split else "kda.scan_backward"
        yield use(scan, kda_backward_schedules.for_scan, target, element, *self.widths)
        op = SimpleNamespace(q=keys, updates=values, g=gates, has_safe_gate=self.bounded, has_head_gate=False)
        op.beta_form = "sigmoid" if self.norm else "given"
        yield use("kda.inputs_backward", kda_backward_schedules.for_inputs, target, op)

    def check(self, backend, uses):
        scans = [each.schedule for each in uses if each.function.__name__ == "for_scan"]
        # The emulator is spared the five chunks that it takes to make two segments.
        tokens = (9 if backend.kind == "gpu" else max([1, *(each.depth for each in scans)])) * CHUNK + 5
        gate = 0.1 if not self.raw else "bounded" if self.bounded else "softplus"
        options = ("safe_gate", self.bounded), ("split_sequences", self.split and bool(scans))
        has_two = self.packed and (backend.kind == "gpu" or self.widths[0] == 128)
        sizes = (3, tokens) if has_two else (tokens,), self.packed, 1, 1, *self.widths
        inputs = kda_cases.Case("", *sizes, self.dtype, gate, self.norm, v_first=True, options=options).inputs()
        if any(each.op.endswith("backward") for each in uses):
            results = []
            kda_backward.check(backend, inputs, see=lambda pair: results.append([each.detach().cpu() for each in pair]))
            kda_cases.assert_matches(*results, self.dtype)
        else:
            kda_cases.check(backend, kda.chunk_kda, inputs)


@dataclass(frozen=True)
class Intra(Call):
    bounded: bool

    def uses(self, target):
        sums = dict.fromkeys(("g", "dq", "dk", "dg"), _tensor("f32", *self.widths))
        sums |= dict.fromkeys(("d_scores", "d_overlaps"), _tensor("f32", CHUNK))
        op = SimpleNamespace(q=_tensor(self.element, *self.widths), safe_gate=self.bounded, **sums)
        yield use("kda.intra_backward", kda_backward_schedules.for_intra, target, op)

    def check(self, backend, uses):
        lengths = 3, EMULATED_MULTIPROCESSORS * CHUNK + 5
        case = kda_intra.Case("", lengths, True, 1, 1, *self.widths, CHUNK, self.dtype, self.bounded, None)
        exact = dict.fromkeys(kda_intra.TOLERANCES, 2e-5)
        kda_intra.check(backend, case.inputs(), exact if self.element == "f32" else kda_intra.TOLERANCES)


@dataclass(frozen=True)
class Recurrent(Call):
    def uses(self, target):
        yield use("kda.recurrent", kda_schedules.for_recurrent, *self.widths)

    def check(self, backend, uses):
        case = kda_cases.Case("", (1, 3), True, 1, 1, *self.widths, self.dtype, "softplus", fused=True)
        kda_cases.check(backend, kda.fused_recurrent_kda, case.inputs())


@dataclass(frozen=True)
class Step(Call):
    def uses(self, target):
        yield use("kda.recurrent_update", kda_schedules.for_whole_heads, target)

    def check(self, backend, uses):
        given = step_cases.draw_step(batch=1, widths=self.widths, dtype=self.dtype, state_v_first=True)
        step_cases.check(backend, given)


@dataclass(frozen=True)
class Norm(Call):
    def uses(self, target):
        yield use("kda.gated_norm", for_gated_norm)
        yield use("kda.gated_norm_backward", for_gated_norm_backward)

    def check(self, backend, uses):
        kda_norm.check(backend, kda_norm.inputs((1, 37, 2, *self.widths), self.dtype, "weight", "g_bias"))


@dataclass(frozen=True)
class Convolve(Call):
    """Its one width is the number of taps."""

    def uses(self, target):
        shape = target, *self.widths, self.dtype.itemsize
        yield use("kda.convolve", convolution_schedules.for_forward, *shape)
        yield use("kda.convolve_backward", convolution_schedules.for_backward, *shape)

    def check(self, backend, uses):
        sizes = {"taps": self.widths[0], "channels": 8, "tokens": 37, "bounds": (0, 2, 37)}
        convolution_cases.check(backend, convolution_cases.Convolution("", self.dtype, bias=True, **sizes))


@dataclass(frozen=True)
class Markov(Call):
    """Its one width is the rank. An odd vocabulary leaves the rows of the logits unaligned."""

    odd: bool

    def uses(self, target):
        shape = target, scalar(self.element), *self.widths, 32000 + self.odd
        yield use("dspark.markov_logits", dspark_schedules.for_markov, *shape)
        yield use("dspark.fused_steps", dspark_schedules.for_draft, *shape)

    def _vocabulary(self, schedule):
        """The first workgroup's last tile is one more than its ring has slots."""
        tiles = EMULATED_MULTIPROCESSORS * schedule.workgroup.resident * schedule.depth
        return tiles * schedule.columns + 8 + self.odd

    def check(self, backend, uses):
        for op, _, schedules in uses:
            for requests in (each.rows - 3 for each in schedules):
                sizes = "", "", requests, *self.widths, self._vocabulary(schedules[0])
                if op == "dspark.markov_logits":
                    arguments = backend.place(markov_cases.Markov(*sizes, dtype=self.dtype).arguments())
                    markov_cases.assert_corrected(backend.run(dspark.markov_logits, **arguments), **arguments)
                else:
                    case = draft_cases.Draft(*sizes, length=2, dtype=self.dtype, sampled=True, everything=True)
                    arguments = backend.place(case.arguments())
                    draft_cases.assert_drafted(backend.run(dspark.draft, **arguments), arguments)
