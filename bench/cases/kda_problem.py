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
_GRADIENT_TOLERANCES = (0.008, 0.008, 0.008, 0.02, 0.02)  # of those, in float16


class Gates(NamedTuple):
    lower_bound: float | None
    biases: tuple[float, float]  # Each channel's is drawn evenly from this range.


GATES = {
    "mixed": Gates(-5.0, (-6.9, -2.3)),  # as in a new layer: some channels remember, and some forget
    "fast": Gates(-5.0, (0.0, 0.0)),
    "slow": Gates(-5.0, (-6.5, -6.5)),
    "unbounded": Gates(None, (0.0, 0.0)),
}


class Shape(NamedTuple):
    batch: int
    length: int
    heads: int
    packed: tuple[int, ...] = ()  # the lengths of the sequences in a batch of one

    @property
    def name(self) -> str:
        return f"{self.batch}x{self.length}x{self.heads}{'-ragged' * bool(self.packed)}"

    @property
    def lengths(self) -> tuple[int, ...]:
        return self.packed or (self.length,) * self.batch

    def __str__(self) -> str:
        sequences = f" in {len(self.packed)} sequences" * bool(self.packed)
        return f"batch {self.batch}, {self.length} tokens{sequences}, {self.heads} heads of {WIDTH}"


_RAGGED = (311, 1046, 87, 523, 742, 198, 1375, 64, 459, 905, 131, 618, 27, 384, 689, 633)
_MANY_HEADS = Shape(1, 8192, 64), Shape(8, 1024, 64), Shape(1, 32768, 32)
_FEW_HEADS = Shape(1, 8192, 12), Shape(1, 2048, 12), Shape(1, 8192, 12, _RAGGED)
# What both passes are timed on.
SHAPES_AND_GATES = (
    *((shape, gates) for gates in ("mixed", "fast") for shape in (*_MANY_HEADS, *_FEW_HEADS)),
    *((shape, "unbounded") for shape in _MANY_HEADS),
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

    def keywords(self) -> dict[str, Any]:
        """As trilith and FLA take them."""
        flags = "use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"
        states = dict.fromkeys(("state_v_first", "output_final_state"), self.initial_state is not None)
        return self._asdict() | dict.fromkeys(flags, True) | states

    def transforms(self, heads: slice = slice(None)) -> dict[str, Any]:
        """What is still to be applied, as the reference takes it."""
        gate = {"A_log": self.A_log[heads], "dt_bias": self.dt_bias.view(-1, WIDTH)[heads].flatten()}
        form = "softplus" if self.lower_bound is None else "bounded"
        return gate | {"gate_form": form, "lower_bound": self.lower_bound, "normalize": True, "beta_form": "sigmoid"}


def boundaries(lengths: Sequence[int], device: str | torch.device) -> Tensor:
    """Beside meta tensors they are on the host, since FLA reads them."""
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cpu" if device == "meta" else device)


def inputs(shape: Shape, gates: str, draw: Draw, *, with_state: bool = True) -> Inputs:
    (batch, length, heads, packed), (lower_bound, (low, high)) = shape, GATES[gates]
    q, k, v, g = (draw.normal(batch, length, heads, WIDTH) for _ in range(4))
    beta, A_log = draw.normal(batch, length, heads), torch.zeros(heads, device=draw.device)
    dt_bias = low + (high - low) * torch.special.ndtr(draw.normal(heads * WIDTH, dtype=torch.float32))
    state = draw.normal(len(shape.lengths), heads, WIDTH, WIDTH, dtype=torch.float32) if with_state else None
    cu_seqlens = boundaries(packed, draw.device) if packed else None
    return Inputs(q, k, v, g, beta, A_log, dt_bias, lower_bound, cu_seqlens, state)


def error(whole: Tensor, sample: Tensor, expected: Tensor, tolerance: float) -> Error:
    """Of a sample of a result. The rest must be finite."""
    return Error(relative_error(sample, expected) if whole.isfinite().all() else torch.inf, tolerance)


def _last_start(x: Inputs) -> int:
    return 0 if x.cu_seqlens is None else int(x.cu_seqlens[-2])


def _part(x: Inputs, rows: slice, heads: slice) -> dict[str, Any]:
    return x.transforms(heads) | {name: getattr(x, name)[-1:, rows, heads].double() for name in TOKEN_INPUTS}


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
    """The recurrence is slow, so it judges the last tokens of the last head."""
    start, head = _last_start(x), slice(-1, None)
    rows = slice(max(x.q.shape[1] - JUDGED_TOKENS, start), None)
    _, state = kda_exact.attention(None, **_part(x, slice(start, rows.start), head))
    given = {"initial_state": state, "d_output": d_output[-1:, rows, head].double()}
    expected = DECLARED[ChunkBackward].reference(**_part(x, rows, head), **given)
    return {
        f"d{name}": error(found, found[-1:, rows, head], right, tolerance * allowance(x.q.dtype))
        for name, tolerance, found, right in zip(TOKEN_INPUTS, _GRADIENT_TOLERANCES, gradients, expected, strict=False)
    }
