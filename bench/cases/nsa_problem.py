"""The inputs of NSA's benchmarks, and how results are judged at lengths too great for a dense reference."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from bench.case import Draw
from trilith._torch.accuracy import relative_error
from trilith.nsa._accuracy import selection_error
from trilith.nsa._cases import queries_and_gates
from trilith.nsa._reference import forward as reference

BLOCK, BLOCKS, WINDOW = 64, 16, 512
ENTRY_LENGTH, STRIDE = 32, 16  # of the paper's variant

_OUTPUT_ROWS = 128
_GRADIENT_ROWS = 16  # fewer, since autograd keeps their logits
_BY_QUERY = ("q", "g_cmp", "g_slc", "g_swa", "block_indices")
_BY_KEY = ("k", "v", "k_swa", "v_swa")

Inputs: TypeAlias = dict[str, Tensor]  # by the names of the op's arguments
Oracle: TypeAlias = Callable[[Inputs, slice], Tensor]  # the exact result for some rows, from `rows` of the inputs


class Shape(NamedTuple):
    tokens: int
    heads: int = 64
    key_heads: int = 4
    key_width: int = 128
    value_width: int = 128
    paper: bool = False  # overlapping entries from the caller, and keys and values for each branch
    batch: int = 1

    def __str__(self) -> str:
        widths = self.key_width if self.key_width == self.value_width else f"{self.key_width}/{self.value_width}"
        tokens = self.tokens if self.batch == 1 else f"{self.batch} x {self.tokens}"
        return f"{tokens} tokens, {self.heads}/{self.key_heads} heads of {widths}"


def inputs(shape: Shape, draw: Draw) -> Inputs:
    lengths = {"": shape.tokens}
    if shape.paper:
        lengths |= {"_cmp": (shape.tokens - ENTRY_LENGTH) // STRIDE + 1, "_swa": shape.tokens}
    x = queries_and_gates(draw, shape.batch, shape.tokens, shape.heads, shape.key_width)
    for branch, length in lengths.items():
        x[f"k{branch}"] = draw.normal(shape.batch, length, shape.key_heads, shape.key_width)
        x[f"v{branch}"] = draw.normal(shape.batch, length, shape.key_heads, shape.value_width)
    return x


def output_gradient(x: Inputs) -> Tensor:
    return Draw(x["q"].device.type, x["q"].dtype, seed=1).normal(*x["q"].shape[:3], x["v"].shape[3])


def entries(x: Inputs) -> dict[str, Any]:
    return {"entry_length": ENTRY_LENGTH, "stride": STRIDE} if "k_cmp" in x else {}


def rows(x: Inputs, span: slice) -> Inputs:
    """The float64 problem whose queries are just these rows, which see the keys up to the last of them."""
    parts = {name: tensor.detach()[:, _part(name, span)] for name, tensor in x.items()}
    return {name: part.double() if part.is_floating_point() else part for name, part in parts.items()}


def _part(name: str, span: slice) -> slice:
    return span if name in _BY_QUERY else slice(span.stop if name in _BY_KEY else None)


def _spans(tokens: int, length: int) -> list[slice]:
    """A sample of the rows: both ends, the middle, and where each branch first drops keys."""
    centres = (0, WINDOW, BLOCK * BLOCKS, tokens // 2 + 21, tokens)
    starts = {max(0, min(centre - length // 2, tokens - length)) for centre in centres}
    return [slice(start, min(start + length, tokens)) for start in sorted(starts)]


def _finite(tensors: Iterable[Tensor]) -> bool:
    """A NaN counts wherever it is, since it may mark a row that was never written."""
    return all(tensor.isfinite().all() for tensor in tensors)


def output_error(x: Inputs, found: Tensor, oracle: Oracle) -> float:
    """The worst span's."""
    if not _finite([found]):
        return math.inf
    spans = _spans(found.shape[1], _OUTPUT_ROWS)
    return max(relative_error(found[:, span], oracle(rows(x, span), span)) for span in spans)


def lists_error(x: Inputs, indices: Tensor) -> float:
    errors = []
    for span in _spans(indices.shape[1], _OUTPUT_ROWS):
        keys = x["k_cmp"] if "k_cmp" in x else reference.compress(x["k"][:, : span.stop], BLOCK)
        errors.append(selection_error(indices[:, span], x["q"][:, span], keys, span.stop, BLOCK, **entries(x)))
    return max(errors)


def gradient_errors(
    x: Inputs, d_output: Tensor, found: Inputs, oracle: Oracle, backward: Callable[[Tensor], Inputs] | None
) -> dict[str, float]:
    """`found` is judged where the sample alone decides it: at its queries, and at the last keys.

    Every other key's gradient sums over rows outside the sample. So `backward`, if given, runs once more with their
    part of `d_output` set to zero, and all of its keys and values are judged.
    """
    if not _finite(found.values()):
        return {f"d{name}": math.inf for name in found}
    spans = _spans(d_output.shape[1], _GRADIENT_ROWS)
    totals = {name: torch.zeros_like(x[name], dtype=torch.float64) for name in found if name not in _BY_QUERY}
    pairs: dict[str, list[tuple[Tensor, Tensor]]] = {name: [] for name in found}
    for span in spans:
        part = rows(x, span)
        leaves = [part[name].requires_grad_() for name in found]
        gradients = torch.autograd.grad(oracle(part, span), leaves, d_output[:, span].double())
        for name, exact in zip(found, gradients, strict=True):
            if name in _BY_QUERY:
                pairs[name].append((found[name][:, span], exact))
            else:
                totals[name][:, _part(name, span)] += exact
                if name in _BY_KEY and span is spans[-1]:
                    pairs[name].append((found[name][:, span], exact[:, span]))
    errors = {name: _joint_error(each) for name, each in pairs.items()}
    if backward:
        sampled = torch.zeros_like(d_output)
        for span in spans:
            sampled[:, span] += d_output[:, span]  # In a short sequence the spans overlap, here as in the totals.
        again = backward(sampled)
        errors |= {name: max(errors[name], relative_error(again[name], exact)) for name, exact in totals.items()}
    return {f"d{name}": error for name, error in errors.items()}


def _joint_error(pairs: list[tuple[Tensor, Tensor]]) -> float:
    return relative_error(*(torch.cat(side, 1) for side in zip(*pairs, strict=True))) if pairs else 0.0
