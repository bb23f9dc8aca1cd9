"""The gated sum, for branches that could not take it into their epilogues."""

from trilith.dialect import nsa
from trilith.dialect.arithmetic import ceil_div
from trilith.dialect.definition import Value
from trilith.dialect.layout import next_power_of_two
from trilith.dialect.mlir import ir
from trilith.lowering.host import Host, Workgroup, allocate, size

_WARPS = 4
_ELEMENTS_A_LANE = 16
_MOST_COLUMNS = 256


def gated_combine(op: nsa.GatedCombine, host: Host) -> list[Value]:
    batch, length, heads = (size(op.branches[0], axis) for axis in range(3))
    result, width = allocate(op.result.type, [batch, length]), op.result.type.shape[3]
    columns = min(next_power_of_two(width), _MOST_COLUMNS)
    rows, stretches = _WARPS * host.target.lanes * _ELEMENTS_A_LANE // columns, -(-width // columns)

    items = ceil_div(batch * length * heads, rows) * stretches
    with host.kernel("nsa_combine", Workgroup(_WARPS), items) as kernel:
        row, column, f32 = kernel.item // stretches * rows, kernel.item % stretches * columns, ir.F32Type.get()
        terms = [
            kernel.buffer(branch, 3).box([row, column], [rows, columns]).load().to(f32)
            * kernel.buffer(gate, 3).box([row], [rows]).load((rows, 1)).to(f32)
            for branch, gate in zip(op.branches, op.gates, strict=True)
        ]
        output = kernel.buffer(result, 3)
        output.box([row, column], [rows, columns]).store(sum(terms[1:], terms[0]).to(output.element))
    return [result]
