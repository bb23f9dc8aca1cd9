"""An op declares its effects, and the passes go by them."""

import pytest

from trilith.dialect.definition import Op, Value
from trilith.dialect.effects import Effects
from trilith.dialect.mlir import ext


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
