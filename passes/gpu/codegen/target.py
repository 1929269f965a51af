"""What GPU passes may ask of a target: its limits, capabilities and layouts."""

from __future__ import annotations

from dataclasses import dataclass

from attncc.core.dtypes import FROM_MLIR
from attncc.dialects import tile
from attncc.dialects.core.types import itemsize
from attncc.dialects.gpu.layouts import DqLayout, MatrixLayout, RegisterLayout, SharedLayout
from attncc.passes.target import Schedule, Target, Tiling

from .fragments import is_fp8

FP8 = ("f8E4M3FN", "f8E5M2")
ELEMENTS = ("f32", "f16", "bf16", *FP8)
COPY_VEC = 8  # columns that a lane of a copy holds together: 16 bytes of a 16-bit type


@dataclass(frozen=True, kw_only=True)
class GpuTarget(Target):
    subgroup: int  # lanes in a warp
    sums_exactly: bool = True
    max_blocks: int = 2**31 - 1  # in a launch; blocks loop over any more programs than this
    fp8_operands: tuple[str, ...] = ()  # fp8 types that its MMA takes natively
    rs_lhs_via_shared: bool = True  # a left operand in registers (RS) is loaded through shared memory
    bias_tiles_via_shared: bool = True  # tiles that a mod loads (a bias, say) go through shared memory if they fit
    transposed_via_shared: bool = False  # and so do column-major ones
    prefetches_bias: bool = False  # a mod's tile that is loaded directly is requested at the start of a step
    overlaps_launches: bool = False  # programmatic dependent launch: a kernel starts before the previous one ends

    def operand_type(self, element: str, requested: str | None) -> str:
        """The MMA's operand type, which never rounds P more than the user allows. f16 holds every fp8 exactly."""
        if requested in ("f32", "tf32"):
            return "f32"
        if is_fp8(element):
            return element if element in self.fp8_operands and requested in (None, FROM_MLIR[element]) else "f16"
        return "f16" if requested == "f16" else "bf16" if (element, requested) == ("f32", "bf16") else element

    def schedule_for(self, operand: str) -> Schedule:
        """For a kernel whose matmuls take `operand`."""
        return self.schedule

    def register_layout(self, tiling: Tiling, operand: str) -> RegisterLayout:
        """The layout of a matmul's result, which must also serve as the left operand of the next."""
        raise NotImplementedError

    def plain_layout(self, tiling: Tiling) -> RegisterLayout:
        """For a kernel without matmuls."""
        return self.register_layout(tiling, "f32")

    def copy_tiling(self, width: int) -> Tiling:
        """One access by a warp covers as much of a row as it can, and at least 32 columns."""
        lanes = min(max(1 << (-(-width // COPY_VEC) - 1).bit_length(), 4), self.subgroup // 2)
        return Tiling(self.subgroup // lanes, lanes * COPY_VEC, row_major=True)

    def copy_layout(self, tiling: Tiling) -> RegisterLayout:
        """For a tiling from `copy_tiling`."""
        across = [(0, COPY_VEC << bit) for bit in range((tiling.block_n // COPY_VEC).bit_length() - 1)]
        down = [(1 << bit, 0) for bit in range(tiling.block_m.bit_length() - 1)]
        return RegisterLayout(tiling.block_m, tiling.block_n, (*across, *down), tiling.warps)

    def dq_layout(self, tiling: Tiling, shape: tuple[int, ...]) -> DqLayout | None:
        """The layout of the dQ MMA's result, or None if the target has no dQ MMA of this shape."""
        return None

    def has_dq_mma(self, tiling: Tiling, head: int) -> bool:
        return self.dq_layout(tiling, (tiling.block_n, head)) is not None

    def matrix_layout(self, tiling: Tiling, operand: str) -> MatrixLayout | None:
        """The layout of matmul operands and results, if the MMA's own is opaque (cooperative matrices)."""
        return None

    def shared_bytes_for(self, tiling: Tiling) -> int:
        """The part of `shared_bytes` that one block gets when several share a multiprocessor."""
        return self.shared_bytes

    def scratch_bytes(self, tiling: Tiling, operand: str) -> int:
        """The part of `shared_bytes` that is not for pipelines, such as the epilogue's buffers."""
        return 0

    def shared_layout(self, columns: int, element: str, transposed: bool) -> SharedLayout:
        """`transposed` means K-major (Q, K, a bias). It is false only for an MN-major B operand (V in PV)."""
        return SharedLayout.widest_swizzle(columns * itemsize(element))


def operand_of(kernel: tile.KernelOp) -> str:
    """The element type that the kernel's matmuls take."""
    products = tile.MatmulBase.all_in(kernel.body)
    return products[0].rhs.element if products else "f32"
