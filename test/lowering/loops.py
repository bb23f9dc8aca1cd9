"""The loops of machine code, from a graph of its basic blocks. Each node has its instructions as `text`."""

import networkx


def text_of(graph, nodes):
    return "\n".join(graph.nodes[number]["text"] for number in sorted(nodes))


def innermost_cycles(graph, is_wanted):
    """The blocks of each loop whose text is wanted, and that holds no other such loop."""

    def within(nodes):
        for loop in networkx.strongly_connected_components(graph.subgraph(nodes)):
            if (len(loop) > 1 or graph.has_edge(*loop, *loop)) and is_wanted(text_of(graph, loop)):
                entries = {number for number in loop if not loop.issuperset(graph.predecessors(number))}
                yield from list(within(loop - (entries or {min(loop)}))) or [loop]

    return list(within(graph.nodes))


def innermost_loops(graph, is_wanted):
    """The text of each."""
    return [text_of(graph, loop) for loop in innermost_cycles(graph, is_wanted)]


def main_loops(graph):
    """The innermost of those that multiply matrices or, if none does, of all."""
    return innermost_loops(graph, lambda text: "mma" in text.lower() or "mfma" in text) or innermost_loops(graph, bool)
