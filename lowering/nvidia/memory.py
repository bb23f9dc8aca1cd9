"""Rules for loads, stores and asynchronous copies."""

from trilith.dialect import simt
from trilith.dialect.definition import Value
from trilith.dialect.tile.flags import LINE_BYTES
from trilith.lowering.llvm.builder import integer_attribute
from trilith.lowering.llvm.kernel import KernelBuilder, Rules
from trilith.lowering.llvm.registers import bytes_of
from trilith.lowering.nvidia.inline_ptx import Instruction

RULES = Rules()

_ACCESS_TYPES = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}
_COPY_BYTES = 16


def _access_type(value: Value) -> str:
    return _ACCESS_TYPES[bytes_of(value.type)]


def _word_count(value: Value) -> int:
    return max(1, bytes_of(value.type) // 4)


@RULES.lowers("simt.load")
def _load(kernel: KernelBuilder, op: simt.Load) -> None:
    ptx, count = Instruction(kernel), _word_count(op.result)
    always = kernel.known(kernel.registers.scalar(op.mask))
    words = ptx.writes([kernel.i32] * count) if always else ptx.updates([kernel.integer(0)] * count)
    # Only a non-coherent load may be moved above a store, and so be batched with the loads before that store.
    space = "global" + ".cs" * op.streaming + ".nc" * (op.buffer in kernel.read_only)
    text = f"{ptx.guard(op.mask)}ld.{space}.{_access_type(op.result)} {words}, {ptx.global_(op.buffer, op.offset)};"
    kernel.registers.set_words(op.result, ptx.emit(text))


@RULES.lowers("simt.store")
def _store(kernel: KernelBuilder, op: simt.Store) -> None:
    ptx = Instruction(kernel)
    words, space = ptx.reads(kernel.registers.words(op.value)), "global" + ".cs" * op.streaming
    ptx.emit(f"{ptx.guard(op.mask)}st.{space}.{_access_type(op.value)} {ptx.global_(op.buffer, op.offset)}, {words};")


@RULES.lowers("simt.atomic_add")
def _atomic_add(kernel: KernelBuilder, op: simt.AtomicAdd) -> None:
    ptx = Instruction(kernel)
    ptx.updates([kernel.integer(0)])
    address, added = ptx.global_(op.buffer, op.offset), ptx.read(*kernel.registers.words(op.value))
    text = f"{ptx.guard(op.mask)}atom.relaxed.gpu.global.add.s32 $0, {address}, {added};"
    kernel.registers.set_words(op.result, ptx.emit(text))


@RULES.lowers("simt.discard")
def _discard(kernel: KernelBuilder, op: simt.Discard) -> None:
    ptx = Instruction(kernel)
    ptx.emit(f"{ptx.guard(op.mask)}discard.global.L2 {ptx.global_(op.buffer, op.offset)}, {LINE_BYTES};")


@RULES.lowers("simt.shared_load")
def _shared_load(kernel: KernelBuilder, op: simt.SharedLoad) -> None:
    ptx = Instruction(kernel)
    words = ptx.writes([kernel.i32] * _word_count(op.result))
    text = f"ld.shared.{_access_type(op.result)} {words}, {ptx.shared(op.address)};"
    kernel.registers.set_words(op.result, ptx.emit(text))


@RULES.lowers("simt.shared_store")
def _shared_store(kernel: KernelBuilder, op: simt.SharedStore) -> None:
    ptx = Instruction(kernel)
    words = ptx.reads(kernel.registers.words(op.value))
    ptx.emit(f"{ptx.guard(op.mask)}st.shared.{_access_type(op.value)} {ptx.shared(op.address)}, {words};")


def _matrix_mnemonic(op: simt.MatrixLoad | simt.MatrixStore) -> str:
    name, _, modifiers = op.instruction.partition(".")
    return f"{name}.sync.aligned.m8n8.{modifiers}.shared.b16"


@RULES.lowers("simt.matrix_load")
def _matrix_load(kernel: KernelBuilder, op: simt.MatrixLoad) -> None:
    ptx = Instruction(kernel)
    words = ptx.writes([kernel.i32] * _word_count(op.result))
    kernel.registers.set_words(op.result, ptx.emit(f"{_matrix_mnemonic(op)} {words}, {ptx.shared(op.address)};"))


@RULES.lowers("simt.matrix_store")
def _matrix_store(kernel: KernelBuilder, op: simt.MatrixStore) -> None:
    ptx = Instruction(kernel)
    ptx.emit(f"{_matrix_mnemonic(op)} {ptx.shared(op.address)}, {ptx.reads(kernel.registers.words(op.value))};")


@RULES.lowers("simt.shared_address")
def _shared_address(kernel: KernelBuilder, op: simt.SharedAddress) -> None:
    kernel.registers[op.result] = [kernel.add(kernel.shared_start, kernel.registers.scalar(op.offset))]


@RULES.lowers("simt.async_copy")
def _async_copy(kernel: KernelBuilder, op: simt.AsyncCopy) -> None:
    ptx = Instruction(kernel)
    operands = [ptx.shared(op.address), ptx.global_(op.buffer, op.offset), str(_COPY_BYTES)]
    mask = kernel.registers.scalar(op.mask)
    if not kernel.known(mask):  # A fourth operand says how many bytes to read; the rest are zeros.
        read = kernel.value("llvm.select", kernel.i32, mask, kernel.integer(_COPY_BYTES), kernel.integer(0))
        operands.append(ptx.read(read))
    ptx.emit(f"cp.async.cg.shared.global {', '.join(operands)};")


@RULES.lowers("simt.async_commit")
def _async_commit(kernel: KernelBuilder, op: simt.AsyncCommit) -> None:
    kernel.effect("nvvm.cp.async.commit.group")


@RULES.lowers("simt.async_wait")
def _async_wait(kernel: KernelBuilder, op: simt.AsyncWait) -> None:
    kernel.effect("nvvm.cp.async.wait.group", n=integer_attribute(op.pending))


@RULES.lowers("simt.tensor_copy")
def _tensor_copy(kernel: KernelBuilder, op: simt.TensorCopy) -> None:
    ptx = Instruction(kernel)
    coordinates = [kernel.registers.scalar(value) for value in op.coordinates]
    source = f"[{ptx.read(kernel.registers.scalar(op.tensor_map))}, {ptx.reads(coordinates)}]"
    # A workgroup is a cluster of one. The shared::cta form would need PTX 8.6.
    mnemonic = f"cp.async.bulk.tensor.{len(coordinates)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    operands = f"{ptx.shared(op.address)}, {source}, {ptx.shared(op.barrier)}"
    if op.cached_percent < 100:
        mnemonic += ".L2::cache_hint"
        operands += f", {ptx.read(_cache_policy(kernel, op.cached_percent))}"
    ptx.emit(f"{mnemonic} {operands};")


def _cache_policy(kernel: KernelBuilder, percent: int) -> Value:
    """The lines that stay have the usual priority. With a higher one they would crowd out later kernels' data."""
    ptx, priorities = Instruction(kernel), ".L2::evict_normal" * bool(percent) + ".L2::evict_first"
    policy = ptx.writes([kernel.i64]).strip("{}")
    return ptx.emit(f"createpolicy.fractional{priorities}.b64 {policy}, {percent / 100 or 1.0};")[0]
