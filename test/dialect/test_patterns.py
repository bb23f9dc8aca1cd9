"""Rewrite patterns, run by MLIR's walk driver."""

import pytest

from trilith.dialect import tile
from trilith.dialect.context import mlir_context
from trilith.dialect.mlir import ir
from trilith.passes.rewriting import apply_patterns


def test_an_error_in_a_pattern_reaches_the_caller():
    def broken(op: tile.Fence, rewriter):
        raise KeyError("from the pattern")

    with mlir_context():
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            tile.Fence()
        with pytest.raises(KeyError, match="from the pattern"):
            apply_patterns(module.operation, broken)
