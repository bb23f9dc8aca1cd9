"""DSpark's draft loop, beside PyTorch's gather and addmm followed by argmax, or by softmax and multinomial.

Greedy drafts also stand beside SGLang's loop, whose Triton step adds the correction and picks the token.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor

from bench import libraries
from bench.case import TRILITH, Case, Contender, Draw, Error, Trial, Work
from bench.timers import COLD_L2, GRAPH, HOST
from trilith.dspark._cases import weights

_RANK, _LENGTH = 256, 7
_SHORTFALL, _PEER_SHORTFALL = 1e-4, 0.07  # The peers compare logits that they have rounded to 16 bits.
_DEVIATIONS = 5.0


class Inputs(NamedTuple):
    base_logits: Tensor
    anchor_ids: Tensor
    token_embedding: Tensor
    projection_t: Tensor


def _inputs(rows: int, vocabulary: int, draw: Draw) -> Inputs:
    base = draw.normal(rows, _LENGTH, vocabulary)
    return Inputs(base, draw.integers(vocabulary, rows), **weights(draw, _RANK, vocabulary))


def _judge(x: Inputs, temperature: float, allowed: float) -> Callable[[Tensor], dict[str, Error]]:
    """Follows the drafted tokens. Greedy ones must be the best; sampled ones must score as the distribution says."""

    def check(tokens: Tensor) -> dict[str, Error]:
        rows = x.token_embedding[torch.cat([x.anchor_ids[:, None], tokens[:, :-1]], 1)]
        logits = x.base_logits.double() + rows.double() @ x.projection_t.double()
        chosen = logits.gather(2, tokens[..., None])[..., 0]
        if not temperature:
            return {"shortfall": Error(float((logits.amax(2) - chosen).max()), allowed)}
        odds = (logits / temperature).softmax(2)
        mean = (odds * logits).sum(2)
        variance = (odds * logits.square()).sum(2) - mean.square()
        return {"deviations": Error(float((chosen - mean).sum().abs() / variance.sum().sqrt()), _DEVIATIONS)}

    return check


def _trilith(temperature: float, x: Inputs) -> Trial:
    from trilith.dspark import draft

    # As a server keeps them: on the device.
    temperatures = torch.full(x.anchor_ids.shape, temperature, device=x.anchor_ids.device) if temperature else 0.0
    seed = x.anchor_ids.new_ones(1)
    return Trial(lambda: draft(*x, temperature=temperatures, seed=seed).tokens, _judge(x, temperature, _SHORTFALL))


def _pytorch(temperature: float, x: Inputs) -> Trial:
    def run() -> Tensor:
        tokens = [x.anchor_ids]
        for base in x.base_logits.unbind(1):
            logits = torch.addmm(base, x.token_embedding.index_select(0, tokens[-1]), x.projection_t)
            if temperature:
                tokens.append(torch.multinomial((logits.float() / temperature).softmax(1), 1)[:, 0])
            else:
                tokens.append(logits.argmax(1))
        return torch.stack(tokens[1:], 1)

    return Trial(run, _judge(x, temperature, _PEER_SHORTFALL))


def _sglang(x: Inputs) -> Trial:
    step = import_module("sglang.kernels.ops.speculative.dspark.markov_sample").MarkovSampleStep.triton
    noise = {"temperatures": torch.zeros_like(x.anchor_ids, dtype=torch.float32), "offset": x.anchor_ids.new_zeros(1)}
    pick = partial(step, **noise, key=0, step_dtype=x.base_logits.dtype, has_sampled_rows=False)

    def run() -> Tensor:
        tokens = [x.anchor_ids]
        for position, base in enumerate(x.base_logits.unbind(1)):
            bias = x.token_embedding.index_select(0, tokens[-1]) @ x.projection_t
            tokens.append(pick(base_logits=base, bias=bias, step=position))
        return torch.stack(tokens[1:], 1)

    return Trial(run, _judge(x, 0.0, _PEER_SHORTFALL))


def draft_case(rows: int, vocabulary: int, dtype: torch.dtype, temperature: float = 0.0) -> Case:
    mode, peer = ("sampled", "softmax + multinomial") if temperature else ("greedy", "argmax")
    return Case(
        name=f"draft-{mode}-{rows}x{vocabulary}",
        description=f"draft, {mode}, {rows} x {_LENGTH} x {vocabulary}, rank {_RANK}",
        inputs=partial(_inputs, rows, vocabulary),
        contenders=(
            Contender(TRILITH, partial(_trilith, temperature)),
            Contender(f"gather + addmm + {peer}", partial(_pytorch, temperature)),
            *([] if temperature else [Contender("SGLang", _sglang, library=libraries.SGLANG)]),
        ),
        timers=(COLD_L2, HOST, GRAPH),
        # The floor reads the projection at each position.
        work=Work(_LENGTH * 2 * rows * _RANK * vocabulary, _LENGTH * (rows + _RANK) * vocabulary * dtype.itemsize),
        dtype=dtype,
    )


CASES = (
    draft_case(64, 151936, torch.bfloat16),
    draft_case(8, 151936, torch.bfloat16),
    draft_case(128, 32000, torch.float16),
    draft_case(64, 151936, torch.bfloat16, temperature=0.8),
)
