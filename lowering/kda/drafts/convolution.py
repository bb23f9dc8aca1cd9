"""The convolution over drafts. A workgroup takes some channels of one sequence, and loads a block of tokens at a time.

A state is its token's latest ancestors. In a chain they are at hand, and in a tree they are loaded again.
"""

from trilith.dialect import kda
from trilith.dialect.definition import Value
from trilith.dialect.scalars import f32
from trilith.language.arithmetic import Expr, Operand, Variable, loop, where
from trilith.language.tiles import stripe
from trilith.lowering.donation import destination, take_over
from trilith.lowering.host import Host, size
from trilith.lowering.kda.chunks import Chunks
from trilith.lowering.kda.convolution.taps import Taps, advance
from trilith.lowering.kda.convolution.update import clear_outside
from trilith.lowering.kda.drafts.schedules import for_convolution
from trilith.lowering.kda.drafts.sequences import Drafts, assert_entries
from trilith.lowering.kda.drafts.windows import FORMS
from trilith.lowering.rules import lowers


@lowers(kda.ConvolveDrafts)
def convolve_drafts(op: kda.ConvolveDrafts, host: Host) -> list[Value]:
    chunks, (_, channels, length) = Chunks(op.x, op.cu_seqlens), op.cache.type.shape
    schedule = for_convolution(host.target, op.draft_count, length, op.form)
    width, tiles = schedule.width, -(-channels // schedule.width)
    results = [destination(op, op.y, [size(op.x, 0), size(op.x, 1)], host), take_over(op, "states", host)]
    assert_entries(op, chunks)

    with host.kernel("kda_convolve_drafts", schedule.workgroup, chunks.sequences * tiles) as kernel:
        drafts, channel = Drafts(op, kernel, chunks, kernel.item // tiles), kernel.item % tiles * width
        strip, taps = _Strip(op, drafts, channel, width), Taps(kernel, op, channel, width)
        out, window = kernel.buffer(results[0], 2), [Variable(strip.held(column)) for column in range(length)]
        states = FORMS[op.form if window else "channels_last"](op, kernel, drafts, channel, window)
        with loop(0, drafts.length, schedule.tokens, carry=window) as first:
            tokens = [first + number for number in range(schedule.tokens)]
            for token, x in [(each, strip.row(op.x, each)) for each in tokens]:
                before = window if op.parents is None else strip.ancestors(token)
                y = taps.output([*before, x])
                if op.residual is not None:
                    y += strip.row(op.residual, token)
                box = out.box([drafts.span.first + token, channel], [1, width], {0: drafts.span.stop})
                box.store(where(drafts.is_real, y, 0.0).to(out.element))
                states.store(token, [*before, x][1:])
                advance(window, [strip.rounded(x)])
        states.finish()
        if op.cu_seqlens is not None:
            clear_outside(out, drafts.span, kernel.number(chunks.sequences), channel, width)
    return results


class _Strip:
    """`width` channels of one sequence, as rows of f32."""

    def __init__(self, op: kda.ConvolveDrafts, drafts: Drafts, channel: Expr, width: int) -> None:
        self._op, self._drafts, self._channel, self._width = op, drafts, channel, width

    def row(self, x: Value, token: Expr) -> Expr:
        return stripe(self._drafts.tokens(x, token, 1, [self._channel], [self._width]).load()).to(f32())

    def held(self, column: Operand) -> Expr:
        """Of the pool's state."""
        box = self._drafts.buffer(self._op.cache).box([self._drafts.slot, self._channel, column], [1, self._width, 1])
        return stripe(box.load((1, self._width))).to(f32())

    def rounded(self, row: Expr) -> Expr:
        """A token as a state holds it."""
        element = self._op.states.type.element_type
        return row if element == self._op.x.type.element_type else row.to(element).to(f32())

    def ancestors(self, token: Expr) -> list[Expr]:
        """The state that the token follows."""
        rows, length = list[Expr](), self._op.cache.type.shape[2]
        for _ in range(length):
            token = self._drafts.parent(token)
            rows.insert(0, where(token < 0, self.held(token + length), self.rounded(self.row(self._op.x, token))))
        return rows
