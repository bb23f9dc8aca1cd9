"""The gated sum, for branches that could not take it into their epilogues, and its gradient."""

from trilith.dialect import nsa
from trilith.dialect.definition import Value
from trilith.dialect.layout import next_power_of_two
from trilith.dialect.layout.registers import VECTOR_BYTES
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_bytes
from trilith.language.arithmetic import Variable, ceil_div, loop
from trilith.language.tiles import full, reduce
from trilith.lowering.host import Host, Workgroup, allocate, size
from trilith.lowering.rules import lowers

_WARPS = 4
_ELEMENTS_A_LANE = 16
_MOST_COLUMNS = 256


@lowers(nsa.GatedCombine)
def gated_combine(op: nsa.GatedCombine, host: Host) -> list[Value]:
    batch, length, heads = (size(op.branches[0], axis) for axis in range(3))
    result, width = allocate(op.result.type, [batch, length]), op.result.type.shape[3]
    columns = min(next_power_of_two(width), _MOST_COLUMNS)
    rows, column_tiles = _WARPS * host.target.lanes * _ELEMENTS_A_LANE // columns, -(-width // columns)

    items = ceil_div(batch * length * heads, rows) * column_tiles
    with host.kernel("nsa_combine", Workgroup(_WARPS), items) as kernel:
        row, column, f32 = kernel.item // column_tiles * rows, kernel.item % column_tiles * columns, ir.F32Type.get()
        terms = [
            kernel.buffer(branch, 3).box([row, column], [rows, columns]).load().to(f32)
            * kernel.buffer(gate, 3).box([row], [rows]).load((rows, 1)).to(f32)
            for branch, gate in zip(op.branches, op.gates, strict=True)
        ]
        output = kernel.buffer(result, 3)
        output.box([row, column], [rows, columns]).store(sum(terms[1:], terms[0]).to(output.element))
    return [result]


@lowers(nsa.GateBackward)
def gate_backward(op: nsa.GateBackward, host: Host) -> list[Value]:
    batch, length, heads = (size(op.branch, axis) for axis in range(3))
    d_branch, d_gate = (allocate(result.type, [batch, length]) for result in op.results)
    width, lanes = op.branch.type.shape[3], host.target.lanes
    # No more columns than one warp loads at once, so that a row's sum stays within it.
    columns = min(next_power_of_two(width), lanes * VECTOR_BYTES // element_bytes(op.branch.type))
    rows = _WARPS * lanes * _ELEMENTS_A_LANE // columns

    with host.kernel("nsa_gate_backward", Workgroup(_WARPS), ceil_div(batch * length * heads, rows)) as kernel:
        branch, d_output, gated = (kernel.buffer(each, 3) for each in (op.branch, op.d_output, d_branch))
        row, f32 = kernel.item * rows, ir.F32Type.get()
        gate = kernel.buffer(op.gate, 3).box([row], [rows]).load((rows, 1))
        products = Variable(full((rows, columns), 0.0))
        with loop(0, width, columns, carry=[products]) as column:
            place = [row, column], [rows, columns]
            gradient = d_output.box(*place).load().to(f32)
            products.set(products + gradient * branch.box(*place).load().to(f32))
            gated.box(*place).store((gradient * gate.to(f32)).to(gated.element))
        kernel.buffer(d_gate, 3).box([row], [rows]).store(reduce(products, "sum").to(gate.element))
    return [d_branch, d_gate]
