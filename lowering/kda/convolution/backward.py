"""The gradients of the convolution. With g the gradient of each token's sum, which is worked out again from x:

    dx[t]       = sum over k of weight[k] * g[t + (taps - 1) - k]
    d_weight[k] = sum over t of g[t] * x[t - (taps - 1) + k]
    d_bias      = sum over t of g[t]

So the loads run taps - 1 rows ahead of the stores of dx. Each stretch leaves its share of the sums over t, and a second
kernel adds those up in a fixed order.
"""

from collections.abc import Sequence

from trilith.dialect import kda
from trilith.dialect.composite import tensor_type
from trilith.dialect.definition import Value
from trilith.dialect.layout import next_power_of_two
from trilith.dialect.scalars import element_bytes, f32
from trilith.language.arithmetic import Expr, Variable, fma, loop, minimum, when, where
from trilith.language.tiles import admit_next, full, reduce
from trilith.lowering.host import Host, Workgroup, allocate, index, runtime_assert, size
from trilith.lowering.kda.chunks import Chunks
from trilith.lowering.kda.convolution.inputs import Strip
from trilith.lowering.kda.convolution.schedules import for_backward, for_states
from trilith.lowering.kda.convolution.stretches import Stretches
from trilith.lowering.kda.convolution.taps import Taps, advance, rows_of, store_rows, weighted
from trilith.lowering.rules import lowers

_SUMMED = 64, 16  # shares and channels, which one warp loads at once


@lowers(kda.ConvolveBackward)
def convolve_backward(op: kda.ConvolveBackward, host: Host) -> list[Value]:
    chunks, sizes = Chunks(op.x, op.cu_seqlens), [size(op.x, 0), size(op.x, 1)]
    chunks.assert_state_count(op.initial_state)
    if op.d_final_state is not None:
        runtime_assert(size(op.d_final_state, 0) == chunks.sequences, "'d_final_state' must have one for each sequence")
    dx, d_weight = allocate(op.x.type, sizes), allocate(op.weight.type, [])
    d_bias = None if op.bias is None else allocate(op.bias.type, [])
    d_residual = None if op.residual is None else allocate(op.residual.type, sizes)
    _sum_shares(host, _token_gradients(op, host, dx, d_residual), d_weight, d_bias)
    d_initial_state = None if op.initial_state is None else _state_gradient(op, host, chunks)
    return [each for each in (dx, d_weight, d_bias, d_residual, d_initial_state) if each is not None]


class _Sums:
    """The gradient of each tap's weight so far, and then that of the bias if there is one."""

    def __init__(self, taps: int, has_bias: bool, width: int) -> None:
        self._taps, self.rows = taps, [Variable(full((1, width), 0.0)) for _ in range(taps + has_bias)]

    def add(self, inputs: Sequence[Expr], gradients: Sequence[Expr]) -> None:
        """The gradients are those at the last of the inputs."""
        for row, g in enumerate(gradients):
            for tap, total in enumerate(self.rows):
                total.set(fma(g, inputs[row + tap], total) if tap < self._taps else total + g)


def _token_gradients(op: kda.ConvolveBackward, host: Host, dx: Value, d_residual: Value | None) -> Value:
    """Gives the shares. A stretch answers for the g that its loop loads, and for a sequence's first few."""
    (channels, count), has_bias = op.weight.type.shape, op.bias is not None
    schedule = for_backward(host.target, count, element_bytes(op.x.type))
    stretches, rows, width, lead = Stretches(op, schedule), schedule.rows, schedule.width, count - 1
    shares = allocate(tensor_type([None, count + has_bias, channels], f32()), [stretches.count])
    with host.kernel("kda_convolve_tokens_backward", schedule.workgroup, stretches.items) as kernel:
        admit_next()
        stretch = stretches.own(kernel)
        sums = _Sums(count, has_bias, width)
        with stretches.sequences(kernel, stretch, sums.rows) as (whole, first, stop):
            strip, reach = Strip(kernel, whole, stretch.channel, width), stop + minimum(whole.stop - stop, lead)
            taps = Taps(kernel, op, stretch.channel, width)
            inputs, leading = _leading(op, strip, taps, first)
            sums.add(inputs, [where(first == whole.first, g, 0.0) for g in leading])
            window, later = [Variable(each) for each in inputs[lead:]], [Variable(each) for each in leading]
            carry = [*sums.rows, *window, *later]
            with strip.walk([op.x, op.d_y], first + lead, stop - first, reach, rows, carry) as (done, (x, dy)):
                inputs = [*window, *rows_of(x)]
                gradients = taps.gradients(rows_of(dy), inputs)
                sums.add(inputs, gradients)
                reaching = [*later, *gradients]
                found = [weighted(taps.weights[::-1], reaching[row : row + count]) for row in range(rows)]
                store_rows(_with_final_state(op, strip, found, first + done), strip.box(dx, first + done, rows, stop))
                if d_residual is not None:
                    own = rows_of(strip.box(op.d_y, first + done, rows, stop).load())
                    store_rows(own, strip.box(d_residual, first + done, rows, stop))
                advance(window, inputs[lead:])
                advance(later, gradients)
        for number, total in enumerate(sums.rows):
            kernel.buffer(shares).box([stretch.number, number, stretch.channel], [1, 1, width]).store(total)
        for each in (dx, d_residual):
            if each is not None:
                stretches.clear_outside(kernel, stretch, kernel.buffer(each, 2))
    return shares


