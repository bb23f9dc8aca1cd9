"""The inputs of KDA's cases, and the checks of their outputs and gradients."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench.case import Draw, Error
from bench.cases import kda_exact
from trilith._torch.accuracy import relative_error
from trilith._torch.declared import DECLARED
from trilith.dialect.kda import ChunkBackward
from trilith.kda._cases import allowance

WIDTH = 128
JUDGED_TOKENS = 512
TOKEN_INPUTS = ("q", "k", "v", "g", "beta")
RAW: dict[str, Any] = dict.fromkeys(
    ("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"), True
)
_OUTPUT_TOLERANCE = 0.005  # in float16
_GRADIENT_TOLERANCES = (0.008, 0.008, 0.008, 0.02, 0.02)  # of the token inputs, in float16


class Gates(NamedTuple):
    lower_bound: float | None
    biases: tuple[float, float]  # Each channel's is drawn evenly from this range.
    by_head: bool = False  # the gated delta rule's, whose rates are 1 to 16


GATES = {
    "mixed": Gates(-5.0, (-6.9, -2.3)),  # as in a new layer: some channels remember, and some forget
    "fast": Gates(-5.0, (0.0, 0.0)),
    "slow": Gates(-5.0, (-6.5, -6.5)),
    "unbounded": Gates(None, (0.0, 0.0)),
    "head": Gates(None, (-6.9, -2.3), by_head=True),  # as in a new layer
}


class Shape(NamedTuple):
    batch: int
    length: int
    heads: int
    packed: tuple[int, ...] = ()  # the lengths of the sequences in a batch of one
    group: int = 1  # of value heads that share their keys

    @property
    def name(self) -> str:
        return f"{self.batch}x{self.length}x{self.heads}{'-ragged' * bool(self.packed)}"

    @property
    def lengths(self) -> tuple[int, ...]:
        return self.packed or (self.length,) * self.batch

    def __str__(self) -> str:
        sequences = f" in {len(self.packed)} sequences" * bool(self.packed)
        keys = f"{self.heads // self.group} key heads and " * (self.group > 1)
        return f"batch {self.batch}, {self.length} tokens{sequences}, {keys}{self.heads} heads of {WIDTH}"


RAGGED = (311, 1046, 87, 523, 742, 198, 1375, 64, 459, 905, 131, 618, 27, 384, 689, 633)
_MANY_HEADS = Shape(1, 8192, 64), Shape(8, 1024, 64), Shape(1, 32768, 32)
_FEW_HEADS = Shape(1, 8192, 12), Shape(1, 2048, 12), Shape(1, 8192, 12, RAGGED)
FEWEST_HEADS = tuple(shape._replace(heads=heads) for heads in (8, 4) for shape in _FEW_HEADS)
# What both passes are timed on.
SHAPES_AND_GATES = (
    *((shape, gates) for gates in ("mixed", "fast") for shape in (*_MANY_HEADS, *_FEW_HEADS)),
    *((shape, "mixed") for shape in FEWEST_HEADS),
    *((shape, "unbounded") for shape in _MANY_HEADS),
    *((Shape(batch, 8192 // batch, 32, group=2), "head") for batch in (1, 8)),
)


class Inputs(NamedTuple):
    """Raw: the norms, the gate and beta's sigmoid are still to be applied. The state is V first."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    A_log: Tensor
    dt_bias: Tensor
    lower_bound: float | None
    cu_seqlens: Tensor | None
    initial_state: Tensor | None

    @property
    def group(self) -> int:
        return self.v.shape[2] // self.q.shape[2]

    @property
    def has_head_gate(self) -> bool:
        return self.g.dim() == 3

    def keywords(self) -> dict[str, Any]:
        """As trilith and FLA take them."""
        states = dict.fromkeys(("state_v_first", "output_final_state"), self.initial_state is not None)
        fields = {name: each for name, each in self._asdict().items() if name != "lower_bound" or each is not None}
        return fields | RAW | states

    def transforms(self, heads: slice = slice(None)) -> dict[str, Any]:
        """What is still to be applied, as the reference takes it."""
        gate = {"A_log": self.A_log[heads], "dt_bias": self.dt_bias.view(len(self.A_log), -1)[heads].flatten()}
        form = "softplus" if self.lower_bound is None else "bounded"
        return gate | {"gate_form": form, "lower_bound": self.lower_bound, "normalize": True, "beta_form": "sigmoid"}


