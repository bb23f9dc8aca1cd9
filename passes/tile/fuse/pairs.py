"""Decides whether a row-wise kernel, the *guest*, can run inside its neighbour, the *anchor*, and joins the two."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import prod

from trilith.dialect import tile
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_bytes, integer
from trilith.dialect.structure import name_of, ops_of, target_of, walk
from trilith.dialect.tile.types import bytes_of, is_tile
from trilith.language.arithmetic import Expr, lift
from trilith.language.tiles import unsigned
from trilith.passes.tile.fuse.instances import Instance, retiled
from trilith.passes.tile.fuse.launches import Launched, box_of
from trilith.passes.tile.fuse.polynomials import Polynomial
from trilith.passes.tile.fuse.rowwise import Rowwise, as_rowwise
from trilith.passes.tile.fuse.sites import Site, cover_once, find_site
from trilith.passes.tile.fuse.sizes import on_host
from trilith.passes.tile.shared_memory import footprint

_MOST_REPEATS = 4  # of a guest's work on one element, beyond which its own launch costs less
_MOST_ELEMENTS = 128  # of one of its tiles, in a thread


@dataclass(frozen=True)
class Between:
    """The allocation that one of the two writes and the other reads, and what the rest of the function does with it."""

    memory: Value
    is_kept: bool  # whether anything else may see what is written there
    is_fresh: bool  # whether it holds nothing but that


@dataclass(frozen=True)
class Pair:
    anchor: Launched
    guest: Rowwise
    sites: list[Site]
    between: Between

    def join(self) -> Launched:
        """Rewrites the anchor's kernel. The host's part goes to the insertion point."""
        block, passed, host = self.anchor.kernel.block, list(self.anchor.passed), ir.InsertionPoint.current

        def argument(value: Value, location: ir.Location) -> Value:
            passed.append(value)
            type_ = value.type if isinstance(value.type, ir.MemRefType) else integer(32)
            return block.add_argument(type_, location)

        @cache
        def number(size: Polynomial) -> Expr:
            with host:
                given = (
                    None if size.constant is not None else argument(on_host(size).value, self.anchor.kernel.location)
                )
            with ir.InsertionPoint.at_block_begin(block):
                return lift(size.constant or 0) if given is None else unsigned(Expr(given))

        guest = self.guest.launched
        arguments = list(map(argument, guest.passed, (each.location for each in guest.kernel.block.arguments)))
        for site in self.sites:
            instance = Instance(self.guest, site, arguments, number)
            (instance.replace_load if isinstance(site.access, tile.Load) else instance.follow_store)(
                self.between.is_kept
            )
        return replace(self.anchor, passed=passed).tidied()


def find_pair(anchor: Launched, launched: Launched, between: Between) -> Pair | None:
    """None unless the fusion is proved legal. The earlier of the two writes the buffer, and the later only reads it."""
    memory = between.memory
    own, theirs = launched.accesses(memory), anchor.accesses(memory)
    is_prologue = memory in launched.writes
    pivots = [op for op in own if isinstance(op, tile.Store)] if is_prologue else own
    is_single = len(pivots) == 1 if is_prologue else len(set(map(box_of, pivots))) == 1 and memory not in anchor.reads
    if not is_single:
        return None
    if (guest := as_rowwise(launched, pivots[0])) is None:
        return None
    sites = [site for access in theirs if (site := find_site(access, anchor.indices, guest)) is not None]
    if len(sites) < len(theirs):
        return None
    if is_prologue:  # Unless the anchor is all that sees its work, that must be done whole, and once.
        is_private = launched.writes == {memory} and not between.is_kept
        repeats = [site.coverage and site.coverage.repeats.constant for site in sites]
        needs_no_proof = is_private and all(each is not None and each <= _MOST_REPEATS for each in repeats)
    else:  # Where the anchor stores nothing, the guest's results were undefined already.
        needs_no_proof = between.is_fresh and not launched.updates and _depends_wholly_on(pivots, launched.kernel)
    pair = Pair(anchor, guest, sites, between)
    return pair if (needs_no_proof or cover_once(sites, guest)) and _fits(pair) else None


def _depends_wholly_on(loads: Sequence[tile.Load], kernel: tile.Kernel) -> bool:
    """Whether all that the kernel stores follows from these loads, and nothing else can choose to ignore them."""
    derived = {load.result for load in loads}
    for op in kernel.block.operations:
        sources = list(op.operands)[:1] if name_of(op) == "arith.select" else op.operands
        if not derived.isdisjoint(sources) and not len(op.regions):
            derived.update(op.results)
    return all(store.value in derived for store in ops_of(kernel, tile.Store))


def _tiles(kernel: tile.Kernel) -> Iterator[Value]:
    return (result for op in walk(kernel) for result in op.results if is_tile(result))


def _fits(pair: Pair) -> bool:
    """Whether the fused kernel is sure to compile, and has room. Any tile may have to pass through shared memory."""
    anchor, guest = pair.anchor.kernel, pair.guest.launched.kernel
    if anchor.warps > 1 and (ops_of(anchor, tile.Bound) or ops_of(guest, tile.Bound)):
        return False  # Under a bound, warps cannot wait for each other.
    if ops_of(anchor, tile.Mma) and any(
        isinstance(op, tile.Rematerialize | tile.ScheduleBarrier) for op in walk(anchor)
    ):
        return False  # A body that has to spare registers for its products has none for a guest.
    target = target_of(anchor)
    sizes = [(prod(retiled(each, pair.guest, site)), each.type) for each in _tiles(guest) for site in pair.sites]
    staged = max(*map(bytes_of, _tiles(anchor)), *(count * element_bytes(type_) for count, type_ in sizes))
    shared = sum(footprint(op) for op in walk(anchor) if isinstance(op, tile.Alloc | tile.Ring))
    largest = max(count for count, _ in sizes)
    return shared + staged <= target.shared_bytes and largest <= _MOST_ELEMENTS * anchor.warps * target.lanes
