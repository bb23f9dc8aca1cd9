"""Matrix products."""

from dataclasses import replace

from trilith.dialect.definition import Result, Value, effects_of, require, written_by
from trilith.dialect.effects import PURE, Effects, Scope
from trilith.dialect.instructions import INSTRUCTIONS, METHODS, Method
from trilith.dialect.layout import SharedLayout, is_power_of_two
from trilith.dialect.layout.fragments import Product
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import element_bytes
from trilith.dialect.structure import ancestors, lies_between, name_of, producer, target_of, users
from trilith.dialect.tile.compute import storage_of
from trilith.dialect.tile.structure import KernelOp, warps_of
from trilith.dialect.tile.types import (
    SharedType,
    Tile,
    element_type,
    has_layout,
    is_shared,
    is_tile,
    register_layout,
    require_kind,
    require_layout,
    require_same_element,
    shape_of,
    shared_layout,
)

_FOR_F32 = ("fma", "mma_f32")
_STACKED_AXES = {"a": 0, "result": 1}  # along which the warps' parts of B lie, by what is block diagonal


class Mma(KernelOp, dialect=Tile, name="mma", effects=Effects(reads="a b")):
    """Starts `a @ b + accumulator` in f32. Only a `wait`, or the next `mma` as its accumulator, may use the result.

    `instruction` is one of the target's matrix instructions, for 16-bit operands. For f32 it is "fma",
    which is scalar arithmetic, or "mma_f32", which keeps f32's accuracy on matrix units that take f32 or tf32.
    `column_warps` of the warps split the columns, and the others the rows.

    `block_diagonal` names "a" or "result" as a matrix of which only one block on the diagonal counts for each warp.
    Its tile holds just those blocks, one below another. No warp then needs anything of another's.
    """

    a: Value
    b: Value
    accumulator: Value | None
    instruction: str
    column_warps: int = 1
    block_diagonal: str = ""
    result: Result

    @property
    def method(self) -> Method:
        return METHODS[self.instruction]

    def effects(self) -> Effects:
        method = self.method
        scope = Scope.WORKGROUP if method.warps > 1 else Scope.NONE
        return replace(self.declared_effects, synchronizes=scope, async_proxy=method.asynchronous)

    @property
    def machine_instruction(self) -> str:
        """Whose fragments it has. For f32 their sums lie as `warp_mma`'s do, so the rest of a body is the same."""
        target = target_of(self)
        return target.f32_mma or target.warp_mma if self.method.takes_f32 else self.instruction

    @property
    def product(self) -> Product:
        (m, k), (_, n), stacked = shape_of(self.a), shape_of(self.result), _STACKED_AXES.get(self.block_diagonal)
        return Product(INSTRUCTIONS[self.machine_instruction], m, n, k, warps_of(self), self.column_warps, stacked)

    def k_order(self) -> tuple[int, ...] | None:
        return self.product.k_order_of(register_layout(self.a)) if is_tile(self.a) else None

    def check(self) -> None:
        require_kind(self.a, "a", ir.RankedTensorType, SharedType)
        require_kind(self.b, "b", ir.RankedTensorType, SharedType)
        require_kind(self.result, "the result")
        require_same_element(self.a, self.b)
        (m, k), (inner, n), (rows, columns) = map(shape_of, (self.a, self.b, self.result))
        blocks = {name: warps_of(self) if name == self.block_diagonal else 1 for name in _STACKED_AXES}
        shapes_agree = (m, k * blocks["a"], columns * blocks["result"]) == (rows, inner, n)
        is_f32 = str(element_type(self.result)) == "f32"
        require(shapes_agree and is_f32, f"cannot multiply {m}x{k} by {inner}x{n} into {self.result.type}")
        if self.accumulator is not None:
            require(self.accumulator.type == self.result.type, "needs an accumulator of the result's type")
        self._check_instruction()
        if self.block_diagonal:
            self._check_blocks()
        for use in self.result.uses:
            user = use.owner.opview
            chained = isinstance(user, Mma) and use.operand_number == 2 and user.instruction == self.instruction
            nearby = user.operation.block == self.operation.block
            require(nearby and (chained or isinstance(user, Wait)), "has its result used before a wait in its block")
        require(users(self.result), "is never waited for")
        if has_layout(self.result):
            self._check_layouts()
        self._check_operands_stay()

    def end(self) -> ir.OpView:
        """The op after which the product no longer reads its operands."""
        user = users(self.result)[0] if users(self.result) else self
        return user.end() if isinstance(user, Mma) and user is not self else user

    def _check_operands_stay(self) -> None:
        for storage in map(storage_of, filter(is_shared, (self.a, self.b))):
            for user in users(storage):
                if storage in written_by(user):
                    require(not lies_between(user, self, self.end()), "has an operand overwritten before its wait")

    def _check_instruction(self) -> None:
        target, warps = target_of(self), warps_of(self)
        for_f32 = _FOR_F32 if target.f32_mma else _FOR_F32[:1]
        offered = [*for_f32, *target.warp_mmas, *filter(None, (target.short_mma, target.warpgroup_mma))]
        require(self.instruction in offered, f"on {target.name} takes one of {offered}, found '{self.instruction}'")
        types = ("f32",) if self.method.takes_f32 else target.half_types
        element = str(element_type(self.a))
        require(
            element in types, f"with {self.instruction} on {target.name} takes {' or '.join(types)}, found {element}"
        )
        splits = is_power_of_two(self.column_warps) and self.column_warps * self.method.warps <= warps
        require(splits, f"cannot split {warps} warps {self.column_warps} ways for {self.instruction}")
        product = self.product
        found, least = (product.m, product.n, product.k), product.least_shape
        require(all(map(int.__ge__, found, least)), f"needs m, n, k of at least {least}, found {found}")
        if most := self.method.most_columns:
            require(product.n // self.column_warps <= most, f"takes at most {most} columns in a warpgroup")

    def _check_blocks(self) -> None:
        found, product = self.block_diagonal, self.product
        require(found in _STACKED_AXES, f"block_diagonal must be 'a' or 'result', found '{found}'")
        is_alone = not self.method.shared_operands and self.column_warps == 1
        require(is_alone, "needs warps that each multiply their own registers, to keep to blocks")
        rows = product.least_shape[0]
        require(product.m == rows, f"needs {rows} rows to keep to blocks, found {product.m}")

    def _check_layouts(self) -> None:
        require_layout(self.result, "the result", self.product.c().canonical())
        for name, operand in (("a", self.a), ("b", self.b)):
            if self.needs_shared(name):
                require(is_shared(operand), f"with {self.instruction} needs {name} in shared memory")
            if self.method.asynchronous and is_shared(operand):
                require(is_transposed(operand) is not None, f"needs {name} swizzled as {self.instruction} reads it")
        order = None if self.method.asynchronous else self.k_order()
        if is_tile(self.a):
            require_layout(self.a, "a", self.product.a(order).canonical())
        if is_tile(self.b):
            require_layout(self.b, "b", self.product.b(order).canonical())

    def needs_shared(self, operand: str) -> bool:
        if operand in self.method.shared_operands:
            return True
        if not self.method.asynchronous:
            return False
        # ptxas 13.0 may reuse the registers of an A that a loop does not change, which silently gives wrong results.
        loop = next((op for op in ancestors(self) if name_of(op) == "scf.for"), None)
        return loop is not None and not _changes_in(loop, self.a)


def _changes_in(loop: ir.OpView, value: Value) -> bool:
    """Whether `value` comes from something that each iteration of `loop` loads, multiplies or carries."""
    open_, seen = [value], {value}
    while open_:
        source = producer(each := open_.pop())
        holder = each.owner.owner if source is None else source
        if loop.operation in (op.operation for op in (holder, *ancestors(holder))):
            if source is None or effects_of(source) != PURE or len(source.regions):
                return True
            open_ += [operand for operand in source.operands if operand not in seen]
            seen.update(source.operands)
    return False


def is_transposed(shared: Value) -> bool | None:
    """Whether a shared tile is a swizzled one seen transposed; None if it is not swizzled either way."""
    layout, width = shared_layout(shared), element_bytes(element_type(shared))
    for transposed, stored in ((False, layout), (True, layout.transposed())):
        if stored == SharedLayout.swizzled(stored.shape, width):
            return transposed
    return None


class Wait(KernelOp, dialect=Tile, name="wait", effects=Effects(synchronizes=Scope.THREAD, completes=True)):
    """The finished result of an `mma`. Later products stay in flight; with synchronous products it does nothing."""

    product: Value
    result: Result

    def effects(self) -> Effects:
        return replace(self.declared_effects, async_proxy=producer(self.product).method.asynchronous)

    def reads(self) -> list[Value]:
        """An asynchronous product goes on reading until here, and so do those that it accumulates."""
        operands, op = [], producer(self.product)
        while isinstance(op, Mma) and op.method.asynchronous:
            operands += op.reads()
            op = None if op.accumulator is None else producer(op.accumulator)
        return operands

    def check(self) -> None:
        require(isinstance(producer(self.product), Mma), "needs the result of a 'tile.mma'")
        require(self.result.type == self.product.type, f"must keep the type, found {self.result.type}")
