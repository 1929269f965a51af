"""NVIDIA targets. Shared-memory sizes are the per-block limits of the CUDA programming guide."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import product

from attncc.dialects import tile
from attncc.dialects.gpu.layouts import DqLayout, RegisterLayout, SharedLayout, TransposedVLayout
from attncc.passes.gpu.codegen.fragments import is_fp8, is_sub_word
from attncc.passes.gpu.codegen.target import ELEMENTS, FP8
from attncc.passes.gpu.codegen.thread import CodegenTarget, Thread
from attncc.passes.target import Schedule, TileRule, Tiling
from attncc.runtime.cuda_driver import open_device

from . import channel, dq_mma, ptx
from .ampere import AmpereThread
from .hopper import ALIGNMENT_BYTES, BARRIER_BYTES, HopperThread
from .policy import HOPPER_BACKWARD_RULES, HOPPER_RULES, mma_sync_rules
from .ptxas_workaround import keep_apart

KIB = 1024


@dataclass(frozen=True, kw_only=True)
class CudaTarget(CodegenTarget):
    def schedule_for(self, operand: str) -> Schedule:
        """wgmma cannot transpose a tf32 operand, so f32 uses `mma.sync` on every chip."""
        return self.schedule if is_sub_word(operand) else Schedule.MULTISTAGE

    def register_layout(self, tiling: Tiling, operand: str) -> RegisterLayout:
        # PTX ISA, the accumulator of mma.m16n8k16. wgmma's is four of these, stacked along the rows.
        return RegisterLayout(16, 8, lane=((0, 2), (0, 4), (1, 0), (2, 0), (4, 0)), warps=tiling.row_warps)

    def plain_layout(self, tiling: Tiling) -> RegisterLayout:
        """Each lane holds eight contiguous columns, for 16-byte accesses; of the combine kernel's small tiles, four."""
        rows, vec = min(tiling.block_m, 16), min(tiling.block_n // 4, 8)
        return RegisterLayout(rows, 4 * vec, lane=((0, vec), (0, 2 * vec), (1, 0), (2, 0), (4, 0)), warps=tiling.warps)

    def dq_layout(self, tiling: Tiling, shape: tuple[int, ...]) -> DqLayout | None:
        return dq_mma.dq_layout(tiling, shape) if self.schedule is Schedule.SPECIALISED else None

    def shared_bytes_for(self, tiling: Tiling) -> int:
        reserved = ALIGNMENT_BYTES + BARRIER_BYTES + KIB  # CUDA reserves 1 KiB for each block
        return (self.shared_bytes + reserved) // tiling.blocks_per_sm - reserved

    def scratch_bytes(self, tiling: Tiling, operand: str) -> int:
        return dq_mma.ds_bytes(tiling) + tiling.warps * tiling.epilogue_bytes + channel.size_of(tiling)

    def for_narrow_kv(self, tiling: Tiling, d_qk: int, d_loaded: int) -> Tiling:
        """A stage also holds the narrow bytes. The epilogue's buffer makes way for them, and then the tile's keys."""
        if self.schedule is not Schedule.SPECIALISED:
            return tiling
        # The second producer warpgroup leaves registers for two consumers, with Q in shared memory.
        warps = min(tiling.warps, 8)
        staged = replace(tiling, block_m=tiling.block_m * warps // tiling.warps, warps=warps, blocks_per_sm=1)
        staged = replace(staged, widens_in_shared=True, lhs_in_registers=tiling.lhs_in_registers and warps == 4)
        for block_n in (n for n in (128, 64, 32) if n <= tiling.block_n):
            for stages, epilogue_bytes in product((4, 3, 2), (tiling.epilogue_bytes, 0)):
                staged = replace(staged, block_n=block_n, stages=stages, epilogue_bytes=epilogue_bytes)
                if staged.shared_bytes(2 * d_qk, 3 * d_loaded) + self.scratch_bytes(staged, "f16") <= self.shared_bytes:
                    return staged
        return tiling

    def shared_layout(self, columns: int, element: str, transposed: bool) -> SharedLayout:
        """fp8 wgmma takes only K-major operands, so V is transposed."""
        if is_fp8(element) and not transposed:
            return TransposedVLayout(64, swizzled=True, columns=columns)
        return super().shared_layout(columns, element, transposed)

    def patch_code(self, code: bytes) -> bytes:
        """Applied on every chip, since a newer GPU can JIT-compile an older chip's PTX."""
        return keep_apart(code.decode()).encode()

    def thread(self, kernel: tile.KernelOp) -> Thread:
        if self.overlaps_launches:
            ptx.asm("griddepcontrol.launch_dependents;")  # programmatic dependent launch (PDL)
        return (HopperThread if kernel.schedule == Schedule.SPECIALISED.value else AmpereThread)(self, kernel)


def _target(
    chip: str, ptx_version: int, shared_bytes: int, programs: int, specialised: tuple[TileRule, ...] = ()
) -> CudaTarget:
    # IREE does not know all of these chips, so the device is spelled out.
    device = (
        '#hal.device.target<"cuda", [#hal.executable.target<"cuda", "cuda-nvptx-fb", {iree_codegen.target_info = '
        f'#iree_gpu.target<arch = "{chip}", features = "+ptx{ptx_version}", wgp = <'
        "compute = fp64|fp32|fp16|int64|int32, storage = b64|b32|b16|b8, subgroup = shuffle, "
        "subgroup_size_choices = [32], max_workgroup_sizes = [1024, 1024, 64], max_thread_count_per_workgroup = 1024, "
        f"max_workgroup_memory_bytes = {shared_bytes}, max_workgroup_counts = [2147483647, 65535, 65535]>>}}>]> "
        ": !hal.device"
    )
    for_pipelines = shared_bytes - (ALIGNMENT_BYTES + BARRIER_BYTES if specialised else 0)
    return CudaTarget(
        name=f"cuda:{chip}",
        driver="cuda",
        schedule=Schedule.SPECIALISED if specialised else Schedule.MULTISTAGE,
        elements=ELEMENTS,
        fp8_operands=FP8 if specialised else (),
        coarse_operands=FP8,
        rules=specialised + mma_sync_rules(for_pipelines, itemsizes=(4,) if specialised else (2, 4)),
        backward_rules=HOPPER_BACKWARD_RULES if specialised else (),
        combine_tiling=Tiling(8, 16),
        alignment=16,
        head_multiple=32,
        parallel_programs=programs,
        iree_device=device,
        assembly_suffix=".ptx",
        subgroup=32,
        slices_tiles=True,
        transposed_via_shared=bool(specialised),
        precomputes_scalars=bool(specialised),
        overlaps_launches=bool(specialised),
        shared_bytes=for_pipelines,
    )


# The counts of concurrent programs are for an A100, an A40, an RTX 4090 and an H100 SXM.
TARGETS = {
    "sm_80": _target("sm_80", 78, 163 * KIB, 2 * 108),
    "sm_86": _target("sm_86", 78, 99 * KIB, 84),
    "sm_89": _target("sm_89", 78, 99 * KIB, 128),
    "sm_90a": _target("sm_90a", 83, 227 * KIB, 132, HOPPER_RULES),
}


def present_target() -> CudaTarget:
    return TARGETS[open_device(0).best_target.removeprefix("cuda:")]
