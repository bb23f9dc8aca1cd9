"""The ops of the `simt` dialect."""

from collections.abc import Sequence

from trilith.dialect.definition import ElementType, Op, Region, Result, Value
from trilith.dialect.mlir import ext, ir

UPSTREAM_OPS = frozenset(
    f"{dialect}.{name}"
    for dialect, names in {
        "arith": "constant addi subi muli divsi divui remsi remui andi ori xori shli shrui shrsi minsi maxsi minui "
        "maxui cmpi select addf subf mulf divf negf maxnumf minnumf cmpf extf truncf extsi extui trunci sitofp "
        "uitofp fptosi bitcast",
        "math": "exp2 log2 fma",  # exp2 and log2 are the hardware's approximations, and flush subnormals
        "vector": "broadcast extract from_elements shuffle",
        "scf": "for if yield",
    }.items()
    for name in names.split()
)


class Simt(ext.Dialect, name="simt"):  # type: ignore[call-arg]
    pass


class Kernel(Op, dialect=Simt, name="kernel", traits=[ir.IsIsolatedFromAboveTrait, ir.NoTerminatorTrait]):
    """Arguments are `!llvm.ptr<1>` (a buffer), `i32`, and `!llvm.ptr` (a tensor map passed by value)."""

    sym_name: str
    threads: int
    shared_bytes: int
    resident: int  # workgroups that should fit on one multiprocessor, which bounds the registers
    body: Region


class ThreadId(Op, dialect=Simt, name="thread_id", pure=True):
    result: Result


class BlockId(Op, dialect=Simt, name="block_id", pure=True):
    result: Result


class BlockCount(Op, dialect=Simt, name="block_count", pure=True):
    result: Result


class Uniform(Op, dialect=Simt, name="uniform"):
    """An i32 on which the whole warp agrees, stated so that it may live in a scalar register."""

    value: Value
    result: Result


class Elect(Op, dialect=Simt, name="elect"):
    """True in one lane of the warp, always the same one (sm_90a)."""

    result: Result


class ShuffleXor(Op, dialect=Simt, name="shuffle_xor"):
    """The vector that lane `lane ^ mask` holds: one instruction for each 32 bits. The whole warp takes part."""

    value: Value
    mask: int
    result: Result


class SetRegisters(Op, dialect=Simt, name="set_registers"):
    """setmaxnreg, for a whole warpgroup."""

    count: int
    increase: bool


# Memory


class Load(Op, dialect=Simt, name="load"):
    """A vector of 1, 2, 4, 8 or 16 bytes from global memory; zeros, and no access, where `mask` is false."""

    buffer: Value
    offset: Value
    mask: Value
    result: Result


class Store(Op, dialect=Simt, name="store"):
    value: Value
    buffer: Value
    offset: Value
    mask: Value


class SharedLoad(Op, dialect=Simt, name="shared_load"):
    """A vector of 1, 2, 4, 8 or 16 bytes."""

    address: Value
    result: Result


class SharedStore(Op, dialect=Simt, name="shared_store"):
    value: Value
    address: Value
    mask: Value


class MatrixLoad(Op, dialect=Simt, name="matrix_load"):
    """One of the target's `matrix_loads`. The result lists its 16-bit elements in register order, low half first."""

    address: Value
    instruction: str
    result: Result


class MatrixStore(Op, dialect=Simt, name="matrix_store"):
    """One of the target's `matrix_stores`."""

    value: Value
    address: Value
    instruction: str


# Asynchronous copies


class AsyncCopy(Op, dialect=Simt, name="async_copy"):
    """cp.async of 16 bytes; zeros, and no global access, where `mask` is false."""

    address: Value
    buffer: Value
    offset: Value
    mask: Value


class AsyncCommit(Op, dialect=Simt, name="async_commit"):
    """cp.async.commit_group."""


class AsyncWait(Op, dialect=Simt, name="async_wait"):
    """cp.async.wait_group: all but this thread's latest `pending` groups have landed."""

    pending: int


