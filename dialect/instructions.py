"""The matrix instructions, as rows of data. Passes and kernel bodies read these fields and never test a name."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class Method:
    """A way to multiply tiles."""

    takes_f32: bool = False  # and otherwise a target's `half_types`
    warps: int = 1  # that issue it together
    asynchronous: bool = False  # it runs until a wait, and reads shared operands by itself, in TMA's swizzle
    shared_operands: tuple[str, ...] = ()  # those that must lie in shared memory
    most_columns: int | None = None  # of the warps that issue it together


@dataclass(frozen=True)
class Fragment:
    """The basis of each register and lane bit: "m3" is row 8 of the product, "k0" the next step of the sum."""

    registers: str
    lanes: str

    @property
    def length(self) -> int:
        """How many elements a lane holds."""
        return 1 << len(self.registers.split())


@dataclass(frozen=True)
class Instruction(Method):
    """C[m, n] += A[m, k] B[k, n], as one warp sees it."""

    m: int
    n: int
    k: int
    a: Fragment
    b: Fragment
    c: Fragment
    swapped: bool = False  # the hardware computes the transpose, so it takes B as its first operand
    truncates_to_tf32: bool = False  # it ignores the low 13 bits of each operand


def _mma_sync(k: int, a: str, b: str, k_lanes: str) -> Instruction:
    a_fragment, b_fragment = Fragment(a, f"{k_lanes} m0 m1 m2"), Fragment(b, f"{k_lanes} n0 n1 n2")
    return Instruction(16, 8, k, a_fragment, b_fragment, Fragment("n0 m3", "n1 n2 m0 m1 m2"))


def _mfma(side: int, k: int, registers: str, a_lanes: str, c: Fragment) -> Instruction:
    """Issued transposed, so that a lane owns part of one row and the result can be the next product's A."""
    a, b = Fragment(registers, a_lanes), Fragment(registers, a_lanes.replace("m", "n"))
    return Instruction(side, side, k, a, b, c, swapped=True)


_M16N8K16 = _mma_sync(16, "k0 m3 k3", "k0 k3", "k1 k2")
_MFMA_SUMS = Fragment("n0 n1", "m0 m1 m2 m3 n2 n3")

INSTRUCTIONS = {
    "m16n8k16": _M16N8K16,
    "m16n8k8": _mma_sync(8, "k0 m3", "k0", "k1 k2"),
    # Each warp of a warpgroup holds 16 rows just as it would for mma.sync.
    "wgmma": replace(_M16N8K16, warps=4, asynchronous=True, shared_operands=("b",), most_columns=256),
    "mfma_16x16x32": _mfma(16, 32, "k0 k1 k2", "m0 m1 m2 m3 k3 k4", _MFMA_SUMS),
    "mfma_32x32x16": _mfma(32, 16, "k0 k1 k2", "m0 m1 m2 m3 m4 k3", Fragment("n0 n1 n3 n4", "m0 m1 m2 m3 m4 n2")),
    "m16n8k8_tf32": replace(_mma_sync(8, "m3 k2", "k2", "k0 k1"), takes_f32=True, truncates_to_tf32=True),
    "mfma_16x16x4": replace(_mfma(16, 4, "", "m0 m1 m2 m3 k0 k1", _MFMA_SUMS), takes_f32=True),
}

# What `tile.mma` can name. Products of f32 are loops over k: of scalar arithmetic, or of a target's `f32_mma`.
_LOOP = Method(takes_f32=True, shared_operands=("a", "b"))
METHODS: dict[str, Method] = {"fma": _LOOP, "mma_f32": _LOOP, **INSTRUCTIONS}
