"""The pass that raises `torch.ops.trilith.*`. It needs the ops' schemas, and so cannot stand with the other passes."""

from dataclasses import dataclass

from trilith.dialect.mlir import ir
from trilith.dialect.structure import name_of, walk
from trilith.passes.base import Pass, PassError
from trilith.passes.raising import erase_unused, join_composites

_PREFIX = "torch.trilith."


@dataclass(frozen=True)
class RaiseOperators(Pass):
    """Replaces each torch.operator "torch.trilith.*" by the composite ops that a call of it would compile."""

    name = "torch-raise-operators"

    def run(self, module: ir.Operation) -> None:
        replaced = []
        for call in [op for op in walk(module) if name_of(op) == "torch.operator"]:
            if (name := call.attributes["name"].value).startswith(_PREFIX):
                from trilith._driver.raising.calls import raise_call  # It imports torch, which takes seconds.

                try:
                    with ir.InsertionPoint(call), call.location:
                        replaced += raise_call(call, name.removeprefix(_PREFIX))
                except (TypeError, ValueError, LookupError) as error:
                    raise PassError(call, f"cannot be raised as {name}: {error}") from None
        erase_unused(replaced)
        join_composites(module)
