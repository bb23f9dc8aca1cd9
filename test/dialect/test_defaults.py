"""Attributes with defaults."""

from trilith.dialect import tile
from trilith.dialect.context import mlir_context
from trilith.dialect.parsing import parse_module
from trilith.dialect.structure import ops_of

SPELLED_OUT = """module attributes {trilith.target = "sm_80"} {
  "tile.kernel"() ({
  ^bb0:
  }) {sym_name = "k", warps = 4, producer_registers = 0, resident = 2, shared_bytes = 0} : () -> ()
}"""


def test_an_op_holds_an_attribute_only_while_it_differs_from_its_default():
    with mlir_context():
        kernel = tile.Kernel("k", 4, resident=1, shared_bytes=16)
        assert set(kernel.attributes) == {"sym_name", "warps", "shared_bytes"}
        kernel.resident, kernel.shared_bytes = 3, 0
        assert set(kernel.attributes) == {"sym_name", "warps", "resident"}
        assert (kernel.producer_registers, kernel.resident, kernel.shared_bytes) == (0, 3, 0)


def test_text_may_spell_defaults_out():
    with mlir_context():
        module = parse_module(SPELLED_OUT)
        (kernel,) = ops_of(module, tile.Kernel)
        assert set(kernel.attributes) == {"sym_name", "warps", "resident"}
        assert str(kernel.all_attributes()["shared_bytes"]) == "0 : i64"
