"""A training step of a whole layer, beside FLA's layer with the same weights."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import trilith
from bench import libraries
from bench.case import HALF_BYTES, TRILITH, Case, Contender, Draw, Error, Trial, Work
from bench.cases.kda_problem import error
from bench.timers import COLD_L2
from trilith import kda
from trilith._tools.catalogue.problem import References

JUDGED_TOKENS = 160  # Autograd keeps several states for each token of the reference.
# A layer rounds to 16 bits several times over. A gate's parameter has a gradient whose terms mostly cancel.
_TOLERANCE, _GATE_TOLERANCE = 0.02, 0.1
_GATE = ("A_log", "dt_bias")


class Inputs(NamedTuple):
    layer: nn.Module
    x: Tensor
    d_y: Tensor


def _inputs(kind: str, sizes: Mapping[str, Any], tokens: int, draw: Draw) -> Inputs:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        layer = getattr(kda, kind)(**sizes, layer_idx=0).to(draw.device, draw.dtype)
    return Inputs(layer, *(draw.normal(1, tokens, layer.hidden_size) for _ in range(2)))


def _step(layer: nn.Module, x: Tensor, d_y: Tensor, **options: Any) -> dict[str, Tensor]:
    leaves = {"x": x.detach().requires_grad_(), **dict(layer.named_parameters())}
    y = layer(leaves["x"], **options)[0]
    return {"y": y.detach(), **dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), d_y), strict=True))}


def _errors(layer: nn.Module, given: Inputs, found: Mapping[str, Tensor]) -> dict[str, Error]:
    """Of the whole output, and of the input's gradient at the last tokens.

    The parameters' gradients are those of a second step, in which only the first tokens have a gradient.
    """
    exact, cache, judged = copy.deepcopy(given.layer).double(), trilith.Cache(), JUDGED_TOKENS
    x, d_y = given.x.double(), given.d_y.double()
    with References():
        with torch.no_grad():
            earlier = exact(x[:, :-judged], past_key_values=cache)[0]
        last = _step(exact, x[:, -judged:], d_y[:, -judged:], past_key_values=cache)
        first = _step(exact, x[:, :judged], d_y[:, :judged])
    early_d_y = given.d_y.clone()
    early_d_y[:, judged:] = 0
    again = _step(layer, given.x, early_d_y)

    def worst(names: Sequence[str], tolerance: float) -> Error:
        return max(error(found[name], again[name], first[name], tolerance) for name in names)

    return {
        "y": error(found["y"], found["y"], torch.cat([earlier, last["y"]], 1), _TOLERANCE),
        "dx": error(found["x"], found["x"][:, -judged:], last["x"], _TOLERANCE),
        "dweights": worst([name for name in first if name not in ("x", "y", *_GATE)], _TOLERANCE),
        "dgate": worst(_GATE, _GATE_TOLERANCE),
    }


def _trial(layer: nn.Module, given: Inputs) -> Trial:
    return Trial(partial(_step, layer, given.x, given.d_y), partial(_errors, layer, given))


def _trilith(given: Inputs) -> Trial:
    return _trial(given.layer, given)


def _fla(kind: str, sizes: Mapping[str, Any], given: Inputs) -> Trial:
    layer = getattr(import_module("fla.layers"), kind)(**sizes).to(given.x.device, given.x.dtype)
    layer.load_state_dict(given.layer.state_dict())
    return _trial(layer, given)


def _work(kind: str, sizes: Mapping[str, Any], tokens: int) -> Work:
    """The projections and the products with the state, each once forward and twice backward."""
    with torch.device("meta"):
        layer = getattr(kda, kind)(**sizes)
    weights = sum(each.weight.numel() for each in layer.modules() if isinstance(each, nn.Linear))
    flops = 6 * tokens * (weights + 3 * layer.value_dim * layer.head_dim)
    return Work(flops, bytes=HALF_BYTES * (2 * weights + 4 * tokens * layer.hidden_size))


def layer_case(name: str, kind: str, tokens: int, **sizes: Any) -> Case:
    return Case(
        name=f"layer-{name}-{tokens}",
        description=f"{kind} forward and backward, {tokens} tokens, {', '.join(f'{a}={b}' for a, b in sizes.items())}",
        inputs=partial(_inputs, kind, sizes, tokens),
        contenders=(
            Contender(TRILITH, _trilith),
            Contender("FLA", partial(_fla, kind, sizes), slow=True, library=libraries.FLA_LAYERS),
        ),
        timers=(COLD_L2,),
        work=_work(kind, sizes, tokens),
        measures_memory=True,
    )


CASES = (
    layer_case("kda", "KimiDeltaAttention", 8192, hidden_size=2304, num_heads=32, head_dim=128),
    layer_case("gdn", "GatedDeltaNet", 8192, hidden_size=4096, num_heads=16, num_v_heads=32, head_dim=128, expand_v=1),
)
