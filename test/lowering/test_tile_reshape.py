"""Reshaping a tile."""

import pytest

import trilith
from test.lowering.small_kernels import as_accumulator, check, integers, on_every_target
from trilith.language.tiles import iota, reduce, reshape


@on_every_target
def test_reshape_keeps_row_major_order(backend):
    def formula(tile, other):
        numbers = reshape(iota((64, 32), 1), (16, 128)).to(tile.element)
        return reduce(reshape(as_accumulator(backend, tile), (16, 128)) * reshape(other, (16, 128)) + numbers, "sum")

    tile, other, numbers = integers(64, 32), integers(2048, 1), sum(range(32)) * 4
    check(
        backend, formula, (tile.reshape(16, 128) * other.reshape(16, 128)).sum(1, keepdims=True) + numbers, tile, other
    )


def test_reshape_keeps_the_number_of_elements():
    source = """module attributes {trilith.stage = "tile", trilith.target = "sm_80"} {
      "tile.kernel"() ({
        %0 = "tile.iota"() {axis = 0} : () -> tensor<8x8xi32>
        %1 = "tile.reshape"(%0) : (tensor<8x8xi32>) -> tensor<4x8xi32>
      }) {sym_name = "k", warps = 1, producer_registers = 0, resident = 1, shared_bytes = 0} : () -> ()
    }"""
    with pytest.raises(trilith.CompileError, match="cannot make 4x8 from 8x8"):
        trilith.compile(source)
