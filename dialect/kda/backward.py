"""The stages of the backward pass. docs/kda-training.md has the formulas.

A gradient with respect to a cumulative gate is in natural-log units, even where the gate itself is in base 2.
"""

from collections.abc import Mapping, Sequence

from trilith.dialect.composite import Composite, Tensor, require_type
from trilith.dialect.definition import Result, Value, require
from trilith.dialect.kda import base
from trilith.dialect.kda.base import CHUNK, Kda, Transforming, states_type
from trilith.dialect.kda.chunked import PREPARED
from trilith.dialect.mlir import ir
from trilith.dialect.scalars import FLOAT_TYPES

INTRA_CHUNK_LENGTHS = (32, 64)


class IntraBackward(Composite, dialect=Kda, name="intra_backward", pure=True):
    """Adds to dq, dk, db and dg what flows through the pairs of tokens j <= i within each chunk.

    `g` is the chunk's running sum of log decays, in base 2. With E[i, j] = 2^(g[i] - g[j]), P = d_scores and
    M = d_overlaps, whose last axis is the length of a chunk:

        X[i] = sum_j P[i, j] k[j] E[i, j]                              new_dq = dq + X
        Y[i] = sum_j M[i, j] k[j] E[i, j]                              new_dk = dk + beta Y + Z
        Z[j] = sum_i (P[i, j] q[i] + M[i, j] beta[i] k[i]) E[i, j]     new_db = db + sum(k Y)
                                                                       new_dg = dg + q X + k (beta Y - Z)

    The overlaps are sum(k[i] k[j] E[i, j]), which the Kimi Linear paper writes (Gamma * K) (K / Gamma)^T.
    A token outside every packed sequence gets zeros. `safe_gate` promises that no log decay is below -5.
    """

    q: Value
    k: Value
    g: Value
    beta: Value
    d_scores: Value
    d_overlaps: Value
    dq: Value
    dk: Value
    db: Value
    dg: Value
    cu_seqlens: Value | None
    safe_gate: bool
    new_dq: Result
    new_dk: Result
    new_db: Result
    new_dg: Result

    def signature(self) -> Mapping[str, Tensor]:
        return base.OPERANDS | {
            **dict.fromkeys(("d_scores", "d_overlaps"), Tensor((*base.ROWS, base.CHUNK_LENGTH))),
            **dict.fromkeys(("dq", "dk", "dg"), base.OPERANDS["g"]),
            "db": base.OPERANDS["beta"],
        }

    def check(self) -> None:
        super().check()
        heads, (_, _, value_heads, length) = self.q.type.shape[2], self.d_scores.type.shape
        require(value_heads % heads == 0, f"'g' must have a multiple of the {heads} heads of 'q', found {value_heads}")
        require(length in INTRA_CHUNK_LENGTHS, f"'d_scores' must have chunk length 32 or 64, found {length}")
        base.require_packing(self.cu_seqlens, self.q, "q")
        for name in ("dq", "dk", "db", "dg"):
            found, shape = getattr(self, f"new_{name}").type, getattr(self, name).type.shape
            fits = isinstance(found, ir.RankedTensorType) and found.shape == shape
            floats = fits and str(found.element_type) in FLOAT_TYPES
            require(floats, f"result 'new_{name}' must hold floats in the shape of '{name}', found {found}")


