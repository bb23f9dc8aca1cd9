"""IREE may build a result in an argument, so that `y = x.clone(); y[:, :2] = 0` would change the caller's x."""

from trilith.dialect.definition import Value
from trilith.dialect.function import body_of
from trilith.dialect.mlir import ir
from trilith.dialect.structure import emit, name_of, producer, walk

# An op of these may turn out to change nothing, and then its result is its operand's memory.
_MAY_FOLD = ("tensor.", "tm_tensor.", "linalg.generic", "linalg.copy", "linalg.transpose", "linalg.broadcast")


def overwritten_arguments(module: ir.Operation) -> set[int]:
    """For a function of linalg ops. It errs toward too many, each of which costs a copy."""
    reached = _memories([each for op in walk(module) for each in _destinations(op)])
    return {number for number, argument in enumerate(body_of(module).arguments) if argument in reached}


def separate_sources(module: ir.Operation) -> None:
    """IREE scatters in place even where the values or the indices lie in the same tensor, and reads its own writes."""
    module.context.allow_unregistered_dialects = True
    for op in [op for op in walk(module) if name_of(op) == "tm_tensor.scatter"]:
        *sources, destination = op.operands
        for number, source in enumerate(sources):
            if not _memories([source]).isdisjoint(_memories([destination])):
                with ir.InsertionPoint(op), op.location:  # IREE takes a barrier to write its operand, and so copies it.
                    op.operands[number] = emit("util.optimization_barrier", [source], [source.type]).result
    module.context.allow_unregistered_dialects = False


def _memories(waiting: list[Value]) -> set[Value]:
    """The tensors in whose memory these may lie."""
    reached: set[Value] = set()
    while waiting:
        if (value := waiting.pop()) not in reached:
            reached.add(value)
            if (op := producer(value)) is not None and name_of(op).startswith(_MAY_FOLD):
                waiting += [each for each in op.operands if isinstance(each.type, ir.RankedTensorType)]
    return reached


def _destinations(op: ir.Operation) -> list[Value]:
    """The tensors in which an op builds its results."""
    if name_of(op) in ("tensor.insert", "tensor.insert_slice"):
        return [op.operands[1]]
    if name_of(op).startswith(("linalg.", "tm_tensor.")):
        return list(op.operands)[len(op.operands) - len(op.results) :]
    return []
