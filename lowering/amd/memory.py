"""Rules for loads, stores, and the waits and barriers that order them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias

from trilith.dialect import simt
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import integer
from trilith.dialect.structure import name_of
from trilith.lowering.llvm.builder import attribute, integer_attribute, pointer
from trilith.lowering.llvm.kernel import KernelBuilder, Rules
from trilith.lowering.llvm.registers import bytes_of

RULES, PORTABLE_RULES = Rules(), Rules()

_DirectLoad: TypeAlias = simt.LoadToShared | simt.SizedLoadToShared

COPY_BYTES = 16
_RESOURCE_ADDRESS_SPACE = 8
_RESOURCE_BYTES = 2**31
_RESOURCE_FLAGS = 7 << 12 | 4 << 15  # A raw buffer ignores its number and data formats, but they must not be zero.
RELAXED, _ACQUIRE, _RELEASE = 2, 4, 5  # LLVM's orderings
ATOMIC_ADD = 1
_INDEX_TYPES = ("vector<1xi32>", "vector<1xi64>")
_BETWEEN_GATHERS = ("arith.", "vector.", "simt.shared_load")  # what works out their addresses


def _scopes(own: str, other: str) -> dict[str, ir.Attribute]:
    """LLVM waits for every direct load before an LDS access that might alias it. Here `load_wait` says when to wait."""

    def scope(name: str) -> ir.Attribute:
        return attribute(f'[#llvm.alias_scope<id = "{name}", domain = <id = "lds">>]')

    return {"alias_scopes": scope(own), "noalias_scopes": scope(other)}


def _ordinary() -> dict[str, ir.Attribute]:
    return _scopes("ordinary", "direct")


def _at(kernel: KernelBuilder, start: Value, offset: Value) -> Value:
    return _offset_by(kernel, start, kernel.registers.scalar(offset))


def _offset_by(kernel: KernelBuilder, start: Value, offset: Value) -> Value:
    base, constant = kernel.split(offset)
    return kernel.offset_pointer(kernel.offset_pointer(start, base), kernel.integer(constant, base.type))


def _access_type(value: Value) -> ir.Type:
    size = bytes_of(value.type)
    return integer(8 * size) if size <= 4 else ir.VectorType.get([size // 4], integer(32))


def _aligned(value: Value) -> dict[str, ir.Attribute]:
    return {"alignment": integer_attribute(bytes_of(value.type), 64)}


def _pack(kernel: KernelBuilder, value: Value) -> Value:
    words = kernel.registers.words(value)
    return kernel.vector(words) if len(words) > 1 else kernel.resize(words[0], _access_type(value))


def _unpack(kernel: KernelBuilder, loaded: Value) -> list[Value]:
    return kernel.elements(loaded) if isinstance(loaded.type, ir.VectorType) else [kernel.resize(loaded, kernel.i32)]


def _masked_load(kernel: KernelBuilder, op: simt.Load, type_: ir.Type, offset: Value) -> Value:
    words = type_.shape[0] if isinstance(type_, ir.VectorType) else 0
    loaded = [kernel.vector([kernel.integer(0)] * words) if words else kernel.integer(0, type_)]
    # An invariant load from a uniform address can use the scalar unit.
    invariant = {"invariant": ir.UnitAttr.get()} if op.buffer in kernel.read_only else {}
    with kernel.only_if(kernel.registers.scalar(op.mask), loaded):
        address = _offset_by(kernel, kernel.registers.scalar(op.buffer), offset)
        loaded[0] = kernel.value("llvm.load", type_, address, **_aligned(loaded[0]), **invariant)
    return loaded[0]


def _or_zeros(kernel: KernelBuilder, op: simt.Load | simt.GatherToShared) -> Value:
    """The address to read, which for a masked lane is that of constant zeros."""
    wanted = kernel.offset_pointer(kernel.registers.scalar(op.buffer), kernel.registers.scalar(op.offset))
    return kernel.value("llvm.select", wanted.type, kernel.registers.scalar(op.mask), wanted, kernel.zeros())


@RULES.lowers("simt.load")
def _load(kernel: KernelBuilder, op: simt.Load) -> None:
    """An index takes no branch, so LLVM can merge the reads that several copies make of one entry of a list."""
    type_, is_masked = _access_type(op.result), not kernel.known(kernel.registers.scalar(op.mask))
    if is_masked and op.buffer in kernel.read_only and str(op.result.type) in _INDEX_TYPES:
        address = _or_zeros(kernel, op)
        loaded = kernel.value("llvm.load", type_, address, **_aligned(op.result), invariant=ir.UnitAttr.get())
    else:
        loaded = _masked_load(kernel, op, type_, kernel.registers.scalar(op.offset))
    kernel.registers.set_words(op.result, _unpack(kernel, loaded))


@PORTABLE_RULES.lowers("simt.load")
def _load_whole_words(kernel: KernelBuilder, op: simt.Load) -> None:
    """A buffer starts on a word, so the word around any of its bytes lies in the same page as that byte."""
    offset = kernel.registers.scalar(op.offset)
    if bytes_of(op.result.type) >= 4:
        loaded = _masked_load(kernel, op, _access_type(op.result), offset)
        kernel.registers.set_words(op.result, _unpack(kernel, loaded))
        return
    word = _masked_load(kernel, op, kernel.i32, kernel.with_constant("llvm.and", offset, -4))
    byte = kernel.with_constant("llvm.and", kernel.resize(offset, kernel.i32), 3)
    shifted = kernel.value("llvm.lshr", kernel.i32, word, kernel.with_constant("llvm.shl", byte, 3))
    kernel.registers.set_words(op.result, [shifted])


@RULES.lowers("simt.store")
def _store(kernel: KernelBuilder, op: simt.Store) -> None:
    with kernel.only_if(kernel.registers.scalar(op.mask), []):
        address = _at(kernel, kernel.registers.scalar(op.buffer), op.offset)
        kernel.effect("llvm.store", _pack(kernel, op.value), address, **_aligned(op.value))


@RULES.lowers("simt.atomic_add")
def _atomic_add(kernel: KernelBuilder, op: simt.AtomicAdd) -> None:
    before = [kernel.integer(0)]
    with kernel.only_if(kernel.registers.scalar(op.mask), before):
        before[0] = kernel.value(
            "llvm.atomicrmw",
            kernel.i32,
            _at(kernel, kernel.registers.scalar(op.buffer), op.offset),
            _pack(kernel, op.value),
            bin_op=integer_attribute(ATOMIC_ADD, 64),
            ordering=integer_attribute(RELAXED, 64),
            syncscope=ir.StringAttr.get("agent"),
        )
    kernel.registers.set_words(op.result, before)


@RULES.lowers("simt.shared_load")
def _shared_load(kernel: KernelBuilder, op: simt.SharedLoad) -> None:
    address = _at(kernel, kernel.shared, op.address)
    loaded = kernel.value("llvm.load", _access_type(op.result), address, **_aligned(op.result), **_ordinary())
    kernel.registers.set_words(op.result, _unpack(kernel, loaded))


@RULES.lowers("simt.shared_store")
def _shared_store(kernel: KernelBuilder, op: simt.SharedStore) -> None:
    with kernel.only_if(kernel.registers.scalar(op.mask), []):
        address = _at(kernel, kernel.shared, op.address)
        kernel.effect("llvm.store", _pack(kernel, op.value), address, **_aligned(op.value), **_ordinary())


@RULES.lowers("simt.matrix_load")
def _matrix_load(kernel: KernelBuilder, op: simt.MatrixLoad) -> None:
    address = _at(kernel, kernel.shared, op.address)
    loaded = kernel.value("rocdl.ds.read.tr16.b64", op.result.type, address, **_ordinary())
    kernel.registers.set_words(op.result, kernel.elements(kernel.bitcast(loaded, _access_type(op.result))))


def _fence(kernel: KernelBuilder, ordering: int) -> None:
    """Within a wave this takes no instruction, and only stops LLVM moving accesses past it."""
    kernel.effect("llvm.fence", ordering=integer_attribute(ordering, 64), syncscope=ir.StringAttr.get("wavefront"))


def _resource(kernel: KernelBuilder, op: simt.BufferLoad | simt.BufferStore | _DirectLoad) -> Value:
    registers, size = kernel.registers, kernel.integer(_RESOURCE_BYTES, kernel.i64)
    # Given a resource that it cannot prove uniform, LLVM would loop over the lanes.
    if isinstance(op, simt.SizedLoadToShared):
        size = kernel.resize(kernel.value("rocdl.readfirstlane", kernel.i32, registers.scalar(op.size)), kernel.i64)
    base = kernel.value("rocdl.readfirstlane", kernel.i64, registers.scalar(op.base))
    return kernel.value(
        "rocdl.make.buffer.rsrc",
        pointer(_RESOURCE_ADDRESS_SPACE),
        kernel.offset_pointer(registers.scalar(op.buffer), base),
        kernel.integer(0, integer(16)),
        size,
        kernel.integer(_RESOURCE_FLAGS),
    )


@RULES.lowers("simt.buffer_load")
def _buffer_load(kernel: KernelBuilder, op: simt.BufferLoad) -> None:
    operands = _resource(kernel, op), kernel.registers.scalar(op.offset), kernel.integer(0)
    loaded = kernel.value("rocdl.raw.ptr.buffer.load", _access_type(op.result), *operands)
    kernel.registers.set_words(op.result, _unpack(kernel, loaded))


@RULES.lowers("simt.buffer_store")
def _buffer_store(kernel: KernelBuilder, op: simt.BufferStore) -> None:
    operands = _resource(kernel, op), kernel.registers.scalar(op.offset), kernel.integer(0)
    kernel.effect("rocdl.raw.ptr.buffer.store", _pack(kernel, op.value), *operands)


@RULES.lowers("simt.load_to_shared", "simt.sized_load_to_shared")
def _load_to_shared(kernel: KernelBuilder, op: _DirectLoad) -> None:
    registers, zero, resource = kernel.registers, kernel.integer(0), _resource(kernel, op)
    # LLVM would sink earlier loads below this one and into a loop's preheader, and then drain all in each iteration.
    _fence(kernel, _RELEASE)
    # The scalar offset stays zero, since it may escape the range check.
    operands = [_at(kernel, kernel.shared, op.address), kernel.integer(COPY_BYTES), registers.scalar(op.offset)]
    operands += [zero, kernel.integer(op.immediate if isinstance(op, simt.SizedLoadToShared) else 0)]
    kernel.effect("rocdl.raw.ptr.buffer.load.lds", resource, *operands, **_scopes("direct", "ordinary"))


@RULES.lowers("simt.gather_to_shared")
def _gather_to_shared(kernel: KernelBuilder, op: simt.GatherToShared) -> None:
    """A masked lane reads constant zeros. An inactive one would write nothing, and might change the count."""
    kernel.deferred.append((_or_zeros(kernel, op), _at(kernel, kernel.shared, op.address)))
    following = next((each for each in kernel.ahead if not name_of(each).startswith(_BETWEEN_GATHERS)), None)
    if isinstance(following, simt.GatherToShared):  # A run of them starts together, and shares its waits.
        return
    loads, kernel.deferred = kernel.deferred, []
    fields = {"size": integer_attribute(COPY_BYTES), "offset": integer_attribute(0)}
    _fence(kernel, _RELEASE)
    with _with_no_lds_access_in_flight(kernel):
        for source, address in loads:
            kernel.effect("rocdl.global.load.lds", source, address, **fields, **_scopes("direct", "ordinary"))


@contextmanager
def _with_no_lds_access_in_flight(kernel: KernelBuilder) -> Iterator[None]:
    """LLVM 22 counts `global_load_lds` against lgkmcnt, and the chip does not (llvm-project PR 179305).

    So LLVM's wait for an LDS access that was in flight at such a load would be one too loose. The first wait here ends
    the earlier accesses, and the second sets LLVM's count right. The scheduler may move nothing in between them.
    """
    nothing_crosses = attribute("#rocdl<sched_group_mask none>")
    kernel.effect("rocdl.sched.barrier", mask=nothing_crosses)
    _wait(kernel, lgkmcnt=0)
    yield
    _wait(kernel, lgkmcnt=0)
    kernel.effect("rocdl.sched.barrier", mask=nothing_crosses)


def _wait(kernel: KernelBuilder, *, vmcnt: int = 63, lgkmcnt: int = 15) -> None:
    """The defaults are the largest counts, which wait for nothing."""
    expcnt = 7
    fields = vmcnt % 16 | expcnt << 4 | lgkmcnt << 8 | vmcnt // 16 << 14
    kernel.effect("rocdl.s.waitcnt", bitfield=integer_attribute(fields))


@RULES.lowers("simt.load_wait")
def _load_wait(kernel: KernelBuilder, op: simt.LoadWait) -> None:
    """Ordinary global accesses share the counter and complete in order, so they can only make the wait longer."""
    _wait(kernel, vmcnt=op.pending)


@RULES.lowers("simt.barrier")
def _barrier(kernel: KernelBuilder, op: simt.Barrier) -> None:
    """A workgroup fence would also drain the direct loads."""
    _wait(kernel, lgkmcnt=0)
    kernel.effect("rocdl.s.barrier")


@RULES.lowers("simt.warp_barrier")
def _warp_barrier(kernel: KernelBuilder, op: simt.WarpBarrier) -> None:
    """A wave's LDS instructions run in order, but a direct load is not one of them, and must not overtake a read."""
    _wait(kernel, lgkmcnt=0)
    _fence(kernel, _RELEASE)
    kernel.effect("rocdl.wave.barrier")
    _fence(kernel, _ACQUIRE)
