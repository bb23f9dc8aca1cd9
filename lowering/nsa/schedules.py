"""Tile sizes, instructions and ring depths of the NSA kernels, from the target's row and the heads' shapes."""

from dataclasses import dataclass, replace
from math import gcd

from trilith.dialect.instructions import INSTRUCTIONS
from trilith.dialect.layout import next_power_of_two
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_bytes, element_info
from trilith.dialect.targets import Target
from trilith.language.tiles import Multiplier, PriorityMultiplier
from trilith.lowering.choices import because, tunable
from trilith.lowering.host import ALL_NEIGHBOURS, Workgroup
from trilith.lowering.nsa.branch import Heads
from trilith.lowering.products import (
    WARP_ROWS,
    least_extent,
    padded,
    rows_are_aligned,
    suits_warpgroups,
    warp_multiplier,
    wide_multiplier,
)

_TWO_WARPGROUPS = Workgroup(warps=8, producer_registers=40, persistent=True)
_WGMMA = Multiplier("wgmma")
_NARROW = 128  # up to this head width, there are registers for large tiles
_TWO_PIECES = 192  # the width of the paper's keys
_LEAST_PLANNED_WIDTH = 64
_MOST_MERGED_TOKENS = 32  # the bits of a mask
_MOST_MERGED_BLOCKS = 1024  # what one warp's registers hold
_MOST_PARTIALS = 32  # of a query, that a thread holds while it merges them
_LEAST_PARTIALS = 8  # Fewer slots leave too little work to pay for the tables.
_USUAL_BLOCK = 64
_FEW_QUERIES = 2048  # so few that the launches of a second body would show in their time
_RANKED_TILE_BYTES = 8192  # for warps that load their own operands, and so may hold the whole tile in registers
_STAGED_BYTES = 256  # what a thread can hold of tiles on their way to shared memory


