"""Runs transformers' layers of KDA and of the gated delta rule on trilith's ops. docs/transformers.md describes it.

A class keeps its `forward`, and with it transformers' decorators. What changes is the function that the innermost of
them calls. So the patch also reaches, and leaves, a module whose bound method is stored, as by accelerate's hooks.
"""

from collections.abc import Callable
from functools import partial
from types import CellType
from typing import Any, NamedTuple

from trilith._integrations.transformers import recognition
from trilith._integrations.transformers.decoder import decoder_forward
from trilith._integrations.transformers.layer import delta_forward
from trilith._integrations.transformers.models import MODELS, Model
from trilith._integrations.transformers.ngrams import ngram_forward
from trilith._torch.checks import mismatch


class _Patch(NamedTuple):
    cell: CellType
    original: Callable[..., Any]
    replacement: Callable[..., Any]


_applied: dict[str, _Patch] = {}  # by the name of the class


def patch_transformers(*model_types: str) -> list[str]:
    """Makes the models of transformers that use KDA or the gated delta rule run trilith's kernels, built or not.

    It takes every such model, or else those named, such as "qwen3_5". Gives the names of the classes that are patched.
    If it does not recognise the code of one, it raises a RuntimeError and patches none.
    """
    for name in model_types:
        if not isinstance(name, str) or name not in MODELS:
            raise ValueError(mismatch("model_types", repr(name), f"any of {', '.join(MODELS)}"))
    if not model_types:
        recognition.refuse_other_models()
    patches = {name: patch for each in model_types or MODELS for name, patch in _patches(each, MODELS[each]).items()}
    for patch in patches.values():
        patch.cell.cell_contents = patch.replacement
    _applied.update(patches)
    return list(patches)


def unpatch_transformers() -> list[str]:
    """Undoes `patch_transformers`. Gives the names of the classes that were patched."""
    names = list(_applied)
    for name in names:
        cell, original, _ = _applied.pop(name)
        cell.cell_contents = original
    return names


def _patches(model_type: str, model: Model) -> dict[str, _Patch]:
    if model.layer in _applied:
        return {name: _applied[name] for name in (model.layer, model.ngrams, model.decoder) if name}
    classes = recognition.recognised_classes(model_type)
    forwards = tuple(classes[name].forward for name in (model.norm, model.gate) if name)

    def patch(name: str, replace: Callable[[Callable[..., Any]], Callable[..., Any]]) -> _Patch:
        cell, original = recognition.innermost_forward(classes[name])
        return _Patch(cell, original, replace(original))

    replacements = (
        (model.layer, partial(delta_forward, model.parts, forwards)),
        (model.ngrams, ngram_forward),
        (model.decoder, decoder_forward),
    )
    return {name: patch(name, replace) for name, replace in replacements if name}
