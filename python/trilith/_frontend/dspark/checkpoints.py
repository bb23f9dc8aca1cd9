"""Finding the draft heads' tensors in a DeepSpec checkpoint."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from torch import Tensor

from trilith._frontend.checks import mismatch

Source: TypeAlias = Mapping[str, Tensor] | str | os.PathLike[str]


class Checkpoint:
    """A state dict, a safetensors file or a folder of them. Only the tensors that are asked for are read.

    Keys may have a prefix, such as DeepSeek-V4's `mtp.2.`. If none is given, it is the one that `landmark` has.
    """

    def __init__(self, source: Source, landmark: str, prefix: str | None) -> None:
        self._readers = _readers(source)
        keys = [key for key in self._readers if key.endswith(landmark) and prefix in (None, key.removesuffix(landmark))]
        if len(keys) != 1:
            found = f"the keys {', '.join(sorted(keys))}" if keys else "no such key"
            expected = f"one key that ends in {prefix or ''}{landmark}{': choose one with prefix=' * bool(keys)}"
            raise ValueError(mismatch("checkpoint", found, expected))
        self._prefix = keys[0].removesuffix(landmark)

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self._readers

    def __getitem__(self, key: str) -> Tensor:
        if key not in self:
            raise ValueError(mismatch("checkpoint", "no such key", self._prefix + key))
        return self._readers[self._prefix + key]()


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
