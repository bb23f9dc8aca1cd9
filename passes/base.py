"""What a pass is, how it reports a failure, and how a list of passes runs."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from trilith.dialect.composite import Composite
from trilith.dialect.definition import InvalidError
from trilith.dialect.mlir import ir, passmanager
from trilith.dialect.structure import STAGE_ATTRIBUTE, name_of, outer_ops_of


class PassError(Exception):
    """Valid IR that a pass cannot take further. It reaches the user as a diagnostic at `op`."""

    def __init__(self, op: Any, message: str) -> None:
        super().__init__(f"'{name_of(op)}' op {message}")
        self.location = op.location


@dataclass(frozen=True)
class Pass:
    """A rewrite of a whole module. A subclass's fields are its options, and its docstring is its help text."""

    name: ClassVar[str]

    def run(self, module: ir.Operation) -> None:
        raise NotImplementedError


def mark_stage(module: ir.Operation, stage: str) -> None:
    """For the last pass of a stage below the composite one."""
    for op in outer_ops_of(module, Composite):
        raise PassError(op, f"has no place in the {stage} stage: run composite-to-tile first")
    module.attributes[STAGE_ATTRIBUTE] = ir.StringAttr.get(stage)


def run_passes(module: ir.Operation, passes: Iterable[Pass | str], *, verify: bool = True) -> None:
    """Runs our passes and, given as text, upstream ones, verifying after each. A failure raises ir.MLIRError."""
    manager = passmanager.PassManager("builtin.module")
    manager.enable_verifier(verify)
    bugs: list[BaseException] = []

    def add(step: Pass) -> None:
        def run(operation: ir.Operation, handle: Any) -> None:
            try:
                step.run(operation)
                return
            except PassError as error:
                error.location.emit_error(str(error))
            except InvalidError as error:
                operation.location.emit_error(f"{step.name} {error}")
            except BaseException as error:  # An exception must not unwind through MLIR, which would abort.
                bugs.append(error)
            handle.signal_pass_failure()

        manager.add(run, name=step.name, argument=step.name)

    for step in passes:
        manager.add(step) if isinstance(step, str) else add(step)
    try:
        manager.run(module)
    finally:
        if bugs:
            raise bugs[0] from None
