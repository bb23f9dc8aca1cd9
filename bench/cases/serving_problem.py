"""A batch as a serving engine hands it to a KDA layer, and the checks of what a step leaves in its pools."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from bench.case import Draw, Error
from bench.cases import kda_exact
from bench.cases.kda_problem import GATES, TOKEN_INPUTS, WIDTH, error

TAPS = 4
LOWER_BOUND = GATES["mixed"].lower_bound
_JUDGED_SEQUENCES = 16
_SPARE_SLOTS = 3


class Batch(NamedTuple):
    """In SGLang's layouts and dtypes. The sequences' slots are scattered, and slot 0 is nobody's."""

    qkv: Tensor  # [tokens, channels]
    gate: Tensor  # [tokens, heads * WIDTH]
    beta: Tensor  # [tokens, heads]
    A_log: Tensor
    dt_bias: Tensor
    conv_weight: Tensor  # [channels, TAPS]
    conv_pool: Tensor  # [slots, TAPS - 1, channels]
    pool: Tensor  # [slots, heads, V, K]
    slots: Tensor
    cu_seqlens: Tensor
    lengths: tuple[int, ...]

    def by_head(self, qkv: Tensor) -> dict[str, Any]:
        """Views of q, k, v, the gate and beta, as a packed batch of one."""
        wide = (torch.unflatten(each[None], 2, (-1, WIDTH)) for each in (*qkv.chunk(3, 1), self.gate))
        return dict(zip(TOKEN_INPUTS, (*wide, self.beta[None]), strict=True))

    def gating(self) -> dict[str, Any]:
        return {"A_log": self.A_log, "dt_bias": self.dt_bias, "lower_bound": LOWER_BOUND}

    def rows(self, sequence: int) -> slice:
        return slice(sum(self.lengths[:sequence]), sum(self.lengths[: sequence + 1]))

    def frozen(self) -> "Batch":
        """With copies of the pools, which a step changes."""
        return self._replace(conv_pool=self.conv_pool.clone(), pool=self.pool.clone())


def batch(lengths: tuple[int, ...], heads: int, draw: Draw) -> Batch:
    tokens, width, slots = sum(lengths), heads * WIDTH, len(lengths) + _SPARE_SLOTS
    return Batch(
        qkv=draw.normal(tokens, 3 * width),
        gate=draw.normal(tokens, width),
        beta=draw.normal(tokens, heads),
        A_log=draw.normal(heads, dtype=torch.float32) / 8,
        dt_bias=torch.linspace(*GATES["mixed"].biases, width, device=draw.device)[draw.order(width)],
        conv_weight=draw.normal(3 * width, TAPS, dtype=torch.float32) / 2,
        conv_pool=draw.normal(1 + slots, TAPS - 1, 3 * width),
        pool=draw.normal(1 + slots, heads, WIDTH, WIDTH, dtype=torch.float32),
        slots=1 + draw.order(slots)[: len(lengths)],
        cu_seqlens=torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=draw.device),
        lengths=lengths,
    )


def judged_heads(x: Batch) -> slice:
    """The first and the last."""
    return slice(None, None, max(len(x.A_log) - 1, 1))


def convolved(x: Batch, sequence: int) -> tuple[Tensor, Tensor]:
    """In float64, a sequence's tokens after the convolution, and the convolution's state after each of them."""
    history = torch.cat([x.conv_pool[x.slots[sequence]], x.qkv[x.rows(sequence)]]).double()
    windows = history.unfold(0, TAPS, 1)
    return silu((windows * x.conv_weight).sum(2)), windows[..., 1:].mT


def recurred(x: Batch, sequence: int, qkv: Tensor, stops: Sequence[int]) -> tuple[Tensor, Tensor]:
    """In float64, for the judged heads: a sequence's output, and its state after each of these numbers of tokens."""
    rows, heads = x.rows(sequence), judged_heads(x)
    tokens = x._replace(gate=x.gate[rows], beta=x.beta[rows]).by_head(qkv)
    gating = x.gating() | {"A_log": x.A_log[heads], "dt_bias": x.dt_bias.view(-1, WIDTH)[heads].flatten()}
    transforms = gating | {"gate_form": "bounded", "normalize": True, "beta_form": "sigmoid"}
    state, outputs, states = x.pool[x.slots[sequence]][None, heads].mT, [], []
    for start, stop in pairwise([0, *stops]):
        piece = {name: each[:, start:stop, heads].double() for name, each in tokens.items()}
        output, state = kda_exact.attention(state, **piece, **transforms)
        outputs.append(output[0])
        states.append(state[0].mT)
    return torch.cat(outputs), torch.stack(states)


Sample = Callable[[int], dict[str, tuple[Tensor, Tensor]]]  # a sequence's part of each result, and what it should be


def errors(x: Batch, results: dict[str, Tensor], sample: Sample, tolerance: float) -> dict[str, Error]:
    """Judges sequences that are spread over the batch. The rest must be finite."""
    count = len(x.lengths)
    samples = [sample(sequence) for sequence in range(count - 1, -1, -count // _JUDGED_SEQUENCES)]

    def joined(name: str, side: int) -> Tensor:
        return torch.cat([each[name][side].flatten() for each in samples])

    return {name: error(whole, joined(name, 0), joined(name, 1), tolerance) for name, whole in results.items()}


def stray_writes(before: Tensor, after: Tensor, written: Tensor) -> Error:
    """How many slots of a pool have changed, apart from those that a step should write."""
    changed = (before != after).flatten(1).any(1)
    return Error(float(changed.index_fill(0, written.long(), False).sum()), 0)
