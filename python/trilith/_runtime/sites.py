"""The sites of a compiled program, each with a digest by which a tuned schedule knows its kernels."""

import hashlib
from collections import defaultdict

from trilith._runtime.program import Program
from trilith.dialect import simt, tile
from trilith.dialect.context import mlir_context
from trilith.dialect.mlir import ir
from trilith.dialect.parsing import parse_verified
from trilith.dialect.structure import ops_of
from trilith.lowering.choices import choices_of


def read_sites(program: Program) -> dict[str, tuple[str, list[str]]]:
    """For each site, the digest and its schedule's fields.

    The digest is of the simt stage, where the body, the schedule and the passes have all had their say. It leaves out
    names and locations, so a kernel has the same one in any program.
    """
    texts, fields = defaultdict[str, set[str]](set), {}
    with mlir_context():
        written, lowered = (parse_verified(program.ir(stage)) for stage in ("tile", "simt"))
        choices = {kernel.sym_name: choices_of(kernel) for kernel in ops_of(written, tile.Kernel)}
        for kernel in ops_of(lowered, simt.Kernel):
            for choice in choices[kernel.sym_name]:
                alone = kernel.operation.clone(ip=False).operation
                alone.attributes["sym_name"] = ir.StringAttr.get("kernel")
                texts[choice.site].add(alone.get_asm(assume_verified=True))
                fields[choice.site] = list(choice.settings)
    return {site: (hashlib.sha256(repr(sorted(texts[site])).encode()).hexdigest()[:16], fields[site]) for site in texts}
