"""`kda.strided` costs no kernel and no copy: the kernel that takes its result finds each box in the storage."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from trilith.dialect import kda
from trilith.dialect.definition import Value
from trilith.dialect.structure import users
from trilith.language.arithmetic import Expr, Operand, lift, where
from trilith.language.tiles import Box, Buffer
from trilith.lowering.donation import take_over
from trilith.lowering.host import Host, KernelScope, allocate, index
from trilith.lowering.rules import lowers
from trilith.passes.base import PassError

# How many of an operand's last axes a box of `kda_recurrent` spans. They must be dense.
_SPANNED = {"q": 1, "k": 1, "v": 1, "g": 1, "beta": 0, "initial_state": 2, "slots": 0, "accepted": 0}


class _Layout(NamedTuple):
    storage: Value
    offset: Expr
    sizes: list[Expr]
    strides: list[Expr]


@lowers(kda.Strided)
def strided(op: kda.Strided, host: Host) -> list[Value]:
    """Gives a buffer that only stands for the view. Nothing but its sizes is used, so it folds away."""
    for user in users(op.result):
        _check_user(op, user)
    type_, dynamic = op.result.type, map(Expr, op.sizes)
    sizes = [next(dynamic) if type_.is_dynamic_dim(axis) else index(type_.shape[axis]) for axis in range(type_.rank)]
    view = allocate(type_, sizes)
    host.once((_Layout, view), lambda: _Layout(op.storage, Expr(op.offset), sizes, list(map(Expr, op.strides))))
    return [view]


def _check_user(op: kda.Strided, user: kda.Recurrent) -> None:
    if not isinstance(user, kda.Recurrent):
        raise PassError(op, "has a result that only kda.recurrent can take")
    for name in (name for name, value in user.fields().items() if value is not None and op.result == value):
        if name not in _SPANNED:
            raise PassError(op, f"cannot be '{name}': only {', '.join(_SPANNED)} may be strided")
        if len(op.strides) > op.result.type.rank - _SPANNED[name] * (
            name != "g" or not user.has_head_gate
        ) or op.has_rows != (_SPANNED[name] == 2):
            storage = "matrix" if _SPANNED[name] == 2 else "vector"
            raise PassError(op, f"must view a {storage} and leave {_SPANNED[name]} axes dense, to be '{name}'")
    if user.slots is not None and user.initial_state == op.result:
        take_over(op, "storage")
        if users(user.final_state):
            raise PassError(user, "updates the storage of a strided pool, and has no 'final_state' to give")


class Operands:
    """A kernel's way to its operands, whether or not they are strided."""

    def __init__(self, host: Host, kernel: KernelScope) -> None:
        self.kernel, self._host = kernel, host
        self._opened: dict[Value, Buffer | _StridedBuffer] = {}  # or each use would add arguments to the kernel

    def __getitem__(self, value: Value) -> "Buffer | _StridedBuffer":
        if value not in self._opened:
            layout: _Layout | None = self._host.once((_Layout, value), lambda: None)
            self._opened[value] = _StridedBuffer(self.kernel, value, layout) if layout else self.kernel.buffer(value)
        return self._opened[value]


class _StridedBuffer:
    """Has the methods of a `Buffer`. A box reads zeros, and writes nothing, past the view's first or spanned axes."""

    def __init__(self, kernel: KernelScope, view: Value, layout: _Layout) -> None:
        self._kernel, self._shape, self._sizes = kernel, view.type.shape, layout.sizes
        self._storage = kernel.buffer(layout.storage)
        self._offset, self._strides = kernel.number(layout.offset), [kernel.number(each) for each in layout.strides]

    def size(self, axis: int) -> Expr:
        return self._kernel.number(self._sizes[axis])

    def read(self, *position: Operand) -> Expr:
        return self._storage.read(self._place(position))

    def box(self, origins: Sequence[Operand], extents: Sequence[int]) -> Box:
        along = len(origins) - self._storage.value.type.rank  # the axis that runs along the storage
        line, number = self._place(origins[:along]), lift(origins[0])
        stop = where((number >= 0) & (number < self.size(0)), line + self._shape[along], 0)
        return self._storage.box([line + origins[along], *origins[along + 1 :]], extents[along:], {0: stop})

    def _place(self, position: Sequence[Operand]) -> Expr:
        shape = self._shape[: len(self._shape) + 1 - self._storage.value.type.rank]
        dense = (prod(shape[axis + 1 :]) for axis in range(len(self._strides), len(position)))
        return sum((lift(at) * step for at, step in zip(position, (*self._strides, *dense), strict=True)), self._offset)
