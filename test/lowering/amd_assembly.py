"""Reading the assembly that LLVM finally gives for gfx950."""

import re

import networkx

from test.lowering.loops import innermost_cycles, innermost_loops, text_of
from trilith.lowering.amd.assembly import basic_blocks

_DIRECT_LOAD = r"(?m) lds$|^global_load_lds"


def flow(assembly):
    """A graph of the basic blocks, by their numbers, with an edge to each that may run next."""
    graph = networkx.DiGraph()
    for number, (instructions, successors) in enumerate(basic_blocks(assembly)):
        graph.add_node(number, text="\n".join(instructions))
        graph.add_edges_from((number, successor) for successor in successors)
    return graph


def mnemonics(assembly):
    return {line.split()[0] for block in basic_blocks(assembly) for line in block.instructions}


def _prefetches(text):
    return "v_mfma" in text and re.search(_DIRECT_LOAD, text)


def prefetching_loops(assembly):
    """The text of each innermost loop among those that both multiply and load straight into LDS."""
    return innermost_loops(flow(assembly), _prefetches)


def usual_steps(assembly):
    """The same, less the blocks that a step may branch around and that only compute: masks, and lazy rescaling."""
    graph = flow(assembly)

    def is_usual(block, loop):
        rest = graph.subgraph(loop - {block})
        avoidable = any("v_mfma" in text_of(graph, cycle) for cycle in networkx.simple_cycles(rest))
        return not avoidable or re.search(r"v_mfma|ds_|_load|_store", graph.nodes[block]["text"])

    loops = innermost_cycles(graph, _prefetches)
    return [text_of(graph, [block for block in loop if is_usual(block, loop)]) for loop in loops]


def counted_waits(text):
    """How many loads each wait leaves in flight."""
    return {int(count) for count in re.findall(r"vmcnt\((\d+)\)", text)}
