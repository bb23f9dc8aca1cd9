"""What the ops of the `kda` dialect share: their axes, their usual operands, and the rules for those."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

from trilith.dialect.fields import INTEGERS, WIDE, Axis, Choice, Field, Flag, Number, Tensor
from trilith.dialect.spec import Declaration, expect, require

CHUNK = 64  # tokens
MOST_KEY_WIDTH = 256
SAFE_GATE = -5  # the least log decay that `safe_gate` allows
NORM_EPSILON = 1e-6
BETA_FACTORS = {"given": None, "sigmoid": 1.0, "doubled_sigmoid": 2.0}


def _count_sequences(op: Declaration) -> int:
    count: int = op.size(B) if op.cu_seqlens is None else op.size(BOUNDARIES) - 1
    return count


B = Axis("batch", dynamic=True, least=0)
T = Axis("query length", dynamic=True, least=0)
H = Axis("head count")
HV = Axis("value head count")
K = Axis("key width")
V = Axis("value width")
BOUNDARIES = Axis("boundary count", dynamic=True)
N = Axis("request count", dynamic=True, least=0, size=_count_sequences)
ROWS = (B, T, HV)
STATE = (
    HV,
    Axis("state row count", size=lambda op: op.size(V if op.state_v_first else K)),
    Axis("state column count", size=lambda op: op.size(K if op.state_v_first else V)),
)


def state_layout(op: Declaration, shape: str) -> str:
    return f"[sequences, heads, {'V, K' if op.state_v_first else 'K, V'}], which is {shape}"


QUERIES = Tensor((B, T, H, K), strided="aligned")
KEYS = Tensor((B, T, H, K), like="q", strided="aligned")
VALUES = Tensor((*ROWS, V), like="q", strided="aligned")
GATES = Tensor((*ROWS, K), strided="aligned")
BETAS = Tensor(ROWS, strided="any")
LOG_RATES = Tensor((HV,), optional=True, public="A_log", typical=(0, 0.25))
BIASES = Tensor(
    (Axis("bias length", size=lambda op: op.size(HV) * op.size(K)),),
    optional=True,
    expected=lambda op, shape: f"{shape}, with {op.size(K)} channels for each of {op.size(HV)} heads",
    typical=(-3, 2),  # so that some channels remember and some forget
)
# The gated delta rule's gate has one channel, whose axis is left out.
HEAD_GATES = Tensor(ROWS, strided="any")
HEAD_BIASES = replace(BIASES, axes=(HV,), expected=None)
STATES = Tensor((N, *STATE), WIDE, optional=True, strided="aligned", expected=state_layout)
PACKING = Tensor((BOUNDARIES,), INTEGERS, optional=True)


def check_slots(op: Declaration, table: list[list[int]], size: int, field: str = "slots") -> None:
    """`table` has the slots of each sequence."""
    real = [slot for row in table for slot in set(row) if slot >= 0]
    expect(max(real, default=-1) < size, field, max(real, default=-1), f"slots below the pool's size {size}")
    for slot, count in Counter(real).items():
        expect(count == 1 or slot == op.null_slot, field, f"slot {slot} in two sequences", "slots of their own")


class Sequences(Declaration):
    """An op on whole sequences, which `cu_seqlens` may pack."""

    def check(self) -> None:
        super().check()
        if self.cu_seqlens is not None:
            found = f"batch {'?' if (batch := self.size(B)) is None else batch}"
            expect(batch == 1, self.holder(B), found, "1, since cu_seqlens packs the sequences")

    def check_boundary_count(self) -> None:
        if self.cu_seqlens is not None and self.size(N) == 0:
            expect(self.size(T) == 0, "cu_seqlens", "one boundary", "at least two, since there are tokens")

    def check_boundaries(self) -> None:
        if self.cu_seqlens is not None:
            bounds, length = self.cu_seqlens.tolist(), self.size(T)
            ascend = all(first <= second for first, second in pairwise([0, *bounds, length]))
            expect(ascend, "cu_seqlens", bounds, f"boundaries that ascend within the length {length}")

    def check_heads(self) -> None:
        heads, found = self.size(H), self.size(HV)
        expect(found % heads == 0, self.holder(HV), f"{found} heads", f"a multiple of the {heads} heads of q")

    def check_key_width(self) -> None:
        width = self.size(K)
        expect(width <= MOST_KEY_WIDTH, self.holder(K), f"key width {width}", f"at most {MOST_KEY_WIDTH}")


class Gating(Declaration):
    """An op that may pass `g` through `kda.gate`, with the operands `a_log` and `dt_bias`."""

    gate_form = Choice(("given", "softplus", "bounded"), default="given")
    lower_bound = Number(default=0.0)

    def check(self) -> None:
        super().check()
        if self.gate_form == "given":
            require(self.a_log is None and self.dt_bias is None, "takes neither 'a_log' nor 'dt_bias' for a given gate")
        elif self.gate_form == "softplus":
            expected = "each head's log rate, unless lower_bound selects the bounded gate"
            expect(self.a_log is not None, "a_log", None, expected)
        else:
            expect(self.lower_bound < 0, "lower_bound", self.lower_bound, "a negative number")


class Transforming(Gating, Sequences):
    """An op on q, k, g and beta, which it may first pass through `kda.normalize`, `kda.gate` and `kda.strength`.

    A `g` with no axis for the channels decays all of a head's channels alike, which is the gated delta rule.
    """

    scale = Number(default=lambda op: op.size(K) ** -0.5)
    normalize = Flag(default=False)
    beta_form = Choice(tuple(BETA_FACTORS), default="given")

    @property
    def has_head_gate(self) -> bool:
        return len(self.shape("g")) == len(ROWS)

    def variants(self) -> Mapping[str, Field[Any]]:
        return {"g": HEAD_GATES, "dt_bias": HEAD_BIASES} if self.has_head_gate else {}

    def check(self) -> None:
        self.check_heads()
        self.check_key_width()
        super().check()


class Attention(Transforming):
    """An op on all of KDA's inputs."""

    q, k, v, g, beta, a_log, dt_bias = QUERIES, KEYS, VALUES, GATES, BETAS, LOG_RATES, BIASES
    initial_state, cu_seqlens = STATES, PACKING
    state_v_first = Flag(default=False)

    def check_call(self) -> None:
        self.check_boundary_count()

    def check_values(self) -> None:
        self.check_boundaries()
        if self.gate_form == "given" and self.g.numel():
            most = float(self.g.detach().max())
            expect(not most > 0, "g", most, "log decays of 0 or less")
