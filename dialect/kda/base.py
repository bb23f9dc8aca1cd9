"""What the ops of the `kda` dialect share: their axes, the rules for their operands, and their results' types."""

import math
from collections.abc import Mapping
from typing import Any

from trilith.dialect.composite import INDEX_TYPES, Axis, Composite, Tensor, size_of, tensor_type
from trilith.dialect.definition import Value, require
from trilith.dialect.mlir import ext, ir

CHUNK = 64  # tokens
MOST_KEY_WIDTH = 256
GATE_FORMS = ("given", "softplus", "bounded")
BETA_FACTORS = {"given": None, "sigmoid": 1.0, "doubled_sigmoid": 2.0}

BATCH = Axis("batch", dynamic=True, least=0)
LENGTH = Axis("length", dynamic=True, least=0)
SEQUENCES = Axis("sequence count", dynamic=True, least=0)
CHUNKS = Axis("chunk count", dynamic=True, least=0)
SEGMENTS = Axis("segment count", dynamic=True, least=0)
BOUNDARIES = Axis("boundary count", dynamic=True)
HEADS = Axis("head count")
VALUE_HEADS = Axis("value head count")
KEY_WIDTH = Axis("key width")
VALUE_WIDTH = Axis("value width")
CHUNK_LENGTH = Axis("chunk length")

ROWS = (BATCH, LENGTH, VALUE_HEADS)
OPERANDS = {
    "q": Tensor((BATCH, LENGTH, HEADS, KEY_WIDTH)),
    "k": Tensor((BATCH, LENGTH, HEADS, KEY_WIDTH), like="q"),
    "v": Tensor((*ROWS, VALUE_WIDTH), like="q"),
    "g": Tensor((*ROWS, KEY_WIDTH)),
    "beta": Tensor(ROWS),
    "a_log": Tensor((VALUE_HEADS,)),
    "dt_bias": Tensor((Axis("bias length"),)),
    "cu_seqlens": Tensor((BOUNDARIES,), INDEX_TYPES),
}


class Kda(ext.Dialect, name="kda"):  # type: ignore[call-arg]
    pass


def state_axes(v_first: bool) -> tuple[Axis, ...]:
    return (VALUE_HEADS, VALUE_WIDTH, KEY_WIDTH) if v_first else (VALUE_HEADS, KEY_WIDTH, VALUE_WIDTH)


def rows_type(like: Value, width: int, element: ir.Type) -> ir.Type:
    """`width` elements for each token and head of `like`."""
    return tensor_type([size_of(like, 0), size_of(like, 1), size_of(like, 2), width], element)


def states_type(v: Value, key_width: int, v_first: bool, element: ir.Type | None = None) -> ir.Type:
    """A state for each value head of some number of sequences or chunks."""
    _, _, heads, width = v.type.shape
    return tensor_type([None, heads, *((width, key_width) if v_first else (key_width, width))], element or f32())


def f32() -> ir.Type:
    return ir.F32Type.get()


def require_packing(cu_seqlens: Value | None, tokens: Value, name: str) -> None:
    one_batch = cu_seqlens is None or size_of(tokens, 0) == 1
    require(one_batch, f"packed sequences need '{name}' to have batch 1, found {tokens.type}")


def require_gate(op: Any) -> None:
    """The rules of an op with the fields `g`, `a_log`, `dt_bias`, `gate_form` and `lower_bound`."""
    require(op.gate_form in GATE_FORMS, f"gate_form must be one of {', '.join(GATE_FORMS)}, found '{op.gate_form}'")
    if op.gate_form == "given":
        require(op.a_log is None and op.dt_bias is None, "takes neither 'a_log' nor 'dt_bias' for a given gate")
    require(op.gate_form != "softplus" or op.a_log is not None, "needs 'a_log' for the softplus gate")
    if op.gate_form == "bounded":
        require(-math.inf < op.lower_bound < 0, f"lower_bound must be finite and negative, found {op.lower_bound}")
    if op.dt_bias is not None:
        found, expected = op.dt_bias.type.shape[0], math.prod(op.g.type.shape[2:])
        require(found == expected, f"'dt_bias' must have {expected} elements, one for each channel, found {found}")


def require_beta_form(form: str) -> None:
    require(form in BETA_FACTORS, f"beta_form must be one of {', '.join(BETA_FACTORS)}, found '{form}'")


class Transforming(Composite):
    """An op on q, k, g and beta, which it may first pass through `kda.normalize`, `kda.gate` and `kda.strength`.

    Its fields for that are `normalize`; `gate_form`, `lower_bound`, `a_log` and `dt_bias`; and `beta_form`.
    """

    def signature(self) -> Mapping[str, Tensor]:
        return OPERANDS

    def check(self) -> None:
        super().check()
        _, _, heads, width = self.q.type.shape
        value_heads = self.g.type.shape[2]
        require(value_heads % heads == 0, f"'g' must have a multiple of the {heads} heads of 'q', found {value_heads}")
        require(width <= MOST_KEY_WIDTH, f"the key width must be at most {MOST_KEY_WIDTH}, found {width}")
        require(math.isfinite(self.scale), f"scale must be finite, found {self.scale}")
        require_gate(self)
        require_beta_form(self.beta_form)
        require_packing(self.cu_seqlens, self.q, "q")
