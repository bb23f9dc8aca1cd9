"""Reads the host function of a simt-stage or llvm-stage module into a `Plan`.

The hardware's limits become steps of the plan, so that the emulator refuses the very calls that a GPU would.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from trilith._runtime import plan
from trilith._runtime.plan import BINARY_OPERATIONS, Slot, Slots, Step
from trilith.dialect import simt
from trilith.dialect.definition import InvalidError, Value, require
from trilith.dialect.donation import is_donated
from trilith.dialect.errors import CompileError
from trilith.dialect.function import functions_of
from trilith.dialect.mlir import ir
from trilith.dialect.parsing import diagnostic_at
from trilith.dialect.plan import EncodeTensorMap, Launch, Multiprocessors, Offset, Reshape, Stride, Turn
from trilith.dialect.scalars import element_bytes
from trilith.dialect.strides import argument_type, free_axes, grouped, is_aligned
from trilith.dialect.structure import constant_of, name_of, target_of
from trilith.dialect.targets import Target

_DTYPES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32", "i8": "int8", "i16": "int16"}
_DTYPES |= {"i1": "bool", "i32": "int32", "i64": "int64"}
_PREDICATES = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")
_SIGNED_TWINS = {"divui": "divsi", "remui": "remsi", "ceildivui": "ceildivsi", "minui": "minsi", "maxui": "maxsi"}
_SIGNED_TWINS |= {"shrui": "shrsi", "ult": "slt", "ule": "sle", "ugt": "sgt", "uge": "sge"}
_ON_BOOLEANS = ("andi", "ori", "xori", "eq", "ne")
_KERNEL_TYPES = {plan.Pointer: "!llvm.ptr<1>", plan.Integer: "i32", plan.Turn: "i32", plan.TensorMap: "!llvm.ptr"}
_LARGEST_I32 = 2**31 - 1


def read_plan(module: ir.Operation) -> plan.Plan:
    """What cannot be read raises a CompileError."""
    op = module
    try:
        functions = functions_of(module)
        require(len(functions) == 1, f"needs one 'func.func', its plan, found {len(functions)}")
        op = functions[0]
        require(len(op.regions[0].blocks) == 1, "needs a body of one block")
        reader = _Reader(op, target_of(module), _kernels(module))
        for op in _body(functions[0]):
            reader.read(op)
    except InvalidError as error:
        raise CompileError(diagnostic_at(op.location, f"'{name_of(op)}' op {error}")) from None
    return reader.finish()


def _body(op: Any) -> list[Any]:
    return [each for region in op.regions for block in region.blocks for each in block.operations]


def _kernels(module: ir.Operation) -> dict[str, Any]:
    nested = [op for each in _body(module) if name_of(each) == "builtin.module" for op in _body(each)]
    found = [op for op in _body(module) + nested if name_of(op) in ("simt.kernel", "llvm.func")]
    return {op.attributes["sym_name"].value: op for op in found if op.regions[0].blocks}


class _View(NamedTuple):
    buffer: int
    shape: Slots
    strides: Mapping[int, Slot] = {}  # by free axis
    offset: Slot | None = None


class _Formulas:
    """The steps of a plan, each held once."""

    def __init__(self, arguments: Sequence[plan.Argument]) -> None:
        self.steps: dict[Step, Slot] = {}
        self.messages: list[str] = []
        self.views: list[_View] = []
        self._descriptions: list[str] = []
        self._sources: list[frozenset[int]] = []  # by slot, the arguments on whose sizes it depends
        for number, argument in enumerate(arguments):
            slots = iter(range(len(self._sources), len(self._sources) + argument.measurement_count))
            shape, strides = tuple(next(slots) for _ in argument.shape), {axis: next(slots) for axis in argument.free}
            self.views.append(_View(number, shape, strides, next(slots, None)))
            self._sources += [frozenset([number])] * argument.measurement_count
            self._descriptions.append(f"{_literal(argument.name)} has shape {_shown(shape)}")
        self.multiprocessors = len(self._sources)
        self._sources.append(frozenset())

    def constant(self, value: int) -> Slot:
        return self._add(Step("constant", value), ())

    def apply(self, operation: str, *operands: Slot) -> Slot:
        return self._add(Step(operation, *operands), operands)

    def product(self, factors: Slots) -> Slot:
        return functools.reduce(functools.partial(self.apply, "muli"), factors, self.constant(1))

    def require(self, condition: Slot, message: str, unless: Slot | None = None) -> None:
        """The message ends with the shapes of the arguments that are to blame."""
        shapes = ", ".join(self._descriptions[number] for number in sorted(self._sources[condition]))
        self.messages.append(f"{message} ({shapes})" if shapes else message)
        holds = condition if unless is None else self.apply("ori", condition, unless)
        self._add(Step("require", holds, len(self.messages) - 1), ())

    def limit(
        self, what: str, slot: Slot, least: int, most: int, multiple: int = 1, unless: Slot | None = None
    ) -> None:
        above, below = self.apply("sge", slot, self.constant(least)), self.apply("sle", slot, self.constant(most))
        holds, expected = self.apply("andi", above, below), f"{least} to {most}"
        if multiple > 1:
            whole = self.apply("eq", self.apply("remsi", slot, self.constant(multiple)), self.constant(0))
            holds, expected = self.apply("andi", holds, whole), f"a multiple of {multiple} from {expected}"
        self.require(holds, f"{_literal(what)}: found {{{slot}}}, expected {expected}", unless)

    def _add(self, step: Step, operands: Iterable[Slot]) -> Slot:
        if step not in self.steps:
            self.steps[step] = len(self._sources)
            self._sources.append(frozenset().union(*(self._sources[operand] for operand in operands)))
        return self.steps[step]


def _literal(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _shown(shape: Slots) -> str:
    return f"[{', '.join(f'{{{slot}}}' for slot in shape)}]"


def _dtype(type_: ir.Type) -> str:
    plain = isinstance(type_, ir.MemRefType) and type_ == ir.MemRefType.get(type_.shape, type_.element_type)
    require(plain, f"needs memrefs with no layout or memory space, found {type_}")
    element = str(type_.element_type)
    require(element in _DTYPES, f"needs elements of one of the types {', '.join(_DTYPES)}, found {type_}")
    return _DTYPES[element]


def _static_shape(type_: ir.Type) -> tuple[int | None, ...]:
    return tuple(None if type_.is_dynamic_dim(axis) else size for axis, size in enumerate(type_.shape))


def _argument(function: Any, value: Value) -> plan.Argument:
    name, number = f"argument {value.arg_number}", value.arg_number
    if "arg_attrs" in function.attributes and "trilith.name" in (
        attributes := function.attributes["arg_attrs"][number]
    ):
        stated = attributes["trilith.name"]
        require(isinstance(stated, ir.StringAttr), f"needs a string for 'trilith.name', found {stated}")
        name = stated.value
    type_, free = value.type, free_axes(value) if isinstance(value.type, ir.MemRefType) else ()
    if free:
        require(type_ == argument_type(value), f"needs {argument_type(value)} for {name}, found {type_}")
    dtype = _dtype(ir.MemRefType.get(type_.shape, type_.element_type) if free else type_)
    return plan.Argument(name, dtype, _static_shape(type_), is_donated(value), free, is_aligned(type_))


class _Reader:
    def __init__(self, function: Any, target: Target, kernels: dict[str, Any]) -> None:
        values = list(function.regions[0].blocks[0].arguments)
        self._target, self._kernels = target, kernels
        self._arguments = tuple(_argument(function, value) for value in values)
        self._formulas = _Formulas(self._arguments)
        self._allocations: list[plan.Allocation] = []
        self._launches: list[plan.Launch] = []
        self._results: list[plan.Result] = []
        self._slots: dict[Value, Slot] = {}
        self._views = dict(zip(values, self._formulas.views, strict=True))
        self._maps: dict[Value, plan.TensorMap] = {}
        self._turns: dict[Value, plan.Turn] = {}

    def finish(self) -> plan.Plan:
        steps, messages = tuple(self._formulas.steps), tuple(self._formulas.messages)
        allocations, launches, results = tuple(self._allocations), tuple(self._launches), tuple(self._results)
        return plan.Plan(self._arguments, steps, messages, allocations, launches, results)

    def read(self, op: Any) -> None:
        name = name_of(op)
        if name.startswith("arith."):
            self._slots[op.results[0]] = self._arithmetic(op, name.removeprefix("arith."))
        elif isinstance(op, Multiprocessors):
            self._slots[op.result] = self._formulas.multiprocessors
        elif isinstance(op, Turn):
            self._formulas.limit("the turns of a loop", self._slots[op.count], 0, _LARGEST_I32)
            self._turns[op.result] = plan.Turn(self._slots[op.count])
        elif name == "memref.dim":
            shape, axis = self._views[op.operands[0]].shape, constant_of(op.operands[1])
            require(axis is not None and 0 <= axis < len(shape), f"needs a constant axis below {len(shape)}")
            self._slots[op.result] = shape[int(axis or 0)]
        elif isinstance(op, Stride):
            self._slots[op.result] = self._stride(self._views[op.source], op.axis)
        elif isinstance(op, Offset):
            self._slots[op.result] = self._views[op.source].offset or 0
        elif name == "cf.assert":
            self._formulas.require(self._slots[op.operands[0]], _literal(op.attributes["msg"].value))
        elif name == "memref.alloc":
            dtype, shape = _dtype(op.result.type), self._shape(op.result.type, op.operands)
            self._views[op.result] = _View(len(self._arguments) + len(self._allocations), shape)
            self._allocations.append(plan.Allocation(dtype, shape))
        elif name == "memref.cast":  # which canonicalize leaves where it finds a size to be constant
            _dtype(op.operands[0].type), _dtype(op.result.type)
            source = self._views[op.operands[0]]
            axes = zip(_static_shape(op.result.type), source.shape, strict=True)
            self._reshape(op, tuple(slot if size is None else self._formulas.constant(size) for size, slot in axes))
        elif isinstance(op, Reshape) and op.groups:
            self._merge(op, self._shape(op.result.type, op.sizes))
        elif isinstance(op, Reshape):
            self._reshape(op, self._shape(op.result.type, op.sizes))
        elif isinstance(op, EncodeTensorMap):
            source, width = self._views[op.source], element_bytes(op.source.type)
            sizes, strides = self._each(op.sizes), self._each(op.strides)
            self._maps[op.result] = plan.TensorMap(source.buffer, width, sizes, strides, op.box, op.swizzle)
        elif isinstance(op, Launch):
            self._launch(op)
        else:
            require(name == "func.return", "does not belong in a plan")
            for value in op.operands:
                self._return(value)

    def _each(self, values: Iterable[Value]) -> Slots:
        return tuple(self._slots[value] for value in values)

    def _arithmetic(self, op: Any, name: str) -> Slot:
        types = {str(value.type) for value in (*op.operands, *op.results)}
        require(types <= {"index", "i1"}, f"may work on index and i1 only in a plan, found {', '.join(sorted(types))}")
        if name == "constant":
            value = int(op.attributes["value"].value)
            require(abs(value) < 2**63, f"needs a value above -2^63, found {value}")
            return self._formulas.constant(value)
        operands = self._each(op.operands)
        if name == "select":
            return self._formulas.apply(name, *operands)
        if name == "cmpi":
            name = _PREDICATES[op.attributes["predicate"].value]
        require(name in BINARY_OPERATIONS or name in _SIGNED_TWINS, "does not belong in a plan")
        require(name in _ON_BOOLEANS or isinstance(op.operands[0].type, ir.IndexType), "needs operands of type index")
        if name in _SIGNED_TWINS:
            for operand in operands:
                self._formulas.limit(f"an operand of {name}", operand, 0, 2**63 - 1)
        return self._formulas.apply(_SIGNED_TWINS.get(name, name), *operands)

    def _shape(self, type_: ir.Type, dynamic: Iterable[Value]) -> Slots:
        sizes = self._each(dynamic)
        for size in sizes:
            self._formulas.limit("the size of a buffer", size, 0, 2**63 - 1)
        remaining = iter(sizes)
        return tuple(
            next(remaining) if size is None else self._formulas.constant(size) for size in _static_shape(type_)
        )

    def _reshape(self, op: Any, shape: Slots) -> None:
        source, formulas = self._views[op.operands[0]], self._formulas
        same = formulas.apply("eq", formulas.product(source.shape), formulas.product(shape))
        formulas.require(same, f"found shape {_shown(source.shape)}, expected as many elements as {_shown(shape)}")
        self._views[op.result] = _View(source.buffer, shape)

    def _merge(self, op: Reshape, shape: Slots) -> None:
        source, formulas, groups = self._views[op.source], self._formulas, list(grouped(op.groups))
        inner = [axis for axes in groups for axis in axes[:-1] if axis in source.strides]
        require(not inner, f"cannot merge the free axes {inner} with those after them")
        for axes, size in zip(groups, shape, strict=True):
            merged = source.shape[axes.start : axes.stop]
            same = formulas.apply("eq", formulas.product(merged), size)
            formulas.require(same, f"found sizes {_shown(merged)}, expected as many elements as {{{size}}}")
        strides = {axis: source.strides[axes[-1]] for axis, axes in enumerate(groups) if axes[-1] in source.strides}
        self._views[op.result] = source._replace(shape=shape, strides=strides)

    def _stride(self, view: _View, axis: int) -> Slot:
        if axis in view.strides:
            return view.strides[axis]
        formulas, free = self._formulas, min((each for each in view.strides if each > axis), default=None)
        factors = view.shape[axis + 1 :] if free is None else (*view.shape[axis + 1 : free + 1], view.strides[free])
        is_used = formulas.apply("sgt", view.shape[axis], formulas.constant(1))  # If not, it need not fit in 32 bits.
        return formulas.apply("select", is_used, formulas.product(factors), formulas.constant(0))

    def _launch(self, op: Launch) -> None:
        require(op.blocks not in self._turns, "cannot take a turn as its block count")
        formulas, blocks = self._formulas, self._slots[op.blocks]
        # HIP counts a grid's threads, not its blocks, in 32 bits.
        most = _LARGEST_I32 if self._target.vendor == "nvidia" else min(_LARGEST_I32, (2**32 - 1) // op.threads)
        formulas.limit(f"the blocks in the grid of {op.kernel}", blocks, 0, most)
        skipped = formulas.apply("eq", blocks, formulas.constant(0))
        parameters = tuple(
            self._parameter(value, f"parameter {number} of {op.kernel}", skipped)
            for number, value in enumerate(op.arguments)
        )
        self._check_callee(op, [_KERNEL_TYPES[type(parameter)] for parameter in parameters])
        require(len({each for each in parameters if isinstance(each, plan.Turn)}) < 2, "may take only one turn")
        self._launches.append(plan.Launch(op.kernel, blocks, op.threads, op.shared_bytes, parameters))

    def _parameter(self, value: Value, what: str, skipped: Slot) -> plan.Parameter:
        limit = functools.partial(self._formulas.limit, unless=skipped)
        if value in self._views:
            return plan.Pointer(self._views[value].buffer)
        if value in self._turns:
            return self._turns[value]
        if value in self._slots:
            limit(what, self._slots[value], -_LARGEST_I32 - 1, _LARGEST_I32)
            return plan.Integer(self._slots[value])
        require(self._target.transport == "tma", f"passes a tensor map, which {self._target.name} does not have")
        tensor_map = self._maps[value]
        for size in tensor_map.sizes:
            limit(f"a size of {what}, a tensor map", size, 1, 2**32)
        for stride in tensor_map.strides:
            limit(f"a stride of {what}, a tensor map", stride, 0, 2**40 - 16, 16)
        return tensor_map

    def _check_callee(self, op: Launch, passed: list[str]) -> None:
        require(op.kernel in self._kernels, f"names the kernel @{op.kernel}, which the module does not hold")
        kernel = self._kernels[op.kernel]
        taken = [str(type_) for type_ in kernel.regions[0].blocks[0].arguments.types]
        require(passed == taken, f"passes ({', '.join(passed)}), but @{op.kernel} takes ({', '.join(taken)})")
        most = self._target.shared_bytes
        require(op.shared_bytes <= most, f"asks for {op.shared_bytes} shared bytes, but {self._target.name} has {most}")
        if isinstance(kernel, simt.Kernel):
            asked, stated = (op.threads, op.shared_bytes), (kernel.threads, kernel.shared_bytes)
            require(asked == stated, f"has threads and shared bytes {asked}, but @{op.kernel} has {stated}")

    def _return(self, value: Value) -> None:
        require(value in self._views, f"may return memrefs only, found {value.type}")
        buffer, shape, strides, _ = self._views[value]
        require(not strides or len(shape) == len(self._arguments[buffer].shape), "cannot return merged strided axes")
        allocation = buffer - len(self._arguments)
        if allocation < 0:
            is_whole = shape == self._formulas.views[buffer].shape
            self._results.append(plan.Result(buffer, None if is_whole else shape))
        elif any(result.buffer == buffer for result in self._results):
            self._results.append(plan.Result(buffer, shape))
        else:  # Allocated in its final shape, since autograd forbids in-place changes to an output that is a view.
            self._allocations[allocation] = self._allocations[allocation]._replace(shape=shape)
            self._results.append(plan.Result(buffer, None))
