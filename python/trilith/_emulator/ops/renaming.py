"""The `vector` ops, which only rename registers, and so may be applied to those that a wgmma is still writing."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from trilith._emulator.lockstep import Step
from trilith._emulator.ops.arithmetic import Function, apply
from trilith._emulator.program import Node
from trilith._emulator.values import Array, Marked, as_marked, spread


def _broadcast(node: Node) -> Function:
    count = node.result_types[0].count
    if node.operand_types[0].count == count:
        return lambda value: value.reshape(count, -1)
    return lambda value: value.reshape(1, -1).repeat(count, axis=0)


def _extract(node: Node) -> Function:
    (position,) = node.attributes["static_position"]
    return lambda value: value[position]


def _from_elements(node: Node) -> Function:
    def stack(*elements: Array) -> Array:
        threads = max(map(len, elements))
        return np.array([spread(element, threads) for element in elements])

    return stack


def _shuffle(node: Node) -> Function:
    return _selector(tuple(node.attributes["mask"]), node.operand_types[0].count)


@lru_cache(maxsize=4096)
def _selector(positions: tuple[int, ...], split: int) -> Function:
    """Takes the elements at `positions` of two vectors laid end to end, the first of which has `split`."""
    mask, start = np.array(positions), positions[0]
    is_run = (np.diff(mask) == 1).all()
    selection = slice(start, start + len(mask)) if is_run else mask
    if mask.max() < split:
        return (lambda first, second: first[selection]) if is_run else (lambda first, second: first.take(mask, axis=0))

    def shuffle(first: Array, second: Array) -> Array:
        threads = max(first.shape[1], second.shape[1])
        return np.concatenate([spread(first, threads), spread(second, threads)])[selection]

    return shuffle


RENAMINGS: dict[str, Callable[[Node], Function]] = {
    "vector.broadcast": _broadcast,
    "vector.extract": _extract,
    "vector.from_elements": _from_elements,
    "vector.shuffle": _shuffle,
}


def rename(node: Node, may_be_marked: bool) -> Step:
    function = RENAMINGS[node.name](node)
    if not may_be_marked:
        return apply(node, function)

    def with_marks(*operands: Array | Marked) -> Marked:
        marked = [as_marked(operand) for operand in operands]
        return Marked(function(*[each.data for each in marked]), function(*[each.marks for each in marked]))

    return apply(node, with_marks)
