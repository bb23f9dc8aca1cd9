"""Pipelined kernels give the right results, and are reported if any one of their synchronizing ops is dropped."""

import re
from functools import partial

import numpy as np
import pytest
import torch

from test.emulator.emulating import run_ir
from test.lowering.warp_kernels import warp_gemm
from test.lowering.warpgroup_kernels import warpgroup_attention, warpgroup_gemm
from trilith._emulator import HazardError, TensorMap
from trilith.dialect.context import mlir_context
from trilith.dialect.parsing import parse_module
from trilith.dialect.structure import name_of, walk

SYNCHRONISING = re.compile(r"simt\..*(barrier|fence|wait|commit)")


def matrices(dtype, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def bytes_of(tensor):
    return tensor.view(torch.uint8).view(-1).numpy()


def tiles_of(tensor, rows):
    return TensorMap(bytes_of(tensor), 2, tensor.shape[::-1], [2 * tensor.shape[1]], [64, rows], 128)


def warp_case(target, element):
    a, b, result = matrices({"f16": torch.half, "bf16": torch.bfloat16}[element], (256, 128), (128, 128), (256, 128))
    return warp_gemm(target, element), [*map(bytes_of, (a, b, result))], result, a.double() @ b.double().T


def gemm_case():
    a, b, result = matrices(torch.bfloat16, (256, 384), (256, 384), (256, 256))
    return warpgroup_gemm(), [tiles_of(a, 128), tiles_of(b, 256), bytes_of(result)], result, a.double() @ b.double().T


def attention_case():
    *inputs, result = matrices(torch.bfloat16, *[(640, 64)] * 4)
    exact = torch.nn.functional.scaled_dot_product_attention(*(each.double()[None] for each in inputs), is_causal=True)
    return warpgroup_attention(640), [*(tiles_of(each, 128) for each in inputs), bytes_of(result)], result, exact[0]


CASES = {
    "sm_75": partial(warp_case, "sm_75", "f16"),
    "sm_80": partial(warp_case, "sm_80", "bf16"),
    "gfx950": partial(warp_case, "gfx950", "bf16"),
    "warpgroup gemm": gemm_case,
    "warpgroup attention": attention_case,
}


def without_each(source):
    """The name of each synchronizing op, and the module without it."""

    def synchronizing(module):
        return [op for op in walk(module) if SYNCHRONISING.match(name_of(op))]

    variants = []
    with mlir_context():
        for index in range(len(synchronizing(parse_module(source)))):
            module = parse_module(source)
            op = synchronizing(module)[index]
            name = f"{name_of(op)} ({index})"
            for result, operand in zip(op.results, op.operands, strict=False):
                result.replace_all_uses_with(operand)
            op.erase()
            variants.append((name, str(module)))
    return variants


@pytest.mark.parametrize("case", CASES)
def test_results(case):
    source, arguments, result, exact = CASES[case]()
    run_ir(source, *arguments, blocks=len(result) // 128)
    assert np.linalg.norm(result.double() - exact) < 0.003 * np.linalg.norm(exact)


@pytest.mark.parametrize("case", CASES)
def test_every_synchronizing_op_is_missed(case):
    source, arguments, result, _ = CASES[case]()
    variants, unreported = without_each(source), []
    for name, variant in variants:
        try:
            run_ir(variant, *arguments, blocks=len(result) // 128)
            unreported.append(name)
        except HazardError:
            pass
    assert len(variants) >= 2
    assert not unreported
