"""How a product reads two shared tiles in a rolled loop over k. The number of the step stands in for more warp bits."""

from dataclasses import replace
from functools import cache
from itertools import permutations

from trilith.dialect.layout.fragments import Product
from trilith.dialect.layout.linear import LinearMap, bits_of, log2
from trilith.dialect.layout.registers import RegisterLayout
from trilith.dialect.layout.shared import SharedLayout, plan_access

Operands = tuple[RegisterLayout, RegisterLayout]

_F32_BYTES = 4
_STEPS = {32: 8, 64: 16}  # by lanes. CDNA4 can read 16 rows with no conflict only in vectors of four.
_LINE = 32  # f32 elements in a line of banks


def outer_steps(product: Product) -> Operands:
    """Each step reads the parts of a column of A and of a row of B that meet in the thread's sums."""

    def stepping(own: RegisterLayout, steps: tuple[int, ...]) -> RegisterLayout:
        registers = tuple(basis for basis in own.registers if basis not in steps)
        return replace(own, registers=registers, warps=own.warps + steps)

    a = product.c().resized((product.m, 1)).resized((product.m, product.k))
    b = product.c().resized((1, product.n)).resized((product.k, product.n))
    return stepping(a, bits_of(product.k - 1)), stepping(b, bits_of((product.k - 1) * product.n))


def step_length(product: Product) -> int:
    """In k. Longer steps would take more registers, and shorter ones narrower reads."""
    return max(product.instruction.k, min(product.k, _STEPS[_lanes(product)]))


@cache
def fragment_steps(product: Product, a: SharedLayout, b: SharedLayout) -> Operands:
    """Each step reads f32 fragments for `step_length` terms, in the order of k that conflicts least."""
    lanes, found = _lanes(product), {}
    for in_lanes in _lane_choices(min(product.k, _LINE), len(_k_bits_in_lanes(product))):
        layouts = _in_order(product, in_lanes)
        accesses = [(each, plan_access(each, stored, _F32_BYTES)) for each, stored in zip(layouts, (a, b), strict=True)]
        found[layouts] = sum(
            access.bank_conflicts(_F32_BYTES, lanes) * (each.count >> len(access.group)) for each, access in accesses
        )
        if not found[layouts]:
            break
    return min(found, key=found.__getitem__)


def _lanes(product: Product) -> int:
    return 1 << len(product.instruction.c.lanes.split())


def _k_bits_in_lanes(product: Product) -> list[int]:
    return [int(name[1:]) for name in product.instruction.a.lanes.split() if name[0] == "k"]


@cache
def _lane_choices(extent: int, count: int) -> list[tuple[int, ...]]:
    """The bases that k may have in the lanes. Those that leave a lane the longest vectors come first."""

    def rank(bases: tuple[int, ...]) -> tuple[int, int]:
        return -min(bits_of(LinearMap(bases).support | _F32_BYTES)), sum(map(int.bit_count, bases))

    return sorted(permutations([basis for basis in range(1, extent) if basis.bit_count() <= 2], count), key=rank)


def _in_order(product: Product, in_lanes: tuple[int, ...]) -> Operands:
    """The lowest bits of k that the lanes leave go to a fragment's registers, and the others count steps."""
    order = list(in_lanes)
    for basis in bits_of(product.k - 1):
        if LinearMap((*order, basis)).rank > len(order):
            order.append(basis)
    del order[: len(in_lanes)]
    for bit, basis in zip(_k_bits_in_lanes(product), in_lanes, strict=True):
        order.insert(bit, basis)

    def spread(natural: RegisterLayout, unit: int) -> RegisterLayout:
        """`unit` is the index of the next k."""

        def reordered(bases: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(moved.get(basis, basis) for basis in bases)

        moved = {unit << bit: unit * basis for bit, basis in enumerate(order)}
        steps = tuple(moved)[log2(step_length(product)) :]
        registers = tuple(basis for basis in natural.registers if basis not in steps)
        return RegisterLayout(natural.shape, *map(reordered, (registers, natural.lanes, natural.warps + steps)))

    return spread(product.a(), 1), spread(product.b(), product.n)
