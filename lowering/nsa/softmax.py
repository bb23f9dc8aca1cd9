"""Softmax attention, one tile of keys at a time."""

import math

from trilith.dialect.mlir import ir
from trilith.language.arithmetic import LOG2_E, Expr, Variable, exp2, fma, log, maximum, when, where
from trilith.language.tiles import bound, full, reduce

HIDDEN = -math.inf
_LOWEST = float.fromhex("-0x1.fffffep127")  # of the finite f32
_HEADROOM = 8  # A lazy softmax's weights may reach 2 to this power, which f16 holds.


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
        twin = type(self)(self.weighted.shape[0], self.weighted.shape[1], self._scale)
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

    def rescale(self, decay: Expr) -> None:
        self.weighted.set(self.weighted * decay)

    def weights(self, scores: Expr, element: ir.Type) -> Expr:
        """Rescales what has been summed so far, and gives the weights of these keys."""
        weights, decay = self.update(scores)
        self.rescale(decay)
        return weights.to(element)

    def normaliser(self) -> Expr:
        return where(self._total == 0.0, 0.0, 1.0 / self._total)

    def lse(self) -> Expr:
        return fma(self._peak, 1 / LOG2_E, log(self._total))


class LazySoftmax(OnlineSoftmax):
    """A row's peak stays until a score passes it by the headroom, so a warp seldom has anything to rescale.

    Each row decides for itself, and so has the same bits whichever rows share its warp. Keys come through `weights`
    alone.
    """

    def __init__(self, rows: int, width: int, scale: float) -> None:
        super().__init__(rows, width, scale)
        self._peak.set(_LOWEST)  # so that a hidden score less the peak is no NaN
        self._limit = Variable(full((rows, 1), HIDDEN))  # the highest score that leaves the peak where it is
        self.state = [self._limit, *self.state]

    def resume(self, attention: Expr, lse: Expr) -> None:
        super().resume(attention, lse)
        self._limit.set((self._peak + _HEADROOM) / self._exponent)
        self._total.set(where(lse == HIDDEN, 0.0, self._total))
        self._peak.set(maximum(self._peak, _LOWEST))

    def weights(self, scores: Expr, element: ir.Type) -> Expr:
        with when(bound(scores > self._limit), carry=self.state):
            self.rescale(self._raise_peaks(scores))
        weights = exp2(fma(scores, self._exponent, -self._peak))
        self._total.set(self._total + reduce(weights, "sum"))
        return weights.to(element)

    def _raise_peaks(self, scores: Expr) -> Expr:
        """Gives the decay, which is exactly 1 for the rows that keep theirs."""
        highest = reduce(scores, "max")
        passed = highest > self._limit
        peak = where(passed, highest * self._exponent, self._peak)
        decay = exp2(self._peak - peak)
        self._peak.set(peak)
        self._limit.set(where(passed, highest + _HEADROOM / self._exponent, self._limit))
        self._total.set(self._total * decay)
        return decay
