"""Whatever IR a tile pass is given, it succeeds or gives a diagnostic. Any other exception is a fault of the pass."""

import re
from functools import cache

import numpy as np
import pytest

from test.lowering.small_kernels import write
from trilith.dialect import tile
from trilith.dialect.context import mlir_context
from trilith.dialect.errors import CompileError
from trilith.dialect.parsing import located_errors, parse_module
from trilith.dialect.structure import ops_of
from trilith.dialect.targets import TARGETS
from trilith.language.arithmetic import loop
from trilith.language.tiles import Multiplier, Ring, convert, iota, reduce
from trilith.lowering.composite_to_tile import CompositeToTile
from trilith.lowering.host import Workgroup
from trilith.lowering.pipeline import run_stage
from trilith.lowering.simt import TileToSimt
from trilith.passes.base import Pass, run_passes
from trilith.passes.tile.allocate import Allocate
from trilith.passes.tile.infer_layouts import InferLayouts
from trilith.passes.tile.pipeline_rings import PipelineRings
from trilith.passes.tile.synchronize import Synchronize

PASSES = [InferLayouts(), PipelineRings(), Allocate(), Synchronize(), TileToSimt()]
KERNELS = {"roles": ("sm_90a", 40), "tma": ("sm_90a", 0), "cp.async": ("sm_80", 0), "registers": ("sm_75", 0)}


def transformed(source, passes, run=run_passes):
    with mlir_context(), located_errors():
        module = parse_module(source)
        run(module, passes)
        return module.get_asm(assume_verified=True)


@cache
def after(kernel, count):
    """A small kernel's IR after the first `count` passes."""
    target, producer_registers = KERNELS[kernel]
    multiply = Multiplier("wgmma" if producer_registers else TARGETS[target].warp_mma)

    def body(item, result, x):
        ring, a = Ring(2, (16, 16), x.element), x.gather(iota((64, 1), 0), 0, 16)
        with loop(0, x.size(0), 16) as row:
            ring.fill(x.box([row, 0], [16, 16]))
            product = multiply(a, ring.consume().T).wait()
            ring.release()
            result.box([row, 0], [64, 16]).store(convert((product - reduce(product, "max", 0)).to(x.element)))

    arrays = [np.empty((64, 16), np.float16)] * 2
    return transformed(write(body, target, arrays, Workgroup(4, producer_registers), 1), PASSES[:count])


def assert_no_faults(attempts):
    """`attempts` gives a description, a source and passes."""
    found, refused = [], 0
    for description, source, passes in attempts:
        try:
            transformed(source, passes)
        except CompileError:
            refused += 1
        except Exception as error:
            found.append(f"{description}: {error!r}")
    assert refused
    assert not found, "\n".join(found)


@pytest.mark.parametrize("kernel", KERNELS)
def test_passes_out_of_order(kernel):
    def attempts():
        for done in range(len(PASSES) + 1):
            for first, step in enumerate(PASSES):
                yield f"{step.name} and the rest, after {done} passes", after(kernel, done), PASSES[first:]
            yield f"composite-to-tile after {done} passes", after(kernel, done), [CompositeToTile(), *PASSES]

    assert_no_faults(attempts())


def damaged(source):
    """The source with one attribute set to an odd number, one op without results gone, or one layout gone."""
    for match in {match[0]: match for match in re.finditer(r"(\w+) = (-?\d+) : i64", source)}.values():
        for number in (-2, 0, 3, 4096):
            yield f"{match[1]} = {number}", source[: match.start(2)] + str(number) + source[match.end(2) :]
    for match in re.finditer(r'^ *("tile\.\w+")[^{\n]*(\{.*\}.*)?\n', source, re.MULTILINE):
        yield f"no {match[1]}", source.replace(match[0], "", 1)
    for layout in sorted(set(re.findall(r", #tile\.\w+<.*?>>", source))):
        yield f"no{layout[1:]}", source.replace(layout, "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "done"), [("roles", 0), ("roles", 2), ("roles", 4), ("cp.async", 1), ("cp.async", 3)]
)
def test_damaged_ir(kernel, done):
    assert_no_faults((*each, PASSES[done:]) for each in damaged(after(kernel, done)))


class Misname(Pass):
    name = "misname"

    def run(self, module):
        ops_of(module, tile.Mma)[0].instruction = "unknown"


@pytest.mark.parametrize("rest", [[], [InferLayouts()]], ids=["last", "before a pass that it breaks"])
def test_a_stage_names_the_rule_that_a_pass_broke(rest):
    with pytest.raises(CompileError, match=r"<input>:\d+:\d+: error: 'tile.mma' op .* found 'unknown'"):
        transformed(after("cp.async", 0), [Misname(), *rest], run_stage)
