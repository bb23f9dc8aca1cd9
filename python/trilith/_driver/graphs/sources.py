"""The programs that `trilith.compile` gives for each kind of graph."""

import copy
import operator
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, InputSpec, TensorArgument
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from trilith._driver.builder import Kept, _CompiledFunction
from trilith._driver.grad_mode import SWITCHES_MODE
from trilith._driver.graphs.compiler import compile_parts, split_graph
from trilith._driver.portable import PortableFunction
from trilith._runtime import Program, program_from_ir
from trilith._torch.gradients import CheckedKernels
from trilith.dialect.context import mlir_context
from trilith.dialect.errors import CompileError
from trilith.dialect.function import function_of
from trilith.dialect.mlir import fx_importer, ir, torch_decompositions
from trilith.dialect.parsing import parse_module
from trilith.dialect.printing import print_module
from trilith.dialect.structure import TARGET_ATTRIBUTE
from trilith.dialect.torch import uses_torch
from trilith.lowering.pipeline import choose_target

_aten = torch.ops.aten


def compile_exported(
    exported: ExportedProgram,
    target: str,
    ordinary: str,
    names: Sequence[str] | None = None,
    follow: Callable[[Tensor], Kept] | None = None,
) -> Program:
    """It keeps the weights by reference. `follow` says where a function's own trace should look for each."""
    from trilith._driver.graphs.exporting import guarding_size_one  # These need sympy, which is slow to import.
    from trilith._driver.graphs.guards import add_guards
    from trilith._driver.graphs.importing import import_program

    with guarding_size_one():
        functional = _functionalize(exported, ordinary)
    nodes = {node.name: node for node in functional.graph.find_nodes(op="placeholder")}
    given, kept, literals = _sort_inputs(functional, nodes)
    traced = [nodes[spec.arg.name].meta["val"] for spec in given]
    _check_devices(functional, traced)
    own = tuple(names or (spec.arg.name for spec in given))
    named = [*own, *(str(spec.target).removeprefix("function.") for spec in (*kept, *literals))]
    with mlir_context():
        module = import_program(functional, [*given, *kept, *literals], named)
        add_guards(function_of(module), named, traced, functional.range_constraints, is_own=follow is not None)
        graph = split_graph(module, ordinary)
        program: Program = compile_parts(graph, target)
    state: dict[Any, Any] = functional.state_dict | functional.constants

    def find(spec: InputSpec) -> Kept:
        tensor = state[spec.target]
        weight = follow(tensor) if follow else _in_state(exported, str(spec.target), tensor)
        if traced and tensor.device != traced[0].device:  # An index or a scalar may stay on the CPU.
            return lambda: (weight if isinstance(weight, Tensor) else weight()).to(traced[0].device)
        return weight

    if literals:
        values = tuple(state[spec.target] for spec in literals)
        program = PortableFunction(program, tuple(named[: -len(literals)]), values, ())
    program = _CompiledFunction(program, own, tuple(map(find, kept)), ())
    graphs = (each.graph for each in exported.graph_module.modules() if isinstance(each, torch.fx.GraphModule))
    if any("set_grad_enabled" in str(node.target) for each in graphs for node in each.nodes):
        program._refusal = SWITCHES_MODE
    return program


def _in_state(exported: ExportedProgram, name: str, otherwise: Tensor) -> Kept:
    return partial(exported.state_dict.__getitem__, name) if name in exported.state_dict else otherwise


def _functionalize(exported: ExportedProgram, ordinary: str) -> ExportedProgram:
    """Only IREE needs ops decomposed. torch's own decomposition of addmm would multiply in float32."""
    table = torch_decompositions() if ordinary == "iree" else {}
    table.pop(_aten.addmm.default, None)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        warnings.filterwarnings("ignore", "A model attribute .* requires gradient")  # The program keeps the original.
        functional: ExportedProgram = _with_constants_as_buffers(exported).run_decompositions(table)
    if ordinary == "iree":
        fx_importer().rewrite_as_strided(functional.graph)
        for node in functional.graph.nodes:
            if node.target is _aten._assert_scalar.default or fx_importer().node_canonicalize(node) is None:
                functional.graph.erase_node(node)
    return functional


def _with_constants_as_buffers(exported: ExportedProgram) -> ExportedProgram:
    """torch lets a graph write to a buffer, and to no other tensor that it keeps, such as a closed-over cache."""
    changed = copy.copy(exported)
    changed._graph_signature = copy.deepcopy(exported.graph_signature)
    nodes = {node.name: node for node in exported.graph.find_nodes(op="placeholder")}
    for spec in changed.graph_signature.input_specs:
        if spec.kind == InputKind.CONSTANT_TENSOR and _is_written(nodes[spec.arg.name]):
            spec.kind, spec.persistent = InputKind.BUFFER, False
    return changed


def _is_written(node: Node) -> bool:
    """Whether an op writes to it, or to a view of it."""
    for user in node.users:
        parameters = user.target._schema.arguments if isinstance(user.target, OpOverload) else []
        given = dict(zip((each.name for each in parameters), user.args, strict=False)) | user.kwargs
        if any(each.is_write and node in tree_leaves(given.get(each.name)) for each in parameters):
            return True
        if getattr(user.target, "is_view", user.target is operator.getitem) and _is_written(user):
            return True
    return False


def _sort_inputs(exported: ExportedProgram, nodes: dict[str, Any]) -> tuple[list[InputSpec], ...]:
    """The caller's tensors, the weights that are used, and the tensors that the function spelt out."""
    given, kept, literals = list[InputSpec](), list[InputSpec](), list[InputSpec]()
    for spec in exported.graph_signature.input_specs:
        if not isinstance(spec.arg, TensorArgument | ConstantArgument):
            raise CompileError(f"{spec.arg.name}: found a {type(spec.arg).__name__}, expected a tensor or a constant")
        if isinstance(spec.arg, ConstantArgument):  # It becomes part of the program.
            continue
        if spec.kind == InputKind.USER_INPUT:
            given.append(spec)
        elif nodes[spec.arg.name].users or any(
            each.target == spec.target for each in exported.graph_signature.output_specs
        ):
            (literals if _is_literal(spec, nodes[spec.arg.name]) else kept).append(spec)
    return given, kept, literals


def _is_literal(spec: InputSpec, node: Any) -> bool:
    origins = [source for user in node.users for source in user.meta.get("from_node", ())]
    return spec.kind == InputKind.CONSTANT_TENSOR and any("lift_fresh" in each.target for each in origins)


def _check_devices(exported: ExportedProgram, inputs: Sequence[Tensor]) -> None:
    results = (getattr(each, "meta", {}).get("val") for each in tree_leaves(exported.graph.output_node().args))
    devices = {each.device for each in (*inputs[:1], *results) if isinstance(each, Tensor)}
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise CompileError(f"found inputs and results on {found}, expected one device for all of them")


def compile_source(
    source: str | bytes, filename: str, target: str | None, default: str | None, ordinary: str
) -> Program:
    with mlir_context():
        module = parse_module(source, filename)
        chosen = choose_target(module, target if TARGET_ATTRIBUTE in module.attributes else target or default)
        return compile_module(module, chosen, ordinary)


def compile_module(module: ir.Operation, target: str, ordinary: str) -> Program:
    """Inside `mlir_context()`. The weights that the IR holds are copied to each device on which the program runs."""
    if not uses_torch(module):
        return CheckedKernels(program_from_ir(print_module(module), target)._lowered)
    graph = split_graph(module, ordinary)
    return PortableFunction(compile_parts(graph, target), graph.given, graph.weights, ())
