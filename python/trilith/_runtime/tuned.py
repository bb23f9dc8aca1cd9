"""The file in which `trilith tune` keeps a card's best schedules.

It outlives the release that wrote it, so each entry names the code that it was checked in. A file that was changed is
ignored with a warning, and the ops use their usual schedules.
"""

import functools
import hashlib
import json
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from trilith._runtime import cache, older_files
from trilith._runtime.atomic import replacing

if TYPE_CHECKING:
    from trilith.lowering.choices import Settings

_FORMAT, _VERSION = "trilith-tuned", 2


class TunedSchedule(NamedTuple):
    """Changes to a site's usual schedule, and digests of its kernels without and with them, where those are known."""

    site: str
    changes: "Settings"
    usual: str | None = None
    tuned: str | None = None


class UnusableError(ValueError):
    pass


class NewerError(UnusableError):
    pass


def card_of(device: torch.device) -> str | None:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else None


def path_of(card: str, target: str) -> Path:
    return cache.cache_directory() / "tuned" / f"{re.sub('[^A-Za-z0-9]+', '-', card).strip('-')}.{target}.json"


def for_device(device: torch.device, target: str) -> list[TunedSchedule]:
    card = card_of(device)
    return [] if card is None else _read_once(path_of(card, target), card, target)


@functools.cache
def _read_once(path: Path, card: str, target: str) -> list[TunedSchedule]:
    try:
        return read(path, card, target)
    except UnusableError as error:
        warnings.warn(f"trilith ignores {error}. Run 'trilith tune' again, or delete the file.", stacklevel=1)
        return []


def read(path: Path, card: str, target: str) -> list[TunedSchedule]:
    """A file that is missing holds no schedules. Any other fault raises an UnusableError."""
    try:
        stored = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, ValueError, RecursionError) as error:
        raise UnusableError(f"{path}, which cannot be read: {error}") from None
    if not isinstance(stored, dict) or stored.get("format") != _FORMAT or type(stored.get("version")) is not int:
        raise UnusableError(f"{path}, which is not a file of tuned schedules")
    if stored["version"] > _VERSION:
        raise NewerError(f"{path}, which is newer: found version {stored['version']}, expected {_VERSION}")
    try:
        if stored.pop("checksum", None) != _checksum(stored):
            raise ValueError
        entries = older_files.tuned_entries(stored) if stored["version"] == 1 else stored["schedules"]
        schedules = [_checked(TunedSchedule(**each)) for each in entries]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UnusableError(f"{path}, which has been changed or damaged") from None
    for name, expected in (("card", card), ("target", target)):
        if stored.get(name) != expected:
            raise UnusableError(f"{path}, which was tuned for another {name}")
    return schedules


def write(path: Path, card: str, target: str, schedules: Sequence[TunedSchedule]) -> None:
    entries = [each._asdict() for each in schedules]
    stored = {"format": _FORMAT, "version": _VERSION, "card": card, "target": target, "schedules": entries}
    path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.parent.mkdir(exist_ok=True)
    with replacing(path, 0o600) as file:
        file.write(json.dumps(stored | {"checksum": _checksum(stored)}, indent=2).encode() + b"\n")
    _read_once.cache_clear()


def _checksum(stored: dict[str, Any]) -> str:
    """Of the values, so that the file may be reformatted."""
    return hashlib.sha256(json.dumps(stored, sort_keys=True).encode()).hexdigest()


def _checked(schedule: TunedSchedule) -> TunedSchedule:
    if not (isinstance(schedule.site, str) and all(isinstance(each, int | str) for each in schedule.changes.values())):
        raise TypeError
    return schedule
