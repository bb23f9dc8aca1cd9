"""The Markov product. A workgroup gathers its requests' embeddings once, and streams the projection past them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import cycle
from typing import Generic, TypeVar

from trilith.language.arithmetic import Expr, Operand, Variable, ceil_div, clamp, loop, maximum, when, where
from trilith.language.tiles import Buffer, Ring, Shared, convert
from trilith.lowering.dspark.schedules import Schedule
from trilith.lowering.host import KernelScope, multiprocessors

ScheduleT = TypeVar("ScheduleT", bound=Schedule)


@dataclass(frozen=True)
class Share:
    """One workgroup's work: a tile of requests, and every `streams`-th tile of the vocabulary."""

    row: Expr
    stream: Expr
    first_column: Expr
    column_step: Expr


class Grid(Generic[ScheduleT]):
    """Which schedule a call takes, and into how many streams it cuts the vocabulary so as to fill the chip."""

    def __init__(self, schedules: Sequence[ScheduleT], requests: Expr, vocabulary: int) -> None:
        self._schedules, self._requests = schedules, requests
        counts = [self._streams(each, vocabulary) for each in schedules]
        self.streams = counts[-1]
        for schedule, count in reversed(list(zip(schedules[:-1], counts, strict=False))):
            self.streams = where(requests <= schedule.rows, count, self.streams)

    def launches(self) -> Iterator[tuple[ScheduleT, Expr]]:
        """Each schedule with its number of workgroups, which is zero for all but one."""
        fewer = 0
        for schedule in self._schedules:
            items = where(self._requests > fewer, ceil_div(self._requests, schedule.rows) * self.streams, 0)
            yield (
                schedule,
                items if schedule is self._schedules[-1] else where(self._requests <= schedule.rows, items, 0),
            )
            fewer = schedule.rows

    def share(self, kernel: KernelScope, schedule: Schedule) -> Share:
        streams = kernel.number(self.streams)
        stream = kernel.item % streams
        return Share(
            kernel.item // streams * schedule.rows, stream, stream * schedule.columns, streams * schedule.columns
        )

    def _streams(self, schedule: Schedule, vocabulary: int) -> Expr:
        row_tiles = maximum(ceil_div(self._requests, schedule.rows), 1)
        return clamp(
            multiprocessors() * schedule.workgroup.resident // row_tiles, 1, -(-vocabulary // schedule.columns)
        )


class Correction:
    """`embeddings(start)` gives a chunk of the requests' rows. A warp without `has_requests` multiplies nothing."""

    def __init__(
        self,
        schedule: Schedule,
        projection: Buffer,
        vocabulary_major: bool,
        embeddings: Callable[[Operand], Expr],
        cached_percent: int = 100,
        has_requests: Expr | None = None,
    ) -> None:
        self._cached_percent, self._has_requests = cached_percent, has_requests
        self._schedule, self._projection, self._vocabulary_major = schedule, projection, vocabulary_major
        self._embeddings, self._rank = embeddings, projection.value.type.shape[1 if vocabulary_major else 0]
        self._slot = [schedule.columns, schedule.chunk] if vocabulary_major else [schedule.chunk, schedule.columns]
        starts, shape = range(0, self._rank, schedule.chunk), (self._slot[0], self._slot[1])
        holds = len(starts) <= schedule.held_chunks
        # With no producer, a ring is filled ahead only if a step takes from it once. So the chunks share out the slots.
        apart = holds and starts and not schedule.workgroup.producer_registers and schedule.depth % len(starts) == 0
        count = len(starts) if apart else 1
        self._rings = [Ring(schedule.depth // count, shape, projection.element) for _ in range(count)]
        self._held = {start: self._hold(start) for start in starts} if holds else None

    def add_to(self, logits: Expr, column: Expr) -> Expr:
        total = Variable(logits)
        if self._held is None:
            with loop(0, self._rank, self._schedule.chunk, carry=[total]) as start:
                total.set(self._add_chunk(total, convert(self._embeddings(start)), self._rings[0], start, column))
        else:
            for (first, held), ring in zip(self._held.items(), cycle(self._rings)):
                total.set(self._add_chunk(total, held, ring, first, column))
        return total.snapshot()

    def _hold(self, start: int) -> Expr | Shared:
        rows = self._embeddings(start)
        if not self._schedule.embeddings_in_shared:
            return convert(rows)
        held = Shared.allocate((self._schedule.rows, self._schedule.chunk), rows.element)
        held.store(rows)
        return held

    def _add_chunk(self, total: Expr, left: Expr | Shared, ring: Ring, start: Operand, column: Expr) -> Expr:
        origin = [column, start] if self._vocabulary_major else [start, column]
        ring.fill(self._projection.box(origin, self._slot).cached(self._cached_percent))
        right, result = ring.consume(), Variable(total)
        with nullcontext() if self._has_requests is None else when(self._has_requests, carry=[result]):
            result.set(self._schedule.multiply(left, right.T if self._vocabulary_major else right, result).wait())
        ring.release()
        return result.snapshot()
