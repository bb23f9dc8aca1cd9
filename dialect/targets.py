"""The chips, as rows of data. Passes and schedules read these fields and never test a chip's name."""

from dataclasses import dataclass, replace
from typing import Literal

# How a ring's slots are filled: by the tensor memory accelerator, by cp.async, by direct-to-LDS loads, or by ordinary
# loads that wait in registers until the slot is free.
Transport = Literal["tma", "cp.async", "lds", "registers"]


@dataclass(frozen=True)
class Target:
    name: str
    vendor: Literal["nvidia", "amd"]
    lanes: int
    shared_bytes: int  # the most that one workgroup may use
    transport: Transport
    half_types: tuple[str, ...]  # the 16-bit types that its matrix instructions take
    warp_mma: str  # the matrix instruction that one warp issues, by its name in `instructions.py`
    matrix_loads: tuple[str, ...]
    matrix_stores: tuple[str, ...] = ()
    warp_reductions: bool = False  # one instruction combines an integer from every lane
    ballots: bool = False  # a comparison gives a scalar with a bit for each lane, so a warp votes at no cost
    priorities: bool = False  # a warp may ask its scheduler to serve it before the others
    wide_mma: str | None = None  # a second instruction for one warp, whose larger tile reads B half as often
    short_mma: str | None = None  # one with half the k, whose B is a single register and so can be part of its A
    warpgroup_mma: str | None = None  # one that several warps issue together
    warp_roles: bool = False  # a warpgroup can fill the rings, and give its registers to the others
    f32_mma: str | None = None  # one whose operands are f32
    buffer_resources: bool = False  # loads and stores take a uniform base, and drop lanes that are out of its range
    l2_caches: int = 1  # which consecutive workgroups go to in rotation
    dependent_launch: bool = False  # a kernel may start before the one ahead of it ends, and wait for it inside
    flags: bool = False  # a workgroup may wait for another through global memory, and drop lines from the L2 cache
    portable: bool = False  # lanes exchange by one general instruction, and no global load is narrower than 32 bits

    @property
    def chip(self) -> str:
        """What LLVM and the drivers call it."""
        return self.name.removesuffix(_PORTABLE)

    @property
    def warp_mmas(self) -> tuple[str, ...]:
        return (self.warp_mma, self.wide_mma) if self.wide_mma else (self.warp_mma,)


_LDMATRIX = tuple(f"ldmatrix.x{count}{trans}" for count in (4, 2, 1) for trans in ("", ".trans"))
_STMATRIX = tuple(name.replace("ldmatrix", "stmatrix") for name in _LDMATRIX)
_BOTH = ("f16", "bf16")
_TF32 = "m16n8k8_tf32"
_PORTABLE = "-portable"

_HOPPER = Target("sm_90a", "nvidia", 32, 227 * 1024, "tma", _BOTH, "m16n8k16", _LDMATRIX, _STMATRIX, True)
# 99 KB, not the A100's 163, so that the same code serves Ada and consumer Blackwell.
_AMPERE = Target("sm_80", "nvidia", 32, 99 * 1024, "cp.async", _BOTH, "m16n8k16", _LDMATRIX, (), True)
_CDNA4 = Target("gfx950", "amd", 64, 160 * 1024, "registers", _BOTH, "mfma_16x16x32", (), buffer_resources=True)

TARGETS = {
    target.name: target
    for target in (
        replace(
            _HOPPER,
            short_mma="m16n8k8",
            warpgroup_mma="wgmma",
            warp_roles=True,
            f32_mma=_TF32,
            dependent_launch=True,
            flags=True,
        ),
        replace(_AMPERE, short_mma="m16n8k8", f32_mma=_TF32),
        Target("sm_75", "nvidia", 32, 64 * 1024, "registers", ("f16",), "m16n8k8", _LDMATRIX),
        replace(
            _CDNA4,
            transport="lds",
            matrix_loads=("ds_read_b64_tr_b16",),
            ballots=True,
            priorities=True,
            wide_mma="mfma_32x32x16",
            f32_mma="mfma_16x16x4",
            l2_caches=8,
        ),
    )
}
# The portable row leaves out all that gfx950 can do without, so that a fault on the chip can be narrowed down.
ALL_TARGETS = TARGETS | {_CDNA4.name + _PORTABLE: replace(_CDNA4, name=_CDNA4.name + _PORTABLE, portable=True)}


def find_target(name: object) -> Target:
    if not isinstance(name, str) or name not in ALL_TARGETS:
        raise ValueError(f"target: found {name!r}, expected one of {', '.join(ALL_TARGETS)}")
    return ALL_TARGETS[name]
