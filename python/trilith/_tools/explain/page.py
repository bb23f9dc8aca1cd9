"""A report as one page that needs no other file, and no script."""

from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

from jinja2 import Environment, StrictUndefined

from trilith._tools.explain import drawings
from trilith._tools.explain.report import CAVEAT, Part, Report
from trilith.dialect import tile
from trilith.dialect.context import mlir_context
from trilith.dialect.definition import Value
from trilith.dialect.mlir import ir
from trilith.dialect.parsing import parse_verified
from trilith.dialect.printing import print_module
from trilith.dialect.scalars import element_bytes
from trilith.dialect.structure import ops_of, walk
from trilith.dialect.tile.types import element_type, is_shared, is_tile, register_layout, shape_of, shared_layout
from trilith.lowering.pipeline import STAGES

_TEMPLATE = Path(__file__).with_suffix(".html")

_Figure: TypeAlias = tuple[str, str, str]  # a tile's roles, a caption, and the drawing


def render(report: Report) -> str:
    estimates = [section.estimate for section in report.sections]
    roofline = drawings.roofline(report.chip, estimates) if any(each.flops for each in estimates) else ""
    with mlir_context():
        parts = [_part(part, report.chip.line_bytes) for part in report.parts]
    jinja = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    template = jinja.from_string(_TEMPLATE.read_text(encoding="utf-8"))
    return template.render(report=report, caveat=CAVEAT, roofline=roofline, parts=parts)


def _part(part: Part, line_bytes: int) -> dict[str, object]:
    modules = {stage: parse_verified(part.program.ir(stage)) for stage in STAGES}
    scheduled = {kernel.sym_name: kernel for kernel in ops_of(modules["scheduled"], tile.Kernel)}
    assembly = {kernel.name: kernel.assembly for kernel in part.program.kernels}
    kernels = []
    for section in part.sections:
        name = section.estimate.first.kernel
        figures = list(dict.fromkeys(_figures(scheduled[name], line_bytes)))
        kernels.append({"name": name, "facts": section.facts, "figures": figures, "assembly": assembly[name]})
    stages = {stage: print_module(module, locations=False, pretty=True) for stage, module in modules.items()}
    return {"name": part.name, "stages": stages, "kernels": kernels}


def _figures(kernel: tile.Kernel, line_bytes: int) -> Iterator[_Figure]:
    """The products' operands and results. Of a kernel without products, what it loads and stores."""
    uses = [
        (f"{role} of {product.instruction}", value)
        for product in ops_of(kernel, tile.Mma)
        for role, value in (("A", product.a), ("B", product.b), ("result", product.result))
    ]
    if not uses:
        uses = [("loaded", op.result) for op in walk(kernel) if isinstance(op, tile.Load | tile.Gather)]
        uses += [("stored", op.value) for op in ops_of(kernel, tile.Store)]
    roles: dict[ir.Type, tuple[Value, dict[str, None]]] = {}
    for role, value in uses:
        if is_tile(value) or is_shared(value):
            roles.setdefault(value.type, (value, {}))[1][role] = None
    for value, names in roles.values():
        yield _figure(", ".join(names), value, line_bytes)


def _figure(role: str, value: Value, line_bytes: int) -> _Figure:
    (rows, columns), element = shape_of(value), element_type(value)
    if is_shared(value):
        layout, place = shared_layout(value), "in shared memory"
        if layout.offsets and layout.offsets[0] != 1:
            layout, place = layout.transposed(), "in shared memory, drawn as stored: transposed"
        picture = drawings.banks(layout, element_bytes(element), line_bytes)
    else:
        held = register_layout(value)
        picture = drawings.lanes(held) + (drawings.warps(held) if any(held.warps) else "")
        place = f"in registers, {held.count} a thread"
    return role, f"{rows} x {columns} {element} {place}", picture
