"""The kernels of DSpark."""

from collections.abc import Callable, Sequence
from typing import Any

from trilith.dialect import dspark
from trilith.dialect.definition import Value
from trilith.lowering.dspark.draft import draft
from trilith.lowering.dspark.markov import markov_logits
from trilith.lowering.host import Host

RULES: dict[type, Callable[[Any, Host], Sequence[Value]]] = {dspark.MarkovLogits: markov_logits, dspark.Draft: draft}