class ScanBackward(Composite, dialect=Kda, name="scan_backward", pure=True):
    """Carries the state's gradient D back through each sequence's chunks, from `d_final_state` or zero.

        d_updates   = scores^T @ d_output + write_keys @ D
        d_residuals = inverse^T @ d_updates
        D           = Diag(decays) D + queries^T @ d_output - read_keys^T @ solver^T @ d_updates

    `d_states` has the D of the state that leaves each chunk, laid out as the `states` of `kda.scan` are.
    """

    queries: Value
    read_keys: Value
    write_keys: Value
    scores: Value
    solver: Value
    inverse: Value
    decays: Value
    d_output: Value
    d_final_state: Value | None
    cu_seqlens: Value | None
    state_v_first: bool
    d_initial_state: Result
    d_states: Result
    d_residuals: Result

    def signature(self) -> Mapping[str, Tensor]:
        return (base.OPERANDS | PREPARED) | {
            "inverse": PREPARED["solver"],
            "d_output": Tensor((*base.ROWS, base.VALUE_WIDTH), like="queries"),
            "d_final_state": Tensor((base.SEQUENCES, *base.state_axes(self.state_v_first)), ("f32",)),
        }

    def check(self) -> None:
        super().check()
        columns, width = self.scores.type.shape[3], self.queries.type.shape[3]
        require(columns == CHUNK, f"'scores' must have chunk length {CHUNK}, found {columns}")
        require(width <= base.MOST_KEY_WIDTH, f"the key width must be at most {base.MOST_KEY_WIDTH}, found {width}")
        base.require_packing(self.cu_seqlens, self.d_output, "d_output")
        for name, expected in scanned_back_types(self.d_output, width, self.state_v_first).items():
            require_type(getattr(self, name), name, expected)


class SplitScanBackward(ScanBackward, name="split_scan_backward"):
    """What `kda.scan_backward` gives, with the segments of `kda.segment_starts` all scanned at once."""


def scanned_back_types(d_output: Value, key_width: int, state_v_first: bool) -> dict[str, ir.Type]:
    return {
        "d_initial_state": states_type(d_output, key_width, state_v_first),
        "d_states": states_type(d_output, key_width, True, d_output.type.element_type),
        "d_residuals": d_output.type,
    }


class InputsBackward(Transforming, dialect=Kda, name="inputs_backward", pure=True):
    """The gradients of the inputs of `kda.chunk`, from what the two scans leave for each chunk.

    It does the work of `kda.intra_backward` too, and goes on through the input transforms. `d_parameters` are the
    gradients of `a_log` and `dt_bias`, of those that are given.
    """

    q: Value
    k: Value
    v: Value
    g: Value
    beta: Value
    states: Value
    updates: Value
    d_output: Value
    d_states: Value
    d_residuals: Value
    a_log: Value | None
    dt_bias: Value | None
    cu_seqlens: Value | None
    scale: float
    normalize: bool
    gate_form: str
    lower_bound: float
    beta_form: str
    safe_gate: bool
    dq: Result
    dk: Result
    dv: Result
    dg: Result
    dbeta: Result
    d_parameters: Sequence[Result]

    def signature(self) -> Mapping[str, Tensor]:
        return base.OPERANDS | {
            **dict.fromkeys(("updates", "d_output", "d_residuals"), base.OPERANDS["v"]),
            **dict.fromkeys(("states", "d_states"), Tensor((base.CHUNKS, *base.state_axes(True)), like="q")),
        }

    def check(self) -> None:
        super().check()
        for name in ("q", "k", "v", "g", "beta"):
            require_type(getattr(self, f"d{name}"), f"d{name}", getattr(self, name).type)
        _check_parameters(self)


class GateBackward(Composite, dialect=Kda, name="gate_backward", pure=True):
    """The gradients of the operands of `kda.gate`, from that of its result."""

    g: Value
    d_gates: Value
    a_log: Value | None
    dt_bias: Value | None
    gate_form: str
    lower_bound: float
    dg: Result
    d_parameters: Sequence[Result]

    def signature(self) -> Mapping[str, Tensor]:
        return base.OPERANDS | {"d_gates": base.OPERANDS["g"]}

    def check(self) -> None:
        super().check()
        base.require_gate(self)
        require(self.gate_form != "given", "has nothing to do for a given gate")
        require_type(self.dg, "dg", self.g.type)
        _check_parameters(self)


def gate_parameters(op: InputsBackward | GateBackward) -> dict[str, Value]:
    """The operands whose gradients are `d_parameters`."""
    return {name: value for name in ("a_log", "dt_bias") if (value := getattr(op, name)) is not None}


def _check_parameters(op: InputsBackward | GateBackward) -> None:
    found, parameters = len(op.d_parameters), gate_parameters(op)
    require(found == len(parameters), f"must give the gradients of {len(parameters)} parameters, found {found}")
    for result, (name, parameter) in zip(op.d_parameters, parameters.items(), strict=True):
        require_type(result, f"d_{name}", parameter.type)
