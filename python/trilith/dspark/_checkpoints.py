"""Finding the draft heads' tensors in a DeepSpec checkpoint."""

import os
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from torch import Tensor

from trilith._torch.checks import mismatch

Source: TypeAlias = Mapping[str, Tensor] | str | os.PathLike[str]

W1, W2 = "markov_head.markov_w1.weight", "markov_head.markov_w2.weight"
_OTHER_NAMES = {W1: "markov_head.embed.weight", W2: "markov_head.head.weight"}  # DeepSeek-V4.1's


class Checkpoint:
    """A state dict, a safetensors file or a folder of them. Only the tensors that are asked for are read.

    Keys may have a prefix, such as DeepSeek-V4's `mtp.2.`. If none is given, it is the one that `landmark` has.
    """

    def __init__(self, source: Source, landmark: str, prefix: str | None) -> None:
        self._readers = _readers(source)
        prefixes = {
            key: key.removesuffix(name)
            for name in _names(landmark)
            for key in self._readers
            if key.endswith(name) and prefix in (None, key.removesuffix(name))
        }
        if len(set(prefixes.values())) != 1:
            names, advice = " or ".join(_names(landmark, prefix or "")), ": choose one with prefix=" * bool(prefixes)
            raise ValueError(mismatch("checkpoint", _listed(prefixes), f"one key that ends in {names}{advice}"))
        self._prefix = prefixes.popitem()[1]

    def __contains__(self, key: str) -> bool:
        return any(name in self._readers for name in _names(key, self._prefix))

    def __getitem__(self, key: str) -> Tensor:
        return self._readers[self.stored_as(key)]()

    def stored_as(self, key: str) -> str:
        """The whole name under which this checkpoint has the tensor."""
        names = _names(key, self._prefix)
        found = [name for name in names if name in self._readers]
        if len(found) != 1:
            raise ValueError(mismatch("checkpoint", _listed(found), " or ".join(names)))
        return found[0]


def _names(key: str, prefix: str = "") -> list[str]:
    return [prefix + name for name in (key, _OTHER_NAMES.get(key)) if name]


def _listed(keys: Collection[str]) -> str:
    return f"the keys {', '.join(sorted(keys))}" if keys else "no such key"


def _readers(source: Source) -> dict[str, Callable[[], Tensor]]:
    if isinstance(source, Mapping):
        return {key: partial(source.__getitem__, key) for key in source}
    if not isinstance(source, str | os.PathLike):
        raise TypeError(mismatch("checkpoint", type(source).__name__, "a state dict or a path"))
    import safetensors

    path, open_file = Path(source), safetensors.safe_open
    paths = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    try:
        files: list[Any] = [open_file(each, framework="pt") for each in paths]
    except safetensors.SafetensorError as error:
        raise ValueError(mismatch("checkpoint", f"{path} ({error})", "safetensors files")) from None
    return {key: partial(file.get_tensor, key) for file in files for key in file.keys()}  # noqa: SIM118
