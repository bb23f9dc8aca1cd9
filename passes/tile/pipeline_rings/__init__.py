"""Turns rings into slots, copies and waits: on a producer's own warps (`roles`), or issued ahead (`look_ahead`)."""

from dataclasses import dataclass

from trilith.dialect import tile
from trilith.dialect.mlir import ir
from trilith.dialect.structure import ops_of
from trilith.passes.base import Pass
from trilith.passes.rewriting import apply_patterns
from trilith.passes.tile.pipeline_rings.look_ahead import issue_ahead
from trilith.passes.tile.pipeline_rings.roles import split_roles
from trilith.passes.tile.pipeline_rings.uses import copy_through_registers, find_uses


@dataclass(frozen=True)
class PipelineRings(Pass):
    """Runs the producers of rings ahead of their consumers, with the target's asynchronous copies."""

    name = "tile-pipeline"

    def run(self, module: ir.Operation) -> None:
        for team in tile.all_teams(module):
            if uses := find_uses(team):
                (split_roles if team.producer_registers else issue_ahead)(team, uses)
            elif not ops_of(team, tile.Role):
                team.producer_registers = 0
            apply_patterns(team, copy_through_registers)
