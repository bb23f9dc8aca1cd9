"""Softmax attention, one tile of keys at a time."""

import math

from trilith.dialect.mlir import ir
from trilith.language.arithmetic import LOG2_E, Expr, Variable, exp2, fma, log, maximum, where
from trilith.language.tiles import full, reduce

HIDDEN = -math.inf


class OnlineSoftmax:
    """The running maximum, denominator and weighted sum of some rows. A loop over keys must carry `state`."""

    def __init__(self, rows: int, width: int, scale: float) -> None:
        self._scale = scale
        self._exponent = (scale if scale > 0 else 1) * LOG2_E
        self._peak = Variable(full((rows, 1), HIDDEN))  # already scaled, so that hidden keys change no bit
        self._total = Variable(full((rows, 1), 0.0))
        self.weighted = Variable(full((rows, width), 0.0))
        self.state = [self._peak, self._total, self.weighted]

    def resume(self, attention: Expr, lse: Expr) -> None:
        """Starts from the finished attention over some other keys."""
        self._peak.set(lse * LOG2_E)
        self._total.set(1.0)
        self.weighted.set(attention.to(self.weighted.element))

    def fork(self) -> "OnlineSoftmax":
        """A second softmax that has seen the same keys so far."""
        twin = OnlineSoftmax(self.weighted.shape[0], self.weighted.shape[1], self._scale)
        for theirs, ours in zip(twin.state, self.state, strict=True):
            theirs.set(ours)
        return twin

    def scores(self, products: Expr) -> Variable:
        """What to mask and pass to `weights`. A positive scale keeps the order, and so can wait for the exponent."""
        return Variable(products if self._scale > 0 else products * self._scale)

    def update(self, scores: Expr) -> tuple[Expr, Expr]:
        """The weights of these keys, and the decay that `weighted` must take before they are added."""
        peak = maximum(self._peak, reduce(scores, "max") * self._exponent)
        shift = where(peak == HIDDEN, 0.0, 0.0 - peak)
        weights = exp2(fma(scores, self._exponent, shift))
        decay = exp2(self._peak + shift)
        self._peak.set(peak)
        self._total.set(fma(self._total, decay, reduce(weights, "sum")))
        return weights, decay

    def weights(self, scores: Expr, element: ir.Type) -> Expr:
        """Rescales what has been summed so far, and gives the weights of these keys."""
        weights, decay = self.update(scores)
        self.weighted.set(self.weighted * decay)
        return weights.to(element)

    def normaliser(self) -> Expr:
        return where(self._total == 0.0, 0.0, 1.0 / self._total)

    def lse(self) -> Expr:
        return fma(self._peak, 1 / LOG2_E, log(self._total))
