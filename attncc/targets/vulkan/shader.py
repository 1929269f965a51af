"""Code generation for any Vulkan device: subgroup shuffles and plain FMAs."""

from __future__ import annotations

import math
from collections.abc import Sequence

from iree.compiler import ir

from attncc.dialects import tile
from attncc.dialects.core.types import vector_type
from attncc.dialects.core.values import Val, apply, emit, pack, unpack, where
from attncc.dialects.gpu import scheduled
from attncc.dialects.gpu.layouts import CHUNK
from attncc.passes.gpu.codegen.fma_matmul import fma_matmul
from attncc.passes.gpu.codegen.fragments import Fragment, is_sub_word
from attncc.passes.gpu.codegen.memory import GlobalMemory, Memory, SharedTile
from attncc.passes.gpu.codegen.target import GpuTarget
from attncc.passes.gpu.codegen.thread import Thread, launch_index
from attncc.passes.support import exact_maths, maths
from attncc.passes.support.narrow_floats import narrow_bits, widen_bits

from .memory import CHUNK_TYPE, BufferMemory, WorkgroupMemory, allocate_shared

LOG2_E = math.log2(math.e)


def _exp2(x: Val) -> Val:
    """GLSL's exp2 is accurate to 3 + 2|x| ulp, but undefined for infinities."""
    return where(x < -126.0, 0.0, apply("spirv.GL.Exp2", x))


class ShaderThread(Thread):
    fuses_fma = False

    def __init__(self, target: GpuTarget, kernel: tile.KernelOp, keeps_subnormals: bool) -> None:
        super().__init__(target, kernel)
        self.keeps_subnormals = keeps_subnormals
        # Vulkan does not say which invocations share a subgroup, so threads are numbered by their subgroups.
        self.id = launch_index("gpu.subgroup_id") * launch_index("gpu.subgroup_size") + launch_index("gpu.lane_id")
        self.lane, self.warp = self.id % target.subgroup, self.id // target.subgroup
        self.pipelines = allocate_shared(self.shared_bytes // CHUNK, CHUNK_TYPE)

    def global_memory(self, tensor: tile.TensorOp) -> GlobalMemory:
        return BufferMemory(tensor.name, tensor.written)

    def shared_memory(self, pipeline: scheduled.PipelineOp) -> Memory:
        return WorkgroupMemory(self.pipelines, pipeline.offset)

    def elementwise(self, operation: ir.Operation, inputs: Sequence[Val]) -> Val:
        """GLSL's functions are inaccurate (sin is good to 2^-11, and only near 0), so most are expanded inline."""
        name, x = operation.name, inputs[-1]
        if name in ("arith.maxnumf", "arith.minnumf"):
            return apply("spirv.GL.NMax" if name == "arith.maxnumf" else "spirv.GL.NMin", *inputs)
        if x.element == "f32":
            if name == "math.exp2":
                return _exp2(x)
            if name == "math.powf":  # many devices have no f64
                return maths.powf(inputs[0], x, wide="f32")
            if name == "math.tanh" and is_sub_word(self.operand):  # its error is below that of rounding P
                return self._quick_tanh(x)
        if expansion := maths.EXPANSIONS.get(name):
            return expansion(*inputs)
        return super().elementwise(operation, inputs)

    def correctly_rounded(self, operation: ir.Operation, inputs: Sequence[Val]) -> Val:
        """Vulkan's division is good to 2.5 ulp, and its square root to less."""
        return exact_maths.divide(*inputs) if operation.name == "arith.divf" else exact_maths.sqrt(inputs[0])

    def _quick_tanh(self, x: Val) -> Val:
        """Near 0 the formula cancels, and a large softcap would magnify the error, so it uses the series there."""
        size = apply("math.absf", x)
        decay = _exp2(size * (-2 * LOG2_E))
        far = (1.0 - decay) / (1.0 + decay)
        return where(size < 2.0**-6, x - x * x * x * (1 / 3), where(x < 0.0, -far, far))

    def row_max_step(self, x: Val, y: Val) -> Val:
        return apply("spirv.GL.NMax", x, y)

    def narrow(self, low: Val, high: Val, element: str) -> Val:
        if element != "f16":
            return super().narrow(low, high, element)
        if not self.keeps_subnormals:
            return narrow_bits(low, "f16") | narrow_bits(high, "f16") << 16
        return unpack(emit("vector.bitcast", [pack([low, high]).to("f16")], [vector_type(1, "i32")])[0])[0]

    def widen(self, word: Val, element: str) -> list[Val]:
        if element != "f16":
            return super().widen(word, element)
        if not self.keeps_subnormals:
            return [widen_bits(half, "f16") for half in (word & 0xFFFF, word >> 16)]
        return unpack(emit("vector.bitcast", [pack([word])], [vector_type(2, "f16")])[0].to("f32"))

    def matmul(
        self, op: tile.MatmulBase, lhs: Fragment | SharedTile, rhs: SharedTile, addend: Fragment | None
    ) -> Fragment:
        return fma_matmul(self, op, lhs, rhs, addend)
