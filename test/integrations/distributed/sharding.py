"""Runs an op on DTensors and in one process, and compares the two."""

import functools
from contextlib import nullcontext

import torch
from torch.distributed import get_world_size
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import trilith.distributed
from trilith._torch.accuracy import relative_error

BATCH, TOKENS, HEADS, WHOLE = Shard(0), Shard(1), Shard(2), Replicate()
EXACT = 1e-12  # in float64


@functools.cache
def mesh(dimensions=1):
    return init_device_mesh("cpu", (get_world_size(),) if dimensions == 1 else (2, get_world_size() // 2))


def spread(tensor, *placements):
    """Every rank has made the same tensor, so nothing is sent."""
    return distribute_tensor(tensor.detach(), mesh(len(placements)), placements, src_data_rank=None)


def sharded(arguments, names, *placements):
    return arguments | {name: spread(arguments[name], *placements) for name in names if name in arguments}


def whole(tree):
    return tree_map_only(DTensor, DTensor.full_tensor, tree)


def results_and_gradients(op, arguments):
    """By name, each as a whole tensor. Every float argument gets a gradient, and every float result starts one."""
    floats = {name: each for name, each in arguments.items() if torch.is_tensor(each) and each.is_floating_point()}
    leaves = {name: each.detach().requires_grad_() for name, each in floats.items()}
    results = [each for each in tree_leaves(op(**arguments | leaves)) if each is not None]
    found = {f"result {number}": each for number, each in enumerate(whole(results))}
    generator = torch.Generator().manual_seed(1)
    outputs = [each for each in found.values() if each.requires_grad]
    weights = [torch.randn(each.shape, generator=generator).half().to(each.dtype) for each in outputs]
    gradients = torch.autograd.grad(outputs, list(leaves.values()), weights)
    return found | dict(zip(leaves, whole(gradients), strict=True))


def assert_as_in_one_process(op, arguments, target=None, tolerance=EXACT, on_ranks=None):
    """With a target the ranks run its kernels. The one process always runs the reference in float64."""
    with trilith.emulate(target) if target else nullcontext() as run:
        found = results_and_gradients(on_ranks or op, arguments)
    exact = tree_map_only(
        torch.Tensor, lambda each: each.double() if each.is_floating_point() else each, whole(arguments)
    )
    expected = results_and_gradients(op, exact)
    assert found.keys() == expected.keys()
    errors = {name: relative_error(found[name], expected[name]) for name in expected}
    assert max(errors.values()) <= tolerance, errors
    assert not target or run.instructions
