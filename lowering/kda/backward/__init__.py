"""KDA's backward kernels. None uses an atomic add, so every sum has a fixed order."""

from collections.abc import Callable, Sequence
from typing import Any

from trilith.dialect import kda
from trilith.dialect.definition import Value
from trilith.lowering.host import Host
from trilith.lowering.kda.backward.inputs import inputs_backward
from trilith.lowering.kda.backward.intra import intra_backward
from trilith.lowering.kda.backward.scan import scan_backward, split_scan_backward
from trilith.lowering.kda.backward.transforms import gate_backward

RULES: dict[type, Callable[[Any, Host], Sequence[Value]]] = {
    kda.IntraBackward: intra_backward,
    kda.ScanBackward: scan_backward,
    kda.SplitScanBackward: split_scan_backward,
    kda.InputsBackward: inputs_backward,
    kda.GateBackward: gate_backward,
}
