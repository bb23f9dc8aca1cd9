"""The kernels of Kimi Delta Attention."""

from collections.abc import Callable, Sequence
from typing import Any

from trilith.dialect.definition import Value
from trilith.lowering.host import Host

RULES: dict[type, Callable[[Any, Host], Sequence[Value]]] = {}