class LoadToShared(Op, dialect=Simt, name="load_to_shared"):
    """A 16-byte buffer load straight into LDS: lane l copies from `base + offset` to `address + 16 l`.

    `address` and the i64 `base` are uniform. The buffer resource spans 2^31 bytes from `base`, so a lane whose i32
    `offset` is negative writes zeros and reads nothing.
    """

    address: Value
    buffer: Value
    base: Value
    offset: Value


class LoadWait(Op, dialect=Simt, name="load_wait"):
    """s_waitcnt vmcnt: all but this wave's latest `pending` (at most 63) `load_to_shared` ops have landed."""

    pending: int


class TensorCopy(Op, dialect=Simt, name="tensor_copy"):
    """A TMA load of one box, which completes on the mbarrier at `barrier`. Coordinates run innermost first."""

    address: Value
    tensor_map: Value
    barrier: Value
    coordinates: Sequence[Value]


# Synchronisation


class Barrier(Op, dialect=Simt, name="barrier"):
    """Barrier `id` among `threads` threads, which orders their ordinary shared accesses and waits for no copy.

    Barrier 0 is the whole workgroup's, and the only one on gfx950.
    """

    id: int
    threads: int


class WarpBarrier(Op, dialect=Simt, name="warp_barrier"):
    """Orders the shared accesses of one warp's lanes."""


class ProxyFence(Op, dialect=Simt, name="proxy_fence"):
    """fence.proxy.async: orders this thread's ordinary shared accesses before later ones by wgmma or TMA."""


class MbarrierInit(Op, dialect=Simt, name="mbarrier_init"):
    address: Value
    count: int


class MbarrierInitFence(Op, dialect=Simt, name="mbarrier_init_fence"):
    """fence.mbarrier_init: lets TMA see the mbarriers that this thread has initialised."""


class MbarrierExpect(Op, dialect=Simt, name="mbarrier_expect"):
    """Arrives, and adds `bytes` to what the current phase waits for."""

    address: Value
    bytes: int


class MbarrierArrive(Op, dialect=Simt, name="mbarrier_arrive"):
    address: Value


class MbarrierWait(Op, dialect=Simt, name="mbarrier_wait"):
    """Waits until the current phase's parity differs from the i32 `parity`."""

    address: Value
    parity: Value


# Matrix instructions


class Mma(Op, dialect=Simt, name="mma"):
    """D = A B + C by one warp, with fragments in the ISA's own order and an f32 accumulator.

    `instruction` is m16n8k16 or m16n8k8 (mma.sync, row by column), or mfma_16x16x32.
    """

    a: Value
    b: Value
    c: Value
    instruction: str
    result: Result


class SharedAddress(Op, dialect=Simt, name="shared_address", pure=True):
    """The hardware's address of a shared offset, which is what a matrix descriptor holds."""

    offset: Value
    result: Result


class Wgmma(Op, dialect=Simt, name="wgmma"):
    """wgmma m64nNk16, where `c` is a vector<N/2 x f32> that counts only if the i1 `accumulate` is true.

    `b` is an i64 matrix descriptor; `a` is one too, or a vector of 8 elements. A transposed operand has its m or n
    axis contiguous in shared memory, and not its k. Only `wgmma`, `wgmma_wait` and register renaming may touch the
    result, until a `wgmma_wait` hands it back complete.
    """

    a: Value
    b: Value
    c: Value
    accumulate: Value
    element: ElementType
    transpose_a: bool
    transpose_b: bool
    result: Result


class WgmmaFence(Op, dialect=Simt, name="wgmma_fence"):
    """wgmma.fence. The registers that the next wgmma ops read pass through it, so that no write sinks below it."""

    values: Sequence[Value]
    fenced: Sequence[Result]


class WgmmaCommit(Op, dialect=Simt, name="wgmma_commit"):
    """wgmma.commit_group."""


class WgmmaWait(Op, dialect=Simt, name="wgmma_wait"):
    """wgmma.wait_group: all but the latest `pending` groups are complete. Their results pass through it."""

    values: Sequence[Value]
    pending: int
    ready: Sequence[Result]
