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

    It takes every such model, or else those named by a `config.model_type`, such as "qwen3_5" or "qwen3_5_text".
    Gives the names of the classes that are patched. If it does not recognise the code of one, it raises a RuntimeError
    and patches none.
    """
    folders = [_folder_of(name) for name in model_types]
    if not folders:
        recognition.refuse_other_models()
    patches = {name: patch for each in folders or MODELS for name, patch in _patches(each, MODELS[each]).items()}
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


def _folder_of(model_type: object) -> str:
    """A multimodal model's text part has a type of its own, and the same classes."""
    if not isinstance(model_type, str):
        expected = "strings such as model.config.model_type, or no arguments for every model"
        raise TypeError(mismatch("model_types", type(model_type).__name__, expected))
    if (folder := model_type.removesuffix("_text")) not in MODELS:
        raise ValueError(mismatch("model_types", repr(model_type), f"any of {', '.join(MODELS)}"))
    return folder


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
