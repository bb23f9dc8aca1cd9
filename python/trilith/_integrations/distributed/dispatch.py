"""A call on DTensors. The first tensor's placements say what each dimension of the mesh splits, and the rest follow.

The checks see the whole tensors, so every rank raises the same error, and before any of them waits for another.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from trilith._driver.padding import MOVE_TOKENS
from trilith._integrations.distributed.line import Line
from trilith._integrations.distributed.rules import BATCH, HEADS, Across, Axes, Sharding, Split
from trilith._torch.autocast import cast_and_call
from trilith._torch.calls import call
from trilith._torch.checks import Operand, mismatch
from trilith._torch.operator import Fields, Operator, Results, as_tuple
from trilith.dialect.families import family_modules
from trilith.dialect.fields import Tensor as TensorSpec

SHARDINGS: dict[str, Sharding] = {  # by name, since dynamo cannot hash an Operator
    operator.name: sharding
    for family in family_modules("trilith.{}._sharding")
    for operator, sharding in family.SHARDINGS.items()
} | {MOVE_TOKENS.name: Sharding((BATCH,))}


def call_sharded(operator: Operator, fields: Fields) -> Results:
    fields = _autocast(operator, fields)
    operands = operator.operands(fields)
    sharding = SHARDINGS.get(operator.name)
    if sharding is None:
        name = next(name for name, value, _ in operands if isinstance(value, DTensor))
        raise TypeError(mismatch(name, "a DTensor", f"its local tensor, since {operator.name} has no sharding rule"))
    wholes = _whole_results(operator, fields)
    layout = _Layout(operands, sharding)
    line = layout.line(sharding.shared)

    local = _map_tensors(operator, fields, layout.to_local, sharding.whole)
    if line is None or sharding.across is None:
        results: Sequence[Tensor] = as_tuple(call(operator, *local.values()))
    else:
        results = _outside_the_graph(sharding.across, operator, local, line)
    found = tuple(map(layout.from_local, results, wholes, sharding.result_axes(operator, fields)))
    return found[0] if len(found) == 1 else found


def _whole_results(operator: Operator, fields: Fields) -> Sequence[Tensor]:
    """Checks the call. Under torch.compile the op's fake kernel does so, and dynamo need not follow the rules."""
    if torch.compiler.is_dynamo_compiling():
        return as_tuple(call(operator, *_map_tensors(operator, fields, _like_on_meta).values()))
    operator.check(fields)
    return as_tuple(operator.allocate(_map_tensors(operator, fields, _like_on_meta)))


def flatten_sharded(value: DTensor) -> Tensor:
    """Even shards of the outermost axis longer than 1 stay where they are. Others are no runs of the vector."""
    mesh, placements = value.device_mesh, value.placements
    axis, length = next(((axis, size) for axis, size in enumerate(value.shape) if size > 1), (0, 1))
    ranks = math.prod([mesh.size(number) for number, each in enumerate(placements) if each == Shard(axis)])
    kept = [each if each == Shard(axis) and length % ranks == 0 else Replicate() for each in placements]
    return value.redistribute(mesh, kept).flatten()


def _autocast(operator: Operator, fields: Fields) -> Fields:
    """The dispatcher's own casts would come after the checks and the exchanges."""
    (_, first, _), *others = operator.operands(fields)
    mixed = any(rule.like and value.dtype != first.dtype for _, value, rule in others)
    if not (mixed and torch.is_autocast_enabled(first.device.type)):
        return fields
    return operator.bind(cast_and_call(operator, lambda *cast: cast, first.device.type, *fields.values()))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _outside_the_graph(across: Across, operator: Operator, fields: Fields, line: Line) -> Sequence[Tensor]:
    """Each rank's graph would differ, and yet all must make their exchanges in the same order."""
    return across(operator, fields, line)


