"""The recurrence taken 64 tokens at a time: the whole op, and its two stages.

Each sequence is cut into chunks from its own first token. Chunk c of sequence n has the number
n * ceil(length / 64) + c in a batch. Packed, it has cu_seqlens[n] // 64 + n + c, of length // 64 + sequence count.
A stage leaves unwritten what belongs to a number that no chunk has, or to a token outside every sequence.
"""

from collections.abc import Mapping
from typing import Any

from trilith.dialect.composite import Composite, Tensor, require_type, tensor_type
from trilith.dialect.definition import Result, Value, require
from trilith.dialect.kda import base
from trilith.dialect.kda.base import CHUNK, Kda, Transforming, f32, rows_type, states_type
from trilith.dialect.mlir import ir


def _initial_state(v_first: bool) -> dict[str, Tensor]:
    return {"initial_state": Tensor((base.SEQUENCES, *base.state_axes(v_first)), ("f32",))}


class Chunk(Transforming, dialect=Kda, name="chunk", pure=True):
    """For each sequence and value head, from S = `initial_state` or zero, token after token:

        S = Diag(exp(g)) S;   S += k (beta * (v - S^T k))^T;   output = scale * S^T q

    A token outside every packed sequence has the output zero. `safe_gate` promises that no log decay is below -5.
    `split` asks for each sequence to be scanned in several segments at once.
    """

    q: Value
    k: Value
    v: Value
    g: Value
    beta: Value
    a_log: Value | None
    dt_bias: Value | None
    initial_state: Value | None
    cu_seqlens: Value | None
    scale: float
    normalize: bool
    gate_form: str
    lower_bound: float
    beta_form: str
    safe_gate: bool
    split: bool
    state_v_first: bool
    output: Result
    final_state: Result

    def signature(self) -> Mapping[str, Tensor]:
        return base.OPERANDS | _initial_state(self.state_v_first)

    def check(self) -> None:
        super().check()
        require_type(self.output, "output", self.v.type)
        require_type(self.final_state, "final_state", states_type(self.v, self.q.type.shape[3], self.state_v_first))


class Prepare(Transforming, dialect=Kda, name="prepare", pure=True):
    """All that a chunk can work out without the state. A result that nothing uses is not written.

    With D(j, i) the product of exp(g) over the chunk's tokens j < t <= i, channel by channel, row i of each result is:

        queries      scale * q[i] * D(-1, i)
        read_keys    k[i] * D(-1, i)
        write_keys   k[i] * D(i, last)
        scores       scale * sum(q[i] * k[j] * D(j, i)) in column j <= i, and zeros after
        inverse      of (I + L)^-1, where L[i, j] = beta[i] * sum(k[i] * k[j] * D(j, i)) for j < i
        solver       of inverse @ Diag(beta)
        remainder    what rounding took from the solver

    In the Kimi Linear paper the solver is M, of the UT transform, so the remainder is M - round(M).
    The sums in L are the keys' *overlaps*, which the paper writes (Gamma * K) (K / Gamma)^T.

    `decays` has D(-1, last) for each chunk. Where a key repeats, the solver's rounding errors are all alike and add up
    along the chunk, to over a tenth of the state in bf16: hence the remainder.
    """

    q: Value
    k: Value
    g: Value
    beta: Value
    a_log: Value | None
    dt_bias: Value | None
    cu_seqlens: Value | None
    scale: float
    normalize: bool
    gate_form: str
    lower_bound: float
    beta_form: str
    safe_gate: bool
    queries: Result
    read_keys: Result
    write_keys: Result
    scores: Result
    solver: Result
    decays: Result
    inverse: Result
    remainder: Result

    def check(self) -> None:
        super().check()
        for name, expected in prepared_types(self.q, self.g).items():
            require_type(getattr(self, name), name, expected)


def prepared_types(q: Value, g: Value) -> dict[str, ir.Type]:
    element, (_, _, heads, width) = q.type.element_type, g.type.shape
    return {
        **dict.fromkeys(("queries", "read_keys", "write_keys"), rows_type(g, width, element)),
        **dict.fromkeys(("scores", "solver", "inverse", "remainder"), rows_type(g, CHUNK, element)),
        "decays": tensor_type([None, heads, width], f32()),
    }


