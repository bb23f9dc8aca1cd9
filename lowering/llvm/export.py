"""From one kernel in the LLVM dialect to LLVM IR. LLVM ends the process on what it cannot compile, so only ops and
types known to compile get through.
"""

import struct
from collections.abc import Iterable

from trilith.dialect.definition import InvalidError, require
from trilith.dialect.mlir import ir, upstream
from trilith.dialect.scalars import integer
from trilith.dialect.simt.kernel import KERNEL_NAME
from trilith.dialect.simt.types import NUMBERS, spelling
from trilith.dialect.structure import name_of
from trilith.dialect.targets import Target
from trilith.lowering.llvm.backend import Backend
from trilith.lowering.llvm.kernel import SHARED_ADDRESS_SPACE, SHARED_SUFFIX, ZEROS_SYMBOL, declare_zeros
from trilith.passes.base import PassError


def _llvm_ops(names: str) -> frozenset[str]:
    return frozenset(f"llvm.{name}" for name in names.split())


# Translation evaluates these where their operands are constants.
_FOLDED = _llvm_ops(
    "add sub mul sdiv udiv srem urem and or xor shl lshr ashr icmp select fadd fsub fmul fdiv fneg fcmp "
    "sext zext trunc sitofp uitofp fptosi fpext fptrunc bitcast insertelement extractelement extractvalue"
)
_PORTABLE = _FOLDED | _llvm_ops(
    "mlir.constant mlir.poison mlir.addressof ptrtoint getelementptr br cond_br return "
    "intr.smin intr.smax intr.umin intr.umax intr.minnum intr.maxnum intr.maximum intr.fma intr.fabs"
)
# Most of a kernel. A result has the type of an operand or of a part of one, which is checked where it is made.
_KEEPING_TYPES = _llvm_ops("add sub mul and or xor shl lshr ashr select fadd fsub fmul extractelement extractvalue")
_POINTERS = ("!llvm.ptr", "!llvm.ptr<1>", "!llvm.ptr<3>", "!llvm.ptr<4>", "!llvm.ptr<8>")
_LONGEST_VECTOR = 16  # the accumulator of the widest MFMA


def export(function: ir.OpView, target: Target, backend: Backend) -> str:
    """The LLVM IR of a module that holds `function` and its shared memory. Raises PassError on anything else."""
    module = ir.Module.create()
    copy = function.operation.clone(ip=ir.InsertionPoint(module.body))
    ops = [op for block in copy.regions[0].blocks for op in block.operations]
    names = [op.operation.name for op in ops]
    _check(copy, zip(ops, names, strict=True), target, backend)
    symbols = ir.SymbolTable(function.operation.parent)
    addresses, constants = (
        [op for op, name in zip(ops, names, strict=True) if name == kind]
        for kind in ("llvm.mlir.addressof", "llvm.mlir.constant")
    )
    for name in sorted({op.attributes["global_name"].value for op in addresses}):
        if name == ZEROS_SYMBOL:
            _check_zeros(symbols[name])
        else:
            _check_shared(symbols[name], target, backend)
        symbols[name].operation.clone(ip=ir.InsertionPoint.at_block_begin(module.body))
    for op in constants:
        _hide_constant(op)
    return str(upstream("llvm").translate_module_to_llvmir(module.operation))


