"""The file in which `trilith tune` keeps a card's best schedules.

It outlives the release that wrote it, so the names of sites and of schedules' fields are permanent. A file that was
changed is ignored with a warning, and the ops use their usual schedules.
"""

import functools
import hashlib
import json
import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from trilith._runtime import cache
from trilith._runtime.atomic import replacing

if TYPE_CHECKING:
    from trilith.lowering.choices import Overrides

_FORMAT, _VERSION = "trilith-tuned", 1


class UnusableError(ValueError):
    pass


class NewerError(UnusableError):
    pass


def card_of(device: torch.device) -> str | None:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else None


def path_of(card: str, target: str) -> Path:
    return cache.cache_directory() / "tuned" / f"{re.sub('[^A-Za-z0-9]+', '-', card).strip('-')}.{target}.json"


def for_device(device: torch.device, target: str) -> "Overrides":
    card = card_of(device)
    return {} if card is None else _read_once(path_of(card, target), card, target)


@functools.cache
def _read_once(path: Path, card: str, target: str) -> "Overrides":
    try:
        return read(path, card, target)
    except UnusableError as error:
        warnings.warn(f"trilith ignores {error}. Run 'trilith tune' again, or delete the file.", stacklevel=1)
        return {}


def read(path: Path, card: str, target: str) -> "Overrides":
    """A file that is missing holds no winners. Any other fault raises an UnusableError."""
    try:
        stored = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise UnusableError(f"{path}, which cannot be read: {error}") from None
    if not isinstance(stored, dict) or stored.get("format") != _FORMAT or type(stored.get("version")) is not int:
        raise UnusableError(f"{path}, which is not a file of tuned schedules")
    if stored["version"] > _VERSION:
        raise NewerError(f"{path}, which is newer: found version {stored['version']}, expected {_VERSION}")
    if stored.pop("checksum", None) != _checksum(stored) or not _is_nested(stored.get("winners")):
        raise UnusableError(f"{path}, which has been changed or damaged")
    for name, expected in _heading(card, target).items():
        if stored.get(name) != expected:
            raise UnusableError(f"{path}, which was tuned for another {name}")
    found: Overrides = stored["winners"]
    return found


def write(path: Path, card: str, target: str, winners: "Overrides") -> None:
    stored = _heading(card, target) | {"winners": winners}
    path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.parent.mkdir(exist_ok=True)
    with replacing(path, 0o600) as file:
        file.write(json.dumps(stored | {"checksum": _checksum(stored)}, indent=2).encode() + b"\n")
    _read_once.cache_clear()


def _heading(card: str, target: str) -> dict[str, Any]:
    return {"format": _FORMAT, "version": _VERSION, "card": card, "target": target}


def _checksum(stored: dict[str, Any]) -> str:
    """Of the values, so that the file may be reformatted."""
    return hashlib.sha256(json.dumps(stored, sort_keys=True).encode()).hexdigest()


def _is_nested(winners: object) -> bool:
    return isinstance(winners, dict) and all(
        isinstance(settings, dict) and all(isinstance(value, int | str) for value in settings.values())
        for settings in winners.values()
    )
