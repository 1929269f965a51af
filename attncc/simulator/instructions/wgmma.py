"""Hopper's wgmma (PTX ISA, "Asynchronous Warpgroup Level Matrix Multiply-Accumulate Instructions").

Warp w of a warpgroup computes rows 16w to 16w + 15, and holds them as mma.sync would. The product is taken at once;
its registers are `Pending`, and its reads of shared memory unfinished, until a wait covers its commit group.
"""

from functools import lru_cache

import ml_dtypes
import numpy as np

from attncc.simulator.faults import Kind, require
from attncc.simulator.ordering import Via
from attncc.simulator.program import Step
from attncc.simulator.warp import Pending, WarpState
from attncc.testing.scalar_ops import Array

from .ptx import TYPES, Instruction, instruction, settle
from .ptx_matrix import a_fragment, accumulator_fragment, operand_values
from .ptx_tma import swizzle

_SWIZZLE_BYTES = (16, 128, 64, 32)  # by a descriptor's top two bits; a span of 16 bytes is no swizzle
_FP8_SUM_BITS = 13  # after the point
_DESCRIPTOR_FIELDS = 0x3FFF | 0x3FFF << 16 | 0x3FFF << 32 | 7 << 49 | 3 << 62


@lru_cache(maxsize=1024)
def _chunks(descriptor: int, extent: int, transposed: bool) -> Array:
    """Addresses of 16-byte chunks: [extent, 2] if K-major, and [16, extent / 8] if transposed ("canonical layouts")."""
    require(descriptor & ~_DESCRIPTOR_FIELDS == 0, f"the descriptor {descriptor:#018x} sets bits of no field")
    require(descriptor >> 49 & 7 == 0, "a descriptor with a base offset", Kind.UNMODELLED)
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    span = _SWIZZLE_BYTES[descriptor >> 62]
    if not transposed:
        row, chunk = np.indices((extent, 2))
        offsets = row % 8 * span + row // 8 * stride + chunk * (leading if span == 16 else 16)
    else:
        (k, chunk), across = np.indices((16, extent // 8)), span // 16
        along_k, along_extent = (leading, stride) if span == 16 else (stride, leading)
        offsets = k % 8 * span + k // 8 * along_k + chunk % across * 16 + chunk // across * along_extent
    return swizzle(start + offsets, span)


def _same_everywhere(state: WarpState, values: Array, what: str) -> int:
    active = values[state.lanes.index]
    require((active == active[0]).all(), f"{what} differs between the threads of the warpgroup")
    return int(active[0])


def _fetch(state: WarpState, chunks: Array, threads: Array, type: str, transposed: bool) -> Array:
    """The operand as [extent, k]."""
    data = state.block.shared.read(chunks.ravel(), 16, threads[:, None], Via.WGMMA)
    matrix = operand_values(data.reshape(len(chunks), -1), type).astype(np.float64)
    return matrix.T if transposed else matrix


def _left_from_shared(state: WarpState, descriptors: Array, type: str, transposed: bool) -> Array:
    chunks = _chunks(_same_everywhere(state, descriptors, "the descriptor of A"), 64, transposed)
    quarters = np.split(chunks, 4, axis=int(transposed))
    return np.array([_fetch(state, quarters[w % 4], np.array([32 * w]), type, transposed) for w in state.lanes.warps])


def _exponent(x: Array, least: int) -> Array:
    """A zero takes no part in the alignment."""
    return np.where(x == 0, -200, np.maximum(np.frexp(x)[1] - 1, least)).astype(np.int16)


def _coarse_sum(left: Array, right: Array, before: Array, type: str) -> Array:
    """The manual promises only more than half precision for fp8. Khattak and Mikaitis ("Accurate Models of NVIDIA
    Tensor Cores") measured it: all terms are aligned to the largest exponent, and they and their sum are cut off."""
    least = ml_dtypes.finfo(TYPES[type]).minexp
    largest = (_exponent(left, least)[..., None] + _exponent(right, least)).max(-2)
    unit = np.ldexp(1.0, np.maximum(largest, _exponent(before, -126)) - _FP8_SUM_BITS)
    total = (np.trunc(left[..., None] * right / unit[..., None, :]).sum(-2) + np.trunc(before / unit)) * unit
    unit = np.ldexp(1.0, _exponent(total, -126) - _FP8_SUM_BITS)
    return np.trunc(total / unit) * unit


@instruction(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k16\.f32\.(f16|bf16)\.\2", since=90)
@instruction(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k8\.f32\.(tf32)\.tf32", since=90)
@instruction(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k32\.f32\.(e4m3|e5m2)\.\2", since=90)
def _multiply(ins: Instruction, columns: str, type: str) -> Step:
    n, packed, in_registers = int(columns), 4 // TYPES[type].itemsize, ins.operands[1].startswith("{")
    require(n in range(8, 257, 8), f"n is {n}; it must be a multiple of 8, up to 256")
    transposable = 0 if packed != 2 else 1 if in_registers else 2
    d, a, b, keeps, *immediates = ins.takes(6 + transposable)
    scale_a, scale_b, *transposes = map(ins.number, immediates)
    require({scale_a, scale_b} <= {1, -1} and set(transposes) <= {0, 1}, "scales are 1 or -1, and transposes 0 or 1")
    transpose_a, transpose_b = map(bool, [0, 0, *transposes][-2:])
    registers = [ins.register(name, "f32") for name in ins.vector(d, n // 2)]
    require(all(each.spec.dtype == np.float32 for each in registers), "accumulators that are not f32", Kind.UNMODELLED)
    slots, accumulator = [each.slot for each in registers], accumulator_fragment(n)
    ins.written += slots
    get_a = ins.read_vector(a, "b32", 4) if in_registers else ins.read(a, "u64")
    get_b, get_keeps = ins.read(b, "u64"), ins.read(keeps, "pred")

    def multiply(state: WarpState) -> None:
        block, lanes, held = state.block, state.lanes, [state.registers[slot] for slot in slots]
        lanes.require_whole_warps()
        require(block.wgmma_fenced[lanes.warps].all(), "no wgmma.fence since the last wait", Kind.MISSING_FENCE)
        if in_registers:
            left = a_fragment(8 * packed, packed).gather(operand_values(lanes.by_warp(get_a(state)), type))
        else:
            left = _left_from_shared(state, get_a(state), type, transpose_a)
        chunks = _chunks(_same_everywhere(state, get_b(state), "the descriptor of B"), n, transpose_b)
        left, right = left * (scale_a * scale_b), _fetch(state, chunks, 32 * lanes.warps, type, transpose_b).T
        before = np.zeros((len(left), 16, n))
        if _same_everywhere(state, get_keeps(state), "scale-d"):
            values = np.array([x.value if isinstance(x, Pending) else x for x in held]).T
            before = accumulator.gather(lanes.by_warp(values))
        total = accumulator.scatter(_coarse_sum(left, right, before, type) if packed == 4 else left @ right + before)
        groups = block.clocks.now[block.clocks.agent(Via.WGMMA, np.arange(block.warps))]
        for slot, column in zip(slots, lanes.from_warps(total).T.astype(np.float32, order="C"), strict=True):
            state.registers[slot] = Pending(column, groups)
        block.wgmma_count[lanes.warps] += 1
        block.launch.statistics.matrix_instructions += len(lanes.warps)

    return multiply


@instruction(r"wgmma\.fence\.sync\.aligned", since=90)
def _fence(ins: Instruction) -> Step:
    def fence(state: WarpState) -> None:
        state.lanes.require_whole_warps()
        state.block.wgmma_fenced[state.lanes.warps] = True

    return fence


@instruction(r"wgmma\.commit_group\.sync\.aligned", since=90)
def _commit(ins: Instruction) -> Step:
    def commit(state: WarpState) -> None:
        state.lanes.require_whole_warps()
        state.block.clocks.commit(Via.WGMMA, state.lanes.warps)

    return commit


@instruction(r"wgmma\.wait_group\.sync\.aligned", since=90)
def _wait(ins: Instruction) -> Step:
    pending = ins.number(*ins.takes(1))

    def wait(state: WarpState) -> None:
        state.lanes.require_whole_warps()
        state.block.clocks.wait(Via.WGMMA, state.lanes.warps, pending)
        state.block.wgmma_fenced[state.lanes.warps] = False
        settle(state, ins.owned)

    return wait
