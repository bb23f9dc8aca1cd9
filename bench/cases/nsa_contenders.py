"""Who computes attention in NSA's benchmarks, and the passes of theirs that are timed."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.case import PEER_TOLERANCE, Error, Trial
from bench.cases import nsa_problem as problem
from bench.cases.nsa_problem import BLOCK, BLOCKS, WINDOW, Inputs, Oracle
from trilith._torch.accuracy import GRADIENT_TOLERANCES, TOLERANCES
from trilith.nsa._reference import forward as reference

_SIZES: dict[str, Any] = {"block_counts": BLOCKS, "block_size": BLOCK, "window_size": WINDOW}


class Attention(NamedTuple):
    attend: Callable[[Inputs], Tensor]
    # The oracle takes the contender's block lists, because one flipped near-tie changes a whole row.
    oracle: Callable[[Inputs], Oracle]
    lists: Callable[[Inputs], Tensor] | None = None  # if they are to be judged
    peer: bool = True
    dense: bool = False  # It has no gates, and one more pass of it takes too long for a check.


def _sparse_oracle(choose: Callable[[Inputs], Tensor], x: Inputs) -> Oracle:
    with torch.no_grad():
        lists = choose(x)

    def oracle(part: dict[str, Any], span: slice) -> Tensor:
        fields: dict[str, Any] = part | problem.entries(x) | {"block_indices": lists[:, span]}
        return reference.attention(**fields, block_size=BLOCK, window_size=WINDOW)[0]

    return oracle


def _window_oracle(window: int | None, x: Inputs, result: int = 0) -> Oracle:
    return lambda part, span: reference.window_attention(part["q"], part["k"], part["v"], window or span.stop)[result]


def _given_lists(x: Inputs) -> Tensor:
    return x["block_indices"]


# trilith


def _trilith(result: int, x: dict[str, Any]) -> Tensor:
    from trilith.nsa import general_nsa, parallel_nsa

    op: Any = general_nsa if "k_cmp" in x else parallel_nsa
    results: tuple[Tensor, Tensor] = op(**x, **_SIZES, **problem.entries(x), return_block_indices=True)
    return results[result]


def _trilith_selection(x: Inputs) -> Tensor:
    from trilith.nsa import selected_attention

    return selected_attention(x["q"], x["k"], x["v"], x["block_indices"], block_size=BLOCK)[0]


def trilith_window(x: Inputs) -> Trial:
    from trilith.nsa import window_attention

    def check(results: tuple[Tensor, Tensor]) -> dict[str, Error]:
        errors = [problem.output_error(x, found, _window_oracle(WINDOW, x, part)) for part, found in enumerate(results)]
        tolerance = TOLERANCES[x["q"].dtype]
        return {name: Error(error, tolerance) for name, error in zip(("o", "lse"), errors, strict=True)}

    return Trial(partial(window_attention, x["q"], x["k"], x["v"], WINDOW), check)


_TRILITH_LISTS = partial(_trilith, 1)
TRILITH_NSA = Attention(partial(_trilith, 0), partial(_sparse_oracle, _TRILITH_LISTS), _TRILITH_LISTS, peer=False)
TRILITH_SELECTION = Attention(_trilith_selection, partial(_sparse_oracle, _given_lists), peer=False)


# PyTorch's kernels


def _dense(backend: str, x: Inputs) -> Tensor:
    q, k, v = (x[name].transpose(1, 2) for name in "qkv")
    with sdpa_kernel(getattr(SDPBackend, backend)):
        output = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return output.transpose(1, 2)


def _flash_window(x: Inputs) -> Tensor:
    """FlashAttention-2, as PyTorch ships it. Its window leaves the query's own key out of the count."""
    tokens, limits = x["q"].shape[1], {"window_size_left": WINDOW - 1, "window_size_right": 0}
    output: Tensor = torch.ops.aten._flash_attention_forward(
        x["q"],
        x["k"],
        x["v"],
        None,
        None,
        tokens,
        tokens,
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        **limits,
    )[0]
    return output


DENSE_CUDNN = Attention(partial(_dense, "CUDNN_ATTENTION"), partial(_window_oracle, None), dense=True)
DENSE_FLASH = Attention(partial(_dense, "FLASH_ATTENTION"), partial(_window_oracle, None), dense=True)
FLASH_WINDOW = Attention(_flash_window, partial(_window_oracle, WINDOW))


# FLA


def _fla_module() -> Any:
    from fla.ops.nsa import parallel  # type: ignore[import-not-found,unused-ignore]

    return parallel


def _fla_sparse(x: Inputs) -> Tensor:
    output: Tensor = _fla_module().parallel_nsa(**x, block_counts=BLOCKS, block_size=BLOCK)
    return output


def _fla(x: Inputs) -> Tensor:
    """FLA's own window needs the flash-attn package. This adds the branch as FLA does, with PyTorch's copy of it."""
    return torch.addcmul(_fla_sparse(x), _flash_window(x), x["g_swa"].unsqueeze(-1))


def _fla_lists(x: Inputs) -> Tensor:
    """FLA does not return its block lists, so this repeats the steps that make them."""
    fla = _fla_module()
    k, v = fla.mean_pooling(x["k"], BLOCK, None), fla.mean_pooling(x["v"], BLOCK, None)
    shared = {"q": x["q"], "k": k, "TK": x["k"].shape[1], "block_size": BLOCK, "scale": k.shape[3] ** -0.5}
    _, lse = fla.parallel_nsa_compression(v=v, **shared)
    lists: Tensor = fla.parallel_nsa_topk(lse=lse, block_counts=BLOCKS, **shared)
    return lists


FLA_NSA = Attention(_fla, partial(_sparse_oracle, _fla_lists))
FLA_SELECTION = Attention(_fla_sparse, partial(_sparse_oracle, _given_lists))


# The passes


def forward(attention: Attention, x: Inputs) -> Trial:
    def check(output: Tensor) -> dict[str, Error]:
        errors = {"o": problem.output_error(x, output, attention.oracle(x))}
        if attention.lists:
            errors["lists"] = problem.lists_error(x, attention.lists(x))
        tolerance = PEER_TOLERANCE if attention.peer else TOLERANCES[x["q"].dtype]
        return {name: Error(error, tolerance) for name, error in errors.items()}

    return Trial(partial(attention.attend, x), check)


def backward(attention: Attention, x: Inputs) -> Trial:
    return _training(attention, x, with_forward=False)


def forward_and_backward(attention: Attention, x: Inputs) -> Trial:
    return _training(attention, x, with_forward=True)


def _training(attention: Attention, x: Inputs, with_forward: bool) -> Trial:
    names = ["q", "k", "v"] if attention.dense else [name for name in x if x[name].is_floating_point()]
    leaves, d_output = [x[name].requires_grad_() for name in names], problem.output_gradient(x)
    kept = None if with_forward else attention.attend(x)

    def differentiate(d_output: Tensor) -> Inputs:
        output = attention.attend(x) if kept is None else kept
        return dict(
            zip(names, torch.autograd.grad(output, leaves, d_output, retain_graph=not with_forward), strict=True)
        )

    def check(found: Inputs) -> dict[str, Error]:
        again = None if attention.dense else differentiate
        errors = problem.gradient_errors(x, d_output, found, attention.oracle(x), again)
        tolerance = 2 * PEER_TOLERANCE if attention.peer else GRADIENT_TOLERANCES[x["q"].dtype]
        return {name: Error(error, tolerance) for name, error in errors.items()}

    return Trial(partial(differentiate, d_output), check)
