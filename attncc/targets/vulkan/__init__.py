"""Vulkan targets: SPIR-V for Intel's matrix units, for any device, or for the one that is present."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from attncc.dialects import tile
from attncc.dialects.core.types import itemsize
from attncc.dialects.gpu.layouts import CHUNK, MatrixLayout, RegisterLayout, SharedLayout
from attncc.passes.gpu.codegen.target import ELEMENTS, operand_of
from attncc.passes.gpu.codegen.thread import CodegenTarget, Thread
from attncc.passes.target import Schedule, TileRule, Tiling
from attncc.runtime.vulkan_device import FLOAT64, KEEPS_SUBNORMAL_F16, QUAD, Shape, VulkanDevice, find_device

from .cooperative import RUN, CooperativeThread, min_scratch_width, scratch_size
from .policy import PLAIN_THREADS, SUBGROUPS, matrix_rules, plain_rules
from .repair import repair
from .shader import ShaderThread

KIB = 1024
_ANY_SUBGROUP = [4, 8, 16, 32, 64, 128]
_SHAPES = ((16, 16, 16), (16, 8, 16), (8, 16, 16), (8, 8, 16), (8, 8, 8))  # that there are rules for; the best first


@dataclass(frozen=True, kw_only=True)
class VulkanTarget(CodegenTarget):
    """Without cooperative matrices, a "warp" is a quad of lanes, and the driver picks the true subgroup size."""

    matrix: Shape | None  # M, N and K of its cooperative matrix for f16 operands and f32 sums
    keeps_subnormals: bool  # it can preserve f16 subnormals; if not, f16 is converted with integer ops

    def requirements(self, has_bf16: bool) -> dict[str, Any]:
        return {"subgroup": self.subgroup, "matrix": self.matrix} if self.matrix else {}

    def operand_type(self, element: str, requested: str | None) -> str:
        """IREE's matrices take no bf16, and f16 would overflow, so bf16 is widened unless the user says otherwise."""
        return "f16" if self.matrix and "f16" in (super().operand_type(element, requested), requested) else "f32"

    def matrix_layout(self, tiling: Tiling, operand: str) -> MatrixLayout | None:
        return MatrixLayout(*self.matrix, tiling.warps) if self.matrix and operand == "f16" else None

    def register_layout(self, tiling: Tiling, operand: str) -> RegisterLayout:
        if unit := self.matrix_layout(tiling, operand):  # adjacent lanes take rows, which padding puts in other banks
            across = self.subgroup // unit.rows
            lane = [(step, 0) for step in _powers(unit.rows)] + [(0, RUN * step) for step in _powers(across)]
            return RegisterLayout(unit.rows, RUN * across, tuple(lane), tiling.warps)
        rows, vec = self.subgroup // QUAD, min(tiling.block_n // QUAD, 4)
        lane = [(0, vec * step) for step in _powers(QUAD)] + [(step, 0) for step in _powers(rows)]
        return RegisterLayout(rows, vec * QUAD, tuple(lane), tiling.warps)

    def shared_layout(self, columns: int, element: str, transposed: bool) -> SharedLayout:
        """A cooperative matrix is loaded from rows at a constant stride, so there can be no swizzle."""
        return SharedLayout(columns * itemsize(element), padding=CHUNK)

    def scratch_bytes(self, tiling: Tiling, operand: str) -> int:
        unit = self.matrix_layout(tiling, operand)
        return scratch_size(unit, min_scratch_width(unit, self.subgroup)) if unit else 0

    def thread(self, kernel: tile.KernelOp) -> Thread:
        return (CooperativeThread if operand_of(kernel) == "f16" else ShaderThread)(self, kernel, self.keeps_subnormals)

    def repair(self, text: str) -> str:
        return repair(text, self.keeps_subnormals)

    def has_room(self, rule: TileRule, max_threads: int) -> bool:
        tiling, operand = rule.tiling, "f16" if rule.itemsize == 2 else "f32"
        key, value = (n * rule.itemsize + CHUNK for n in (rule.head, min(rule.head, tiling.block_dv)))
        pipelines = tiling.shared_bytes(0 if tiling.lhs_in_registers else key, key + value)
        small = pipelines + self.scratch_bytes(tiling, operand) <= self.shared_bytes
        return small and tiling.warps * self.subgroup <= max_threads


