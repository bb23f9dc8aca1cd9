"""NSA's derivatives, and the operators that compute them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trilith._torch.autograd import DERIVATIVES, Derivative, Gradients
from trilith._torch.calls import call
from trilith._torch.checks import Count, Parameter, Rule
from trilith._torch.operator import Fields, Operator, Results
from trilith._torch.registration import register
from trilith.nsa import _checks as nsa_checks
from trilith.nsa import _operators as nsa
from trilith.nsa import _recipes as recipes
from trilith.nsa._recipes import Recipe, present
from trilith.nsa._reference import backward as nsa_backward
from trilith.nsa._reference import straight_through as nsa_straight_through
from trilith.nsa._reference import views as nsa_views

_OUTPUT = Rule((*nsa.ROWS, "value width"), shares_dtype=True)


def _call(operator: Operator, fields: Fields) -> Results:
    return call(operator, *map(fields.get, operator.parameters))


def _like(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)


def _optional(**rules: Rule) -> dict[str, Parameter]:
    return {name: replace(rule, optional=True) for name, rule in rules.items()}


# The primitives. Each keeps its arguments, and a branch its results too.


def _branch_backward(forward: Operator, views: Callable[..., Any]) -> Operator:
    parameters = forward.parameters | {"attention": _OUTPUT, "lse": nsa.LSE, "d_output": _OUTPUT}
    backward = Operator(
        f"{forward.name}_backward",
        parameters | _optional(d_lse=nsa.LSE),
        result_count=4,
        allocate=lambda fields: tuple(_like(fields[name]) for name in ("q", "k", "v", "lse")),
        reference=partial(nsa_backward.branch_backward, views),
        check_sizes=forward.check_sizes,
    )

    def keep(fields: Fields) -> tuple[Results, Fields]:
        output, lse = _call(forward, fields)
        return (output, lse), fields | {"attention": output, "lse": lse}

    def differentiate(kept: Fields, d_output: Tensor | None, d_lse: Tensor | None) -> Gradients:
        if d_output is None:
            d_output = torch.zeros_like(kept["attention"])
        return dict(zip("qkv", _call(backward, kept | {"d_output": d_output, "d_lse": d_lse})[:3], strict=True))

    DERIVATIVES[forward] = Derivative(keep, differentiate)
    return register(backward)


_BRANCHES: dict[Operator, Callable[..., Any]] = {
    nsa.COMPRESSED_ATTENTION: nsa_views.compressed_views,
    nsa.SELECTED_ATTENTION: nsa_views.selected_views,
    nsa.WINDOW_ATTENTION: nsa_views.window_views,
}
_BRANCH_BACKWARDS = [_branch_backward(*pair) for pair in _BRANCHES.items()]

COMPRESS_BACKWARD = register(
    Operator(
        "nsa_compress_backward",
        nsa.COMPRESS.parameters
        | {"d_pooled": Rule(("batch", "pooled length", "head count", "width"), shares_dtype=True)},
        result_count=1,
        allocate=lambda fields: _like(fields["x"]),
        reference=nsa_backward.compress_backward,
        check_sizes=nsa.COMPRESS.check_sizes,
    )
)

DERIVATIVES[nsa.COMPRESS] = Derivative(
    lambda fields: (_call(nsa.COMPRESS, fields), fields),
    lambda kept, d_pooled: {"x": _call(COMPRESS_BACKWARD, kept | {"d_pooled": d_pooled})},
)


# The recipes.

_PRIMITIVES = (*_BRANCHES, *_BRANCH_BACKWARDS, nsa.COMPRESS, COMPRESS_BACKWARD, nsa.SELECT_BLOCKS, nsa.GATED_COMBINE)
_REFERENCES: dict[str, Callable[..., Results]] = {operator.name: operator.reference for operator in _PRIMITIVES} | {
    "length": lambda tokens: tokens.shape[1],
    "nsa_gate_backward": nsa_backward.gate_backward,
    "nsa_block_weights_backward": nsa_straight_through.block_weights_backward,
    "nsa_importance_backward": nsa_straight_through.importance_backward,
}


def _apply_reference(name: str, **fields: Any) -> Sequence[Any]:
    if not name.endswith("_attention"):
        results = _REFERENCES[name](**fields)
        return results if isinstance(results, tuple) else (results,)
    addend = fields.pop("addend", 0)
    attention, lse = _REFERENCES[name](**fields)
    return attention + addend, lse, attention


def _recipe_operator(
    name: str,
    parameters: dict[str, Parameter],
    recipe: Recipe,
    allocate: Callable[[Fields, str], Tensor],
    *checks: Callable[[Fields], None],
) -> Operator:
    def names(fields: Fields) -> Sequence[str]:
        return recipe.results(present(fields))

    operator = Operator(
        name,
        parameters,
        lambda fields: len(names(fields)),
        lambda fields: [allocate(fields, each) for each in names(fields)],
        lambda **fields: recipe.run(_apply_reference, present(fields)),
        *checks,
    )
    return register(operator)


def _by_name(operator: Operator, recipe: Recipe, fields: Fields) -> Fields:
    return dict(zip(recipe.results(present(fields)), _call(operator, fields), strict=True))


def _forward_result(fields: Fields, name: str) -> Tensor:
    if name == "indices":
        return nsa.new_indices(fields)
    if name.endswith("_pooled"):
        return nsa.new_pooled(fields | {"x": fields[name[0]]})
    return nsa.new_lse(fields) if name.startswith("lse") else nsa.new_output(fields)


def _term_gradient(fields: Fields, name: str) -> Tensor:
    return next(_like(tensor) for each, tensor, _ in nsa.GATED_COMBINE.operands(fields) if each == name)


_WHOLE: dict[str, Parameter] = {
    **nsa.GENERAL.parameters,
    **nsa.ATTENTION_WITH_INDICES.parameters,
    **_optional(block_indices=nsa.LISTS, **nsa.OWN_KEYS_AND_VALUES),
    **dict.fromkeys(("entry_length", "stride"), Count(1, optional=True)),
}
_KEPT = _optional(
    indices=nsa.LISTS,
    k_pooled=nsa.OWN_KEYS_AND_VALUES["k_cmp"],
    v_pooled=nsa.OWN_KEYS_AND_VALUES["v_cmp"],
    **dict.fromkeys(("o_cmp", "o_swa", "o_slc"), _OUTPUT),
    **dict.fromkeys(("lse_cmp", "lse_swa", "lse_slc"), nsa.LSE),
)

TRAINING_FORWARD = _recipe_operator(
    "nsa_training_forward",
    _WHOLE,
    recipes.TRAINING_FORWARD,
    _forward_result,
    nsa_checks.check_scoring,
    nsa_checks.check_values,
)

TRAINING_BACKWARD = _recipe_operator(
    "nsa_training_backward",
    _WHOLE | _KEPT | {"d_output": _OUTPUT},
    recipes.TRAINING_BACKWARD,
    lambda fields, name: _like(fields[name]),
    nsa_checks.check_scoring,
)

COMBINE_BACKWARD = _recipe_operator(
    "nsa_gated_combine_backward",
    nsa.GATED_COMBINE.parameters | {"d_output": _OUTPUT},
    recipes.COMBINE_BACKWARD,
    _term_gradient,
    nsa_checks.check_combining,
)

DERIVATIVES[nsa.GATED_COMBINE] = Derivative(
    lambda fields: (_call(nsa.GATED_COMBINE, fields), fields),
    lambda kept, d_output: _by_name(COMBINE_BACKWARD, recipes.COMBINE_BACKWARD, kept | {"d_output": d_output}),
)


def _keep_whole(fields: Fields) -> tuple[Results, Fields]:
    """The lists are kept, since choosing again could round a near-tie the other way."""
    fields = {"straight_through": False} | fields
    kept = _by_name(TRAINING_FORWARD, recipes.TRAINING_FORWARD, fields)
    output = kept.pop("output")
    kept.setdefault("o_slc", output)
    return (output, kept["indices"]) if "indices" in kept else output, fields | kept


def _differentiate_whole(kept: Fields, d_output: Tensor, d_indices: None = None) -> Gradients:
    return _by_name(TRAINING_BACKWARD, recipes.TRAINING_BACKWARD, kept | {"d_output": d_output})


DERIVATIVES.update(
    dict.fromkeys(
        (nsa.ATTENTION, nsa.ATTENTION_WITH_INDICES, nsa.GENERAL), Derivative(_keep_whole, _differentiate_whole)
    )
)
