"""A list of blocks is a set. Kernels that go slot by slot would count a repeated block twice, so they get a copy."""

from trilith.dialect.layout import next_power_of_two
from trilith.dialect.nsa import DISTINCT, Scoring
from trilith.dialect.structure import producer
from trilith.language.arithmetic import Variable, ceil_div, loop, minimum, where
from trilith.language.tiles import iota
from trilith.lowering.host import Host, Workgroup, size
from trilith.lowering.nsa.branch import allocate_like

_MOST_COLUMNS = 32
_ELEMENTS_A_LANE = 8


def drop_repeats(op: Scoring, host: Host) -> None:
    """Gives the op lists with -1 in each slot that repeats an earlier one. Those that a kernel chose have none."""
    given = op.block_indices
    *_, groups, slots = given.type.shape
    if producer(given) is not None or DISTINCT in op.attributes or slots == 1:
        return
    columns = min(next_power_of_two(slots), _MOST_COLUMNS)
    rows, column_tiles = host.target.lanes * _ELEMENTS_A_LANE // columns, -(-slots // columns)
    distinct, items = (
        allocate_like(given, given),
        ceil_div(size(given, 0) * size(given, 1) * groups, rows) * column_tiles,
    )
    with host.kernel("nsa_drop_repeats", Workgroup(warps=1), items) as kernel:
        lists, row, first = (
            kernel.buffer(given, 3),
            kernel.item // column_tiles * rows,
            kernel.item % column_tiles * columns,
        )
        blocks = Variable(lists.box([row, first], [rows, columns]).load())
        with loop(0, minimum(first + columns, slots) - 1, carry=[blocks]) as slot:
            earlier = lists.box([row, slot], [rows, 1]).load()
            blocks.set(where((blocks == earlier) & (iota((rows, columns), 1) > slot - first), -1, blocks))
        kernel.buffer(distinct, 3).box([row, first], [rows, columns]).store(blocks)
    op.operands[list(op.operands).index(given)] = distinct
