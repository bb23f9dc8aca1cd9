"""Tiles on their way from the forward function to the backward one. In f16 their units go with them."""

from trilith.dialect import kda
from trilith.dialect.definition import Value
from trilith.dialect.scalars import element_info
from trilith.lowering.host import Host, allocate
from trilith.lowering.kda.chunk_units import attach_beside, buffer_beside
from trilith.lowering.kda.chunks import Chunks
from trilith.lowering.kda.first_decays import FirstDecays
from trilith.lowering.kda.undecayed import Undecayed
from trilith.lowering.rules import lowers

_UNITS = {"query_norms": "queries", "top_strengths": "solver", "state_units": "states", "update_units": "updates"}


@lowers(kda.Save)
def save(op: kda.Save, host: Host) -> list[Value]:
    chunks, firsts = Chunks(op.queries, op.cu_seqlens), FirstDecays.beside(host, op.decays)
    found = ((getattr(op, name), buffer_beside(host, getattr(op, tiles))) for name, tiles in _UNITS.items())
    units = [allocate(result.type, [chunks.count]) if buffer is None else buffer for result, buffer in found]
    return [*_tiles(op), *units, firsts.buffer if firsts else allocate(op.first_decays.type, [chunks.sequences])]


@lowers(kda.Restore)
def restore(op: kda.Restore, host: Host) -> list[Value]:
    if element_info(op.queries.type).lacks_range:
        for name, tiles in _UNITS.items():
            attach_beside(host, getattr(op, name), getattr(op, tiles))
        if op.resumes:
            firsts = FirstDecays(Chunks(op.queries, op.cu_seqlens), op.first_decays, None, has_initial_states=True)
            firsts.attach(host, op.decays)
            firsts.attach(host, op.states)
    if undecayed := Undecayed.for_restore(op, host):
        undecayed.attach(host, op.decays)
    return _tiles(op)


def _tiles(op: kda.Save | kda.Restore) -> list[Value]:
    return [getattr(op, name) for name in kda.SAVED_TILES]
