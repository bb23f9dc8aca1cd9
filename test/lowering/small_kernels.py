"""Running a body, written with the tile builder, as a program of one kernel."""

import numpy as np
import torch

import trilith
from test.backends import EMULATORS, GPUS, on
from trilith.dialect.context import mlir_context
from trilith.dialect.mlir import ir
from trilith.dialect.printing import print_module
from trilith.dialect.targets import TARGETS
from trilith.language.tiles import Multiplier, full
from trilith.lowering.host import Host, Workgroup, index

ELEMENTS = {np.float16: "f16", np.float32: "f32", np.int32: "i32", np.int64: "i64"}

on_every_target = on(*EMULATORS, *GPUS, quick=True)
on_hopper = on(*(backend for backend in (*EMULATORS, *GPUS) if backend.target == "sm_90a"), quick=True)


def write(body, target, arrays, workgroup, items):
    """The tile IR of a program that hands `body` a buffer for each array. Their first axes are dynamic."""
    types = [f"memref<{'x'.join(['?', *map(str, each.shape[1:]), ELEMENTS[each.dtype.type]])}>" for each in arrays]
    names = [f"%x{number}" for number in range(len(arrays))]
    arguments = (f'{name}: {type_} {{trilith.name = "{name[1:]}"}}' for name, type_ in zip(names, types, strict=True))
    with mlir_context():
        module = ir.Operation.parse(f"""
            module attributes {{trilith.stage = "tile", trilith.target = "{target}"}} {{
              func.func @main({", ".join(arguments)}) -> {types[0]} {{ return %x0 : {types[0]} }}
            }}""").operation
        function = module.regions[0].blocks[0].operations[0]
        block = function.regions[0].blocks[0]
        with ir.InsertionPoint(block.operations[0]), Host(function).kernel("body", workgroup, index(items)) as kernel:
            body(kernel.item, *map(kernel.buffer, block.arguments))
        return print_module(module)


def _run(backend, body, arrays, items=1, warps=4, **workgroup):
    program = trilith.compile(write(body, backend.target, arrays, Workgroup(warps, **workgroup), items))
    tensors = [torch.tensor(np.ascontiguousarray(each), device=backend.device) for each in arrays]
    program(*tensors)
    return [each.cpu().numpy() for each in tensors]


def run(backend, body, *arrays, **options):
    """Runs `body(item, *buffers)` on copies of the arrays, and gives those as the kernel left them."""
    with backend.selected():
        return _run(backend, body, arrays, **options)


def check(backend, formula, expected, *inputs, **options):
    """Checks that `formula`, given each input whole as a tile, makes exactly the tile `expected`.

    Gives the emulator's statistics, or None on a GPU.
    """

    def body(item, result, *buffers):
        tiles = [buffer.box([0, 0], each.shape).load() for buffer, each in zip(buffers, inputs, strict=True)]
        result.box([0, 0], expected.shape).store(formula(*tiles))

    with backend.selected() as statistics:
        found, *_ = _run(backend, body, [np.full_like(expected, 77), *inputs], **options)
    np.testing.assert_array_equal(found, expected)
    return statistics


def integers(*shape, dtype=np.float32, limit=8, seed=0):
    """Small whole numbers, whose sums and products are exact in any order."""
    return np.random.default_rng([seed, *shape]).integers(-limit, limit + 1, shape).astype(dtype)


def warp_multiplier(backend, column_warps=1):
    return Multiplier(TARGETS[backend.target].warp_mma, column_warps)


def as_accumulator(backend, tile):
    """The same f32 tile, laid out as a product's result."""
    (rows, columns), half = tile.shape, ir.F16Type.get()
    return warp_multiplier(backend)(full((rows, 32), 0.0).to(half), full((32, columns), 0.0).to(half), tile).wait()
