"""Under one gate for each head, the queries and the keys may pass between the kernels without their decays.

A token's decay is then one number, so a scan can scale a product's result or its other operand instead. One tile serves
as the read keys and the write keys, and for all the value heads that share it, which spares a third of the traffic.
They must be normalised, or a product with the state could overflow before the decay has brought it into range.

The composite ops speak of true values. In their buffers, the tiles of key head h lie where those of value head h would,
`write_keys` is unwritten, and a chunk's row of `decays` has each token's decay from the start and then to the end.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trilith.dialect import kda
from trilith.dialect.definition import Value
from trilith.dialect.kda import CHUNK
from trilith.dialect.structure import users
from trilith.language.arithmetic import Expr
from trilith.language.tiles import Shared, reshape
from trilith.lowering.host import Host

_RESULTS = "queries", "read_keys", "write_keys", "decays"


@dataclass(frozen=True)
class Undecayed:
    group: int  # of value heads that share their keys

    @classmethod
    def for_prepare(cls, op: kda.Prepare, host: Host) -> "Undecayed | None":
        group = op.g.type.shape[2] // op.k.type.shape[2]
        readers = [user for name in _RESULTS for user in users(getattr(op, name))]
        is_normalised = op.normalize or any(isinstance(each, kda.Save) for each in readers)  # whose group says so
        is_private = op.has_head_gate and all(_takes_all(each, op, group) for each in readers)
        return cls(group) if is_private and is_normalised and _suits(host, op.k) else None

    @classmethod
    def for_restore(cls, op: kda.Restore, host: Host) -> "Undecayed | None":
        return cls(op.head_gate_group) if op.head_gate_group and _suits(host, op.read_keys) else None

    @classmethod
    def of(cls, host: Host, decays: Value) -> "Undecayed | None":
        return host.once((cls, decays), lambda: None)

    def attach(self, host: Host, decays: Value) -> None:
        host.once((type(self), decays), lambda: self)

    def source(self, name: str, head: Expr) -> tuple[str, Expr]:
        """The operand and the head that hold a tile."""
        return name.replace("write_keys", "read_keys"), head // self.group if name in _RESULTS else head


@dataclass(frozen=True)
class Factors:
    """A row with one for each token. The default is 1, and costs no instruction."""

    row: Expr | None = None

    def __bool__(self) -> bool:
        return self.row is not None

    def __mul__(self, tile: Expr) -> Expr:
        return tile if self.row is None else tile * self.row


@dataclass(frozen=True)
class TokenDecays:
    """A copy of a chunk's row of `decays`. The default is for tiles that have decayed.

    Closing it takes a fence, so that goes beside another one, and not right after a store.
    """

    copy: Shared | None = None
    close: Callable[[], None] = lambda: None

    def from_start(self) -> Factors:
        return self._half(0)

    def to_end(self) -> Factors:
        return self._half(1)

    def whole(self) -> Expr:
        assert self.copy is not None
        rows, columns = self.copy.shape
        return self.copy.part((rows // 2 - 1, columns - 1), (1, 1))

    def _half(self, number: int) -> Factors:
        if self.copy is None:
            return Factors()
        rows, columns = self.copy.shape
        return Factors(reshape(self.copy.part((number * rows // 2, 0), (rows // 2, columns)), (1, CHUNK)))


def _suits(host: Host, keys: Value) -> bool:
    """No schedule has a say, since the kernels that save tiles and those that restore them are tuned apart."""
    is_bf16, has_room = str(keys.type.element_type) == "bf16", keys.type.shape[3] == 2 * CHUNK
    return host.target.warpgroup_mma is not None and is_bf16 and has_room


def _takes_all(reader: Any, op: kda.Prepare, group: int) -> bool:
    """Whether it is a kernel that will know, and has each of these results under its own name."""
    if not isinstance(reader, kda.Carrying) or (isinstance(reader, kda.Save) and reader.head_gate_group != group):
        return False
    own = {name: getattr(op, name) for name in _RESULTS if name in reader.declared}
    taken = [each for each in reader.operands if each in [getattr(op, name) for name in _RESULTS]]
    return len(taken) == len(own) and all(getattr(reader, name) == result for name, result in own.items())
