"""The gradients of a chunk's inputs, in one kernel: through the states, through its pairs, and through the transforms.

Nothing between these steps leaves the chip.
"""

from contextlib import nullcontext

from trilith.dialect import kda
from trilith.dialect.definition import Value
from trilith.dialect.kda import CHUNK
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import f32
from trilith.language.arithmetic import Variable, loop, when
from trilith.language.tiles import (
    full,
)
from trilith.lowering.host import Host, allocate, size
from trilith.lowering.kda.backward import transforms
from trilith.lowering.kda.backward.by_channel import ByChannel
from trilith.lowering.kda.backward.by_head import ByHead
from trilith.lowering.kda.backward.padding import clear_padding
from trilith.lowering.kda.backward.place import Place, columns
from trilith.lowering.kda.backward.schedules import for_inputs
from trilith.lowering.kda.backward.through_states import SCANNED
from trilith.lowering.kda.chunk_units import beside
from trilith.lowering.kda.chunks import Chunks
from trilith.lowering.kda.first_decays import FirstDecays
from trilith.lowering.kda.units import Unit
from trilith.lowering.rules import lowers


@lowers(kda.InputsBackward)
def inputs_backward(op: kda.InputsBackward, host: Host) -> list[Value]:
    schedule, chunks = for_inputs(host.target, op), Chunks(op.q, op.cu_seqlens)
    (_, _, key_heads, width), heads, channels = op.q.type.shape, op.beta.type.shape[2], schedule.pairs.channels
    # A gate for each head leaves registers to sum dq and dk over the value heads that share them. With no producer,
    # the rings would have to last through that loop, and there is no room for them beside the other tiles.
    sums_groups = op.has_head_gate and width <= channels and schedule.workgroup.producer_registers
    members = heads // key_heads if sums_groups else 1
    # A workgroup can finish dq and dk only if it sees all that they are summed over.
    finishes = heads == key_heads * members and not (op.normalize and width > channels)
    types = {name: getattr(op, name).type for name in ("q", "k", "v", "g", "beta") if getattr(op, name) is not None}
    types |= {} if finishes else dict.fromkeys("qk", ir.RankedTensorType.get([*op.beta.type.shape, width], f32()))
    gradients = {name: allocate(type_, [size(op.q, 0), size(op.q, 1)]) for name, type_ in types.items()}
    shares, groups = transforms.allocate_shares(op, chunks.count), heads // members

    with host.kernel("kda_inputs_backward", schedule.workgroup, chunks.count * groups) as kernel:
        span, first = chunks.chunk(kernel, kernel.item // groups), kernel.item % groups * members
        blocks = 2 * CHUNK // schedule.pairs.block if members > 1 else 0
        sums = [Variable(full(schedule.pairs.shape, 0.0)) for _ in range(blocks)]
        with loop(first, first + members, carry=sums) if sums else nullcontext(first) as head:
            place = Place(kernel, span.first, span.stop, head, heads)
            chunk = (ByHead if op.has_head_gate else ByChannel)(
                op, schedule, place, span.number, gradients | shares, finishes
            )
            with when(span.first < span.stop, carry=sums):
                found = {name: beside(host, kernel, getattr(op, name)) for name in SCANNED}
                units = {name: Unit(each.read(span.number, head) if each else None) for name, each in found.items()}
                firsts = FirstDecays.beside(host, op.states)
                undecayed = firsts.undecayed_rows(kernel, span) if firsts else None
                if isinstance(chunk, ByHead):
                    chunk.write(units, undecayed, sums, head == first + (members - 1) if sums else None)
                else:
                    chunk.write(units, undecayed)
            with when(span.first >= span.stop), columns(width, channels) as column:
                chunk.store_shares(dict.fromkeys(shares, full((1, channels), 0.0)), column)
    if not finishes:
        gradients |= {name: transforms.finish_keys(host, op, getattr(op, name), gradients[name]) for name in "qk"}
    clear_padding(host, op.cu_seqlens, list(gradients.values()))
    return [*gradients.values(), *transforms.sum_shares(host, op, shares)]
