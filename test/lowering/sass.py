"""Reading the machine code that ptxas makes."""

import re
import subprocess
import tempfile
from pathlib import Path

import networkx

from trilith.lowering.nvidia.ptxas import find_ptxas, run_ptxas


def sass_flow(ptx, target):
    """A graph of the instructions, by their numbers, with an edge to each that may run next."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(run_ptxas(ptx, target).cubin)
        listing = subprocess.check_output([Path(find_ptxas()).with_name("nvdisasm"), "-c", cubin.name], text=True)
    instructions, labels = [], {}
    for label, instruction in re.findall(r"(?m)^(\.L\w+):|\*/\s+(.*);", listing):
        if label:
            labels[label] = len(instructions)
        else:
            instructions.append(instruction)
    graph = networkx.DiGraph()
    graph.add_nodes_from((number, {"text": text}) for number, text in enumerate(instructions))
    for number, text in enumerate(instructions[:-1]):
        if jump := re.search(r"\bBRA\b.*`\((\.L\w+)\)", text):
            graph.add_edge(number, labels[jump[1]])
        if not re.fullmatch(r"(BRA `\S+|EXIT) *", text):
            graph.add_edge(number, number + 1)
    return graph
