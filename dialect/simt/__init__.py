"""The `simt` dialect: one thread's program.

A thread's registers are scalars and one-dimensional vectors. Besides the ops here, a kernel may hold the upstream ops
of `UPSTREAM_OPS`. Each op of this dialect stands for one machine instruction.

A global address is a kernel's pointer argument plus an i64 byte offset. A shared address is an i32 byte offset into
the workgroup's shared memory, which starts on a 1024-byte boundary. Every access is aligned to its own size.
"""

from trilith.dialect.simt.ops import *  # noqa: F403
