"""From confidence logits to the chance that a whole prefix is accepted."""

from collections.abc import Callable

from trilith.dialect import dspark
from trilith.language.arithmetic import LOG2_E, Expr, clamp, exp2, lift, where
from trilith.lowering.host import KernelScope


def survivals(
    op: dspark.Admission | dspark.ConfidenceSurvival,
    kernel: KernelScope,
    positions: Expr,
    logit_at: Callable[[int], Expr],
) -> tuple[Expr, Expr]:
    """Each element's survival, and that of the position before it.

    Every element multiplies its own prefix from left to right. A parallel scan would round otherwise, and could put a
    draft ahead of the one that it follows.
    """
    temperatures = None if op.temperatures is None else kernel.buffer(op.temperatures)
    own = before = lift(1.0)
    for position in range(op.survival.type.shape[1]):
        if temperatures is not None:
            factor = -LOG2_E / temperatures.read(position)
        else:
            factor = lift(-LOG2_E / (op.fixed_temperatures[position] if op.fixed_temperatures else 1.0))
        chance = clamp(1.0 / (exp2(logit_at(position) * factor) + 1.0), 0.0, 1.0)  # which takes a NaN to 0
        before, own = where(positions >= position, own, before), where(positions >= position, own * chance, own)
    return own, before