def _leading(op: kda.ConvolveBackward, strip: Strip, taps: Taps, first: Expr) -> tuple[list[Expr], list[Expr]]:
    """The inputs that reach the taps - 1 rows from `first` on, and the g of those rows."""
    places = [first + row for row in range(taps.count - 1)]
    inputs = [*strip.inputs_before(op, first, len(places)), *(strip.row(op.x, each) for each in places)]
    return inputs, taps.gradients([strip.row(op.d_y, each) for each in places], inputs)


def _with_final_state(op: kda.ConvolveBackward, strip: Strip, dx: list[Expr], first: Expr) -> Sequence[Expr]:
    """A sequence's last tokens are also its final state."""
    if op.d_final_state is None:
        return dx
    column, totals = first - strip.whole.stop + op.d_final_state.type.shape[2], [Variable(each) for each in dx]
    with when(column > -len(dx), carry=totals):
        for row, total in enumerate(totals):
            total.set(total + strip.column(op.d_final_state, column + row))
    return totals


def _sum_shares(host: Host, shares: Value, d_weight: Value, d_bias: Value | None) -> None:
    (_, sums, channels), (rows, width) = shares.type.shape, _SUMMED
    with host.kernel("kda_convolve_sums", Workgroup(1), index(-(-channels // width) * sums)) as kernel:
        channel, tap = kernel.item // sums * width, kernel.item % sums
        parts, total = kernel.buffer(shares), Variable(full((1, width), 0.0))
        with loop(0, parts.size(0), rows, carry=[total]) as number:
            total.set(total + reduce(parts.box([number, tap, channel], [rows, 1, width]).load(), "sum", 0))
        out = kernel.buffer(d_weight)
        out.box([channel, tap], [width, 1]).store(total.to(out.element))
        if d_bias is not None:
            out = kernel.buffer(d_bias)
            with when(tap == sums - 1):
                out.box([channel], [width]).store(total.to(out.element))


def _state_gradient(op: kda.ConvolveBackward, host: Host, chunks: Chunks) -> Value:
    """A state's last columns reach the first outputs. In a short sequence, some columns are in the final state too."""
    (_, channels, length), result = op.initial_state.type.shape, allocate(op.initial_state.type, [chunks.sequences])
    schedule = for_states(host.target, channels, length)
    tiles, width = -(-channels // schedule.width), schedule.width
    if not length:
        return result
    with host.kernel("kda_convolve_state_backward", schedule.workgroup, chunks.sequences * tiles) as kernel:
        whole = chunks.sequence(kernel, kernel.item // tiles)
        strip, tokens = Strip(kernel, whole, kernel.item % tiles * width, width), whole.stop - whole.first
        taps = Taps(kernel, op, strip.channel, width)
        leading = [where(tokens > row, g, 0.0) for row, g in enumerate(_leading(op, strip, taps, whole.first)[1])]
        columns = [full((1, width), 0.0)] * (length - len(leading))
        columns += [weighted(taps.weights[tap::-1], leading[: tap + 1]) for tap in range(len(leading))]
        if op.d_final_state is not None:
            columns = [each + strip.column(op.d_final_state, number - tokens) for number, each in enumerate(columns)]
        store_rows(columns, strip.columns(result, 0, next_power_of_two(length)), across=True)
    return result
