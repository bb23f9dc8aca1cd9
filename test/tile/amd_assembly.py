"""Reading the assembly that LLVM finally gives for gfx950."""

import re
from itertools import pairwise

import networkx


def _lines(assembly):
    """The labels and the instructions."""
    lines = (line.strip() for line in assembly.partition(".Lfunc_end")[0].splitlines())
    return [line for line in lines if re.match(r"\.LBB\w+:|[a-z]\w+( |$)", line)]


def _flow(assembly):
    """A graph of the basic blocks, by their numbers, with an edge to each that may run next."""
    blocks = [[]]
    for before, line in pairwise(["", *_lines(assembly)]):
        if line.startswith(".") or before.startswith(("s_branch", "s_cbranch", "s_endpgm")):
            blocks.append([])
        blocks[-1].append(line)
    graph = networkx.DiGraph()
    graph.add_nodes_from((number, {"text": "\n".join(block)}) for number, block in enumerate(blocks))
    labels = {block[0].partition(":")[0]: number for number, block in enumerate(blocks)}
    for number, (*_, last) in enumerate(blocks):
        if jump := re.match(r"s_c?branch\w* (\.LBB\w+)", last):
            graph.add_edge(number, labels[jump[1]])
        if number + 1 < len(blocks) and not last.startswith(("s_branch", "s_endpgm")):
            graph.add_edge(number, number + 1)
    return graph


def mnemonics(assembly):
    return {line.split()[0] for line in _lines(assembly) if not line.startswith(".")}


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
