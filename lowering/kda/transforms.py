"""The norm, the gate and beta's sigmoid as kernels of their own, for where no fusion takes them."""

from trilith.dialect import kda
from trilith.dialect.definition import Value
from trilith.dialect.layout import next_power_of_two
from trilith.language.arithmetic import ceil_div
from trilith.lowering.host import Host, Workgroup, allocate, size
from trilith.lowering.kda import inputs
from trilith.lowering.rules import lowers

_WORKGROUP = Workgroup(warps=1)
_ELEMENTS = 1024  # in one tile


def _tile(width: int) -> tuple[int, int]:
    columns = next_power_of_two(width)
    return max(_ELEMENTS // columns, 1), columns


@lowers(kda.Normalize)
def normalize(op: kda.Normalize, host: Host) -> list[Value]:
    batch, length, (_, _, heads, width) = size(op.x, 0), size(op.x, 1), op.x.type.shape
    result, (rows, columns) = allocate(op.result.type, [batch, length]), _tile(width)
    with host.kernel("kda_normalize", _WORKGROUP, ceil_div(batch * length, rows) * heads) as kernel:
        place = [kernel.item // heads * rows, kernel.item % heads, 0], [rows, 1, columns]
        x = kernel.buffer(op.x, 2).box(*place).load()
        kernel.buffer(result, 2).box(*place).store(inputs.normalized(x).to(x.element))
    return [result]


@lowers(kda.Gate)
def gate(op: kda.Gate, host: Host) -> list[Value]:
    batch, length, (_, _, heads, width) = size(op.g, 0), size(op.g, 1), op.g.type.shape
    result, (rows, columns) = allocate(op.gates.type, [batch, length]), _tile(width)
    with host.kernel("kda_gate", _WORKGROUP, ceil_div(batch * length, rows) * heads) as kernel:
        head = kernel.item % heads
        place = [kernel.item // heads * rows, head, 0], [rows, 1, columns]
        gates = inputs.Gates(kernel, op, head).log_decays(kernel.buffer(op.g, 2).box(*place).load(), 0)
        kernel.buffer(result, 2).box(*place).store(gates)
    return [result]


@lowers(kda.Strength)
def strength(op: kda.Strength, host: Host) -> list[Value]:
    batch, length, heads = size(op.beta, 0), size(op.beta, 1), op.beta.type.shape[2]
    result, (rows, columns) = allocate(op.result.type, [batch, length]), _tile(heads)
    with host.kernel("kda_strength", _WORKGROUP, ceil_div(batch * length, rows)) as kernel:
        place = (kernel.item * rows, 0), (rows, columns)
        beta = kernel.buffer(op.beta, 2).box(*place).load()
        kernel.buffer(result, 2).box(*place).store(inputs.strength(beta, op.beta_form))
    return [result]
