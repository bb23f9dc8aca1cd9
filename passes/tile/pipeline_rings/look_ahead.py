"""Software pipelining: the warps that use a ring also fill it, some iterations early.

    fill 0 .. d-1                 d is the ring's depth
    for i:
        wait for i; use it
        fill i + d                into the slot just released

Through registers, iteration i + 1 is loaded before i is used, and stored after. A use that cannot run early is filled
where it stands. Barriers are left to `tile-synchronize`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

from trilith.dialect import tile
from trilith.dialect.definition import Value, written_by
from trilith.dialect.layout.registers import VECTOR_BYTES
from trilith.dialect.mlir import ir
from trilith.dialect.structure import name_of, ops_of, producer, target_of, users, walk
from trilith.dialect.tile.signs import may_straddle
from trilith.dialect.tile.types import bytes_of, is_shared
from trilith.language.arithmetic import Expr, compare, when, where
from trilith.language.tiles import unsigned
from trilith.passes.rewriting import LOOP_BOUNDS, Slice, blocks_of, clone, contains, erase, is_loop, terminator
from trilith.passes.tile.pipeline_rings.uses import Use, declare_mbarriers, load_for, reads_own_output

_MOST_PENDING = 63  # what a counted wait can express


def issue_ahead(team: tile.Team, uses: list[Use]) -> None:
    rings = dict.fromkeys(use.ring.result for use in uses if use.transport == "tma")
    signals = {ring: declare_mbarriers(tile.ring_of(ring), 1) for ring in rings}
    streams: dict[ir.OpView, list[_Stream]] = {}
    for use in uses:
        if use.copy is None:
            with ir.InsertionPoint(use.produce):
                use.inline_producer()
            continue
        stream = _Stream(use, _hoist_box(use.produce, use.copy), signals.get(use.ring.result))
        holder = use.produce.operation.parent.opview
        if is_loop(holder) and stream.can_run_early(team, holder):
            streams.setdefault(holder, []).append(stream)
        else:
            stream.fill_in_place()
    for loop, members in streams.items():
        _pipeline(loop, members)
    for use in uses:
        use.dissolve()
    for loop in streams:
        _join_waits(blocks_of(loop)[0])


def _hoist_box(produce: tile.Produce, copy: tile.Copy) -> Value:
    mapping: dict[Value, Value] = {}
    with ir.InsertionPoint(produce):
        Slice(produce.block, values=[copy.source]).copy(mapping)
    return mapping.get(copy.source, copy.source)


def _emptied_unless(wanted: Expr, view: tile.View) -> Value:
    """The same box, or else one that lies outside the buffer."""
    first = Expr(view.origins[0])
    origin = where(wanted, first, -view.extents[0]) if may_straddle(view, 0) else unsigned(where(wanted, first, -1))
    emptied = clone(view, {})
    emptied.operands[1] = origin.value
    return emptied.results[0]


def _is_settled(shared: Value, loop: ir.OpView) -> bool:
    """Whether a shared tile has all its elements before the loop, and keeps them through it."""
    places = [place for op in walk(loop) for place in written_by(op)]
    return not contains(loop, producer(shared)) and shared not in map(tile.storage_of, places)


@dataclass
class _Stream:
    """A use of a ring whose producer is one copy."""

    use: Use
    box: Value
    signal: Value | None

    @property
    def distance(self) -> int:
        return 1 if self.use.transport == "registers" else self.use.ring.depth

    @property
    def weight(self) -> int:
        """What one copy adds to the hardware's count of those in flight."""
        threads = tile.warps_of(self.use.consume) * target_of(self.use.consume).lanes
        instructions = bytes_of(self.use.consume.result) // (threads * VECTOR_BYTES)
        return {"cp.async": 1, "lds": instructions}.get(self.use.transport or "", 0)

    @property
    def skips(self) -> bool:
        """Whether it branches around the copies past a loop's end. A gather is long enough to be worth that."""
        return self.use.transport == "cp.async" and tile.view_of(self.box).shared_list is not None

    def can_run_early(self, team: tile.Team, loop: ir.OpView) -> bool:
        body = blocks_of(loop)[0]
        needed = Slice(body, values=[self.box])
        alone = sum(isinstance(op, tile.Produce) and contains(loop, op) for op in users(self.use.ring.result)) == 1
        carried = any(argument in needed.values for argument in list(body.arguments)[1:])
        listed = tile.view_of(self.box).shared_list
        shared = {value for value in (*needed.values, listed) if value is not None and is_shared(value)}
        settled = all(value == listed and _is_settled(value, loop) for value in shared)
        is_there = not reads_own_output(team, needed) and not ops_of(loop, tile.AwaitFlag)
        return alone and not carried and settled and is_there

    def fill(self, box: Value, count: Value) -> None:
        slot = self.use.slot(count)
        if self.use.transport == "tma":
            tile.TensorCopy(box, slot, self.signal, count)
        elif self.use.transport == "registers":
            tile.Store(load_for(box, slot, producer(slot)), slot)
        else:
            tile.AsyncCopy(box, slot)

    def wait(self, pending: int) -> None:
        with ir.InsertionPoint(self.use.consume), self.use.consume.location:
            if self.use.transport == "tma":
                tile.Await(self.signal, self.use.count, previous=False, leader=False)
            elif self.weight:
                tile.CopyWait([self.use.first_slot.result], min(pending, _MOST_PENDING))

    def fill_in_place(self) -> None:
        with ir.InsertionPoint(self.use.produce), self.use.produce.location:
            self.fill(self.box, self.use.count)
        self.wait(0)

    def at(self, loop: ir.OpView, counter: Value, ahead: int, act: Callable[[Value], object]) -> None:
        """Calls `act` with the box of the iteration that comes `ahead` after `counter`, if there is one."""
        body, (_, stop, step) = blocks_of(loop)[0], map(Expr, list(loop.operands)[:LOOP_BOUNDS])
        exists = (Expr(counter) < stop) & compare("below", step * ahead, stop - Expr(counter))

        def box_of(iteration: Expr) -> Value:
            mapping = {body.arguments[0]: iteration.value}
            Slice(body, values=[self.box]).copy(mapping)
            return mapping.get(self.box, self.box)

        later = Expr(counter) + step * ahead
        if self.use.transport == "tma":
            with when(exists):
                act(box_of(later))
        elif self.skips:
            with when(exists):
                act(box_of(later))
            if ahead:  # A loop with no first iteration counts nothing.
                with when(exists ^ True):
                    tile.EmptyCopy()
        else:  # Counted waits need every copy to be issued, so one past the end is made to read nothing.
            view = tile.view_of(box_of(where(exists, later, Expr(counter))))
            act(_emptied_unless(exists, view))

    def start(self, loop: ir.OpView, ahead: int) -> None:
        first = Expr(loop.operands[LOOP_BOUNDS + self.use.count.arg_number - 1])
        with ir.InsertionPoint(loop), self.use.produce.location:
            self.at(loop, loop.operands[0], ahead, lambda box: self.fill(box, (first + ahead).value))

    def refill(self, loop: ir.OpView, store_last: bool) -> None:
        use, counter = self.use, blocks_of(loop)[0].arguments[0]
        with ir.InsertionPoint(use.consume), use.produce.location:
            count = (Expr(use.count) + self.distance).value

            def stage(box: Value) -> None:
                staged = load_for(box, use.consume.result, use.consume)
                with ir.InsertionPoint(terminator(blocks_of(loop)[0]) if store_last else use.release):
                    tile.Store(staged, use.slot(count))

            if use.transport == "registers":
                self.at(loop, counter, 1, stage)
                return
            with ir.InsertionPoint(use.release):
                self.at(loop, counter, self.distance, lambda box: self.fill(box, count))


