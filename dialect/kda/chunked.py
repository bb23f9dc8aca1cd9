"""The recurrence taken 64 tokens at a time: the whole op, and its two stages.

Each sequence is cut into chunks from its own first token. Chunk c of sequence n has the number
n * ceil(length / 64) + c in a batch. Packed, it has cu_seqlens[n] // 64 + n + c, of length // 64 + sequence count.
A stage leaves unwritten what belongs to a number that no chunk has, or to a token outside every sequence.
"""

from trilith.dialect.fields import INTEGERS, WIDE, Axis, Flag, Result, Tensor
from trilith.dialect.kda import base
from trilith.dialect.kda.base import CHUNK, HV, ROWS, SAFE_GATE, STATE, Attention, K, N, Sequences, Transforming, V
from trilith.dialect.spec import expect, require

C = Axis("chunk length", size=lambda op: CHUNK)
CHUNKS = Axis("chunk count", dynamic=True, least=0)
SEGMENTS = Axis("segment count", dynamic=True, least=0)

PREPARED_KEYS = Tensor((*ROWS, K), like="read_keys")
PREPARED_PAIRS = Tensor((*ROWS, C), like="read_keys")
DECAYS = Tensor((CHUNKS, HV, K), WIDE)
_VALUES = Tensor((*ROWS, V), like="read_keys")


class Chunked(Attention):
    """An op with what `kda.chunk` shares with its backward op."""

    safe_gate = Flag(default=False)
    split = Flag(default=False)

    def check_call(self) -> None:
        super().check_call()
        if self.safe_gate and self.gate_form != "given":
            bound = self.lower_bound if self.gate_form == "bounded" else None
            expected = f"a number from {SAFE_GATE} to 0, since safe_gate is set"
            expect(bound is not None and bound >= SAFE_GATE, "lower_bound", bound, expected)

    def check_values(self) -> None:
        super().check_values()
        if self.safe_gate and self.gate_form == "given" and self.g.numel():
            least = float(self.g.detach().min())
            expect(not least < SAFE_GATE, "g", least, f"log decays of {SAFE_GATE} or more, since safe_gate is set")


class Chunk(Chunked, name="kda.chunk", torch="kda_chunk", reference="forward:attention", backward="kda.chunk_backward"):
    """For each sequence and value head, from S = `initial_state` or zero, token after token:

        S = Diag(exp(g)) S;   S += k (beta * (v - S^T k))^T;   output = scale * S^T q

    A token outside every packed sequence has the output zero. `safe_gate` promises that no log decay is below -5.
    `split` asks for each sequence to be scanned in several segments at once.
    """

    output_final_state = Flag(default=False, only="call")
    output = Result(like="v")
    final_state = Result((N, *STATE), WIDE, when="output_final_state")


class Prepare(Transforming, name="kda.prepare"):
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

    `snapshot_offsets` are those of the `kda.prefill_scan` that follows. A chunk that starts at one is rounded as a
    sequence's first chunk is.
    """

    q, k, g, beta = base.QUERIES, base.KEYS, base.GATES, base.BETAS
    a_log, dt_bias, cu_seqlens = base.LOG_RATES, base.BIASES, base.PACKING
    snapshot_offsets = Tensor((N,), INTEGERS, optional=True)
    safe_gate = Flag(default=False)
    queries = read_keys = write_keys = Result((*ROWS, K), like="q")
    scores = solver = Result((*ROWS, C), like="q")
    decays = Result((CHUNKS, HV, K), WIDE)
    inverse = remainder = Result((*ROWS, C), like="q")


class Carrying(Sequences):
    """An op that carries a state, or its gradient, through prepared chunks."""

    state_v_first = Flag(default=False)

    def check(self) -> None:
        self.check_key_width()
        super().check()


class SegmentStarts(Carrying, name="kda.segment_starts"):
    """The state, V first, that enters each segment. Segments are runs of chunks, whose length the sizes of v decide."""

    read_keys = write_keys = PREPARED_KEYS
    solver, remainder, decays = PREPARED_PAIRS, PREPARED_PAIRS.or_none(), DECAYS
    v, initial_state, cu_seqlens = _VALUES, base.STATES, base.PACKING
    result = Result((SEGMENTS, HV, V, K), WIDE)


class Scanning(Carrying):
    """An op that gives the output from prepared chunks."""

    queries = read_keys = write_keys = PREPARED_KEYS
    scores = solver = PREPARED_PAIRS
    remainder, decays = PREPARED_PAIRS.or_none(), DECAYS
    v, initial_state, cu_seqlens = _VALUES, base.STATES, base.PACKING
    starts = Tensor((SEGMENTS, HV, V, K), WIDE, optional=True)


class Scan(Scanning, name="kda.scan"):
    """Carries the state S through each sequence's chunks. A result that nothing uses is not written.

        updates = (solver + remainder) @ (v - read_keys @ S)
        output  = queries @ S + scores @ updates
        S       = Diag(decays) S + write_keys^T @ updates

    `states` has the S that enters each chunk, always V first, and rounded to the type of v. With `starts`, from
    `kda.segment_starts`, all segments are scanned at once.
    """

    output = Result(like="v")
    final_state = Result((N, *STATE), WIDE)
    states = Result((CHUNKS, HV, V, K), like="v")
    updates = Result(like="v")

    def check(self) -> None:
        super().check()
        require(self.starts is None or self.initial_state is None, "takes 'initial_state' or 'starts', not both")
