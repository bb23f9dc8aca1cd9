"""The loops of machine code, from a graph of its basic blocks. Each node has its instructions as `text`."""

import networkx


def innermost_loops(graph, is_wanted):
    """The text of each loop that is wanted, and that holds no other such loop."""

    def within(nodes):
        for loop in networkx.strongly_connected_components(graph.subgraph(nodes)):
            text = "\n".join(graph.nodes[number]["text"] for number in sorted(loop))
            if (len(loop) > 1 or graph.has_edge(*loop, *loop)) and is_wanted(text):
                entries = {number for number in loop if not loop.issuperset(graph.predecessors(number))}
                yield from list(within(loop - (entries or {min(loop)}))) or [text]

    return list(within(graph.nodes))


def main_loops(graph):
    """The innermost of those that multiply matrices or, if none does, of all."""
    return innermost_loops(graph, lambda text: "mma" in text.lower() or "mfma" in text) or innermost_loops(graph, bool)
