"""An op declares its effects, and the passes go by them."""

import pytest

from trilith.dialect import tile
from trilith.dialect.definition import Op, Result, Value
from trilith.dialect.effects import Effects
from trilith.dialect.mlir import ext
from trilith.dialect.simt import Simt


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "expected pure=True or effects=Effects.*, found neither"),
        ({"effects": Effects()}, "found neither"),
        ({"pure": True, "effects": Effects(writes="destination")}, "found both"),
        ({"effects": Effects(writes="destinaton")}, "found 'destinaton', expected an operand or a result"),
        ({"effects": Effects(reads="count")}, "found 'count', expected an operand or a result"),
    ],
)
def test_an_op_with_missing_or_wrong_effects_is_refused_as_it_is_defined(options, message):
    class Demo(ext.Dialect, name="demo"):
        pass

    with pytest.raises(TypeError, match=message):

        class Clear(Op, dialect=Demo, name="clear", **options):
            destination: Value
            count: int

    assert not Demo.operations


def test_no_op_of_a_kernel_that_gives_nothing_may_be_dropped():
    for kind in (*tile.Tile.operations, *Simt.operations):
        effects, gives = kind.declared_effects, Result in kind.declared.values()
        assert gives or effects.is_observable or effects.recursive, kind.OPERATION_NAME
