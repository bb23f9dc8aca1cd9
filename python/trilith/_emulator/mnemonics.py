"""The machine instructions that ops stand for. Plain arithmetic is left out, since LLVM chooses its instructions."""

from trilith._emulator.program import Node
from trilith._emulator.values import Type
from trilith.dialect.targets import Target

_NVIDIA = {
    "math.exp2": "ex2.approx.ftz.f32",
    "math.log2": "lg2.approx.ftz.f32",
    "math.sqrt": "sqrt.approx.ftz.f32",
    "math.rsqrt": "rsqrt.approx.ftz.f32",
    "simt.uniform": "shfl.sync.idx.b32",
    "simt.elect": "elect.sync",
    "simt.shuffle_xor": "shfl.sync.bfly.b32",
    "simt.atomic_add": "atom.relaxed.gpu.global.add.s32",
    "simt.async_copy": "cp.async.cg.shared.global",
    "simt.async_commit": "cp.async.commit_group",
    "simt.async_wait": "cp.async.wait_group",
    "simt.barrier": "bar.sync",
    "simt.team_barrier": "bar.sync",
    "simt.warp_barrier": "bar.warp.sync",
    "simt.proxy_fence": "fence.proxy.async.shared::cta",
    "simt.mbarrier_init": "mbarrier.init.shared::cta.b64",
    "simt.mbarrier_init_fence": "fence.mbarrier_init.release.cluster",
    "simt.mbarrier_expect": "mbarrier.arrive.expect_tx.shared::cta.b64",
    "simt.mbarrier_arrive": "mbarrier.arrive.shared::cta.b64",
    "simt.mbarrier_wait": "mbarrier.try_wait.parity.shared::cta.b64",
    "simt.flag_raise": "st.release.gpu.global.b32",
    "simt.flag_wait": "ld.acquire.gpu.global.b32",
    "simt.global_proxy_fence": "fence.proxy.async.global",
    "simt.discard": "discard.global.L2",
    "simt.grid_wait": "griddepcontrol.wait",
    "simt.launch_dependents": "griddepcontrol.launch_dependents",
    "simt.warpgroup_fence": "wgmma.fence.sync.aligned",
    "simt.warpgroup_commit": "wgmma.commit_group.sync.aligned",
    "simt.warpgroup_wait": "wgmma.wait_group.sync.aligned",
}
_AMD = {
    "math.exp2": "v_exp_f32",
    "math.log2": "v_log_f32",
    "math.sqrt": "v_sqrt_f32",
    "math.rsqrt": "v_rsq_f32",
    "simt.uniform": "v_readfirstlane_b32",
    "simt.atomic_add": "global_atomic_add",
    "simt.load_to_shared": "buffer_load_dwordx4",
    "simt.sized_load_to_shared": "buffer_load_dwordx4",
    "simt.gather_to_shared": "global_load_lds_dwordx4",
    "simt.load_wait": "s_waitcnt",
    "simt.barrier": "s_barrier",
    "simt.set_priority": "s_setprio",
}

_SIZES = (1, 2, 4, 8, 16)
_PTX_TYPES = "u8 u16 b32 v2.b32 v4.b32"
# The stem, and its ending for each of the sizes
_ACCESSES = {
    ("nvidia", "simt.load"): ("ld.global.", _PTX_TYPES),
    ("nvidia", "simt.store"): ("st.global.", _PTX_TYPES),
    ("nvidia", "simt.shared_load"): ("ld.shared.", _PTX_TYPES),
    ("nvidia", "simt.shared_store"): ("st.shared.", _PTX_TYPES),
    ("amd", "simt.load"): ("global_load_", "ubyte ushort dword dwordx2 dwordx4"),
    ("amd", "simt.store"): ("global_store_", "byte short dword dwordx2 dwordx4"),
    ("amd", "simt.buffer_load"): ("buffer_load_", "ubyte ushort dword dwordx2 dwordx4"),
    ("amd", "simt.buffer_store"): ("buffer_store_", "byte short dword dwordx2 dwordx4"),
    ("amd", "simt.shared_load"): ("ds_read_", "u8 u16 b32 b64 b128"),
    ("amd", "simt.shared_store"): ("ds_write_", "b8 b16 b32 b64 b128"),
}
_DPP_MASKS = (1, 2, 3, 7, 8, 15)


def instructions_of(node: Node, target: Target) -> list[str]:
    """What one warp issues to run the op."""
    names = _names(node, target)
    if node.name in ("simt.shuffle_xor", "simt.warp_reduce"):
        return names * -(-node.result_types[0].bytes // 4)
    return names * node.result_types[0].count if node.name.startswith("math.") else names


def _moved(node: Node) -> Type:
    return (node.result_types or node.operand_types)[0]


def _names(node: Node, target: Target) -> list[str]:
    vendor = target.vendor
    if name := (_NVIDIA if vendor == "nvidia" else _AMD).get(node.name):
        return [name]
    if access := _ACCESSES.get((vendor, node.name)):
        stem, endings = access
        least = 4 if target.portable and node.name == "simt.load" else 1
        return [stem + endings.split()[_SIZES.index(max(_moved(node).bytes, least))]]
    attributes = node.attributes
    match node.name:
        case "simt.mma":
            shape, element = attributes["instruction"], node.operand_types[0].element
            if vendor == "amd":
                return [f"v_mfma_f32_{shape.removeprefix('mfma_')}_{element}"]
            if element == "f32":
                shape, element = shape.split("_")
            return [f"mma.sync.aligned.{shape}.row.col.f32.{element}.{element}.f32"]
        case "simt.warpgroup_mma":
            element = attributes["element"]
            return [f"wgmma.mma_async.sync.aligned.m64n{2 * _moved(node).count}k16.f32.{element}.{element}"]
        case "simt.matrix_load" | "simt.matrix_store":
            stem, _, modifiers = attributes["instruction"].partition(".")
            return [stem if vendor == "amd" else f"{stem}.sync.aligned.m8n8.{modifiers}.shared.b16"]
        case "simt.tensor_copy":
            return [
                f"cp.async.bulk.tensor.{len(node.operands) - 3}d.shared::cluster.global.mbarrier::complete_tx::bytes"
            ]
        case "simt.set_registers":
            return [f"setmaxnreg.{'inc' if attributes['increase'] else 'dec'}.sync.aligned.u32"]
        case "simt.warp_reduce":
            return [f"redux.sync.{attributes['kind'].replace('sum', 'add')}.s32"]
        case "simt.shuffle_xor" if target.portable:
            return ["ds_bpermute_b32"] * (attributes["mask"] != 0)
        case "simt.shuffle_xor":
            mask = attributes["mask"]
            swaps = [f"v_permlane{distance}_swap_b32" for distance in (32, 16) if mask & distance]
            return swaps + ["v_mov_b32_dpp" if mask % 16 in _DPP_MASKS else "ds_swizzle_b32"] * (mask % 16 != 0)
    return []
