"""Reading the assembly that LLVM finally gives for gfx950."""

import re

import networkx

from trilith.lowering.amd.assembly import basic_blocks


def _flow(assembly):
    """A graph of the basic blocks, by their numbers, with an edge to each that may run next."""
    graph = networkx.DiGraph()
    for number, (instructions, successors) in enumerate(basic_blocks(assembly)):
        graph.add_node(number, text="\n".join(instructions))
        graph.add_edges_from((number, successor) for successor in successors)
    return graph


def mnemonics(assembly):
    return {line.split()[0] for block in basic_blocks(assembly) for line in block.instructions}


def prefetching_loops(assembly):
    """The text of each innermost loop among those that both multiply and load straight into LDS."""
    graph = _flow(assembly)

    def within(nodes):
        for loop in networkx.strongly_connected_components(graph.subgraph(nodes)):
            text = "\n".join(graph.nodes[number]["text"] for number in sorted(loop))
            repeats = len(loop) > 1 or graph.has_edge(*loop, *loop)
            if repeats and "v_mfma" in text and re.search(r"(?m) lds$|^global_load_lds", text):
                entries = {number for number in loop if not loop.issuperset(graph.predecessors(number))}
                yield from list(within(loop - entries)) or [text]

    return list(within(graph.nodes))


def counted_waits(text):
    """How many loads each wait leaves in flight."""
    return {int(count) for count in re.findall(r"vmcnt\((\d+)\)", text)}
