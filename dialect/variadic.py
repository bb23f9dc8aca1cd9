"""Variadic fields whose values differ in type.

IRDL, through which the bindings register an op, binds each field to a single type, so it would refuse a launch that
passes an f16 and an f32 buffer. It has no way to say otherwise. So an op with a variadic field is registered as a row
of optional values, and wears the matching segment sizes only while IRDL looks at it: after the op's own verifier,
which checks the real sizes, and until the region verifier, which follows at once.
"""

from typing import Any

from trilith.dialect.mlir import ext, ir, upstream

MOST_VALUES = 64
SEGMENTS = ("operandSegmentSizes", "resultSegmentSizes")
_SET_ASIDE = "trilith.set_aside"


class MixedOperation(ext.Operation):
    """An `ext.Operation` whose variadic fields may mix types. Subclasses supply both verifiers."""

    @classmethod
    def _is_variadic(cls) -> bool:
        segments = (*(cls._ODS_OPERAND_SEGMENTS or ()), *(cls._ODS_RESULT_SEGMENTS or ()))
        return -1 in segments and not cls._ODS_REGIONS[0]

    @classmethod
    def _emit_operation(cls) -> None:
        if not cls._is_variadic():
            super()._emit_operation()
            return
        irdl = upstream("irdl")
        with ir.InsertionPoint(irdl.operation_(cls._op_name).body):
            for declare, prefix in ((irdl.operands_, "operand"), (irdl.results_, "result")):
                names = [f"{prefix}{number}" for number in range(MOST_VALUES)]
                declare([irdl.any() for _ in names], names, [irdl.Variadicity.optional] * MOST_VALUES)

    @classmethod
    def _attach_traits(cls) -> None:
        if not cls._is_variadic():
            super()._attach_traits()
            return
        for trait in cls._traits:
            trait.attach(cls.OPERATION_NAME)

        class Verifiers:
            @staticmethod
            def verify_invariants(operation: ir.Operation) -> bool:
                return bool(cls.verify_invariants(operation)) and _disguise(operation)

            @staticmethod
            def verify_region_invariants(operation: ir.Operation) -> bool:
                _restore(operation)
                return bool(cls.verify_region_invariants(operation))

        ir.DynamicOpTrait.attach(cls.OPERATION_NAME, Verifiers)


def _disguise(operation: Any) -> bool:
    attributes, counts = operation.attributes, (len(operation.operands), len(operation.results))
    if max(counts) > MOST_VALUES:
        message = f"takes at most {MOST_VALUES} operands and results, found {max(counts)}"
        operation.location.emit_error(f"'{operation.name}' op {message}")
        return False
    attributes[_SET_ASIDE] = ir.DictAttr.get({name: attributes[name] for name in SEGMENTS if name in attributes})
    for name, count in zip(SEGMENTS, counts, strict=True):
        attributes[name] = ir.DenseI32ArrayAttr.get([1] * count + [0] * (MOST_VALUES - count))
    return True


def _restore(operation: Any) -> None:
    attributes = operation.attributes
    own = attributes[_SET_ASIDE]
    del attributes[_SET_ASIDE]
    for name in SEGMENTS:
        if name in own:
            attributes[name] = own[name]
        else:
            del attributes[name]
