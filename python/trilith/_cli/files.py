"""The commands' input and output, where `-` stands for a standard stream."""

import sys
from pathlib import Path


def read_input(path: str) -> tuple[bytes, str]:
    """The contents, and the name that diagnostics should give them."""
    if path == "-":
        return sys.stdin.buffer.read(), "<stdin>"
    return Path(path).read_bytes(), path


def write_output(path: str, contents: str | bytes) -> None:
    data = contents.encode() if isinstance(contents, str) else contents
    if path == "-":
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    else:
        Path(path).write_bytes(data)