def _powers(limit: int) -> list[int]:
    return [1 << bit for bit in range(limit.bit_length() - 1)]


def make_target(
    name: str,
    shared_bytes: int,
    matrix: Shape | None = None,
    subgroup: int = QUAD,
    max_threads: int = PLAIN_THREADS,
    has_f64: bool = True,
    keeps_subnormals: bool = True,
) -> VulkanTarget:
    # IREE knows no Intel chip, so the device is spelled out. A module asks only for the types that it uses.
    features = "spirv:v1.6,cap:Shader" + (",cap:CooperativeMatrixKHR,ext:SPV_KHR_cooperative_matrix" if matrix else "")
    sizes = [subgroup] if matrix else _ANY_SUBGROUP
    device = (
        '#hal.device.target<"vulkan", [#hal.executable.target<"vulkan-spirv", "vulkan-spirv-fb", '
        f'{{iree_codegen.target_info = #iree_gpu.target<arch = "", features = "{features}", wgp = <'
        "compute = fp64|fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8, subgroup = shuffle, "
        f"subgroup_size_choices = {sizes}, max_workgroup_sizes = [{max_threads}, 1, 1], "
        f"max_thread_count_per_workgroup = {max_threads}, max_workgroup_memory_bytes = {shared_bytes}, "
        "max_workgroup_counts = [65535, 65535, 65535]>>}>]> : !hal.device"
    )
    target = VulkanTarget(
        name=name,
        driver="vulkan",
        schedule=Schedule.MULTISTAGE,
        elements=ELEMENTS,
        rules=(matrix_rules(matrix[0], subgroup) if matrix else ()) + plain_rules(subgroup),
        alignment=16,
        head_multiple=16,
        plain_tiling=Tiling(block_m=max(subgroup // QUAD * 2, 4), block_n=32),
        max_bindings=32,  # IREE's limit for a dispatch; the device's own is checked on loading
        has_addresses=False,
        has_f64=has_f64,  # a kernel that uses it is refused on loading by a device without it
        max_constants=32,
        max_buffer_bytes=2**31 - 16,
        max_blocks=65535,
        pins_subgroup=matrix is not None,
        rs_lhs_via_shared=False,
        iree_device=device,
        assembly_suffix=".mlir",
        repair_after="executable-targets",
        subgroup=subgroup,
        shared_bytes=shared_bytes,
        matrix=matrix,
        keeps_subnormals=keeps_subnormals,
    )
    return replace(target, rules=tuple(rule for rule in target.rules if target.has_room(rule, max_threads)))


TARGETS = {
    "intel-xe": make_target("vulkan:intel-xe", 64 * KIB, (8, 8, 16), subgroup=8, max_threads=512, has_f64=False),
    "intel-xe2": make_target("vulkan:intel-xe2", 64 * KIB, (8, 16, 16), subgroup=16, max_threads=512),
    "generic": make_target("vulkan:generic", 32 * KIB, keeps_subnormals=False),
}


def target_for(device: VulkanDevice) -> VulkanTarget:
    """Vulkan does not say which subgroup size a matrix shape needs. Intel's need its smallest."""
    has_f64, keeps = FLOAT64 not in device.lacks, KEEPS_SUBNORMAL_F16 not in device.lacks
    for shape in _SHAPES:
        sizes = [size for size in SUBGROUPS[shape[0]] if size in device.subgroups]
        if shape in device.matrices and sizes:
            return make_target("vulkan", device.shared_bytes, shape, sizes[0], device.max_threads, has_f64, keeps)
    return make_target("vulkan", device.shared_bytes, has_f64=has_f64, keeps_subnormals=keeps)


def present_target() -> VulkanTarget:
    return target_for(find_device())