def _check(function: ir.OpView, ops: Iterable[tuple[ir.OpView, str]], target: Target, backend: Backend) -> None:
    accepted: set[ir.Type] = set()

    def check_types(values: ir.OpResultList | ir.BlockArgumentList) -> None:
        for type_ in values.types:
            if type_ not in accepted:
                require(_is_supported(type_, target), f"uses {type_}, which {target.name} kernels cannot hold")
                accepted.add(type_)

    op = function
    try:
        require(function.regions[0].blocks, "is an undefined symbol")
        symbol = function.attributes["sym_name"].value
        require(KERNEL_NAME.fullmatch(symbol), f"has the name '{symbol}', which an assembler would not take")
        backend.check_function(function)
        for block in function.regions[0].blocks:
            check_types(block.arguments)
        for op, name in ops:
            if name in _KEEPING_TYPES:
                continue
            if name not in _PORTABLE and name not in backend.allowed:
                raise InvalidError(f"is not known to compile for {target.name}")
            check_types(op.results)
            if further := backend.allowed.get(name):
                further(op)
            if name == "llvm.mlir.constant":
                require(
                    spelling(op.result.type) in NUMBERS + target.half_types, f"must be a scalar, found {op.result.type}"
                )
    except InvalidError as error:
        raise PassError(op, str(error)) from None


def _is_supported(type_: ir.Type, target: Target) -> bool:
    numbers = NUMBERS + target.half_types
    if isinstance(type_, ir.VectorType):
        short = type_.rank == 1 and not type_.scalable and type_.shape[0] <= _LONGEST_VECTOR
        return bool(short and str(type_.element_type) in numbers)
    if isinstance(type_, upstream("llvm").StructType):
        return not type_.opaque and all(str(field) in numbers for field in type_.body)
    return str(type_) in numbers + _POINTERS


def _check_zeros(op: ir.OpView) -> None:
    found, expected = (each.get_asm(use_local_scope=True).strip() for each in (op.operation, declare_zeros()))
    if found != expected:
        raise PassError(op, f"must be declared as '{expected}'")


def _check_shared(op: ir.OpView, target: Target, backend: Backend) -> None:
    """The only other global that a kernel may use is shared memory, declared as its vendor's driver expects."""
    if name_of(op) != "llvm.mlir.global" or op.attributes["addr_space"].value != SHARED_ADDRESS_SPACE:
        raise PassError(op, "is not shared memory, the only symbol that a kernel may use")
    if not KERNEL_NAME.fullmatch((symbol := op.attributes["sym_name"].value).removesuffix(SHARED_SUFFIX)):
        raise PassError(op, f"has the name '{symbol}', which an assembler would not take")
    type_ = op.attributes["global_type"].value
    size = type_.num_elements if isinstance(type_, upstream("llvm").ArrayType) else 0
    expected = backend.declare_shared(min(size, target.shared_bytes))
    for name in ("global_type", "linkage"):
        if op.attributes[name] != expected[name]:
            raise PassError(op, f"needs the {name} {expected[name]} on {target.name}, found {op.attributes[name]}")
    if "value" in op.attributes or len(op.regions[0].blocks):
        raise PassError(op, "cannot give shared memory an initial value")


def _hide_constant(op: ir.OpView) -> None:
    """MLIR's LLVM prints float literals that llvmlite's older one cannot parse, so none may arise in translation.

    A frozen integer is opaque to translation, and the optimiser's first pass folds it back.
    """
    result, type_ = op.result, op.result.type
    with op.location, ir.InsertionPoint.after(op):
        if isinstance(type_, ir.FloatType):
            bits = ir.IntegerAttr.get(integer(type_.width), _float_bits(op.attributes["value"].value, type_))
            constant = ir.Operation.create("llvm.mlir.constant", [bits.type], [], {"value": bits}).result
            frozen = ir.Operation.create("llvm.freeze", [bits.type], [constant]).result
            result.replace_all_uses_with(ir.Operation.create("llvm.bitcast", [type_], [frozen]).result)
            op.erase()
        elif folded := [(use.owner, use.operand_number) for use in result.uses if name_of(use.owner) in _FOLDED]:
            frozen = ir.Operation.create("llvm.freeze", [type_], [result]).result
            for user, number in folded:
                user.operands[number] = frozen


def _float_bits(value: float, type_: ir.Type) -> int:
    if isinstance(type_, ir.F16Type):
        return int.from_bytes(struct.pack("<e", value), "little", signed=True)
    return int.from_bytes(struct.pack("<f", value), "little", signed=True) >> (32 - int(type_.width))
