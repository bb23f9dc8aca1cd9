"""Which of an operand's axes a program must leave free, to take it where it lies. See `dialect/strides.py`.

The strides themselves are dynamic, so other lengths and other projections compile nothing.
"""

from collections.abc import Sequence

from torch import Tensor

from trilith._driver.graph import Argument
from trilith._runtime.arguments import ALIGNMENT, reach
from trilith._torch.checks import LARGEST_INTEGER
from trilith.dialect.fields import Slices

_FURTHEST = 2**34  # bytes. TMA finds a sequence in its batch with one 32-bit coordinate.


def with_strides(argument: Argument, x: Tensor, slices: Slices, is_updated: bool) -> Argument:
    """An argument that is given back unchanged leaves `x` to the runtime, which copies it if it has to."""
    must_stay = is_updated or slices == "either"
    is_unaligned = is_shifted(x) and (must_stay or (slices == "any" and _is_one_token(argument, x)))
    if x.is_contiguous() and not is_unaligned:
        return argument
    width, strides = x.element_size(), [stride * (size > 1) for size, stride in zip(x.shape, x.stride(), strict=True)]
    if max(strides) > LARGEST_INTEGER or (is_updated and _may_overlap(x)):
        return argument

    last, free = x.dim() - 1, _fewest_free_axes(x, argument.sizes)
    has_vectors = x.shape[last] * width % ALIGNMENT == 0  # Rows without them are unaligned in any layout.
    is_unaligned |= not has_vectors or last in free or any(each * width % ALIGNMENT for each in strides[:last])
    if slices != "any" and not is_unaligned:
        has_gaps = any(argument.sizes[axis + 1] is None for axis in free)
        is_refused = has_gaps and (slices == "gapless" or reach(x) * width > _FURTHEST)
        return argument if is_refused else argument._replace(free=free)
    if slices == "any" or must_stay or (slices == "aligned" and not has_vectors):
        free = tuple(axis for axis, size in enumerate(argument.sizes) if axis in free or (axis < last and size != 1))
        return argument._replace(free=free, aligned=not free)
    return argument


def is_shifted(x: Tensor) -> bool:
    """Whether it starts between two aligned addresses."""
    return x.storage_offset() * x.element_size() % ALIGNMENT != 0


def _is_one_token(argument: Argument, x: Tensor) -> bool:
    """Such a slice is contiguous, but may start anywhere in its projection."""
    return all(found == 1 for found, size in zip(x.shape, argument.sizes, strict=True) if size is None)


def _fewest_free_axes(x: Tensor, sizes: Sequence[int | None]) -> tuple[int, ...]:
    """An axis of size 1 has no stride of its own. If it is dynamic it takes one over, as it would at another size."""
    free, spare, expected = list[int](), list[int](), 1
    for axis, size, stride in reversed(list(zip(range(x.dim()), x.shape, x.stride(), strict=True))):
        if size == 1:
            spare += [axis] * (sizes[axis] is None)
            continue
        if stride != expected:
            free.insert(0, [*spare, axis][0])
        spare, expected = [], stride * size
    return tuple(free)


def _may_overlap(x: Tensor) -> bool:
    covered = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride < covered:
            return True
        covered += (size - 1) * stride
    return False
