"""The disk cache: JSON values by key, each in a file of its own behind a checksum.

A file appears by renaming, so nobody reads half of one. Processes that miss at once all compile, and the last to
finish wins. A file that is damaged counts as missing. Every key takes in the source files that decide its value.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import io
import json
import os
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trilith._runtime import eviction
from trilith._runtime.atomic import replacing
from trilith._runtime.notice import announcing
from trilith.dialect.families import FAMILIES
from trilith.dialect.lock import COMPILER_LOCK

_PACKAGE = Path(__file__).parent.parent
_TOOLS = ("torch-mlir", "llvmlite", "iree-base-compiler")
_BACK_END = ("dialect", "language", "passes", "lowering", "_emulator")
_CHECKSUM_BYTES = hashlib.sha256().digest_size

Key = tuple[Any, ...]  # of JSON values


def cache_directory() -> Path:
    if chosen := os.environ.get("TRILITH_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "trilith")


class Lazy(Mapping[str, Any]):
    """Values by name, each worked out whenever it is asked for. A warm call reads no IR, which is most of an entry."""

    def __init__(self, names: Sequence[str], value: Callable[[str], Any]) -> None:
        self._names, self._value = names, value

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        return self._value(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def fetch(key: Key, compute: Callable[[], Any]) -> Any:
    """The value stored under the key, or else the computed one. Either way it has been through JSON."""
    return fetch_parts(key, lambda: {"value": compute()})["value"]


def fetch_parts(key: Key, compute: Callable[[], Mapping[str, Any]]) -> Mapping[str, Any]:
    [packed] = _fetch(_identity(back_end=False), [key], lambda _: [compute()])
    return Lazy(list(packed), functools.partial(_decode, packed))


def fetch_kernels(keys: Sequence[Key], compute: Callable[[list[int]], Sequence[Any]]) -> list[Any]:
    """Values that depend on the back end alone. `compute` takes the numbers of all the keys that are missing."""
    found = _fetch(_identity(back_end=True), keys, lambda missing: [{"value": each} for each in compute(missing)])
    return [_decode(packed, "value") for packed in found]


def _fetch(
    identity: str, keys: Sequence[Key], compute: Callable[[list[int]], Sequence[Mapping[str, Any]]]
) -> list[dict[str, bytes]]:
    names = (hashlib.sha256(json.dumps([identity, *key]).encode()).hexdigest() + eviction.SUFFIX for key in keys)
    paths = [cache_directory() / name for name in names]
    found = list(map(_read, paths))
    if not all(found):
        with COMPILER_LOCK, announcing():
            found = [packed or _read(path) for packed, path in zip(found, paths, strict=True)]  # by another thread
            missing = [number for number, packed in enumerate(found) if not packed]
            for number, parts in zip(missing, compute(missing) if missing else (), strict=True):
                found[number] = {name: zlib.compress(json.dumps(each).encode(), 1) for name, each in parts.items()}
                _keep(paths[number], found[number])
    return found


def _decode(packed: dict[str, bytes], name: str) -> Any:
    return json.loads(zlib.decompress(packed[name]))


def _keep(path: Path, packed: dict[str, bytes]) -> None:
    try:
        eviction.note_written(path.parent, _write(path, packed))
    except OSError as error:
        reason = f"trilith cannot write to its cache {path.parent} ({error.strerror})"
        warnings.warn(f"{reason}, so every process will compile afresh: set TRILITH_CACHE_DIR", stacklevel=1)


def require_writable() -> None:
    """Raises an OSError unless entries can be written, for a caller whose whole purpose is to write them."""
    _write(probe := cache_directory() / f".probe-{os.getpid()}", {})
    probe.unlink(missing_ok=True)


@functools.cache
def _identity(*, back_end: bool) -> str:
    """Changes with any tool or source file, but not with the package's place."""
    digest = hashlib.sha256(_versions().encode())
    for path in _sources(back_end=back_end):
        # Some editors lock a file with a dangling link.
        with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as source:
            digest.update(os.fsencode(path.removeprefix(str(_PACKAGE))) + b"\0" + source.read() + b"\0")
    return digest.hexdigest()


def _sources(*, back_end: bool) -> Iterator[str]:
    """Every process lists these before its first call, and pathlib would double the time."""
    skipped = {"__pycache__", *(FAMILIES if back_end else ())}  # A family writes kernels, and lowers none.
    for root in [_PACKAGE / name for name in _BACK_END] if back_end else [_PACKAGE]:
        for folder, folders, files in os.walk(root, followlinks=True):
            folders[:] = sorted(set(folders) - skipped)
            yield from sorted(os.path.join(folder, file) for file in files if file.endswith(".py"))


@functools.cache
def _versions() -> str:
    return repr([_version(tool) for tool in _TOOLS])


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def _read(path: Path) -> dict[str, bytes]:
    """Empty if the entry is missing."""
    try:
        data = path.read_bytes()
    except OSError:
        return {}
    checksum, payload = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
    if checksum != _checksum(path, payload):
        return {}
    with contextlib.suppress(OSError):  # A cache may be read-only.
        os.utime(path)
    stream = io.BytesIO(payload)
    return {name: stream.read(length) for name, length in json.loads(stream.readline()).items()}


def _write(path: Path, packed: dict[str, bytes]) -> int:
    lengths = json.dumps({name: len(part) for name, part in packed.items()})
    payload = b"".join([lengths.encode(), b"\n", *packed.values()])
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with replacing(path, 0o600) as file:
        return file.write(_checksum(path, payload) + payload)
