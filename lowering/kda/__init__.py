"""The kernels of Kimi Delta Attention."""

from collections.abc import Callable, Sequence
from typing import Any

from trilith.dialect import kda
from trilith.dialect.definition import Value
from trilith.lowering.host import Host
from trilith.lowering.kda import backward
from trilith.lowering.kda.prepare import prepare
from trilith.lowering.kda.recurrent import recurrent
from trilith.lowering.kda.scan import scan, segment_starts
from trilith.lowering.kda.strided import strided
from trilith.lowering.kda.transforms import gate, normalize, strength

RULES: dict[type, Callable[[Any, Host], Sequence[Value]]] = {
    kda.Normalize: normalize,
    kda.Gate: gate,
    kda.Strength: strength,
    kda.Prepare: prepare,
    kda.SegmentStarts: segment_starts,
    kda.Scan: scan,
    kda.Recurrent: recurrent,
    kda.Strided: strided,
    **backward.RULES,
}
