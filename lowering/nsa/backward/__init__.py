"""A branch's backward pass: the rows' statistics, then dq by tiles of queries, then dk and dv by tiles of keys.

Forming the scores twice spares atomic adds, and so every sum has a fixed order.
"""

from trilith.dialect import nsa
from trilith.dialect.definition import Value
from trilith.language.arithmetic import Expr
from trilith.lowering.host import Host, size
from trilith.lowering.nsa import key_ranges
from trilith.lowering.nsa.backward.keys import keys_along, keys_by_lists
from trilith.lowering.nsa.backward.queries import queries_along, queries_by_lists
from trilith.lowering.nsa.backward.statistics import row_statistics
from trilith.lowering.nsa.branch import check_lengths
from trilith.lowering.nsa.repeats import drop_repeats
from trilith.lowering.rules import lowers


@lowers(nsa.WindowBackward)
def window_backward(op: nsa.WindowBackward, host: Host) -> list[Value]:
    check_lengths(op, size(op.k, 1))
    return _along("nsa_window", op, host, key_ranges.window(op.window), pooled=False)


@lowers(nsa.CompressedBackward)
def compressed_backward(op: nsa.CompressedBackward, host: Host) -> list[Value]:
    check_lengths(op, Expr(op.key_length))
    return _along("nsa_compressed", op, host, key_ranges.entries(op), pooled=True)


def _along(name: str, op: nsa.BranchBackward, host: Host, reach: key_ranges.Reach, pooled: bool) -> list[Value]:
    statistics, d_gate = row_statistics(op, host, pooled)
    dq = queries_along(f"{name}_dq", op, host, statistics, reach, pooled)
    return [dq, *keys_along(name, op, host, statistics, reach, pooled), d_gate]


@lowers(nsa.SelectedBackward)
def selected_backward(op: nsa.SelectedBackward, host: Host) -> list[Value]:
    check_lengths(op, size(op.k, 1))
    drop_repeats(op, host)
    statistics, d_gate = row_statistics(op, host, pooled=False)
    return [queries_by_lists(op, host, statistics), *keys_by_lists(op, host, statistics), d_gate]
