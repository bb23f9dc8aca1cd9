"""The schedules that ship, found by asking their functions about shapes, and a few calls that reach them all."""

from functools import cache
from itertools import product
from typing import NamedTuple

from test.lowering.schedule_calls import (
    Call,
    Convolve,
    Intra,
    Kda,
    Markov,
    Norm,
    Nsa,
    Paged,
    Ranking,
    Recurrent,
    Step,
    Use,
)
from trilith._tools.kernels import body_that_runs
from trilith.dialect.context import mlir_context
from trilith.lowering.choices import settings_of

# Of two equally wide shapes, the one that comes first in these is checked.
WIDTHS = 256, 128, 64
GROUPS = 16, 8, 32, 64, 12, 3, 24, 48
BLOCKS = 64, 32, 16
RANKS = 1024, 512, 256, 64

# Fields that repeat a shape or an option of the call, and those that do once they take the whole of its first width.
_OF_THE_CALL = ("key_width", "value_width", "heads", "neighbours", "element", "bounded")
_PARTS_OF_A_WIDTH = ("channels", "chunk")


class Row(NamedTuple):
    call: Call
    uses: list[Use]  # those that no other row stands for


def elements(target):
    return target.half_types[-1], "f32"


def shapes(target):
    """Enough to find every schedule, as `test_any_shape_takes_a_schedule_that_is_checked` shows."""
    for element in elements(target):
        # Scalar products are slow to emulate, and small blocks make a call short.
        blocks = BLOCKS if element != "f32" or target.f32_mma else BLOCKS[::-1]
        shortfalls = 0, 2 if element == "f32" else 4  # The second leaves rows that are aligned to only 8 bytes.
        for keys, values, less in product(WIDTHS, WIDTHS, shortfalls):
            yield from (Nsa(element, (keys, values - less), *sizes, 16) for sizes in product(GROUPS, blocks))
            yield Paged(element, (keys, values - less), 16)
        yield Nsa(element, (192, 128), 16, 64, 16)
        for width, less in product((*WIDTHS, 32), shortfalls):
            split = element != "f32" and width >= 128 and not less  # It adds four kernels to a call.
            yield from (Kda(element, (width, 128 - less), raw, split=split) for raw in (True, False))
            yield from (Intra(element, (width - less,), bounded) for bounded in (False, True))
        for width, less, group in product((*WIDTHS, 192), shortfalls, (1, 4, 16)):
            yield Ranking(element, (width - less,), group)
        yield from (Recurrent(element, widths) for widths in product((256, 128), (32, 8, 4, 2, 1)))
        yield from (Convolve(element, (taps,)) for taps in (4, 5))
        yield from (Norm(element, (128,)), Step(element, (128, 128)))
        for rank, less, odd in product(RANKS, shortfalls, (False, True)):
            yield Markov(element, (rank - less,), odd)


def identities(call, use):
    """Two uses have the same schedule if they agree in either: all settings, or those that do not name a width."""
    settings = body_that_runs(settings_of(use.schedule))
    settings = {path: value for path, value in settings.items() if not path.endswith(_OF_THE_CALL)}
    whole = {path: "all" for path in settings if path.endswith(_PARTS_OF_A_WIDTH) and settings[path] >= call.widths[0]}
    site = call.element == "f32", use.op.replace("split_", ""), use.function
    return (*site, *settings.items()), (*site, *(settings | whole).items())


def _widest_takers(target):
    """For each schedule, the widest calls that take it."""
    equals = {}  # Most calls only repeat what their widths gave before, and it is slow to compare settings.
    for call in sorted(shapes(target), key=lambda call: -sum(call.widths)):
        for use in call.uses(target):
            equals.setdefault((call.element, call.widths, use.op, repr(use.schedule)), {})[call] = use
    takers, known = {}, {}
    for calls in equals.values():
        call, use = next(iter(calls.items()))
        exact, general = identities(call, use)
        found = takers.setdefault(known.setdefault(exact, general), {})
        if sum(next(iter(found), call).widths) == sum(call.widths):
            found |= calls
    return list(takers.values())


@cache
def rows(target):
    """A greedy cover: each row is the call that takes most of the schedules that are left."""
    with mlir_context():
        left, found = _widest_takers(target), []
    while left:
        offers = {}
        for takers in left:
            for call, use in takers.items():
                offers.setdefault(call, []).append(use)
        call = max(offers, key=lambda call: len(offers[call]))
        left = [takers for takers in left if call not in takers]
        found.append(Row(call, offers[call]))
    return found
