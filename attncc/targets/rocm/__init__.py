"""AMD targets. IREE compiles their kernels to hsaco with the LLVM that it bundles, so compiling needs no ROCm."""

from __future__ import annotations

import re
from dataclasses import dataclass

from attncc.core.errors import DeviceError
from attncc.dialects import tile
from attncc.dialects.core.types import itemsize
from attncc.dialects.gpu.layouts import RegisterLayout, SharedLayout
from attncc.passes.gpu.codegen.fragments import is_fp8
from attncc.passes.gpu.codegen.target import ELEMENTS, FP8, operand_of
from attncc.passes.gpu.codegen.thread import CodegenTarget, Thread
from attncc.passes.target import Schedule, TileRule, Tiling
from attncc.runtime.other_gpu import amd_chip

from . import policy, units
from .fp8 import FnuzThread, Fp8Thread
from .thread import RocmThread
from .units import MatrixCore

KIB = 1024
MAX_BLOCK_THREADS = 1024


@dataclass(frozen=True, kw_only=True)
class RocmTarget(CodegenTarget):
    units: tuple[MatrixCore, ...]  # the largest first
    fnuz: bool  # its fp8 formats are FNUZ, not OCP

    def _unit(self, tiling: Tiling, operand: str) -> MatrixCore | None:
        fitting = (x for x in self.units if x.itemsize == itemsize(operand) and x.size * tiling.warps <= tiling.block_m)
        return next(fitting, None)

    def register_layout(self, tiling: Tiling, operand: str) -> RegisterLayout:
        unit = self._unit(tiling, operand)
        return unit.layout(tiling.warps) if unit else units.fma_layout(tiling.warps)

    def shared_layout(self, columns: int, element: str, transposed: bool) -> SharedLayout:
        """MFMA and WMMA take K-major operands, so V is stored transposed."""
        has_unit = any(unit.itemsize == itemsize(element) for unit in self.units)
        return units.lds_layout(columns, element, transposed=has_unit and not transposed)

    def thread(self, kernel: tile.KernelOp) -> Thread:
        operand = operand_of(kernel)
        kind = RocmThread if not is_fp8(operand) else FnuzThread if self.fnuz else Fp8Thread
        return kind(self, kernel, self._unit(Tiling(**kernel.tiling), operand))


def _target(chip: str, matrix: tuple[MatrixCore, ...], rules: tuple[TileRule, ...], lds: int = 64) -> RocmTarget:
    return RocmTarget(
        name=f"rocm:{chip}",
        driver="hip",
        schedule=Schedule.MULTISTAGE,
        elements=ELEMENTS,
        rules=rules,
        alignment=16,
        head_multiple=32,
        flushes_f16=chip == "gfx90a",
        iree_flags=("--iree-hal-target-device=hip", f"--iree-rocm-target={chip}"),
        assembly_suffix=".rocmasm",
        subgroup=matrix[0].wave,
        shared_bytes=lds * KIB,
        max_blocks=2**32 // MAX_BLOCK_THREADS - 1,  # HIP counts a grid's threads in 32 bits
        # A lane holds 16 contiguous bytes of any tile, so direct loads to registers are already vectorised.
        rs_lhs_via_shared=False,
        bias_tiles_via_shared=False,
        prefetches_bias=True,
        units=matrix,
        fnuz=chip == "gfx942",
        fp8_operands={"gfx942": ("f8E4M3FN",), "gfx950": FP8}.get(chip, ()),
    )


TARGETS = {
    "gfx90a": _target("gfx90a", units.CDNA2, policy.CDNA2_RULES),
    "gfx942": _target("gfx942", units.CDNA3, policy.CDNA3_RULES),
    "gfx950": _target("gfx950", units.CDNA4, policy.CDNA4_RULES, lds=160),
    "gfx1100": _target("gfx1100", units.RDNA3, policy.RDNA3_RULES),
    "gfx1201": _target("gfx1201", units.RDNA4, policy.RDNA4_RULES),
}


def present_target() -> RocmTarget:
    """The target of device 0. A code object runs only on the exact chip that it was built for."""
    if (chip := amd_chip()) not in TARGETS:
        raise DeviceError(f"the AMD GPU is {chip}; attncc has targets for {', '.join(TARGETS)}")
    return TARGETS[chip]


def resources(listing: str) -> dict[str, int]:
    """A kernel's VGPRs, SGPRs, spills, scratch and LDS, from the metadata in its listing."""
    found = {name: int(count) for name, count in re.findall(r"\.(\w+_(?:count|fixed_size)):\s+(\d+)", listing)}
    return {
        "registers": found["vgpr_count"],  # on CDNA, with the accumulation registers
        "scalar_registers": found["sgpr_count"],
        "spills": found["vgpr_spill_count"] + found["sgpr_spill_count"],
        "scratch_bytes": found["private_segment_fixed_size"],
        "shared_bytes": found["group_segment_fixed_size"],
    }
