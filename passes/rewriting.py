"""Copying and reshaping structured code, for passes that move work between iterations or between warps."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, TypeAlias, get_type_hints

from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir, rewrite
from trilith.dialect.structure import ancestors, emit, name_of, producer, walk

Mapping: TypeAlias = dict[Value, Value]

LOOP_BOUNDS = 3  # the operands of an scf.for that come before its initial values


def apply_patterns(root: ir.OpView, *patterns: Callable[[Any, rewrite.PatternRewriter], bool]) -> None:
    """Tries each pattern once on the nested ops of the type that its `op` has. It says whether it rewrote the op.

    This is MLIR's walk driver. The greedy one would also fold and erase ops, and visit all of them in Python for that.
    """
    errors: list[BaseException] = []

    def fails(pattern: Callable[..., bool], op: ir.OpView, rewriter: rewrite.PatternRewriter) -> bool:
        try:
            with rewriter.ip, op.location:
                return bool(errors) or not pattern(op, rewriter)
        except BaseException as error:  # An exception must not unwind through MLIR, which would abort.
            errors.append(error)
            return True

    found = rewrite.RewritePatternSet()
    for pattern in patterns:
        found.add(get_type_hints(pattern)["op"], partial(fails, pattern))
    rewrite.walk_and_apply_patterns(root, found.freeze())
    if errors:
        raise errors[0]


def ops_before(op: ir.OpView) -> list[ir.OpView]:
    """Those of its block, nearest first."""
    return list(takewhile(lambda each: each != op, op.operation.block.operations))[::-1]


def is_loop(op: ir.OpView) -> bool:
    return name_of(op) == "scf.for"


def is_control_flow(op: ir.OpView) -> bool:
    return name_of(op) in ("scf.for", "scf.if")


def blocks_of(op: ir.OpView) -> list[ir.Block]:
    return [block for region in op.regions for block in region.blocks]


def terminator(block: ir.Block) -> ir.OpView:
    return block.operations[len(block.operations) - 1]


def contains(outer: ir.OpView, op: ir.OpView) -> bool:
    return any(holder.operation == outer.operation for holder in (op, *ancestors(op)))


def definer(value: Value) -> ir.OpView:
    """The op that gives `value`, as a result or as an argument of one of its blocks."""
    return producer(value) or value.owner.owner


def clone(op: ir.OpView, mapping: Mapping) -> ir.OpView:
    """Copies `op` to the insertion point with its operands mapped, and adds its results to the mapping."""
    copy = op.operation.clone()
    for user in (copy, *walk(copy)):
        for number, operand in enumerate(user.operands):
            if operand in mapping:
                user.operands[number] = mapping[operand]
    mapping.update(zip(op.results, copy.results, strict=True))
    return copy


def erase(ops: Sequence[ir.OpView]) -> None:
    """Erases ops, given in program order, that only each other use."""
    for op in reversed(ops):
        op.operation.erase()


def with_more_results(op: ir.OpView, initial: Sequence[Value]) -> ir.OpView:
    """Replaces a loop or a branch by one that also carries `initial`, so far unchanged."""
    types = [value.type for value in (*op.results, *initial)]
    with ir.InsertionPoint(op), op.location:
        grown = emit(name_of(op), [*op.operands, *(initial if is_loop(op) else ())], types, regions=len(op.regions))
        for old, new in zip(op.regions, grown.regions, strict=True):
            yielded = []
            if len(old.blocks):
                yielded = list(terminator(old.blocks[0]).operands)
                terminator(old.blocks[0]).operation.erase()
                old.blocks[0].append_to(new)
            block = new.blocks[0] if len(new.blocks) else new.blocks.append()
            extra = [block.add_argument(value.type, op.location) for value in initial] if is_loop(op) else initial
            with ir.InsertionPoint(block):
                emit("scf.yield", [*yielded, *extra], [])
    for old, new in zip(op.results, grown.results, strict=False):
        old.replace_all_uses_with(new)
    op.operation.erase()
    return grown.opview


class Slice:
    """The part of a block that some of its ops need: what computes their operands, and the control flow around it."""

    def __init__(self, block: ir.Block, roots: Iterable[ir.OpView] = (), values: Iterable[Value] = ()) -> None:
        self._block = block
        self._inside = {op.operation for op in walk(block)}
        self.ops: set[ir.Operation] = set()
        self.values: set[Value] = set()
        self._open = list(values)
        for root in roots:
            self._keep(root)
        while self._open:
            self._need(self._open.pop())

    def _keep(self, op: ir.OpView) -> None:
        if op.operation in self.ops or op.operation not in self._inside:
            return
        self.ops.add(op.operation)
        self._open += list(op.operands)[:LOOP_BOUNDS] if is_loop(op) else op.operands
        self._keep(op.operation.parent.opview)

    def _need(self, value: Value) -> None:
        if value in self.values:
            return
        self.values.add(value)
        op = definer(value)
        self._keep(op)
        if op.operation not in self._inside or not is_control_flow(op):
            return
        number = value.arg_number - 1 if producer(value) is None else value.result_number
        if number >= 0:
            self._open += [op.results[number], *(terminator(block).operands[number] for block in blocks_of(op))]
            self._open += [op.operands[LOOP_BOUNDS + number]] if is_loop(op) else []

    def copy(self, mapping: Mapping, block: ir.Block | None = None) -> None:
        """Builds the slice again at the insertion point."""
        for op in list((block or self._block).operations):
            if op.operation in self.ops:
                self._copy_control_flow(op, mapping) if is_control_flow(op) else clone(op, mapping)

    def _copy_control_flow(self, op: ir.OpView, mapping: Mapping) -> None:
        kept = [number for number, result in enumerate(op.results) if result in self.values]

        def pick(values: Iterable[Value], skipped: int) -> list[Value]:
            listed = list(values)
            return listed[:skipped] + [listed[skipped + number] for number in kept]

        def mapped(values: Iterable[Value]) -> list[Value]:
            return [mapping.get(value, value) for value in values]

        results = pick(op.results, 0)
        operands = pick(op.operands, LOOP_BOUNDS) if is_loop(op) else op.operands
        with op.location:
            copy = emit(name_of(op), mapped(operands), [result.type for result in results], regions=len(op.regions))
            for old, region in zip(blocks_of(op), copy.regions, strict=False):
                arguments = pick(old.arguments, 1) if is_loop(op) else []
                locations = [argument.location for argument in arguments]
                new = region.blocks.append(*(argument.type for argument in arguments), arg_locs=locations)
                mapping.update(zip(arguments, new.arguments, strict=True))
                with ir.InsertionPoint(new):
                    self.copy(mapping, old)
                    emit("scf.yield", mapped(pick(terminator(old).operands, 0)), [])
        mapping.update(zip(results, copy.results, strict=True))
