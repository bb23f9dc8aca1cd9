"""The `tile` dialect: one workgroup's program on whole tiles.

As a kernel body is written it has a sequential meaning, with no layouts and no barriers. Scheduling adds layouts to
its types, and the ops of `scheduled.py`. Bodies are written with `trilith.language.tiles`.
"""

from trilith.dialect.tile.bound import Bound
from trilith.dialect.tile.compute import (
    Broadcast,
    Concat,
    Convert,
    Fold,
    Iota,
    NarrowingOp,
    Reduce,
    Scan,
    Slice,
    Splat,
    Stripe,
    Transpose,
    storage_of,
)
from trilith.dialect.tile.flags import AwaitFlag, Discard, RaiseFlag, Ticket
from trilith.dialect.tile.hints import Rematerialize, ScheduleBarrier, Uniform, Unsigned
from trilith.dialect.tile.matrix import Mma, Wait
from trilith.dialect.tile.memory import UNPLACED, Alloc, Copy, Gather, Load, Merge, Size, Store, StoreOp, View, view_of
from trilith.dialect.tile.overlap import AdmitNext, AwaitPrevious
from trilith.dialect.tile.parts import LoadPart, Pick
from trilith.dialect.tile.pipeline import Consume, Produce, Release, Ring, RingOp, ring_of
from trilith.dialect.tile.reshape import Reshape
from trilith.dialect.tile.scatter import AtomicAdd, IndexedOp, Lookup, Scatter
from trilith.dialect.tile.scheduled import (
    Arrive,
    AsyncCopy,
    Await,
    Barrier,
    CopyWait,
    EmptyCopy,
    Fence,
    Mbarriers,
    Slot,
    TensorCopy,
)
from trilith.dialect.tile.strided import LoadStrided, StoreStrided
from trilith.dialect.tile.structure import (
    WARPGROUP,
    Kernel,
    Launch,
    ProgramCount,
    ProgramId,
    Role,
    Team,
    Teams,
    all_teams,
    kernel_of,
    team_of,
    teams_of,
    warps_of,
)
from trilith.dialect.tile.types import Tile

__all__ = [
    "UNPLACED",
    "WARPGROUP",
    "AdmitNext",
    "Alloc",
    "Arrive",
    "AsyncCopy",
    "AtomicAdd",
    "Await",
    "AwaitFlag",
    "AwaitPrevious",
    "Barrier",
    "Bound",
    "Broadcast",
    "Concat",
    "Consume",
    "Convert",
    "Copy",
    "CopyWait",
    "Discard",
    "EmptyCopy",
    "Fence",
    "Fold",
    "Gather",
    "IndexedOp",
    "Iota",
    "Kernel",
    "Launch",
    "Load",
    "LoadPart",
    "LoadStrided",
    "Lookup",
    "Mbarriers",
    "Merge",
    "Mma",
    "NarrowingOp",
    "Pick",
    "Produce",
    "ProgramCount",
    "ProgramId",
    "RaiseFlag",
    "Reduce",
    "Release",
    "Rematerialize",
    "Reshape",
    "Ring",
    "RingOp",
    "Role",
    "Scan",
    "Scatter",
    "ScheduleBarrier",
    "Size",
    "Slice",
    "Slot",
    "Splat",
    "Store",
    "StoreOp",
    "StoreStrided",
    "Stripe",
    "Team",
    "Teams",
    "TensorCopy",
    "Ticket",
    "Tile",
    "Transpose",
    "Uniform",
    "Unsigned",
    "View",
    "Wait",
    "all_teams",
    "kernel_of",
    "ring_of",
    "storage_of",
    "team_of",
    "teams_of",
    "view_of",
    "warps_of",
]  # fmt: skip