def op_names(gates: str) -> tuple[str, str]:
    """In the name of a case, and in Python."""
    return ("gdn", "chunk_gated_delta_rule") if GATES[gates].by_head else ("kda", "chunk_kda")


def input_elements(shape: Shape, gates: str) -> int:
    """For each token and value head."""
    return 2 * WIDTH // shape.group + WIDTH + (1 if GATES[gates].by_head else WIDTH) + 1


def boundaries(lengths: Sequence[int], device: str | torch.device) -> Tensor:
    """Beside meta tensors they are on the host, since FLA reads them."""
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cpu" if device == "meta" else device)


def inputs(shape: Shape, gates: str, draw: Draw, *, with_state: bool = True) -> Inputs:
    (batch, length, heads, packed, group), (lower_bound, (low, high), by_head) = shape, GATES[gates]
    q, k, v = (draw.normal(batch, length, count, WIDTH) for count in (heads // group, heads // group, heads))
    g = draw.normal(batch, length, heads, *[WIDTH] * (not by_head))
    beta, A_log = (
        draw.normal(batch, length, heads),
        torch.linspace(1, 16 if by_head else 1, heads, device=draw.device).log(),
    )
    dt_bias = low + (high - low) * torch.special.ndtr(draw.normal(g.shape[2:].numel(), dtype=torch.float32))
    state = draw.normal(len(shape.lengths), heads, WIDTH, WIDTH, dtype=torch.float32) if with_state else None
    cu_seqlens = boundaries(packed, draw.device) if packed else None
    return Inputs(q, k, v, g, beta, A_log, dt_bias, lower_bound, cu_seqlens, state)


def output_tolerance(dtype: torch.dtype) -> float:
    """trilith's own, for outputs and states."""
    return _OUTPUT_TOLERANCE * allowance(dtype)


def error(whole: Tensor, sample: Tensor, expected: Tensor, tolerance: float) -> Error:
    """Of a sample of a result. The rest must be finite."""
    return Error(relative_error(sample, expected) if whole.isfinite().all() else torch.inf, tolerance)


def _last_start(x: Inputs) -> int:
    return 0 if x.cu_seqlens is None else int(x.cu_seqlens[-2])


def _part(x: Inputs, rows: slice, heads: slice) -> dict[str, Any]:
    """Each of the value heads gets its own queries and keys."""
    tokens = {name: getattr(x, name)[-1:, rows] for name in TOKEN_INPUTS}
    tokens |= {name: tokens[name].repeat_interleave(x.group, 2) for name in "qk"}
    return x.transforms(heads) | {name: each[:, :, heads].double() for name, each in tokens.items()}


def output_errors(x: Inputs, tolerance: float, results: Sequence[Tensor]) -> dict[str, Error]:
    """Judges the first and last heads of the last sequence."""
    assert x.initial_state is not None
    rows, heads = slice(_last_start(x), None), slice(None, None, max(len(x.A_log) - 1, 1))
    right_output, right_state = kda_exact.attention(x.initial_state[-1:, heads].mT, **_part(x, rows, heads))
    output, state = results
    return {
        "o": error(output, output[-1:, rows, heads], right_output, tolerance),
        "state": error(state, state[-1:, heads], right_state.mT, tolerance),
    }


def gradient_errors(x: Inputs, d_output: Tensor, gradients: Sequence[Tensor]) -> dict[str, Error]:
    """The recurrence is slow, so it judges the last tokens of the last key head."""
    start, head = _last_start(x), slice(-x.group, None)
    rows = slice(max(x.q.shape[1] - JUDGED_TOKENS, start), None)
    _, state = kda_exact.attention(None, **_part(x, slice(start, rows.start), head))
    given = {"initial_state": state, "d_output": d_output[-1:, rows, head].double()}
    dq, dk, *others = DECLARED[ChunkBackward].reference(**_part(x, rows, head), **given)
    expected = dq.sum(2, keepdim=True), dk.sum(2, keepdim=True), *others
    return {
        f"d{name}": error(found, found[-1:, rows, -right.shape[2] :], right, tolerance * allowance(x.q.dtype))
        for name, tolerance, found, right in zip(TOKEN_INPUTS, _GRADIENT_TOLERANCES, gradients, expected, strict=False)
    }
