"""Errors for what cannot be served. Each names the setting to change."""

from collections.abc import Iterable
from typing import Any

from trilith._integrations.sglang import BACKEND
from trilith._torch.checks import mismatch

FixedOption = tuple[str, object, str]  # an option of the server, the only value that is served, and why


def refusal(setting: str, found: object, expected: object, reason: str) -> ValueError:
    return ValueError(f"{BACKEND} cannot serve this. {mismatch(setting, found, expected)}: {reason}")


def flag_of(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def check_fixed(options: Any, fixed: Iterable[FixedOption]) -> None:
    for name, served, reason in fixed:
        if (found := getattr(options, name)) != served:
            raise refusal(flag_of(name), found, "the flag to be left out", reason)
