"""DSpark's limits and random numbers, which the kernels and the reference share."""

from enum import IntEnum

LONGEST_SCHEDULED = 32  # The product along a request's positions is unrolled.
LONGEST_VERIFIED = 127  # A request's positions share one tile.
LAST_POSITION = 2**20  # A position and a stream of noise share 32 bits.
LAST_COLUMN = 2**31 - 1  # The key of an argmax keeps this minus its column in its low bits.
LEAST_TEMPERATURE = 1e-5  # Below it a request is greedy.
WIDEST_FILTERED = 2**24  # Tokens are counted in float32.
FILTER_ORDERS = "top_k_first", "joint", "min_p_first"  # docs/dspark.md says what each means.

# The multipliers of Chris Wellons's `lowbias32` hash, and the golden ratio, which spreads a counter over all 32 bits.
FIRST_MULTIPLIER, SECOND_MULTIPLIER, GOLDEN_RATIO = 0x7FEB352D, 0x846CA68B - 2**32, 0x9E3779B9 - 2**32

UNIFORM_STEP = 2**-31 * (1 - 2**-23)  # Just short of 2^-31, so that rounding never gives 1.


class Stream(IntEnum):
    """Each purpose has numbers of its own, so one seed may serve a whole round."""

    DRAFT = 0
    TARGET = 1
    ACCEPTANCE = 2
    RESIDUAL = 3
