"""Joins the primitives of DSpark's draft loop, so that its logits stay in registers."""

from dataclasses import dataclass, replace
from typing import TypeVar

from trilith.dialect import dspark
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.structure import ops_of, producer, users
from trilith.passes.base import Pass
from trilith.passes.dataflow import agree, can_feed, restore_order

OpT = TypeVar("OpT", bound=dspark.Primitive)


@dataclass(frozen=True)
class DsparkFuseDraft(Pass):
    """Joins each gather, product, add and pick into a step, and steps that feed each other into a dspark.fused_steps.

    A latent that is no plain gather is computed ahead of its step, which keeps the other three. A truncate
    between the add and the pick joins them too.
    """

    name = "dspark-fuse-draft"

    def run(self, module: ir.Operation) -> None:
        steps = [step for pick in ops_of(module, dspark.Pick) if (step := _match(pick))]
        # All runs are built before any logits are rerouted, since two picks may share theirs.
        fused = [(run, _fuse(run)) for run in _runs(steps)]
        for run, op in fused:
            _reroute(op.tokens, [step.pick.result for step in run])
            _reroute(op.logits, [step.pick.logits for step in run])
            _take_stacks(op.embeddings, [step.gather.result for step in run if step.gather])
        for _, op in fused:
            restore_order(op.operation.block)
        # Whether logits are written depends on whether they have users, so no dead one may remain.
        for dead in reversed(ops_of(module, dspark.Primitive)):
            if not any(map(users, dead.results)):
                dead.operation.erase()


@dataclass(frozen=True)
class _Step:
    pick: dspark.Pick
    add: dspark.Add
    project: dspark.Project
    truncate: dspark.Truncate | None
    head: dspark.Head | None = None
    gather: dspark.Gather | None = None

    def without_gather(self) -> list["_Step"]:
        """A step that takes its latents as they are, if it can: `d2t` is clamped to the gathered table."""
        return [replace(self, head=None, gather=None)] if self.pick.d2t is None else []


def _source(op: dspark.Primitive, operand: str, kind: type[OpT]) -> OpT | None:
    """The op of that kind, in the same block, that gives an operand."""
    found = producer(getattr(op, operand))
    return found if isinstance(found, kind) and agree(found, op) else None


def _match(pick: dspark.Pick) -> _Step | None:
    truncate = _source(pick, "logits", dspark.Truncate)
    if truncate and not agree(truncate, pick, "temperature"):
        return None
    add = _source(truncate or pick, "logits", dspark.Add)
    project = _source(add, "correction", dspark.Project) if add else None
    options = [operand for op in filter(None, (truncate, pick)) for operand in op.operands[1:]]
    if not (add and project and can_feed(options, [add])) or add.base_logits.type.shape != add.result.type.shape:
        return None
    step, head = _Step(pick, add, project, truncate), _source(project, "latent", dspark.Head)
    if head and head.latent != project.latent:
        head = None
    gather = _source(head, "embedding", dspark.Gather) if head else _source(project, "latent", dspark.Gather)
    if gather and (pick.d2t is None or pick.input_vocabulary == gather.token_embedding.type.shape[0]):
        return replace(step, head=head, gather=gather)
    return next(iter(step.without_gather()), None)


def _runs(steps: list[_Step]) -> list[list[_Step]]:
    """The steps, in the longest runs that one op can stand for."""
    runs: list[list[_Step]] = []
    for step in steps:
        if run := next((run for run in runs if _follows(step, run[-1])), None):
            run.append(step)
        else:
            runs.append([step])
    broken = [step for run in runs if not _head_is_whole(run) for step in run]
    return [*filter(_head_is_whole, runs), *filter(None, (step.without_gather() for step in broken))]


def _follows(step: _Step, last: _Step) -> bool:
    if not (step.gather and last.gather and step.gather.token_ids == last.pick.result):
        return False
    return (
        agree(step.gather, last.gather, "token_embedding")
        and agree(step.project, last.project, "projection", "vocabulary_major")
        and agree(step.add, last.add, "valid_columns")
        and agree(step.pick, last.pick, "temperature", "seed", "seeds", "positions", "d2t")
        and _filters_agree(step.truncate, last.truncate)
        and step.pick.result.type == last.pick.result.type
        and (step.pick.temperature is None or step.pick.position == last.pick.position + 1)
        and _is_next_slice(step.add, last.add, "base_logits")
        and (_head_follows(step.head, last.head) if step.head and last.head else step.head is last.head)
    )


def _filters_agree(truncate: dspark.Truncate | None, last: dspark.Truncate | None) -> bool:
    return agree(truncate, last, *dspark.FILTERS, "filter_order") if truncate and last else truncate is last


def _head_follows(head: dspark.Head, last: dspark.Head) -> bool:
    return (
        agree(head, last, "head", "head_weight", "head_bias")
        and _is_next_slice(head, last, "hidden_states")
        and (head.head == "gated" or (head.state is not None and head.state == last.next_state))
    )


def _is_next_slice(op: dspark.Primitive, last: dspark.Primitive, operand: str) -> bool:
    after, before = (_source(each, operand, dspark.Slice) for each in (op, last))
    return bool(after and before and agree(after, before, "block") and after.position == before.position + 1)


def _head_is_whole(run: list[_Step]) -> bool:
    """A fused head starts without a state, and covers its block."""
    if (head := run[0].head) is None:
        return True
    slices = _source(head, "hidden_states", dspark.Slice), _source(run[0].add, "base_logits", dspark.Slice)
    return head.state is None and all(each and each.block.type.shape[1] == len(run) for each in slices)


def _fuse(run: list[_Step]) -> dspark.FusedSteps:
    step = run[0]
    pick, head, gather = step.pick, step.head, step.gather
    with ir.InsertionPoint(pick), pick.location:
        base = _source(step.add, "base_logits", dspark.Slice)
        block, row = (base.block, base.position) if base else (dspark.Stack([step.add.base_logits]).result, 0)
        return dspark.FusedSteps.taking(
            *filter(None, (pick, step.truncate, step.add, step.project, head)),
            base_logits=block,
            anchor_ids=gather.token_ids if gather else None,
            token_embedding=gather.token_embedding if gather else step.project.latent,
            hidden_states=producer(head.hidden_states).block if head else None,
            length=len(run),
            first_row=row,
            first_position=pick.position,
            tokens=ir.RankedTensorType.get([block.type.shape[0], len(run)], pick.result.type.element_type),
        )


def _reroute(block: Value, parts: list[Value]) -> None:
    """The users of `parts` take `block`, or slices of it."""
    _take_stacks(block, parts)
    with ir.InsertionPoint.after(producer(block).operation), producer(block).location:
        for position, part in enumerate(parts):
            part.replace_all_uses_with(dspark.Slice(block, position).result)


def _take_stacks(block: Value, parts: list[Value]) -> None:
    for stack in users(parts[0]) if parts else ():
        same = isinstance(stack, dspark.Stack) and list(stack.parts) == parts and stack.result.type == block.type
        if same and agree(stack, producer(block)) and can_feed(producer(block).operands, [stack]):
            stack.result.replace_all_uses_with(block)
