import pytest
import torch

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def captured(function, device):
    """On a GPU, each call replays a graph. `function` runs once first, so its batch should be all padding."""
    function()
    if device == "cpu":
        return function
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = function()
    return lambda: graph.replay() or output
