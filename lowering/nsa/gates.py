"""The gates' sigmoid and its gradient, on logits that lie as the projection wrote them: three for each head."""

from collections.abc import Iterator
from contextlib import contextmanager

from trilith.dialect import nsa
from trilith.dialect.definition import Value
from trilith.dialect.scalars import f32
from trilith.language.arithmetic import Expr, ceil_div, sigmoid
from trilith.language.tiles import full
from trilith.lowering.host import Host, KernelScope, Workgroup, allocate, size
from trilith.lowering.rules import lowers

_WORKGROUP = Workgroup(warps=4)
_ROWS = 1024


@lowers(nsa.BranchGates)
def branch_gates(op: nsa.BranchGates, host: Host) -> list[Value]:
    gates = [allocate(each.type, [size(op.logits, 0), size(op.logits, 1)]) for each in op.results]
    with _over_logits(host, "nsa_gates", op.logits) as (kernel, row, logits):
        for gate, logit in zip(gates, logits, strict=True):
            output = kernel.buffer(gate, 3)
            output.box([row], [_ROWS]).store(sigmoid(logit).to(output.element))
    return gates


@lowers(nsa.BranchGatesBackward)
def branch_gates_backward(op: nsa.BranchGatesBackward, host: Host) -> list[Value]:
    result = allocate(op.logits.type, [size(op.logits, 0), size(op.logits, 1)])
    with _over_logits(host, "nsa_gates_backward", op.logits) as (kernel, row, logits):
        output = kernel.buffer(result, 3)
        for branch, (logit, d_gate) in enumerate(zip(logits, (op.d_g_cmp, op.d_g_slc, op.d_g_swa), strict=True)):
            gradient = full((_ROWS, 1), 0.0)
            if d_gate is not None:
                gradient = kernel.buffer(d_gate, 3).box([row], [_ROWS]).load((_ROWS, 1)).to(f32())
                gradient *= sigmoid(logit) * sigmoid(-logit)
            output.box([row, branch], [_ROWS, 1]).store(gradient.to(output.element))
    return [result]


@contextmanager
def _over_logits(host: Host, name: str, logits: Value) -> Iterator[tuple[KernelScope, Expr, list[Expr]]]:
    """A kernel over the (token, head) pairs. Gives a workgroup's first pair, and its logits for each branch."""
    pairs = size(logits, 0) * size(logits, 1) * size(logits, 2)
    with host.kernel(name, _WORKGROUP, ceil_div(pairs, _ROWS)) as kernel:
        source, row = kernel.buffer(logits, 3), kernel.item * _ROWS
        columns = (source.box([row, branch], [_ROWS, 1]) for branch in range(logits.type.shape[3]))
        yield kernel, row, [each.load().to(f32()) for each in columns]
