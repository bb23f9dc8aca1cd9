"""What the back-end tests ask of machine code."""

import pytest

from test.lowering.simt_writing import compile_simt
from trilith.lowering.nvidia.ptxas import find_ptxas, run_ptxas

NVIDIA = ["sm_90a", "sm_80", "sm_75"]
GFX950 = pytest.param("gfx950", marks=pytest.mark.iree)
EVERY_TARGET = [*NVIDIA, GFX950]


def assembled(source, target):
    """The one kernel of a simt module, and the registers and spills that its target's assembler found."""
    (kernel,) = compile_simt(source)
    if target not in NVIDIA:
        return kernel, kernel
    if find_ptxas() is None:
        pytest.skip("needs ptxas")
    return kernel, run_ptxas(kernel.assembly, target)
