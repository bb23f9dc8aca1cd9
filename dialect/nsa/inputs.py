"""What a layer does to its inputs before attention. Its arithmetic is in f32."""

from dataclasses import replace

from trilith.dialect.fields import INTEGERS, Axis, Gradient, Number, Result, Tensor
from trilith.dialect.nsa import base, contents
from trilith.dialect.nsa.base import BOUNDARIES, ROWS, TQ, B
from trilith.dialect.spec import Declaration, expect


def _count_requests(op: Declaration) -> int:
    count: int = op.size(B) if op.cu_seqlens is None else op.size(BOUNDARIES) - 1
    return count


_WIDTH = Axis("width")
_HEADS = Tensor((B, TQ, Axis("head count"), _WIDTH), strided="aligned")
_LOGITS = Tensor((*ROWS, Axis("branch count", size=lambda _: 3)), strided="any")
_OFFSETS = Tensor((Axis("request count", dynamic=True, least=0, size=_count_requests),), INTEGERS, optional=True)


class Rotating(Declaration):
    """What `nsa.rotate` shares with its backward op."""

    def check(self) -> None:
        width = self.size(_WIDTH)
        expect(width % 2 == 0, self.holder(_WIDTH), f"width {width}", "an even one, since pairs are rotated")
        expect(self.theta >= 1, "theta", self.theta, "1 or more")
        if self.cu_seqlens is not None:
            base.check_one_batch(self)

    def check_values(self) -> None:
        contents.check_boundaries("cu_seqlens", self.cu_seqlens, self.size(TQ))


class Rotate(
    Rotating, name="nsa.rotate", torch="nsa_rotate", reference="inputs:rotate", backward="nsa.rotate_backward"
):
    """Rotary position encoding: elements i and i + width / 2 of a head turn by position * theta^(-2 i / width).

    A token's position is its place in its sequence, plus that sequence's element of `offsets`.
    """

    x, offsets, cu_seqlens = _HEADS, _OFFSETS, base.PACKING
    theta = Number()
    rotated = Result(like="x")


class RotateBackward(Rotating, name="nsa.rotate_backward", torch="nsa_rotate_backward", reference="inputs:rotate_back"):
    """The gradient of the operand of `nsa.rotate`: that of its result, turned back."""

    d_rotated, offsets, cu_seqlens = _HEADS, _OFFSETS, base.PACKING
    theta = Number()
    dx = Gradient(like="d_rotated", of="x")


class BranchGates(
    Declaration,
    name="nsa.branch_gates",
    torch="nsa_branch_gates",
    reference="inputs:branch_gates",
    backward="nsa.branch_gates_backward",
):
    """The sigmoid of each head's three logits, as a tensor for each branch."""

    logits = _LOGITS
    g_cmp = g_slc = g_swa = Result(ROWS)


class BranchGatesBackward(Declaration, name="nsa.branch_gates_backward", torch="nsa_branch_gates_backward"):
    """The gradient of the operand of `nsa.branch_gates`. That of an unused gate may be absent."""

    logits = _LOGITS
    d_g_cmp = d_g_slc = d_g_swa = replace(base.GATES, like="logits", optional=True)
    d_logits = Gradient(like="logits")
