"""Just enough to write simt kernels by hand, so that the back ends are tested apart from the passes above them."""

from trilith.dialect import simt
from trilith.dialect.context import mlir_context
from trilith.dialect.mlir import ir
from trilith.dialect.parsing import parse_module
from trilith.dialect.scalars import element_of, is_float, scalar
from trilith.lowering.machine_code import assemble
from trilith.lowering.simt_to_llvm import SimtToLlvm
from trilith.passes.base import run_passes

BUFFER, TENSOR_MAP = "!llvm.ptr<1>", "!llvm.ptr"


def compile_simt(source):
    with mlir_context():
        module = parse_module(source)
        run_passes(module, ["cse", SimtToLlvm()])
        return assemble(module)


def write_kernel(body, target, arguments, *, threads, shared_bytes, resident=1, plan=""):
    """The text of a simt-stage module whose kernel, named after `body`, holds the ops that `body` builds."""
    with mlir_context():
        module = ir.Module.create()
        module.operation.attributes["trilith.target"] = ir.StringAttr.get(target)
        module.operation.attributes["trilith.stage"] = ir.StringAttr.get("simt")
        with ir.InsertionPoint(module.body):
            kernel = simt.Kernel(body.__name__, threads, shared_bytes, resident)
        block = kernel.body.blocks.append(*map(scalar, arguments))
        with ir.InsertionPoint(block):
            body(*(Number(value) if str(value.type) == "i32" else value for value in block.arguments))
        if plan:
            parsed = ir.Module.parse(plan)
            module.body.append(parsed.body.operations[0])
        module.operation.verify()
        return str(module)


def vector(count, element):
    return ir.VectorType.get([count], scalar(element) if isinstance(element, str) else element)


def build(name, type_, *operands, **attributes):
    return Number(ir.Operation.create(name, [type_], [raw(each) for each in operands], attributes).result)


def constant(value, type_="i32"):
    type_ = scalar(type_) if isinstance(type_, str) else type_
    literal = (ir.FloatAttr if is_float(type_) else ir.IntegerAttr).get(element_of(type_), value)
    if isinstance(type_, ir.VectorType):
        literal = ir.DenseElementsAttr.get_splat(type_, literal)
    return build("arith.constant", type_, value=literal)


def raw(value):
    if isinstance(value, list | tuple):
        return [raw(each) for each in value]
    if isinstance(value, int):
        value = constant(value, "i1" if isinstance(value, bool) else "i32")
    return value.value if isinstance(value, Number) else value


def emit(kind, /, *operands, **fields):
    """Builds a simt op, and gives its one result or a list of them."""
    results = [Number(result) for result in kind(*raw(operands), **fields).results]
    return results[0] if len(results) == 1 and "result" in fields else results


def _binary(integer_op, float_op=None):
    def apply(self, other):
        if not isinstance(other, Number):
            other = constant(other, self.type)
        return build(f"arith.{float_op if is_float(self.type) else integer_op}", self.type, self, other)

    return apply


class Number:
    """A scalar or a vector, with operators."""

    def __init__(self, value):
        self.value, self.type = value, value.type

    __add__ = __radd__ = _binary("addi", "addf")
    __sub__ = _binary("subi", "subf")
    __mul__ = __rmul__ = _binary("muli", "mulf")
    __truediv__ = _binary(None, "divf")
    __floordiv__, __mod__ = _binary("divui"), _binary("remui")
    __xor__, __or__ = _binary("xori"), _binary("ori")
    maximum = _binary("maxsi", "maxnumf")

    def __lt__(self, other):
        other = other if isinstance(other, Number) else constant(other, self.type)
        type_ = vector(len(self), "i1") if isinstance(self.type, ir.VectorType) else scalar("i1")
        return build("arith.cmpi", type_, self, other, predicate=ir.Attribute.parse("2 : i64"))

    def __len__(self):
        return self.type.shape[0]

    def __getitem__(self, positions):
        if isinstance(positions, int):
            position = ir.DenseI64ArrayAttr.get([positions])
            return build("vector.extract", self.type.element_type, self, static_position=position)
        positions = list(range(len(self))[positions] if isinstance(positions, slice) else positions)
        type_ = vector(len(positions), self.type.element_type)
        return build("vector.shuffle", type_, self, self, mask=ir.DenseI64ArrayAttr.get(positions))

    def cast(self, name, element):
        type_ = vector(len(self), element) if isinstance(self.type, ir.VectorType) else scalar(element)
        return build(f"arith.{name}", type_, self)

    def wide(self):
        return self.cast("extsi", "i64")


def join(parts):
    elements = [part[index] for part in parts for index in range(len(part))]
    return build("vector.from_elements", vector(len(elements), elements[0].type), *elements)


def loop(start, stop, body, carried=()):
    """An scf.for. `body` takes the index and the carried values, and gives their next ones."""
    types = [value.type for value in carried]
    op = ir.Operation.create("scf.for", types, raw([start, stop, 1, *carried]), regions=1)
    block = op.regions[0].blocks.append(scalar("i32"), *types)
    with ir.InsertionPoint(block):
        ir.Operation.create("scf.yield", [], raw(body(*map(Number, block.arguments)) or []))
    return [Number(result) for result in op.results]


def branch(condition, taken, other=list, types=()):
    op = ir.Operation.create("scf.if", list(types), [raw(condition)], regions=2)
    for region, body in zip(op.regions, (taken, other), strict=True):
        with ir.InsertionPoint(region.blocks.append()):
            yielded = body()
            ir.Operation.create("scf.yield", [], raw(yielded) if types else [])
    return [Number(result) for result in op.results]
