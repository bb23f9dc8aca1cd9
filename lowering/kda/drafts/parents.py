"""From each token's first child and next sibling to its parent. One warp walks through one tree."""

from trilith.dialect import kda
from trilith.dialect.definition import Value
from trilith.dialect.layout import next_power_of_two
from trilith.language.arithmetic import Variable, loop, where
from trilith.language.tiles import as_index, full, iota, reduce
from trilith.lowering.donation import destination
from trilith.lowering.host import Host, Workgroup, size
from trilith.lowering.kda.drafts.sequences import ROOT
from trilith.lowering.rules import lowers


@lowers(kda.TreeParents)
def tree_parents(op: kda.TreeParents, host: Host) -> list[Value]:
    out, count = destination(op, op.parents, [size(op.first_child, 0)], host), op.parents.type.shape[1]
    shape = 1, next_power_of_two(count)
    with host.kernel("kda_tree_parents", Workgroup(1), size(out, 0)) as kernel:
        links = kernel.buffer(op.first_child), kernel.buffer(op.next_sibling)
        tokens, parents = iota(shape, 1), Variable(full(shape, ROOT))
        with loop(0, count, carry=[parents]) as token:
            own = reduce(where(tokens == token, parents, ROOT), "max")
            for link, parent in zip(links, (token, own), strict=True):
                is_linked = (tokens == as_index(link.read(kernel.item, token))) & (tokens > token)
                parents.set(where(is_linked, parent, parents))
        kernel.buffer(out).box([kernel.item, 0], shape).store(parents.to(out.type.element_type))
    return [out]