def _pipeline(loop: ir.OpView, streams: list[_Stream]) -> None:
    body = list(blocks_of(loop)[0].operations)
    streams.sort(key=lambda stream: body.index(stream.use.release))
    prologue = [(stream, ahead) for ahead in range(max(each.distance for each in streams)) for stream in streams]
    prologue = [(stream, ahead) for stream, ahead in prologue if ahead < stream.distance]
    for stream, ahead in prologue:
        stream.start(loop, ahead)
    # Direct loads share one counter with ordinary ones, so a wait for staged registers would drain all that precede it.
    store_last = any(stream.use.transport == "lds" for stream in streams)
    for stream in streams:
        stream.wait(_pending(stream, streams, prologue, body))
        stream.refill(loop, store_last)
    if counted := [stream.use for stream in streams if stream.weight and not stream.skips]:
        with ir.InsertionPoint.after(loop), loop.location:
            tile.CopyWait([use.slot(loop.results[use.count.arg_number - 1]) for use in counted], 0)


def _join_waits(body: ir.Block) -> None:
    """Waits with nothing between them but arithmetic and the naming of tiles become one, with the least count."""
    naming = tile.Slot | tile.Transpose | tile.View
    ops = [op for op in body.operations if not isinstance(op, naming) and not name_of(op).startswith("arith.")]
    for are_waits, run in groupby(ops, lambda op: isinstance(op, tile.CopyWait)):
        if are_waits and len(waits := list(run)) > 1:
            with ir.InsertionPoint(waits[-1]), waits[-1].location:
                tile.CopyWait([slot for each in waits for slot in each.operands], min(each.pending for each in waits))
            erase(waits)


def _pending(
    waiter: _Stream, streams: list[_Stream], prologue: list[tuple[_Stream, int]], body: list[ir.OpView]
) -> int:
    """The least that is ever issued between one of `waiter`'s copies and its use."""
    issued = list(prologue)
    early = [stream for stream in streams if body.index(stream.use.release) < body.index(waiter.use.consume)]
    counts = []
    for iteration in range(waiter.distance + 1):
        so_far = issued + [(stream, iteration + stream.distance) for stream in early]
        own = next(place for place, (stream, number) in enumerate(so_far) if stream is waiter and number == iteration)
        counts.append(sum(stream.weight for stream, _ in so_far[own + 1 :]))
        issued += [(stream, iteration + stream.distance) for stream in streams]
    return min(counts)