@dataclass(frozen=True)
class Schedule:
    """For a kernel in which a tile of queries stays, and keys stream past."""

    workgroup: Workgroup
    multiply: Multiplier
    keys: int  # in one tile
    depth: int  # of the rings that the inner loop takes from; with 0, each tile is fetched when it is needed
    key_width: int  # padded, as is the next
    value_width: int
    query_slots: int = 0  # of a ring in which the queries stay; 0 moves them to registers
    least_keys: int = 0  # in a short tile; 0 if all tiles are whole
    prefetch_addend: bool = False
    software_pipelined: bool = False  # whether to start a product before the last one's result is used
    merges_lists: bool = False  # whether a tile's tokens go down the union of their lists of blocks
    warp_rows: int = WARP_ROWS
    stores_afresh: bool = False  # whether the result's addresses are worked out again, for want of registers
    rescales_lazily: bool = False  # whether sums are rescaled only once a maximum has grown by much; no pipelining
    reads_ahead: bool = False  # whether a tile moves to registers, and frees its slot, before it is multiplied

    @property
    def rows(self) -> int:
        return self.workgroup.warps * self.warp_rows

    def keys_for(self, length: int | None) -> int:
        """The smallest tile that holds `length` keys, if there is one."""
        if length is None or not self.least_keys:
            return self.keys
        return min(max(next_power_of_two(length), self.least_keys), self.keys)

    def tail_for(self, longest: int | None) -> int:
        """The short tile that ends a range of at most `longest` keys; 0 if a whole tile is as good."""
        tail = self.keys_for(self.keys // 2 if longest is None else (longest - 1) % self.keys + 1)
        return tail % self.keys


@dataclass(frozen=True)
class PartialSchedule:
    """For selection with the keys outermost: a whole block stays, and the queries that chose it stream past."""

    workgroup: Workgroup
    multiply: Multiplier
    block: int  # padded, as are the widths
    depth: int  # of the queries' ring
    key_width: int
    value_width: int
    run: int  # of consecutive columns that a product leaves in a thread; with 0, threads exchange them before a store
    warp_rows: int = WARP_ROWS
    chunk_rows: int = 1024  # the most that one workgroup takes
    visitors: int = 8  # the most workgroups for each multiprocessor that share out one group's chunks
    slab_bytes: int = 900_000_000
    span_tokens: int = 32  # that take the same body, unless a union has its own number
    after_queries: int = 0  # A sequence's first so many take the other body. With 0 there is none.
    after_position: int = 8192  # With unions, so do those before this position,
    union_blocks: int = 8  # and those that follow a union of at most so many blocks for each slot.

    @property
    def rows(self) -> int:
        return self.workgroup.warps * self.warp_rows


@dataclass(frozen=True, kw_only=True)
class SelectionSchedule(Schedule):
    """Selection has two bodies. The one with the keys outermost follows `partials`, and takes the queries it names."""

    keys_outermost: bool
    partials: PartialSchedule


@dataclass(frozen=True)
class KeySchedule:
    """For a kernel in which a tile of keys stays, and queries stream past."""

    workgroup: Workgroup
    multiply: Multiplier
    rows: int  # of queries, in one tile
    depth: int
    key_width: int
    value_width: int
    keys_in_registers: bool = False  # and their values too; otherwise each product reads them from shared memory
    list_in_shared: bool = False  # whether a list of the queries is copied there before they are gathered
    reads_ahead: bool = False  # whether the queries move to registers ahead of each pair of products

    @property
    def keys(self) -> int:
        return self.workgroup.warps * WARP_ROWS

    @property
    def passes(self) -> tuple[str, ...]:
        """The gradients that each kernel sums."""
        return ("kv",) if self.key_width + self.value_width <= _TWO_PIECES + _NARROW else ("k", "v")


@dataclass(frozen=True)
class RankingSchedule:
    """For block selection apart from the compressed branch."""

    workgroup: Workgroup
    multiply: Multiplier
    heads: int  # of a group, in one tile; their rows lie within one warp
    blocks: int  # in one tile
    key_width: int  # padded to a power of two, or to the sum of two
    depth: int  # of the keys' rings

    @property
    def rows(self) -> int:
        return self.workgroup.warps * WARP_ROWS

    @property
    def tokens(self) -> int:
        return self.rows // self.heads


def padded_widths(target: Target, heads: Heads) -> tuple[int, int]:
    return padded(heads.key_width, target), padded(heads.value_width, target)


def _is_general(target: Target, heads: Heads) -> bool:
    """Whether the heads miss what the chip is tuned for: 16 bits, and rows that its asynchronous copies can take."""
    aligned = rows_are_aligned(heads.element, heads.key_width, heads.value_width)
    return not element_info(heads.element).native_mma or not (aligned or target.transport == "registers")


def planned_widths(target: Target, heads: Heads) -> tuple[int, int]:
    """Those that a schedule leaves room for. Very narrow heads share one, and a general one is just narrow or wide."""
    keys, values = padded_widths(target, heads)
    least = max(keys, values, _NARROW) if _is_general(target, heads) else _LEAST_PLANNED_WIDTH
    return max(keys, least), max(values, least)


def _is_narrow(target: Target, heads: Heads) -> bool:
    return max(planned_widths(target, heads)) <= _NARROW


def _by_warpgroups(target: Target, heads: Heads) -> bool:
    return suits_warpgroups(target, heads.element, heads.key_width, heads.value_width)


def _is_in_pieces(target: Target, heads: Heads) -> bool:
    """Whether the keys go at the paper's true width. Warpgroups then have room for nearly the tiles of narrow heads."""
    fits = _NARROW < heads.key_width <= _TWO_PIECES and padded(heads.value_width, target) == _NARROW
    return fits and _by_warpgroups(target, heads)


def _holds_fragments(target: Target, heads: Heads) -> bool:
    """Whether a warp has registers to spare for whole tiles: it has 64 lanes, and its copies pass no register."""
    return target.transport == "lds" and _is_narrow(target, heads) and not _is_general(target, heads)


def _is_staged(target: Target) -> bool:
    """Whether a warp must find registers for the next tile beside its sums. One of 64 lanes has enough."""
    return target.transport == "registers" and target.lanes == 32


def _is_crowded(target: Target, heads: Heads) -> bool:
    """Whether the queries, the outputs' gradients and dq leave registers to stage only half a tile."""
    return _is_staged(target) and sum(planned_widths(target, heads)) > _NARROW


def is_overcrowded(target: Target, heads: Heads) -> bool:
    """Whether wide sums leave no registers to stage even the shortest tile of f32."""
    return _is_staged(target) and not element_info(heads.element).native_mma and not _is_narrow(target, heads)


def _row_bytes(target: Target, heads: Heads) -> int:
    return sum(planned_widths(target, heads)) * element_bytes(heads.element)


def _stream(
    target: Target, heads: Heads, warps: int, most_rows: int, most_depth: int, held_rows: int
) -> tuple[int, int]:
    """The rows and depth of the largest streamed tiles that fit beside `held_rows` rows which stay in shared memory."""
    direct = target.transport != "registers" and not _is_general(target, heads)
    depth, row_bytes = most_depth if direct else 1, _row_bytes(target, heads)
    room = min(target.shared_bytes * 7 // 8 - held_rows * row_bytes, target.shared_bytes * 2 // 3)
    room = room if direct else min(room, _STAGED_BYTES * warps * target.lanes)
    rows = most_rows
    while rows > INSTRUCTIONS[target.warp_mma].k and rows * row_bytes * depth > room:
        rows //= 2
    if is_overcrowded(target, heads):
        return rows, 0
    return rows, depth if rows * row_bytes * depth <= room else 1


def _most_warps(target: Target, heads: Heads) -> int:
    """As many as leave half of shared memory free when their rows stay in it."""
    return max(
        min(next_power_of_two(target.shared_bytes // (2 * WARP_ROWS * _row_bytes(target, heads)) + 1) // 2, 4), 1
    )


def _by_warps(
    target: Target, heads: Heads, warps: int, most_keys: int, most_depth: int, in_shared: bool = False
) -> Schedule:
    """`in_shared` keeps the queries out of registers, as scalar products always do."""
    in_shared = in_shared or not element_info(heads.element).native_mma
    warps = min(warps, _most_warps(target, heads)) if in_shared else warps
    most_keys = max(most_keys, INSTRUCTIONS[target.warp_mma].k)
    because("Warps fetch and multiply for themselves, in the largest tiles that registers and shared memory allow.")
    keys, depth = _stream(target, heads, warps, most_keys, most_depth, warps * WARP_ROWS * in_shared)
    multiply = warp_multiplier(target, heads.element)
    return Schedule(Workgroup(warps), multiply, keys, depth, *padded_widths(target, heads), query_slots=int(in_shared))


def _sweeping(target: Target, heads: Heads, most_keys: int, in_shared: bool = False) -> Schedule:
    """Groups change fastest in a sweep, so caches that take workgroups in rotation already keep them apart."""
    schedule = _by_warps(target, heads, 4, most_keys, 2, in_shared)
    if not (target.wide_mma and _is_narrow(target, heads) and schedule.depth > 1):
        return schedule
    because("Twice the rows halve a query's reads of shared memory, and two warps a scheduler still fit in registers.")
    because("A warp reads a whole tile ahead, and goes first while it multiplies, so that the two take turns.")
    workgroup = replace(schedule.workgroup, resident=2)
    multiply = PriorityMultiplier(wide_multiplier(target, heads.element).instruction)
    return replace(schedule, workgroup=workgroup, multiply=multiply, warp_rows=2 * WARP_ROWS, reads_ahead=True)


@tunable
def for_sweep(target: Target, heads: Heads, sums: int = 1) -> Schedule:
    """`sums` is how many weighted sums of values the kernel holds at once."""
    widths, narrow = padded_widths(target, heads), _is_narrow(target, heads)
    _, value_width = planned_widths(target, heads)
    narrow_values = value_width <= _NARROW
    if not _by_warpgroups(target, heads):
        tight = target.lanes == 32 and sums * value_width > _NARROW  # The sums take half of the registers.
        if tight and not narrow_values and element_info(heads.element).native_mma:
            because("The sums take half of the registers, so the queries of all four warps stay in shared memory.")
            return replace(_by_warps(target, heads, 4, 16 if _is_staged(target) else 32, 1), query_slots=1)
        keys = 64 if narrow and not tight else 32 if narrow_values else 16
        schedule = _sweeping(target, heads, keys, in_shared=tight and _is_staged(target))
        return replace(schedule, rescales_lazily=_holds_fragments(target, heads))
    if _is_in_pieces(target, heads):
        because("Keys of 128 + 64 leave two warpgroups room for tiles of 128, beside one tile of queries.")
        return Schedule(
            _TWO_WARPGROUPS, _WGMMA, 128, 2, _TWO_PIECES, _NARROW, query_slots=1, least_keys=16, software_pipelined=True
        )
    if not narrow:
        because("Wide heads leave two warpgroups room for tiles of 64 keys, which a producer streams past them.")
        # Wide values leave no registers for a second tile of scores, nor for what a loop over the items would keep.
        workgroup = replace(_TWO_WARPGROUPS, persistent=narrow_values)
        return Schedule(
            workgroup, _WGMMA, 64, 2, *widths, query_slots=1, least_keys=16, software_pipelined=narrow_values
        )
    because("Narrow heads leave two warpgroups room for tiles of 128 keys, and to overlap products with the softmax.")
    return Schedule(
        _TWO_WARPGROUPS,
        _WGMMA,
        128,
        2,
        *widths,
        query_slots=2,
        least_keys=16,
        prefetch_addend=True,
        software_pipelined=True,
    )


@tunable
def for_sweep_gradient(target: Target, heads: Heads) -> Schedule:
    planned, narrow = planned_widths(target, heads), _is_narrow(target, heads)
    if _is_staged(target) and min(planned) > _NARROW:
        return _sweeping(target, heads, 8, in_shared=True)
    if not _by_warpgroups(target, heads):
        return _sweeping(target, heads, 32 if narrow and not _is_crowded(target, heads) else 16, in_shared=not narrow)
    because("Two warpgroups hold dq while a producer streams keys past them, in short tiles if the heads are wide.")
    keys, widths = 128 if narrow else 32, padded_widths(target, heads)
    if _is_in_pieces(target, heads):
        keys, widths = 64, (_TWO_PIECES, _NARROW)
    prefetch = narrow and widths[0] <= widths[1]
    workgroup = replace(_TWO_WARPGROUPS, producer_registers=24, persistent=min(planned) <= _NARROW)
    return Schedule(workgroup, _WGMMA, keys, 2, *widths, query_slots=1, least_keys=16, prefetch_addend=prefetch)


def _listing(target: Target, heads: Heads, most_keys: int, most_depth: int, in_shared: bool = False) -> Schedule:
    because("Each token has its own list of blocks, and so gets warps of its own, often one.")
    warps = min(next_power_of_two(-(-heads.group_size // WARP_ROWS)), 1 if _is_general(target, heads) else 4)
    schedule = _by_warps(target, heads, warps, most_keys, most_depth, in_shared)
    # A warp that issues every cp.async of wide tiles has no register left to keep the addresses of its queries.
    crowded = warps == 1 and target.transport == "cp.async" and not _is_narrow(target, heads)
    schedule = replace(schedule, stores_afresh=crowded)
    # Groups change slowest down the lists, so one range of the items keeps a group's keys in one L2 cache.
    return replace(schedule, workgroup=replace(schedule.workgroup, neighbours=ALL_NEIGHBOURS))


def _listing_ahead(target: Target, heads: Heads) -> Schedule:
    schedule = _listing(target, heads, 32, 1)
    because("A tile moves to registers as it lands, so one slot a ring will do, and a scheduler has two warps or more.")
    return replace(schedule, reads_ahead=True)


def _lists_in_pieces(target: Target, heads: Heads, block_size: int) -> bool:
    return _is_in_pieces(target, heads) and padded(block_size, target) >= _USUAL_BLOCK


def _merging(target: Target, heads: Heads, block_size: int, slots: int, most_keys: int) -> Schedule | None:
    """Warps that share a ring can each go at their own pace only if a producer fills it."""
    tokens, uneven = divmod(_TWO_WARPGROUPS.warps * WARP_ROWS, heads.group_size)
    mergeable = not uneven and 2 <= tokens <= _MOST_MERGED_TOKENS and tokens * slots <= _MOST_MERGED_BLOCKS
    if not (mergeable and _by_warpgroups(target, heads)):
        return None
    because("Neighbouring tokens go down the union of their lists, so a block is fetched once for them all.")
    keys = min(padded(block_size, target), most_keys)
    widths, row_bytes = padded_widths(target, heads), _row_bytes(target, heads)
    if _lists_in_pieces(target, heads, block_size):
        widths, row_bytes = (_TWO_PIECES, _NARROW), (_TWO_PIECES + _NARROW) * element_bytes(heads.element)
    query_slots = int(min(widths) > _NARROW)
    query_bytes = query_slots * _TWO_WARPGROUPS.warps * WARP_ROWS * widths[0] * element_bytes(heads.element)
    depth = min((target.shared_bytes - 1024 - query_bytes) // (keys * row_bytes), 16)
    workgroup, multiply = replace(_TWO_WARPGROUPS, producer_registers=24), warp_multiplier(target, heads.element)
    return Schedule(workgroup, multiply, keys, depth, *widths, query_slots, merges_lists=True)


def _by_keys(target: Target, heads: Heads, block_size: int) -> PartialSchedule:
    keys, widths = padded(block_size, target), padded_widths(target, heads)
    multiply = _WGMMA if _by_warpgroups(target, heads) else warp_multiplier(target, heads.element)
    depth = 1 if target.transport == "registers" or _is_general(target, heads) else 2
    run = (4 if target.lanes > 32 else 2) if element_info(heads.element).native_mma else 0
    after = 0 if target.transport == "lds" else _FEW_QUERIES
    return PartialSchedule(Workgroup(warps=4), multiply, keys, depth, *widths, run, after_queries=after)


def _with_keys_outermost(
    target: Target, heads: Heads, slots: int, by_queries: Schedule, by_keys: PartialSchedule, doubled: bool = False
) -> SelectionSchedule:
    """Where a token has a warp to itself, a small group leaves much of each product empty, and still loads it all.

    `doubled` partials are twice as large, and then cost more than any union.
    """
    tuned = _is_narrow(target, heads) and not _is_general(target, heads) and by_keys.block == _USUAL_BLOCK
    small = heads.group_size <= WARP_ROWS // 2 and slots <= _MOST_PARTIALS
    heavy = by_keys.key_width == by_keys.value_width == _NARROW and slots >= _LEAST_PARTIALS
    if chosen := target.transport == "lds" and tuned and small:
        because("But a group this small takes the keys outermost, which fills the tiles and moves a quarter as much.")
    elif chosen := by_queries.merges_lists and tuned and small and heavy and not doubled:
        because("But a group this small can have long unions, and the tokens after those take the keys outermost.")
    return SelectionSchedule(**vars(by_queries), keys_outermost=chosen, partials=by_keys)


@tunable
def for_selection(target: Target, heads: Heads, block_size: int, slots: int) -> SelectionSchedule:
    by_queries, by_keys = _by_queries(target, heads, block_size, slots), _by_keys(target, heads, block_size)
    return _with_keys_outermost(target, heads, slots, by_queries, by_keys)


def _by_queries(target: Target, heads: Heads, block_size: int, slots: int) -> Schedule:
    narrow = _is_narrow(target, heads)
    most_keys = 64 if narrow or _lists_in_pieces(target, heads, block_size) else 32
    if merging := _merging(target, heads, block_size, slots, most_keys):
        return merging
    if not narrow and target.lanes == 32:  # Its sums take half of a warp's registers.
        return _listing(target, heads, 16, 1, in_shared=True)
    if _holds_fragments(target, heads):
        return replace(_listing_ahead(target, heads), rescales_lazily=True)
    keys = min(padded(block_size, target), 64 if target.transport == "tma" else 32)
    return _listing(target, heads, keys, 1)


@tunable
def for_selection_gradient(target: Target, heads: Heads, block_size: int, slots: int) -> SelectionSchedule:
    by_queries, by_keys = _gradient_by_queries(target, heads, block_size, slots), _by_keys(target, heads, block_size)
    if _is_staged(target):  # Its shared memory has no room for two whole tiles beside the block.
        by_keys = replace(by_keys, workgroup=Workgroup(warps=2), depth=0)
    elif target.transport == "cp.async":
        by_keys = replace(by_keys, depth=1)
    elif _by_warpgroups(target, heads) and _is_narrow(target, heads):
        by_keys = replace(by_keys, workgroup=Workgroup(warps=4, resident=3), depth=1)
    return _with_keys_outermost(target, heads, slots, by_queries, by_keys, isinstance(heads.element, ir.F16Type))


def _gradient_by_queries(target: Target, heads: Heads, block_size: int, slots: int) -> Schedule:
    narrow = _is_narrow(target, heads)
    fits = narrow or _lists_in_pieces(target, heads, block_size)
    if fits and (merging := _merging(target, heads, block_size, slots, 64 if narrow else 32)):
        return merging
    if _holds_fragments(target, heads):
        return _listing_ahead(target, heads)
    most_keys = 32 if narrow and target.transport == "tma" else 8 if _is_crowded(target, heads) else 16
    keys = min(padded(block_size, target), most_keys)
    return _listing(target, heads, keys, 2, in_shared=not narrow)


def _keys_by_warps(target: Target, heads: Heads, most_keys: int) -> KeySchedule:
    warps = min(_most_warps(target, heads), max(most_keys // WARP_ROWS, 1))
    most_rows = 32
    if target.lanes == 32 and _is_general(target, heads):
        most_rows = INSTRUCTIONS[target.warp_mma].k
    elif target.lanes == 32 and target.transport != "tma":
        # Beside two sums, a thread must hold its share of the next tile, or the addresses of its copies.
        share = _STAGED_BYTES // 2 if _is_staged(target) else _STAGED_BYTES
        fitting = next_power_of_two(share * warps * target.lanes // _row_bytes(target, heads) + 1) // 2
        most_rows = min(most_rows, max(fitting, INSTRUCTIONS[target.warp_mma].k))
    because("Each warp holds the sums of 16 keys, and queries pass in the largest tiles that fit beside those.")
    rows, depth = _stream(target, heads, warps, most_rows, 2, warps * WARP_ROWS)
    # A wide warp's lanes each hold half as much of a tile, which leaves registers for the keys.
    held = target.lanes > 32 and element_info(heads.element).native_mma and _is_narrow(target, heads)
    multiply = warp_multiplier(target, heads.element)
    schedule = KeySchedule(Workgroup(warps), multiply, rows, depth, *padded_widths(target, heads), held)
    if warps < 4 or not _holds_fragments(target, heads):  # Fewer would each hold the addresses of more copies.
        return schedule
    because("Two warps a scheduler leave registers to read all the fragments of two products before they start.")
    workgroup = Workgroup(warps, resident=2)
    return replace(schedule, workgroup=workgroup, multiply=PriorityMultiplier(multiply.instruction), reads_ahead=True)


@tunable
def for_keys(target: Target, heads: Heads) -> KeySchedule:
    if not _by_warpgroups(target, heads):
        return _keys_by_warps(target, heads, 64)
    because("Two warpgroups hold the sums of 128 keys, while a producer streams the queries past them.")
    workgroup = Workgroup(warps=8, producer_registers=24)
    widths = (_TWO_PIECES, _NARROW) if _is_in_pieces(target, heads) else padded_widths(target, heads)
    return KeySchedule(workgroup, _WGMMA, 64 if _is_narrow(target, heads) else 32, 3, *widths)


@tunable
def for_listed_keys(target: Target, heads: Heads, block_size: int) -> KeySchedule:
    if not _by_warpgroups(target, heads) or block_size <= 32:
        general = _is_general(target, heads)
        schedule = _keys_by_warps(target, heads, 64 if general else next_power_of_two(block_size))
        # Direct-to-LDS loads share a counter with all others, so to wait for a list's entry would drain them. In a
        # general schedule the entries would take registers that the tiles need, unless TMA takes them one by one.
        return replace(schedule, list_in_shared=target.transport == "lds" or (general and target.transport != "tma"))
    because("One warpgroup holds the sums of 64 keys, while a producer gathers the queries that chose them.")
    widths, tile_heads = padded_widths(target, heads), gcd(heads.group_size, 16)
    if tile_heads == 16 and _is_in_pieces(target, heads):
        return KeySchedule(Workgroup(4, 24, resident=2), _WGMMA, 32, 3, _TWO_PIECES, _NARROW)
    if tile_heads < 4 or not _is_narrow(target, heads):
        return KeySchedule(Workgroup(4, 128), _WGMMA, 64, 2, *widths)
    # Two workgroups share the registers. A producer can gather 4 tokens a tile with 24 of them, and 8 with 40.
    rows, depth = (64, 2) if tile_heads == 16 else (32, 4)
    return KeySchedule(Workgroup(4, 24 if rows // tile_heads <= 4 else 40, resident=2), _WGMMA, rows, depth, *widths)


@tunable
def for_ranking(target: Target, heads: Heads) -> RankingSchedule:
    element, width = heads.element, padded(heads.key_width, target)
    tile_heads = min(next_power_of_two(heads.group_size), WARP_ROWS)
    key_width = _TWO_PIECES if _NARROW < heads.key_width <= _TWO_PIECES else width
    if suits_warpgroups(target, element, heads.key_width):
        because("Four warpgroups, where 112 registers each will do, halve the keys' traffic and hide the exponentials.")
        warps = 16 if tile_heads == WARP_ROWS and key_width <= _TWO_PIECES else 8
        workgroup, blocks = Workgroup(warps, producer_registers=24, persistent=True), 128 if tile_heads >= 4 else 64
        return RankingSchedule(workgroup, _WGMMA, tile_heads, blocks, key_width, depth=2)
    warps = (4 if element_info(element).native_mma else 2) // (1 if width <= _NARROW else 2)
    because("Warps load their own operands, so a tile of pooled keys is small enough for their registers.")
    planned, _ = planned_widths(target, heads)
    blocks = max(_RANKED_TILE_BYTES // (planned * element_bytes(element)), least_extent(target))
    depth = 2 if element_info(element).native_mma and target.transport != "registers" else 1
    return RankingSchedule(Workgroup(warps), warp_multiplier(target, element), tile_heads, blocks, key_width, depth)
