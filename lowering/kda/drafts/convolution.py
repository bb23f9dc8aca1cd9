"""The convolution over drafts. A workgroup takes some channels of one sequence, and loads a block of tokens at a time.

A state is its token's latest ancestors. In a chain they are the tokens at hand, and in a tree they are loaded again.
"""

from trilith.dialect import kda
from trilith.dialect.definition import Value
from trilith.dialect.scalars import f32
from trilith.language.arithmetic import Expr, loop, where
from trilith.language.tiles import admit_next, stripe
from trilith.lowering.donation import destination, take_over
from trilith.lowering.host import Host, size
from trilith.lowering.kda.chunks import Chunks
from trilith.lowering.kda.convolution.taps import Taps
from trilith.lowering.kda.convolution.update import clear_outside
from trilith.lowering.kda.drafts.schedules import for_convolution
from trilith.lowering.kda.drafts.sequences import Drafts
from trilith.lowering.kda.drafts.windows import FORMS, State, Windows
from trilith.lowering.rules import lowers


@lowers(kda.ConvolveDrafts)
def convolve_drafts(op: kda.ConvolveDrafts, host: Host) -> list[Value]:
    chunks, (_, channels, length) = Chunks(op.x, op.cu_seqlens), op.cache.type.shape
    schedule = for_convolution(host.target, op.draft_count, length, op.form, op.parents is not None)
    width, tiles = schedule.width, -(-channels // schedule.width)
    y, states = destination(op, op.y, [size(op.x, 0), size(op.x, 1)], host), take_over(op, "states", host)
    chunks.assert_entries(op, "cache" if op.slots is None else "slots", "rows", "parents")

    with host.kernel("kda_convolve_drafts", schedule.workgroup, chunks.sequences * tiles) as kernel:
        admit_next()
        drafts, channel = Drafts(op, kernel, chunks, kernel.item // tiles), kernel.item % tiles * width
        strip, taps, out = _Strip(op, drafts, channel, width), Taps(kernel, op, channel, width), kernel.buffer(y, 2)
        windows = (FORMS[op.form] if length else Windows)(op, kernel, drafts, channel, width)
        with loop(0, drafts.length, schedule.tokens) as first:
            inputs, outputs = strip.inputs(first, schedule.tokens), []
            for number, rows in enumerate(inputs):
                result = taps.output(rows)
                outputs.append(result if op.residual is None else result + strip.row(op.residual, first + number))
            for number, result in enumerate(outputs):
                box = out.box([drafts.span.first + first + number, channel], [1, width], {0: drafts.span.stop})
                box.store(where(drafts.is_real, result, 0.0).to(out.element))
            windows.store(first, [rows[1:] for rows in inputs])
        windows.finish()
        if op.cu_seqlens is not None:
            clear_outside(out, drafts.span, kernel.number(chunks.sequences), channel, width)
    return [y, states]


class _Strip:
    """`width` channels of one sequence, as rows of f32."""

    def __init__(self, op: kda.ConvolveDrafts, drafts: Drafts, channel: Expr, width: int) -> None:
        self._op, self._drafts, self._channel, self._width = op, drafts, channel, width
        self._length = op.cache.type.shape[2]

    def inputs(self, first: Expr, count: int) -> list[State]:
        """For each of the tokens from `first` on, the state that it follows and then itself."""
        tokens = [self.row(self._op.x, first + number) for number in range(count)]
        if self._op.parents is not None:
            return [[*self._ancestors(first + number), x] for number, x in enumerate(tokens)]
        chain = [self._held(first - back) for back in range(self._length, 0, -1)] + list(map(self._rounded, tokens))
        return [[*chain[number : number + self._length], x] for number, x in enumerate(tokens)]

    def row(self, x: Value, token: Expr) -> Expr:
        return stripe(self._drafts.tokens(x, token, 1, [self._channel], [self._width]).load()).to(f32())

    def _ancestors(self, token: Expr) -> State:
        rows = list[Expr]()
        for _ in range(self._length):
            token = self._drafts.parent(token)
            rows.insert(0, self._held(token))
        return rows

    def _held(self, token: Expr) -> Expr:
        """As a state holds it. The tokens before the first are in the pool."""
        cache, corner = self._drafts.buffer(self._op.cache), [self._drafts.slot, self._channel, token + self._length]
        pooled = stripe(cache.box(corner, [1, self._width, 1]).load((1, self._width))).to(f32())
        return where(token < 0, pooled, self._rounded(self.row(self._op.x, token)))

    def _rounded(self, row: Expr) -> Expr:
        element = self._op.cache.type.element_type
        return row if element == self._op.x.type.element_type else row.to(element).to(f32())
