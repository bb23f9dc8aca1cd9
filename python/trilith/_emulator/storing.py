"""Kernels as JSON values, from which the emulator runs them without MLIR. Saved programs hold them."""

import functools
from typing import Any

import numpy as np

from trilith._emulator.hazards import Site
from trilith._emulator.kernel import Kernel
from trilith._emulator.program import Node, Program, Region
from trilith._emulator.values import Array, Type
from trilith.dialect.targets import ALL_TARGETS

# Other names of ops, which saved programs may hold.
_ALIASES = {
    "simt.keep": "simt.schedule_barrier",
    "simt.wgmma": "simt.warpgroup_mma",
    **{f"simt.wgmma_{step}": f"simt.warpgroup_{step}" for step in ("fence", "commit", "wait")},
}


def describe(packed: str) -> list[Any]:
    """The kernels of a module at the simt stage, as the compiler packed it."""
    from trilith._emulator.reading import read_programs  # MLIR is slow to import.

    return [_store_program(program) for program in read_programs(packed, packed=True)]


def restore(described: list[Any]) -> dict[str, Kernel]:
    return {stored["name"]: Kernel(_restore_program(stored)) for stored in described}


def _store_program(program: Program) -> Any:
    files: dict[str, int] = {}
    return vars(program) | {
        "target": program.target.name,
        "argument_types": _store_types(program.argument_types),
        "body": _store_region(program.body, files),
        "registers": [None if each is None else _store_array(each) for each in program.registers],
        "files": list(files),
    }


def _restore_program(stored: Any) -> Program:
    fields = stored | {
        "target": ALL_TARGETS[stored["target"]],
        "argument_types": _restore_types(stored["argument_types"]),
        "body": _restore_region(stored["body"], stored["files"]),
        "registers": [None if each is None else _restore_array(*each) for each in stored["registers"]],
    }
    del fields["files"]
    return Program(**fields)


def _store_region(region: Region, files: dict[str, int]) -> Any:
    nodes = [
        (
            node.name,
            node.operands,
            _store_types(node.operand_types),
            node.results,
            _store_types(node.result_types),
            node.attributes,
            [_store_region(each, files) for each in node.regions],
            files.setdefault(node.site.filename, len(files)),
            node.site.line,
        )
        for node in region.nodes
    ]
    return region.arguments, nodes, region.yielded


def _restore_region(stored: Any, files: list[str]) -> Region:
    arguments, nodes, yielded = stored
    restored = [
        Node(
            _ALIASES.get(name, name),
            operands,
            _restore_types(operand_types),
            results,
            _restore_types(result_types),
            attributes,
            [_restore_region(each, files) for each in regions],
            Site(name, files[file], line),
        )
        for name, operands, operand_types, results, result_types, attributes, regions, file, line in nodes
    ]
    return Region(arguments, restored, yielded)


def _store_types(types: list[Type]) -> str:
    """Such as "f32*4 i1"."""
    return " ".join([each.spelling for each in types])


@functools.lru_cache(maxsize=4096)
def _restore_types(stored: str) -> list[Type]:
    """Nodes share these lists."""
    return list(map(_restore_type, stored.split()))


@functools.cache
def _restore_type(stored: str) -> Type:
    element, *shape = stored.split("*")
    return Type(element, tuple(map(int, shape)))


def _store_array(array: Array) -> Any:
    """As bytes, which keep NaNs and infinities."""
    return array.dtype.name, array.shape, array.tobytes().hex()


def _restore_array(dtype: str, shape: list[int], data: str) -> Array:
    return np.frombuffer(bytes.fromhex(data), dtype).reshape(shape)
