"""Keeping the disk cache under its limit. An entry's time of modification is that of its last use."""

import contextlib
import os
import re
from pathlib import Path

SUFFIX = ".entry"
_ENTRY = re.compile("[0-9a-f]{64}" + re.escape(SUFFIX))
_DEFAULT_MEGABYTES = 2000
_SLACK = 0.1  # of the limit: what an eviction frees, and the most that a process writes before it looks again

_room: dict[tuple[Path, int], float] = {}


def size_limit() -> int:
    chosen = os.environ.get("TRILITH_CACHE_MEGABYTES") or str(_DEFAULT_MEGABYTES)
    if not chosen.isdecimal():
        raise ValueError(f"TRILITH_CACHE_MEGABYTES: found {chosen!r}, expected a whole number")
    return int(chosen) * 10**6


def note_written(folder: Path, size: int) -> None:
    limit = size_limit()
    _room[folder, limit] = _room.get((folder, limit), 0) - size
    if _room[folder, limit] < 0:
        _room[folder, limit] = min(limit - _evict(folder, limit), limit * _SLACK)


def _evict(folder: Path, limit: int) -> int:
    """Gives the bytes that remain."""
    entries = []
    for name in filter(_ENTRY.fullmatch, os.listdir(folder)):
        with contextlib.suppress(FileNotFoundError):  # Another process may be evicting.
            status = os.lstat(os.path.join(folder, name))
            entries.append((status.st_mtime_ns, status.st_size, name))
    total = sum(size for _, size, _ in entries)
    if total > limit:
        entries.sort(reverse=True)
        while total > limit * (1 - _SLACK):
            _, size, name = entries.pop()
            with contextlib.suppress(OSError):
                (folder / name).unlink()
            total -= size
    return total
