"""The backward pass, whole and in its stages. docs/kda-training.md has the formulas.

A gradient with respect to a cumulative gate is in natural-log units, even where the gate itself is in base 2.
"""

from typing import Any

from trilith.dialect.fields import WIDE, Axis, Choice, Flag, Gradient, Gradients, Result, Tensor
from trilith.dialect.kda import base
from trilith.dialect.kda.base import BETAS, GATES, HV, ROWS, STATE, VALUES, K, N, Sequences, Transforming, V
from trilith.dialect.kda.chunked import CHUNKS, DECAYS, PREPARED_KEYS, PREPARED_PAIRS, Carrying, Chunked
from trilith.dialect.spec import Declaration, expect, require

INTRA_CHUNK_LENGTHS = (32, 64)
INTRA_CHUNK = Axis("chunk length")


class ChunkBackward(Chunked, name="kda.chunk_backward", torch="kda_chunk_backward"):
    """The gradients of the operands of `kda.chunk`, from those of its results.

    It computes the forward stages again, which costs about as much as a forward pass and keeps nothing alive between.
    """

    d_output, d_final_state = VALUES, base.STATES
    dq, dk, dv, dg, dbeta = (Gradient(like=name) for name in ("q", "k", "v", "g", "beta"))
    d_parameters = Gradients(of=("a_log", "dt_bias"))
    d_initial_state = Gradients(of=("initial_state",))


class ScanBackward(Carrying, name="kda.scan_backward"):
    """Carries the state's gradient D back through each sequence's chunks, from `d_final_state` or zero.

        d_updates   = scores^T @ d_output + write_keys @ D
        d_residuals = inverse^T @ d_updates
        D           = Diag(decays) D + queries^T @ d_output - read_keys^T @ (solver + remainder)^T @ d_updates

    `d_states` has the D of the state that leaves each chunk, laid out as the `states` of `kda.scan` are.
    Without `inverse` that sum takes its place. That weights `d_residuals` by beta, and makes it the gradient of v.
    """

    queries = read_keys = write_keys = PREPARED_KEYS
    scores = solver = PREPARED_PAIRS
    remainder = inverse = PREPARED_PAIRS.or_none()
    decays = DECAYS
    d_output = Tensor((*ROWS, V), like="read_keys")
    d_final_state, cu_seqlens = base.STATES, base.PACKING
    d_initial_state = Result((N, *STATE), WIDE)
    d_states = Result((CHUNKS, HV, V, K), like="d_output")
    d_residuals = Result(like="d_output")


class SplitScanBackward(ScanBackward, name="kda.split_scan_backward"):
    """What `kda.scan_backward` gives, with the segments of `kda.segment_starts` all scanned at once."""


class InputsBackward(Transforming, name="kda.inputs_backward"):
    """The gradients of the inputs of `kda.chunk`, from what the two scans leave for each chunk.

    It does the work of `kda.intra_backward` too, and goes on through the input transforms. Without `v`, `d_residuals`
    is the gradient of v already. That serves only under beta's sigmoid, whose gradient has the factor beta too.
    """

    q, k, v, g, beta = base.QUERIES, base.KEYS, VALUES.or_none(), GATES, BETAS
    states = Tensor((CHUNKS, HV, V, K), like="q")
    updates = d_output = VALUES
    d_states, d_residuals = states, VALUES
    a_log, dt_bias, cu_seqlens = base.LOG_RATES, base.BIASES, base.PACKING
    safe_gate = Flag(default=False)
    dq, dk, dv = Gradient(like="q"), Gradient(like="k"), Gradients(of=("v",))
    dg, dbeta, d_parameters = Gradient(like="g"), Gradient(like="beta"), Gradients(of=("a_log", "dt_bias"))

    def check(self) -> None:
        super().check()
        require(self.v is not None or self.beta_form != "given", "needs 'v' for the gradient of a given beta")

    @property
    def has_safe_gate(self) -> bool:
        """Whether no log decay is below -5, by the caller's promise or by the gate's own bound."""
        return bool(self.safe_gate or (self.gate_form == "bounded" and self.lower_bound >= base.SAFE_GATE))


def _summed(name: str) -> Result:
    def element(op: Declaration) -> Any:
        return {"own": op.element(name), "q": op.element("q"), "f32": "f32"}[op.output_element]

    return Result(like=name, element=element, free="element")


class IntraBackward(
    Sequences, name="kda.intra_backward", torch="kda_intra_backward", reference="backward:intra_backward"
):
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

    q, k, g, beta = base.QUERIES, base.KEYS, GATES, BETAS
    d_scores = Tensor((*ROWS, INTRA_CHUNK), public="dAqk")
    d_overlaps = Tensor((*ROWS, INTRA_CHUNK), public="dAkk")
    dq, dk, db, dg, cu_seqlens = GATES, GATES, BETAS, GATES, base.PACKING
    safe_gate = Flag(default=False)
    output_element = Choice(("own", "q", "f32"), default="own", only="call")  # of new_dq and new_dk
    new_dq, new_dk = _summed("dq"), _summed("dk")
    new_db, new_dg = (Result(like=name, element=WIDE, free="element") for name in ("db", "dg"))

    def check(self) -> None:
        self.check_heads()
        length = self.size(INTRA_CHUNK)
        expect(length in INTRA_CHUNK_LENGTHS, "d_scores", f"chunk length {length}", "32 or 64")
        super().check()
