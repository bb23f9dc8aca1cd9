"""Whether the installed transformers has the code whose work the patch takes over.

That code is known by digests of its syntax trees, less what cannot change a result: comments, docstrings, annotations
and the text of errors. `digests.toml` holds them. For a new release, compare the patch with what changed, and then
write that file again with `python scripts/transformers_digests.py`.
"""

import ast
import functools
import hashlib
import inspect
import tomllib
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import CellType
from typing import Any

import trilith
from trilith._integrations.closures import cells
from trilith._integrations.transformers.models import MODELS

DIGESTS = Path(__file__).with_name("digests.toml")
_KNOWN = tomllib.loads(DIGESTS.read_text())
_CACHE_CLASSES = ("LinearAttentionCacheLayerMixin", "LinearAttentionLayer")
_OPS = ("chunk_kda", "chunk_gated_delta_rule")
_IGNORED_FIELDS = {"annotation", "returns", "ctx", "kind"}


def recognised_classes(model_type: str) -> dict[str, Any]:
    """The classes that `MODELS` names for a model, once their code and that of their cache is found to be known."""
    model = MODELS[model_type]
    for table, found in (("cache", _cache_digests()), (model_type, _model_digests(model_type))):
        for name in {**_KNOWN[table], **found}:
            if found.get(name) != _KNOWN[table].get(name):
                difference = f"{'other' if name in found else 'no'} code for {name}"
                raise _unrecognised(model.layer, difference)
    module = import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    for name in sorted({*_KNOWN[model_type], model.decoder} - vars(module).keys()):
        raise _unrecognised(model.layer, f"no {name} in the loaded module")
    classes = {name: vars(module)[name] for name in (*model.taken_over, model.decoder)}
    for name, each in classes.items():
        code = getattr(inspect.unwrap(each.forward), "__code__", None)
        if code is None or (code.co_qualname, code.co_filename) != (f"{name}.forward", module.__file__):
            raise _unrecognised(name, "a forward method that other code has replaced")
    return classes


def innermost_forward(layer: Any) -> tuple[CellType, Callable[..., Any]]:
    """The cell in which a decorator holds the class's own `forward`, and that function."""
    original = inspect.unwrap(layer.forward)
    wrapper = inspect.unwrap(layer.forward, stop=lambda each: vars(each)["__wrapped__"] is original)
    for cell in cells(wrapper):
        if cell.cell_contents is original:
            return cell, original
    raise _unrecognised(layer.__name__, "a forward method that its decorators do not call")


def refuse_other_models() -> None:
    """A release may add a model that calls these ops."""
    for path in sorted(_folder().glob("models/*/modeling_*.py")):
        if path.parent.name not in MODELS and _names_an_op(path.read_text("utf-8")):
            definitions = _definitions(path.read_bytes())
            for name, node in definitions.items():
                reached = _with_functions([name], definitions).values()
                if isinstance(node, ast.ClassDef) and any(_names_an_op(_spelling(each)) for each in reached):
                    raise _unrecognised(name, f"a model that is new, {path.parent.name}")


def installed_digests() -> str:
    """The text of `digests.toml` for the installed release."""
    lines = ["# Written by scripts/transformers_digests.py.", f'release = "{_release()}"']
    for table, digests in {"cache": _cache_digests(), **{each: _model_digests(each) for each in MODELS}}.items():
        lines += ["", f"[{table}]", *(f'{name} = "{digest}"' for name, digest in digests.items())]
    return "\n".join(lines) + "\n"


def _unrecognised(name: str, found: str) -> RuntimeError:
    return RuntimeError(
        f"{name}: found {found} in transformers {_release()}, expected the code of transformers "
        f"{_KNOWN['release']}, which trilith {trilith.__version__} can patch. Nothing was patched. Install that "
        "release, or name only other models, as in patch_transformers('qwen3_5')"
    )


def _names_an_op(text: str) -> bool:
    return any(op in text for op in _OPS)


def _folder() -> Path:
    return Path(inspect.getfile(import_module("transformers"))).parent


def _release() -> str:
    return str(import_module("transformers").__version__)


def _model_digests(model_type: str) -> dict[str, str]:
    path = _folder() / "models" / model_type / f"modeling_{model_type}.py"
    return _digests(path.read_bytes() if path.exists() else b"", *MODELS[model_type].taken_over)


def _cache_digests() -> dict[str, str]:
    return _digests((_folder() / "cache_utils.py").read_bytes(), *_CACHE_CLASSES)


@functools.cache
def _digests(source: bytes, *names: str) -> dict[str, str]:
    reached = _with_functions(list(names), _definitions(source))
    return {name: hashlib.sha256(_spelling(node).encode()).hexdigest()[:12] for name, node in reached.items()}


def _definitions(source: bytes) -> dict[str, ast.stmt]:
    return {each.name: each for each in ast.parse(source).body if isinstance(each, ast.ClassDef | ast.FunctionDef)}


def _with_functions(names: list[str], definitions: dict[str, ast.stmt]) -> dict[str, ast.stmt]:
    """Those of the named definitions that exist, and the file's functions that they use, directly or not."""
    reached: dict[str, ast.stmt] = {}
    pending = [name for name in names if name in definitions]
    for name in pending:
        if name not in reached:
            reached[name] = definitions[name]
            used = (each.id for each in ast.walk(reached[name]) if isinstance(each, ast.Name))
            pending += [each for each in used if isinstance(definitions.get(each), ast.FunctionDef)]
    return reached


def _spelling(node: object) -> str:
    """Unlike `ast.dump`, it does not depend on the version of Python, with its own fields and f-strings."""
    if isinstance(node, list):
        return "".join(map(_spelling, node))
    if not isinstance(node, ast.AST):
        return f"{node!r},"
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return ""
    if isinstance(node, ast.Raise | ast.JoinedStr):
        return f"{type(node).__name__},"
    fields = (each for each in ast.iter_fields(node) if each[0] not in _IGNORED_FIELDS and each[1] not in (None, []))
    return f"{type(node).__name__}({''.join(f'{name}={_spelling(value)}' for name, value in fields)})"
