"""What follows from an op's declaration, and what keeps the layers apart."""

import subprocess
import sys
from graphlib import TopologicalSorter

import pytest

from trilith.dialect import kda
from trilith.dialect.context import mlir_context
from trilith.dialect.fields import Operand, Result
from trilith.dialect.spec import DECLARATIONS

FORWARD_OPS = {each for each in DECLARATIONS.values() if each.backward_name}


def test_declarations_import_neither_torch_nor_mlir():
    code = "import sys, trilith.dialect.kda; assert not {'torch', 'torch_mlir'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_no_modules_import_each_other_in_a_cycle():
    import grimp  # A host that runs only the GPU's tests need not have it.

    graph = grimp.build_graph("trilith", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)


@pytest.mark.parametrize("forward", sorted(FORWARD_OPS, key=str), ids=lambda each: each.op_name)
def test_a_backward_op_can_be_filled_by_name(forward):
    backward, saving = forward.backward_op(), forward.saving_op()
    cotangents = {f"d_{name}" for name, spec in forward.specs.items() if isinstance(spec, Result)}
    needed = {name for name, spec in backward.specs.items() if not isinstance(spec, Result)}
    addends = {name for name in needed if name.endswith("addend") and backward.specs[name].optional}
    assert needed - addends <= saving.specs.keys() | cotangents
    assert all(isinstance(saving.specs[name], Operand) for name in backward.differentiated())


def test_an_ir_op_is_an_instance_of_its_declaration_and_of_no_other():
    with mlir_context():
        assert issubclass(kda.ChunkBackward.op_class, kda.Chunked)
        assert not issubclass(kda.ChunkBackward.op_class, kda.Chunk)
