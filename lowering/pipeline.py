"""The stages of compilation, and the passes that lead from each to the next.

The IR is all that a stage hands on, so a module of any stage can be printed, parsed and taken the rest of the way.
"""

from collections.abc import Callable, Sequence

from trilith.dialect.definition import trusting
from trilith.dialect.errors import CompileError
from trilith.dialect.families import family_modules
from trilith.dialect.mlir import ir
from trilith.dialect.packing import pack
from trilith.dialect.parsing import diagnostic_at, located_errors
from trilith.dialect.structure import STAGE_ATTRIBUTE, TARGET_ATTRIBUTE
from trilith.dialect.targets import ALL_TARGETS, find_target
from trilith.passes.base import Pass, run_passes

# Each step imports its own passes, so that IR which starts late or stops early does not pay for the others.


def _to_tile(target: str) -> Sequence[Pass | str]:
    from trilith.lowering.composite_to_tile import CompositeToTile
    from trilith.passes.differentiate import DropDetach
    from trilith.passes.tile.fuse import Fuse
    from trilith.passes.tile.join import Join

    pipelines = family_modules("trilith.passes.{}.pipeline")
    return [
        DropDetach(),
        *(step for each in pipelines for step in each.BEFORE_CSE),
        "canonicalize,cse",
        *(step for each in pipelines for step in each.AFTER_CSE),
        CompositeToTile(target=target),
        Join(),
        Fuse(),
        "canonicalize,cse",
    ]


def _to_scheduled(target: str) -> Sequence[Pass | str]:
    from trilith.passes.tile.allocate import Allocate
    from trilith.passes.tile.infer_layouts import InferLayouts
    from trilith.passes.tile.pipeline_rings import PipelineRings
    from trilith.passes.tile.synchronize import Synchronize

    return [InferLayouts(), PipelineRings(), "canonicalize,cse", Allocate(), Synchronize()]


def _to_simt(target: str) -> Sequence[Pass | str]:
    from trilith.lowering.simt import TileToSimt

    return [TileToSimt(), "cse"]  # canonicalize would make vector ops that a simt kernel may not hold


def _to_llvm(target: str) -> Sequence[Pass | str]:
    from trilith.lowering.simt_to_llvm import SimtToLlvm

    return [SimtToLlvm()]


_STEPS: dict[str, Callable[[str], Sequence[Pass | str]]] = {
    "tile": _to_tile,
    "scheduled": _to_scheduled,
    "simt": _to_simt,
    "llvm": _to_llvm,
}
STAGES = ("composite", *_STEPS)


def stage_of(module: ir.Operation) -> str:
    """The stage that the module names. One that names none is composite."""
    return _stated(module, STAGE_ATTRIBUTE, STAGES) or STAGES[0]


def choose_target(module: ir.Operation, target: str | None) -> str:
    """The target to compile for: the one asked for, the one that the module names, or both if they agree."""
    stated = _stated(module, TARGET_ATTRIBUTE, tuple(ALL_TARGETS))
    if stated is None and stage_of(module) != STAGES[0]:
        raise _error(module, f"a module of the {stage_of(module)} stage needs the attribute '{TARGET_ATTRIBUTE}'")
    chosen = find_target(stated if target is None else target).name
    if stated not in (None, chosen):
        raise _error(module, f"target: found {chosen}, expected {stated}, for which this IR is written")
    return chosen


def lower(module: ir.Operation, stage: str, target: str | None = None) -> None:
    """Rewrites the module until it is of `stage`, inside `mlir_context()`. A failure raises a CompileError."""
    start, end = STAGES.index(stage_of(module)), STAGES.index(stage)
    if end < start:
        raise _error(module, f"found IR of the {STAGES[start]} stage, expected {stage} or an earlier one")
    for reached in STAGES[start + 1 : end + 1]:
        with located_errors():
            run_stage(module, _STEPS[reached](choose_target(module, target)))


def run_stage(module: ir.Operation, passes: Sequence[Pass | str]) -> None:
    """Like `run_passes`, but verifies kernels only at the end, since that takes longer than most passes.

    A failure may come from a rule broken earlier, so the passes then run again with every check, to name that rule.
    """
    untouched, verified = module.clone(ip=False).operation, None
    try:
        for step in passes:
            if stage_of(module) == STAGES[0]:
                if verified != (verified := pack(module)):  # Most passes are another family's, and change nothing.
                    module.verify()  # A kernel's body relies on its op's rules.
            elif isinstance(step, str):
                with trusting():
                    module.verify()  # An upstream pass would crash on IR that breaks MLIR's rules.
            run_passes(module, [step], verify=False)
        module.verify()
        return
    except Exception as error:
        failure = error
    run_passes(untouched, passes)
    raise failure


def _stated(module: ir.Operation, name: str, choices: Sequence[str]) -> str | None:
    if name not in module.attributes:
        return None
    found = module.attributes[name]
    if not isinstance(found, ir.StringAttr) or found.value not in choices:
        raise _error(module, f"'{name}': found {found}, expected one of {', '.join(choices)}")
    return str(found.value)


def _error(module: ir.Operation, message: str) -> CompileError:
    return CompileError(diagnostic_at(module.location, message))
