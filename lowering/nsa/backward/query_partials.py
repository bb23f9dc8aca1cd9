"""The gradient of the queries with the keys outermost. A partial is one block's term of it."""

from trilith.dialect import nsa
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import f32
from trilith.language.arithmetic import Variable
from trilith.lowering.host import Host
from trilith.lowering.nsa.backward.statistics import Statistics
from trilith.lowering.nsa.branch import Heads, store_sum
from trilith.lowering.nsa.keys_outermost.choosers import Choosers
from trilith.lowering.nsa.keys_outermost.division import Division
from trilith.lowering.nsa.keys_outermost.partials import Partials
from trilith.lowering.nsa.keys_outermost.slabs import Slabs
from trilith.lowering.nsa.keys_outermost.visits import visiting
from trilith.lowering.nsa.schedules import PartialSchedule


def queries_by_keys(
    op: nsa.SelectedBackward, host: Host, schedule: PartialSchedule, division: Division, statistics: Value, dq: Value
) -> None:
    heads, width, multiply = Heads.of(op), schedule.key_width, schedule.multiply
    # What the keys have in common cancels only between blocks, so a term can pass the range of f16 when dq does not.
    element = f32() if isinstance(heads.element, ir.F16Type) else heads.element
    slabs = Slabs(op, division, schedule.slab_bytes, width, element)
    choosers = Choosers(host, op, slabs, schedule.chunk_rows)
    partials = Partials(heads, slabs, choosers, width, schedule.run)

    with visiting("nsa_selected_dq_partials", host, op, schedule, choosers) as visit:
        queries, d_outputs = visit.gather(op.q, width), visit.gather(op.d_output, schedule.value_width)
        packed = visit.gather_fields(statistics)
        query, d_output, fields = (ring.consume() for ring in (queries, d_outputs, packed))
        pending = multiply(query, visit.keys.T), multiply(d_output, visit.values.T)
        rows, (scores, d_probabilities) = Statistics.unpack(fields.load(), axis=1), [each.wait() for each in pending]
        queries.release()
        d_outputs.release()
        d_scores = Variable(rows.score_gradients(rows.probabilities(scores, op.scale), d_probabilities))
        visit.hide(d_scores, 0.0)
        partials.store(visit, multiply(d_scores.to(heads.element), visit.keys).wait() * op.scale)
        packed.release()  # So small a tile comes through registers, and the next one is stored here.

    with partials.merging("nsa_selected_dq_merge", host) as (kernel, merged, listed):
        total = partials.sum(partials.load(kernel, listed))
        addend = None if op.dq_addend is None else kernel.buffer(op.dq_addend, 2)
        store_sum(merged, kernel.buffer(dq, 2), total, 1.0, addend, None)
