"""Training that saves what the forward stages made, so that the backward pass need not make it again.

What is saved is for the backward kernels alone. In f16 its tiles are in units, which are saved beside them.
"""

from trilith.dialect.fields import WIDE, Axis, Count, Flag, Result, Tensor
from trilith.dialect.kda import base
from trilith.dialect.kda.backward import ChunkBackward
from trilith.dialect.kda.base import CHUNK, HV, ROWS, B, K, N, T, V
from trilith.dialect.kda.chunked import C, Carrying, Chunk
from trilith.dialect.spec import Declaration

SAVED_TILES = (
    *("queries", "read_keys", "write_keys"),
    *("scores", "solver", "remainder", "inverse"),
    *("decays", "states", "updates"),
)


def _count_chunks(op: Declaration) -> int:
    length = op.size(T)
    count: int = op.size(B) * ((length + CHUNK - 1) // CHUNK) if op.cu_seqlens is None else length // CHUNK + op.size(N)
    return count


_CHUNKS = Axis("chunk count", dynamic=True, least=0, size=_count_chunks)
_KEYS, _PAIRS, _VALUES = ((*ROWS, width) for width in (K, C, V))
_STATES, _DECAYS, _UNITS, _FIRST_DECAYS = (_CHUNKS, HV, V, K), (_CHUNKS, HV, K), (_CHUNKS, HV), (N, HV, K)


class _Tiles(Declaration):
    queries = read_keys = write_keys = Tensor(_KEYS)
    scores = solver = remainder = inverse = Tensor(_PAIRS, like="queries")
    decays, states, updates = Tensor(_DECAYS, WIDE), Tensor(_STATES, like="queries"), Tensor(_VALUES, like="queries")


class _Units(Declaration):
    query_norms = top_strengths = state_units = update_units = Tensor(_UNITS, WIDE)
    first_decays = Tensor(_FIRST_DECAYS, WIDE)


class SavingChunk(
    Chunk,
    name="kda.saving_chunk",
    torch="kda_saving_chunk",
    reference="forward:saving_attention",
    backward="kda.saved_chunk_backward",
):
    """`kda.chunk`, which also gives what `kda.saved_chunk_backward` reads: the results of `kda.save`."""

    saves = Flag(default=False, only="call")
    queries = read_keys = write_keys = Result(_KEYS, like="q", when="saves")
    scores = solver = remainder = inverse = Result(_PAIRS, like="q", when="saves")
    decays = Result(_DECAYS, WIDE, when="saves")
    states, updates = (Result(axes, like="q", when="saves") for axes in (_STATES, _VALUES))
    query_norms = top_strengths = state_units = update_units = Result(_UNITS, WIDE, when="saves")
    first_decays = Result(_FIRST_DECAYS, WIDE, when="saves")


class SavedChunkBackward(
    _Units, _Tiles, ChunkBackward, name="kda.saved_chunk_backward", torch="kda_saved_chunk_backward"
):
    """What `kda.chunk_backward` gives, bit for bit, from the results of `kda.saving_chunk`."""


class _Passing(_Tiles, Carrying):
    """An op that gives its tiles back as they are. It launches nothing."""

    cu_seqlens = base.PACKING
    head_gate_group = Count(0, default=0)
    new_queries, new_read_keys, new_write_keys = (Result(like=name) for name in SAVED_TILES[:3])
    new_scores, new_solver, new_remainder, new_inverse = (Result(like=name) for name in SAVED_TILES[3:7])
    new_decays, new_states, new_updates = (Result(like=name) for name in SAVED_TILES[7:])


class Save(_Passing, name="kda.save"):
    """Lets the results of `kda.prepare` and `kda.scan` leave the function as kernels have them, with their units.

    Units that the tiles do not have are left unwritten. For normalised queries and keys under one gate for each head,
    `head_gate_group` may say how many value heads share their keys, so that the tiles may have a shorter form.
    `kda.restore` must then say the same.
    """

    query_norms = top_strengths = state_units = update_units = Result(_UNITS, WIDE)
    first_decays = Result(_FIRST_DECAYS, WIDE)


class Restore(_Units, _Passing, name="kda.restore"):
    """The reverse of `kda.save`. `resumes` says that the scan had an initial state."""

    resumes = Flag(default=False)