class _Layout:
    """What each dimension of the mesh splits, if anything."""

    def __init__(self, operands: list[Operand], sharding: Sharding) -> None:
        self._name, self._leader, self._rule = operands[0]
        self._mesh = _common_mesh(operands)
        placements = self._as_distributed(self._leader).placements
        self._splits = [self._split_of(placement, sharding) for placement in placements]
        for name, value, rule in operands:
            self._check_cuts(name, value, rule)

    def line(self, split: Split | None) -> Line | None:
        dimensions = self._dimensions(split) if split else []
        if split is None or not dimensions:
            return None
        if len(dimensions) > 1:
            found = f"its {split.name} sharded over {len(dimensions)} dimensions of the mesh"
            raise ValueError(mismatch(self._name, found, "one"))
        (dimension,), mesh = dimensions, self._mesh
        length = self._leader.shape[split.axis_in(self._rule.axis_names) or 0]
        line = Line(mesh.get_group(dimension), mesh.get_local_rank(dimension), mesh.size(dimension), length)
        if not line.part(line.ranks - 1):
            found = f"shape {list(self._leader.shape)}, of which the last of {line.ranks} ranks holds nothing"
            raise ValueError(mismatch(self._name, found, f"some of its {split.name} on every rank"))
        return line

    def to_local(self, value: Tensor, axes: Axes) -> Tensor:
        """A tensor that several ranks use whole gets a part of its gradient from each."""
        wanted = self._as_distributed(value).redistribute(self._mesh, self._placements(axes, Replicate()))
        return wanted.to_local(grad_placements=self._placements(axes, Partial()))

    def from_local(self, part: Tensor, whole: Tensor, axes: Axes) -> DTensor:
        placements = self._placements(axes, Replicate())
        return DTensor.from_local(part.contiguous(), self._mesh, placements, shape=whole.shape, stride=whole.stride())

    def _placements(self, axes: Axes, unsplit: Placement) -> list[Placement]:
        def place(split: Split | None) -> Placement:
            if split is None:
                return Replicate()
            axis = split.axis_in(axes)
            return unsplit if axis is None else Shard(axis)

        return [place(split) for split in self._splits]

    def _as_distributed(self, value: Tensor) -> DTensor:
        return value if isinstance(value, DTensor) else DTensor.from_local(value, self._mesh)

    def _dimensions(self, split: Split) -> list[int]:
        return [number for number, each in enumerate(self._splits) if each is split and self._mesh.size(number) > 1]

    def _split_of(self, placement: Placement, sharding: Sharding) -> Split | None:
        choices: dict[Placement, Split | None] = {Replicate(): None}
        for split in (*sharding.free, sharding.shared):
            if split is not None and (axis := split.axis_in(self._rule.axis_names)) is not None:
                choices[Shard(axis)] = split
        if placement not in choices:
            expected = " or ".join(
                f"{each!r}{f' for its {split.name}' if split else ''}" for each, split in choices.items()
            )
            raise ValueError(mismatch(self._name, f"the placement {placement!r}", expected))
        return choices[placement]

    def _check_cuts(self, name: str, value: Tensor, rule: TensorSpec) -> None:
        if name == "cu_seqlens" and self._dimensions(BATCH):
            raise ValueError(mismatch(self._name, "a sharded batch", "a whole one, since cu_seqlens packs it"))
        ranks, axis = 1, HEADS.axis_in(rule.axis_names)
        for dimension in self._dimensions(HEADS):
            ranks *= self._mesh.size(dimension)
        if axis is not None and value.shape[axis] % ranks:
            expected = f"a multiple of the {ranks} ranks that share them, so that each holds whole groups"
            raise ValueError(mismatch(name, f"{value.shape[axis]} heads", expected))


def _common_mesh(operands: list[Operand]) -> DeviceMesh:
    (first, mesh), *others = [(name, value.device_mesh) for name, value, _ in operands if isinstance(value, DTensor)]
    for name, other in others:
        if other != mesh:
            raise ValueError(mismatch(name, other, f"{mesh} like {first}"))
    return mesh


def _map_tensors(
    operator: Operator, fields: Fields, change: Callable[[Tensor, Axes], Tensor], whole: Sequence[str] = ()
) -> Fields:
    changed = dict(fields)
    for name, rule in operator.parameters.items():
        if isinstance(rule, TensorSpec) and (value := fields[name]) is not None:
            axes = () if name in whole else rule.axis_names
            changed[name] = [change(each, axes) for each in value] if rule.many else change(value, axes)
    return changed


def _like_on_meta(value: Tensor, axes: Axes) -> Tensor:
    return torch.empty(value.shape, dtype=value.dtype, device="meta")
