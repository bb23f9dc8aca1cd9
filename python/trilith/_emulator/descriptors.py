"""wgmma's matrix descriptors, from the PTX ISA's "Matrix Descriptor Format" and its table of canonical layouts."""

from functools import lru_cache

import numpy as np

from trilith._emulator.footprints import CHUNK, SHARED_START, Geometry, check_range, swizzled
from trilith._emulator.hazards import HazardError
from trilith._emulator.values import Array

DEPTH = 16  # the k of one instruction
_ELEMENT = 2
_SPANS = (CHUNK, 128, 64, 32)  # of each swizzle mode. Without a swizzle, a core matrix's rows are one chunk long.
_FIELD = 0x3FFF
_DECODED_BITS = _FIELD | _FIELD << 16 | _FIELD << 32 | 3 << 62


@lru_cache(maxsize=2048)
def locate_operand(geometry: Geometry, descriptor: int, extent: int, transposed: bool) -> tuple[Array, Array]:
    """The index in shared memory of each element of an `extent` x 16 operand, and the granules that they lie in."""
    descriptor %= 2**64
    if descriptor & ~_DECODED_BITS:
        raise HazardError("undefined", f"has the descriptor {descriptor:#018x}, with a base offset or reserved bits")
    start, leading, stride = ((descriptor >> shift & _FIELD) * CHUNK for shift in (0, 16, 32))
    span = _SPANS[descriptor >> 62]
    mn, k = np.indices((extent, DEPTH))
    if not transposed:
        across = k // 8 * (leading if span == CHUNK else CHUNK) + k % 8 * _ELEMENT
        offsets = mn // 8 * stride + mn % 8 * span + across
    else:
        mn_step, k_step = (stride, leading) if span == CHUNK else (leading, stride)
        run = span // _ELEMENT
        offsets = mn // run * mn_step + mn % run * _ELEMENT + k // 8 * k_step + k % 8 * span
    addresses = swizzled(start + offsets, span) - SHARED_START
    chunks = np.unique(addresses // CHUNK) * CHUNK
    check_range(chunks, CHUNK, geometry.size, "shared memory")
    return addresses // _ELEMENT, geometry.granules(chunks, CHUNK)
