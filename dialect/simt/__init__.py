"""The `simt` dialect: one thread's program.

A thread's registers are scalars and one-dimensional vectors. Besides the ops here, a kernel may hold the upstream ops
of `UPSTREAM_OPS`. Each op of this dialect stands for one machine instruction.

A global address is a kernel's pointer argument plus an i64 byte offset. A shared address is an i32 byte offset into
the workgroup's shared memory, which starts on a 1024-byte boundary. Every access is aligned to its own size.
"""

from trilith.dialect.simt.copies import (
    AsyncCommit,
    AsyncCopy,
    AsyncWait,
    GatherToShared,
    LoadToShared,
    LoadWait,
    SizedLoadToShared,
    TensorCopy,
)
from trilith.dialect.simt.flags import Discard, FlagRaise, FlagWait, GlobalProxyFence
from trilith.dialect.simt.kernel import Kernel, Simt
from trilith.dialect.simt.matrix import Mma, SharedAddress, WarpgroupCommit, WarpgroupFence, WarpgroupMma, WarpgroupWait
from trilith.dialect.simt.memory import (
    AtomicAdd,
    BufferLoad,
    BufferStore,
    Load,
    MatrixLoad,
    MatrixStore,
    SharedLoad,
    SharedStore,
    Store,
)
from trilith.dialect.simt.synchronization import (
    Barrier,
    GridWait,
    LaunchDependents,
    MbarrierArrive,
    MbarrierExpect,
    MbarrierInit,
    MbarrierInitFence,
    MbarrierWait,
    ProxyFence,
    TeamBarrier,
    WarpBarrier,
)
from trilith.dialect.simt.threads import (
    BlockCount,
    BlockId,
    Elect,
    ScheduleBarrier,
    SetPriority,
    SetRegisters,
    ShuffleXor,
    ThreadId,
    Uniform,
    Vote,
    WarpReduce,
)
from trilith.dialect.simt.upstream import UPSTREAM_OPS

__all__ = [
    "UPSTREAM_OPS", "AsyncCommit", "AsyncCopy", "AsyncWait", "AtomicAdd", "Barrier", "BlockCount", "BlockId",
    "BufferLoad", "BufferStore", "Discard", "Elect", "FlagRaise", "FlagWait", "GatherToShared", "GlobalProxyFence",
    "GridWait", "Kernel", "LaunchDependents", "Load", "LoadToShared", "LoadWait", "MatrixLoad", "MatrixStore",
    "MbarrierArrive", "MbarrierExpect", "MbarrierInit", "MbarrierInitFence", "MbarrierWait", "Mma", "ProxyFence",
    "ScheduleBarrier", "SetPriority", "SetRegisters", "SharedAddress", "SharedLoad", "SharedStore", "ShuffleXor",
    "Simt", "SizedLoadToShared", "Store", "TeamBarrier", "TensorCopy", "ThreadId", "Uniform", "Vote", "WarpBarrier",
    "WarpReduce", "WarpgroupCommit", "WarpgroupFence", "WarpgroupMma", "WarpgroupWait",
]  # fmt: skip
