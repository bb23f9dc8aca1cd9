"""The forward pass. A partial is a query's attention over one block, and a softmax over their lses weighs them."""

from trilith.dialect import nsa
from trilith.dialect.layout import next_power_of_two
from trilith.dialect.scalars import f32
from trilith.language.arithmetic import fma, where
from trilith.language.tiles import concat, convert, full, part
from trilith.lowering.host import Host
from trilith.lowering.nsa.branch import Epilogue, Heads, Results
from trilith.lowering.nsa.keys_outermost.choosers import Choosers
from trilith.lowering.nsa.keys_outermost.division import Division
from trilith.lowering.nsa.keys_outermost.partials import Partials, by_place
from trilith.lowering.nsa.keys_outermost.slabs import Slabs
from trilith.lowering.nsa.keys_outermost.visits import visiting
from trilith.lowering.nsa.schedules import PartialSchedule
from trilith.lowering.nsa.softmax import HIDDEN, OnlineSoftmax


def attend_by_keys(
    op: nsa.SelectedAttention, host: Host, schedule: PartialSchedule, division: Division, results: Results
) -> None:
    heads, width, multiply = Heads.of(op), schedule.value_width, schedule.multiply
    slabs = Slabs(op, division, schedule.slab_bytes, width, heads.element)
    choosers = Choosers(host, op, slabs, schedule.chunk_rows)
    partials, partial_lses = Partials(heads, slabs, choosers, width, schedule.run), by_place(slabs, heads, 1, f32())

    with visiting("nsa_selected_partials", host, op, schedule, choosers) as visit:
        queries, softmax = visit.gather(op.q, schedule.key_width), OnlineSoftmax(schedule.rows, width, op.scale)
        scores = softmax.scores(multiply(queries.consume(), visit.keys.T).wait())
        queries.release()
        visit.hide(scores, HIDDEN)
        probabilities = softmax.update(scores)[0] * softmax.normaliser()
        attention = multiply(probabilities.to(heads.element), visit.values)
        visit.places.vectors(visit.kernel.buffer(partial_lses), 1).store(softmax.lse())
        partials.store(visit, attention.wait())

    with partials.merging("nsa_selected_merge", host) as (kernel, rows, listed):
        column, table = (rows.tokens * rows.heads, 1), kernel.buffer(partial_lses, 2)
        epilogue, softmax = Epilogue(kernel, op, results, rows), OnlineSoftmax(column[0], width, 1.0)
        lses = [where(each >= 0, table.gather(each, 0, 1), HIDDEN) for each in listed]
        loaded = partials.load(kernel, listed)
        if op.forced is not None:
            forced = convert(rows.vectors(kernel.buffer(op.forced, 2), width).load())
            lses.append(rows.column(kernel.buffer(op.forced_lse, 2)))
        together, _ = softmax.update(concat(lses + [full(column, HIDDEN)] * (next_power_of_two(len(lses)) - len(lses))))
        weights = [part(together, (0, slot), column) for slot in range(len(lses))]
        softmax.weighted.set(partials.sum(loaded, weights))
        if op.forced is not None:
            softmax.weighted.set(fma(forced.to(f32()), weights[-1], softmax.weighted))
        epilogue.finish(softmax)
