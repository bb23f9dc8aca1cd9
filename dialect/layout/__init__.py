"""Layouts: where each element of a tile lives, as a linear map over F2.

Number a tile's elements in row-major order. Both extents are powers of two, so an element's index is its row's bits
followed by its column's. A place in hardware is a bit string too: (register, lane, warp), or a shared-memory offset.
A layout says which index each single bit of a place stands for, its *basis*; a place holds the XOR of the bases of its
set bits.

Take the 16 x 8 accumulator of mma.sync, whose index is 8 * row + column:

    register bit 0 -> column 1 = 1        lane bit 0 -> column 2 = 2        lane bit 2 -> row 1 = 8
    register bit 1 -> row 8    = 64       lane bit 1 -> column 4 = 4        lane bits 3, 4 -> 16, 32

Register 2 of lane 5 (binary 00101) holds index 64 ^ 2 ^ 8 = 74: row 9, column 2. A basis of 0 means that flipping the
bit changes nothing, so the data is replicated: after a sum along each row, lane bits 0 and 1 have basis 0.

A swizzle is the same thing with two bits in a basis: "offset bit 6 -> row 1 and column 8" shifts odd rows by 16 bytes.
Since all of these are linear, questions about layouts are linear algebra. Composing a register layout with the inverse
of a shared one gives each lane's address, and from that follow vector widths, ldmatrix, and bank conflicts.
"""

from trilith.dialect.layout.linear import LinearMap, Shape, bits_of, is_power_of_two, log2, next_power_of_two
from trilith.dialect.layout.registers import Conversion, RegisterLayout, classify
from trilith.dialect.layout.shared import SharedAccess, SharedLayout, plan_access

__all__ = [
    "Conversion",
    "LinearMap",
    "RegisterLayout",
    "Shape",
    "SharedAccess",
    "SharedLayout",
    "bits_of",
    "classify",
    "is_power_of_two",
    "log2",
    "next_power_of_two",
    "plan_access",
]
