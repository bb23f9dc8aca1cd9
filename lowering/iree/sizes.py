"""The plan of a part of ordinary ops: the checks on its arguments' sizes, and the formulas for those of its results.

With these the runtime allocates the results, and refuses a call with the message that any other program would give.
"""

from collections.abc import Iterable
from typing import Any

from trilith.dialect.composite import tensor_size
from trilith.dialect.definition import Value
from trilith.dialect.donation import donate
from trilith.dialect.function import body_of, new_function, retype
from trilith.dialect.mlir import ir
from trilith.dialect.parsing import located_errors
from trilith.dialect.structure import TARGET_ATTRIBUTE, emit, name_of, producer
from trilith.dialect.targets import TARGETS
from trilith.language.arithmetic import Expr, constant
from trilith.lowering.host import allocate
from trilith.lowering.iree.refusals import refusal
from trilith.passes.base import run_passes
from trilith.passes.rewriting import terminator

_RESOLVE = "resolve-shaped-type-result-dims,canonicalize,resolve-shaped-type-result-dims,lower-affine,canonicalize,cse"
_WIDTH_CASTS = ("arith.index_cast", "arith.index_castui", "arith.extsi", "arith.extui", "arith.trunci")


def plan_of(part: ir.Operation, overwritten: Iterable[int]) -> ir.Operation:
    """For a function of linalg ops, which may write these of its arguments."""
    results = [each.type for each in terminator(body_of(part)).operands]
    sizing = _sizes_alone(part)
    block = body_of(sizing)
    *ops, returned = block.operations
    module = new_function([_bytes_like(each.type) for each in block.arguments], list(map(_bytes_like, results)))
    module.attributes[TARGET_ATTRIBUTE] = ir.StringAttr.get(next(iter(TARGETS)))  # It launches nothing, so any will do.
    body = body_of(module)
    copier = _Copier(dict(zip(block.arguments, body.arguments, strict=True)))
    with ir.InsertionPoint(body):
        for op in ops:
            if name_of(op) == "cf.assert" and (condition := copier.copy(op.operands[0])) is not None:
                emit("cf.assert", [condition], [], msg=op.attributes["msg"])
        sizes = [copier.copy(each) for each in returned.operands]
        if any(each is None for each in sizes):
            raise refusal(copier.obstacle, "a result's size must follow from the inputs' sizes, and not their values")
        remaining = map(Expr, sizes)
        buffers = [allocate(_bytes_like(each), [next(remaining) for _ in each.shape]) for each in results]
        emit("func.return", buffers, [])
    for number in overwritten:
        donate(body.arguments[number])
    return module


def _bytes_like(type_: ir.Type) -> ir.Type:
    return ir.MemRefType.get(type_.shape, ir.IntegerType.get_signless(8))


def _sizes_alone(module: ir.Operation) -> ir.Operation:
    """A copy whose function returns every size of every result, in terms of the arguments'."""
    copy = module.clone(ip=False).operation
    returned = terminator(body_of(copy))
    with ir.InsertionPoint(returned), returned.location:
        sizes = [tensor_size(each, axis) for each in returned.operands for axis in range(each.type.rank)]
        emit("func.return", sizes, [])
    returned.operation.erase()
    retype(copy)
    for op in [op for op in body_of(copy).operations if name_of(op).startswith("tm_tensor.")]:
        _state_sizes(op)
    with located_errors():
        run_passes(copy, [_RESOLVE])
    return copy


def _state_sizes(op: Any) -> None:
    """torch-mlir's scans, sorts and scatters do not tell MLIR that their results are like their last operands."""
    with ir.InsertionPoint(op), op.location:
        for result, like in zip(reversed(list(op.results)), reversed(list(op.operands)), strict=False):
            sizes = [tensor_size(like, axis) for axis in range(like.type.rank) if like.type.is_dynamic_dim(axis)]
            result.replace_all_uses_with(emit("tensor.empty", sizes, [like.type]).result)


class _Copier:
    """Copies integer arithmetic on sizes into a plan, where every integer is an index."""

    def __init__(self, arguments: dict[Value, Value]) -> None:
        self._copies: dict[Value, Value | None] = dict(arguments)
        self.obstacle: Any = None  # the latest op that was something else

    def copy(self, value: Value) -> Value | None:
        if value not in self._copies:
            self._copies[value] = self._build(producer(value))
        return self._copies[value]

    def _build(self, op: Any) -> Value | None:
        name, type_ = name_of(op), op.results[0].type
        if not name.startswith(("arith.", "tensor.dim")) or not isinstance(type_, ir.IntegerType | ir.IndexType):
            self.obstacle = op
            return None
        operands = [self.copy(each) for each in op.operands]
        if any(each is None for each in operands):
            return None
        type_ = type_ if str(type_) == "i1" else ir.IndexType.get()
        if name == "arith.constant":
            return constant(op.attributes["value"].value, type_).value
        if name == "arith.extui" and str(op.operands[0].type) == "i1":
            return emit("arith.select", [*operands, *(constant(each, type_).value for each in (1, 0))], [type_]).result
        if name in _WIDTH_CASTS:
            return operands[0]
        attributes = {"predicate": op.attributes["predicate"]} if name == "arith.cmpi" else {}
        with op.location:
            return emit(name.replace("tensor.", "memref."), operands, [type_], **attributes).result
