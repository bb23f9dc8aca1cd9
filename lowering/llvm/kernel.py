"""What a lowering rule works with."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.structure import name_of
from trilith.lowering.llvm.builder import Builder, pointer
from trilith.lowering.llvm.registers import Registers, RoundPair
from trilith.passes.base import PassError

SHARED_ADDRESS_SPACE = 3
SHARED_SUFFIX = "$shared"  # names a kernel's shared memory, as no kernel can be named
ZEROS_SYMBOL = "trilith$zeros"

Rule: TypeAlias = Callable[["KernelBuilder", ir.OpView], None]


def declare_zeros() -> ir.Operation:
    """A constant in global memory, as long as the widest access."""
    value = "(dense<0> : vector<4xi32>) {addr_space = 1 : i32, alignment = 16 : i64} : vector<4xi32>"
    return ir.Operation.parse(f"llvm.mlir.global private constant @{ZEROS_SYMBOL}{value}").operation


class Rules(dict[str, Rule]):
    """A table of lowering rules by op name. A rule builds an op's code and gives its results their registers."""

    def lowers(self, *names: str) -> Callable[[Rule], Rule]:
        def enter(rule: Rule) -> Rule:
            self.update(dict.fromkeys(names, rule))
            return rule

        return enter


class KernelBuilder(Builder):
    """A builder that is filling the function of one `simt.kernel`."""

    def __init__(
        self,
        entry: ir.Block,
        rules: Mapping[str, Rule],
        round_pair: RoundPair,
        threads: int,
        shared_symbol: str,
        read_only: frozenset[Value],
    ) -> None:
        super().__init__(entry)
        self._rules = rules
        self.registers = Registers(self, round_pair)
        self.threads = threads
        self.read_only = read_only  # the simt buffers that nothing writes while the kernel runs
        self.ahead: Iterable[ir.OpView] = ()  # the rest of the block of the op at hand
        self.deferred: list[Any] = []  # ops whose rule has left them to be lowered with a later one
        symbol = ir.FlatSymbolRefAttr.get(shared_symbol)
        self.shared = self.value("llvm.mlir.addressof", pointer(SHARED_ADDRESS_SPACE), global_name=symbol)
        self.shared_start = self.value("llvm.ptrtoint", self.i32, self.shared)

    def zeros(self) -> Value:
        """The address of the module's constant zeros."""
        module = self.shared.owner.operation.parent.parent
        if ZEROS_SYMBOL not in ir.SymbolTable(module):
            ir.InsertionPoint.at_block_begin(module.regions[0].blocks[0]).insert(declare_zeros())
        return self.value("llvm.mlir.addressof", pointer(1), global_name=ir.FlatSymbolRefAttr.get(ZEROS_SYMBOL))

    def lower(self, block: ir.Block) -> list[Value]:
        """Lowers the ops of a simt block, and gives the pieces of what it yields."""
        ops = deque(block.operations)
        while ops:
            op, self.ahead = ops.popleft(), ops
            name = name_of(op)
            with op.location:
                if name == "scf.yield":
                    return [piece for value in op.operands for piece in self.registers.pieces(value)]
                if name not in self._rules:
                    raise PassError(op, "has no machine instruction on this target")
                self._rules[name](self, op)
        return []
