"""The work on a chunk that needs no state. One workgroup serves one chunk of one value head."""

from dataclasses import replace

from trilith.dialect import kda
from trilith.dialect.definition import Value
from trilith.dialect.kda import CHUNK
from trilith.dialect.scalars import element_info, f32
from trilith.dialect.structure import users
from trilith.language.arithmetic import Expr, Variable, lift, loop, when, where
from trilith.language.tiles import Shared, coalesce, full, iota, rematerialize
from trilith.lowering.host import Host, allocate, size
from trilith.lowering.kda.blocks import by_blocks
from trilith.lowering.kda.by_head import by_head
from trilith.lowering.kda.channels import Channels
from trilith.lowering.kda.chunk_units import allocate_beside, solver_unit, stay_between_kernels
from trilith.lowering.kda.chunks import Chunks
from trilith.lowering.kda.decay import SQUARE, fine_type
from trilith.lowering.kda.first_decays import FirstDecays
from trilith.lowering.kda.halves import by_halves, fits_halves
from trilith.lowering.kda.handover import Handover
from trilith.lowering.kda.inputs import strength
from trilith.lowering.kda.rounds import by_rounds
from trilith.lowering.kda.schedules import for_prepare
from trilith.lowering.kda.staging import shared
from trilith.lowering.kda.triangles import unit_inverse
from trilith.lowering.kda.undecayed import Undecayed
from trilith.lowering.kda.units import Unit, peak
from trilith.lowering.rules import lowers


@lowers(kda.Prepare)
def prepare(op: kda.Prepare, host: Host) -> list[Value]:
    chunks, (_, heads, width) = Chunks(op.q, op.cu_seqlens), op.decays.type.shape
    schedule = for_prepare(host.target, op.q.type.element_type, width, op.has_head_gate)
    results = {}
    for name in ("queries", "read_keys", "write_keys", "scores", "solver", "decays", "inverse", "remainder"):
        result = getattr(op, name)
        sizes = [chunks.count] if name == "decays" else [size(op.q, 0), size(op.q, 1)]
        results[name] = allocate(result.type, sizes) if users(result) else None
    query_norms = top_strengths = firsts = None
    if element_info(op.q.type).lacks_range and stay_between_kernels(*op.results):
        query_norms = allocate_beside(host, chunks, heads, results["queries"])
        top_strengths = allocate_beside(host, chunks, heads, results["solver"])
        if firsts := FirstDecays.for_prepare(op, chunks):
            firsts.attach(host, results["decays"])
    if undecayed := Undecayed.for_prepare(op, host):
        undecayed.attach(host, results["decays"])
    if handover := Handover.for_prepare(op, host, 0 if undecayed else schedule.scans_beside, results.values()):
        handover.attach(host, results["decays"])

    with host.kernel("kda_prepare", schedule.workgroup, chunks.count * heads) as kernel:
        if handover:
            span, head = handover.place(kernel)
        else:  # Last chunks first, so that the scan finds its first ones in the L2 cache.
            span, head = chunks.chunk(kernel, kernel.number(chunks.count) - 1 - kernel.item // heads), None
        with when(span.stop > span.first):
            head = kernel.item % heads if head is None else head
            chunk = Channels(op, schedule, kernel, span, head, results, lift(0), query_norms, undecayed)
            if firsts:
                firsts.store(chunk.gates, span)
                chunk = replace(chunk, undecayed_rows=firsts.undecayed_rows(kernel, span))
            _prepare(chunk, top_strengths)
        if handover:
            handover.flags.raise_(kernel, kernel.item)
    return [old if new is None else new for old, new in zip(op.results, results.values(), strict=True)]


def _prepare(chunk: Channels, top_strengths: Value | None) -> None:
    op, element, schedule = chunk.op, chunk.element, chunk.schedule
    sums = _summed_pairs(chunk) if op.q.type.shape[3] > schedule.channels else None
    betas, chunk = chunk.scalars(op.beta), chunk if sums else chunk.fetching()
    # To wait for beta here costs nothing once all else is on its way, and spares a register.
    early = shared(strength(betas, op.beta_form)) if "g" in chunk.rings else None
    scores, overlaps = sums or _pairs(chunk)
    if not sums and (early or fits_halves(op)):
        rematerialize()  # or earlier addresses would stay in the registers that the inverse needs
    strengths = early or shared(strength(betas, op.beta_form))
    chunk.store("scores", coalesce(scores.to(element)))
    inverse = unit_inverse(schedule, overlaps * -strengths.T.load(), fine_type(element))
    solver = inverse * (_solver_unit(chunk, strengths, top_strengths).inverse * strengths.load())
    remainder = solver - solver.to(element).to(f32())
    for name, tile in (("solver", solver), ("inverse", inverse), ("remainder", remainder)):
        if chunk.results[name] is not None:
            chunk.store(name, coalesce(tile.to(element)))


def _solver_unit(chunk: Channels, strengths: Shared, buffer: Value | None) -> Unit:
    if buffer is None:
        return Unit()
    top = peak(where(iota((1, CHUNK), 1) < chunk.tokens, strengths.load(), 0.0))
    chunk.kernel.buffer(buffer).box([chunk.span.number, chunk.head], [1, 1]).store(top)
    return solver_unit(top)


def _pairs(chunk: Channels) -> tuple[Expr, Expr]:
    """The scores, and the decayed products of keys with keys, which lie below the diagonal.

    Each way to find them also stores the decays, and the decayed queries and keys.
    """
    if chunk.op.has_head_gate:
        return by_head(chunk)
    if fits_halves(chunk.op):
        return by_halves(chunk)
    return by_blocks(chunk) if chunk.schedule.in_blocks else by_rounds(chunk)


def _summed_pairs(chunk: Channels) -> tuple[Expr, Expr]:
    """For a head that has several tiles of channels."""
    chunk = replace(chunk, schedule=replace(chunk.schedule, in_blocks=False)).with_norms_of_all()
    scores, overlaps = Variable(full(SQUARE, 0.0)), Variable(full(SQUARE, 0.0))
    parked = shared(scores) if chunk.schedule.scores_in_shared else None
    with loop(0, chunk.op.q.type.shape[3], chunk.schedule.channels, carry=[scores, overlaps]) as column:
        rematerialize()
        more_scores, more_overlaps = _pairs(replace(chunk, column=column).fetching())
        overlaps.set(overlaps + more_overlaps)
        if parked is None:
            scores.set(scores + more_scores.to(f32()))
        else:
            parked.store(parked.load() + more_scores.to(f32()))
    rematerialize()
    return scores if parked is None else parked.load(), overlaps
