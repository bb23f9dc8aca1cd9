"""The state of the lowering: which thread this is, and what each tile value has become in it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

from trilith.dialect import simt
from trilith.dialect.definition import Op, Value
from trilith.dialect.layout import LinearMap, bits_of, log2
from trilith.dialect.mlir import ir
from trilith.dialect.structure import name_of
from trilith.dialect.targets import Target
from trilith.dialect.tile.types import element_type, is_tile, register_layout
from trilith.language.arithmetic import Expr, lift
from trilith.lowering.simt.arguments import Signature
from trilith.lowering.simt.registers import Registers, element_at, vector_type
from trilith.passes.base import PassError

Lowered: TypeAlias = "Expr | Registers | Sequence[Expr] | Thread | None"  # a Thread serves the rest of the block
RuleT = TypeVar("RuleT", bound=Callable[[ir.OpView, "Thread"], Lowered])

_RULES: dict[str, Callable[[ir.OpView, "Thread"], Lowered]] = {}


def rule(*kinds: type[Op] | str) -> Callable[[RuleT], RuleT]:
    """Registers the lowering of some ops, given by class, by name, or by the name of their dialect."""

    def register(function: RuleT) -> RuleT:
        _RULES.update((kind if isinstance(kind, str) else kind.OPERATION_NAME, function) for kind in kinds)
        return function

    return register


@dataclass(frozen=True)
class Thread:
    """A register tile becomes a vector in its layout's order, and a shared tile its address."""

    target: Target
    signature: Signature
    number: Expr  # within its role
    warp: Expr  # likewise, and known to be uniform
    warps: int
    barrier: Expr | int = 0  # the hardware barrier of its role or team
    shared_start: Expr | None = None  # of its team's shared memory, if there are several teams
    zero: Expr | None = None  # after `tile.rematerialize`, a uniform 0 that LLVM cannot fold
    values: dict[Value, Expr] = field(default_factory=dict)

    def __getitem__(self, value: Value) -> Expr:
        return self.values[value]

    def registers(self, value: Value) -> Registers:
        return Registers.of(register_layout(value).indices(), self[value])

    def shared(self, offset: int) -> Expr:
        return lift(offset) if self.shared_start is None else self.shared_start + offset

    def fresh_number(self) -> Expr:
        """Each lane reads its own number back through a shuffle, which no optimiser sees through."""
        number = self.number.broadcast([1])
        return element_at(Expr(simt.ShuffleXor(number.value, 0, number.type).result), 0)

    def lower(self, block: ir.Block) -> None:
        thread = self
        for op in block.operations:
            name = name_of(op)
            lowering = _RULES.get(name) or _RULES.get(name.partition(".")[0])
            if lowering is None:
                raise PassError(op, "must be scheduled away before tile-to-simt")
            with op.location:
                lowered = lowering(op, thread)
                if isinstance(lowered, Registers):
                    lowered = lowered.take(register_layout(op.results[0]).indices())
            if isinstance(lowered, Thread):
                thread = lowered
            elif lowered is not None:
                self.values.update(zip(op.results, [lowered] if isinstance(lowered, Expr) else lowered, strict=True))


def uniform(number: Expr) -> Expr:
    return Expr(simt.Uniform(number.value, number.type).result)


def thread_type(value: Value) -> ir.Type:
    return vector_type(register_layout(value).count, element_type(value)) if is_tile(value) else value.type


def evaluate(linear: LinearMap, argument: Expr) -> Expr:
    """A linear map of a run-time number: one mask and shift for each distance that some bit travels."""
    masks: dict[int, int] = defaultdict(int)
    for bit, basis in enumerate(linear.bases):
        for target in bits_of(basis):
            masks[log2(target) - bit] |= 1 << bit
    result = None
    for distance, mask in masks.items():
        term = (argument & mask) << distance if distance >= 0 else (argument & mask) >> -distance
        result = term if result is None else result ^ term
    return lift(0) if result is None else result
