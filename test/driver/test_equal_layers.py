"""A graph of equal layers compiles one of them, and does the same work again for each further layer."""

import cProfile
import pstats
from collections import Counter

import pytest
import torch

import trilith
from trilith import nsa
from trilith._runtime import compiler, iree_program

pytestmark = pytest.mark.slow

LAYERS = 60
X = torch.randn(1, 8, 1, 8).half()

# As torch-mlir writes `compress(x * weight, 1)`.
HEAD = """!x = !torch.vtensor<[?,?,1,8],f16>
!w = !torch.vtensor<[8],f16>
func.func @main(%x0: !x) -> !x {
"""
LAYER = """
  %w{n} = torch.vtensor.literal(dense_resource<w{n}> : tensor<8xf16>) : !w
  %y{n} = torch.aten.mul.Tensor %x{n}, %w{n} : !x, !w -> !x
  %one{n} = torch.constant.int 1
  %none{n} = torch.constant.none
  %x{next} = torch.operator "torch.trilith.nsa_compress"(%y{n}, %none{n}, %one{n}) : (!x, !torch.none, !torch.int) -> !x
"""


def mixed(weights):
    layers = "".join(LAYER.format(n=number, next=number + 1) for number in range(len(weights)))
    blobs = ",".join(f'w{number}: "0x02000000{each.numpy().tobytes().hex()}"' for number, each in enumerate(weights))
    return f"{HEAD}{layers} return %x{len(weights)} : !x }} {{-# dialect_resources: {{ builtin: {{ {blobs} }} }} #-}}"


def signs(count):
    return torch.randn(count, 8).sign().half()


def only_kernels(count):
    def layers(x):
        for _ in range(count):
            x = nsa.compress(x, 1)
        return x

    return layers


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """Counts what an empty cache has to be filled with."""
    counts = Counter()
    monkeypatch.setenv("TRILITH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("trilith._runtime.program._programs", {})
    for module, name in (compiler, "lower_to_simt"), (compiler, "generate_code"), (iree_program, "compile_linalg"):

        def counted(*arguments, name=name, function=getattr(module, name)):  # noqa: B008
            counts[name] += 1
            return function(*arguments)

        monkeypatch.setattr(module, name, counted)
    return counts


@pytest.mark.parametrize("ordinary", ["torch", pytest.param("iree", marks=pytest.mark.iree)])
def test_each_distinct_part_is_compiled_once(compilations, ordinary):
    weights = signs(LAYERS)
    program = trilith.compile(mixed(weights), target="sm_80", ordinary=ordinary)
    assert torch.equal(program(X), X * weights.prod(0))
    assert (len(program.kernels), len(program.launches(X))) == (1, LAYERS)
    assert compilations == Counter(lower_to_simt=1, generate_code=1, compile_linalg=ordinary == "iree")


def test_equal_kernels_in_one_part_are_compiled_once():
    program = trilith.compile(only_kernels(LAYERS), X, target="sm_80")
    assert (program.ir("tile").count('"tile.kernel"'), len(program.launches(X))) == (1, LAYERS)
    assert torch.equal(program(X), X)


@pytest.mark.parametrize("source", [lambda count: mixed(signs(count)), only_kernels], ids=["mixed", "only kernels"])
def test_the_rest_is_linear(source, compilations):
    def calls(count):
        with cProfile.Profile() as profile:
            trilith.compile(source(count), X, target="sm_80")
        return pstats.Stats(profile).total_calls

    calls(2)  # which imports the compiler, and compiles the kernel
    few, more, most = map(calls, (4, 14, 24))
    assert most - more <= 1.05 * (more - few)