PREPARED = {
    **dict.fromkeys(("queries", "read_keys", "write_keys"), Tensor((*base.ROWS, base.KEY_WIDTH), like="read_keys")),
    **dict.fromkeys(("scores", "solver", "remainder"), Tensor((*base.ROWS, base.CHUNK_LENGTH), like="read_keys")),
    "decays": Tensor((base.CHUNKS, base.VALUE_HEADS, base.KEY_WIDTH), ("f32",)),
}


class Carrying(Composite):
    """An op that carries a state through prepared chunks."""

    def signature(self) -> Mapping[str, Tensor]:
        return {
            **base.OPERANDS,
            **PREPARED,
            **_initial_state(self.state_v_first),
            "v": Tensor((*base.ROWS, base.VALUE_WIDTH), like="read_keys"),
            "starts": Tensor((base.SEGMENTS, *base.state_axes(v_first=True)), ("f32",)),
        }

    def check(self) -> None:
        super().check()
        columns, width = self.solver.type.shape[3], self.read_keys.type.shape[3]
        require(columns == CHUNK, f"'solver' must have chunk length {CHUNK}, found {columns}")
        require(width <= base.MOST_KEY_WIDTH, f"the key width must be at most {base.MOST_KEY_WIDTH}, found {width}")
        base.require_packing(self.cu_seqlens, self.v, "v")


class SegmentStarts(Carrying, dialect=Kda, name="segment_starts", pure=True):
    """The state, V first, that enters each segment. Segments are runs of chunks, whose length the sizes of v decide."""

    read_keys: Value
    write_keys: Value
    solver: Value
    remainder: Value | None
    decays: Value
    v: Value
    initial_state: Value | None
    cu_seqlens: Value | None
    state_v_first: bool
    result: Result

    def check(self) -> None:
        super().check()
        require_type(self.result, "result", states_type(self.v, self.read_keys.type.shape[3], v_first=True))


class Scan(Carrying, dialect=Kda, name="scan", pure=True):
    """Carries the state S through each sequence's chunks. A result that nothing uses is not written.

        updates = (solver + remainder) @ (v - read_keys @ S)
        output  = queries @ S + scores @ updates
        S       = Diag(decays) S + write_keys^T @ updates

    `states` has the S that enters each chunk, always V first, and rounded to the type of v. With `starts`, from
    `kda.segment_starts`, all segments are scanned at once.
    """

    queries: Value
    read_keys: Value
    write_keys: Value
    scores: Value
    solver: Value
    remainder: Value | None
    decays: Value
    v: Value
    initial_state: Value | None
    cu_seqlens: Value | None
    starts: Value | None
    state_v_first: bool
    output: Result
    final_state: Result
    states: Result
    updates: Result

    def check(self) -> None:
        super().check()
        require(self.starts is None or self.initial_state is None, "takes 'initial_state' or 'starts', not both")
        for name, expected in scanned_types(self.v, self.read_keys.type.shape[3], self.state_v_first).items():
            require_type(getattr(self, name), name, expected)


def scan(split: bool, queries: Value, scores: Value, initial_state: Value | None, **shared: Any) -> Scan:
    """Builds a `kda.scan`, and with `split` the `kda.segment_starts` before it, from the fields that they share."""
    v, key_width, start = shared["v"], queries.type.shape[3], {"initial_state": initial_state}
    if split:
        start = {"starts": SegmentStarts(**shared, **start, result=states_type(v, key_width, True)).result}
    return Scan(queries, scores=scores, **shared, **start, **scanned_types(v, key_width, shared["state_v_first"]))


def scanned_types(v: Value, key_width: int, state_v_first: bool) -> dict[str, ir.Type]:
    return {
        "output": v.type,
        "final_state": states_type(v, key_width, state_v_first),
        "states": states_type(v, key_width, True, v.type.element_type),
        "updates": v.type,
    }
