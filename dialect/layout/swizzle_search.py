"""Finding a swizzle under which some accesses have no bank conflicts.

A *swizzle* XORs low bits of an address with higher ones. It permutes the pieces of each line of banks and moves nothing
to another line, so the tile takes the same bytes, and a copy from global memory still reads whole rows.
"""

from collections.abc import Mapping
from functools import cache

from trilith.dialect.layout.linear import LinearMap, bits_of
from trilith.dialect.layout.shared import Contenders, SharedLayout


def search_swizzle(
    layout: SharedLayout, element_bytes: int, piece_bytes: int, accesses: Mapping[Contenders, int]
) -> SharedLayout:
    """`layout`, swizzled so that `accesses`, each made so many times, conflict less. Aligned pieces stay whole."""
    size = element_bytes << len(layout.offsets)
    swizzle = _best_swizzle(size, piece_bytes, frozenset(accesses.items()))
    offset_of = LinearMap.of(swizzle(offset * element_bytes) // element_bytes for offset in layout.offset_of.bases)
    return SharedLayout(layout.shape, offset_of.inverse().bases)


@cache
def _best_swizzle(size: int, piece_bytes: int, accesses: frozenset[tuple[Contenders, int]]) -> LinearMap:
    """Changes what one address bit flips at a time, for as long as that helps."""

    def conflicts(swizzle: LinearMap) -> int:
        return sum(count * access.conflicts(swizzle) for access, count in accesses)

    line = max(access.line_bytes for access, _ in accesses)
    used = LinearMap.of(address for access, _ in accesses for address in access.addresses).support
    flips = [
        (bit, flip)
        for bit, source in enumerate(bits_of(size - 1))
        for flip in range(piece_bytes, min(source, line), piece_bytes)
        if source & used
    ]
    swizzle = LinearMap(bits_of(size - 1))
    while flips and (found := conflicts(swizzle)):
        bases = swizzle.bases
        better = min(
            (LinearMap((*bases[:bit], bases[bit] ^ flip, *bases[bit + 1 :])) for bit, flip in flips), key=conflicts
        )
        if conflicts(better) >= found:
            break
        swizzle = better
    return swizzle
