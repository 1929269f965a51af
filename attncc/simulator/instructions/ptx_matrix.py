"""mma.sync, ldmatrix and stmatrix (PTX ISA, "Warp Level Matrix Multiply-Accumulate Instructions").

The manual gives every fragment in terms of `groupID`, a lane's number divided by 4, and `threadID_in_group`.
"""

from functools import cache

import numpy as np

from attncc.simulator.program import Step
from attncc.simulator.warp import WarpState
from attncc.testing.scalar_ops import Array

from .fragments import LaneMap
from .ptx import SHARED, TYPES, Instruction, instruction


def _indices(registers: int, packed: int) -> tuple[Array, Array, Array, Array]:
    """For each [lane, element]: the group, the place in the group, the register, and the place in the register."""
    lane, element = np.indices((32, registers * packed))
    return lane >> 2, lane % 4, element // packed, element % packed


@cache
def a_fragment(k: int, packed: int) -> LaneMap:
    """16 x k, with `packed` elements in a register."""
    group, thread, register, part = _indices(k // (2 * packed), packed)
    return LaneMap(group + 8 * (register % 2), (register // 2 * 4 + thread) * packed + part)


@cache
def b_fragment(k: int, packed: int) -> LaneMap:
    """k x 8."""
    group, thread, register, part = _indices(k // (4 * packed), packed)
    return LaneMap((register * 4 + thread) * packed + part, group)


@cache
def accumulator_fragment(n: int) -> LaneMap:
    """16 x n."""
    group, thread, pair, part = _indices(n // 4, 2)
    return LaneMap(group + 8 * (pair % 2), 8 * (pair // 2) + 2 * thread + part)


def operand_values(bits: Array, type: str) -> Array:
    """A tf32 is an f32 whose last 13 bits are ignored."""
    return (bits.view(np.uint32) & 0xFFFFE000 if type == "tf32" else bits).view(TYPES[type])


@instruction(r"mma\.sync\.aligned\.m16n8k(8|16)\.row\.col\.f32\.(f16|bf16)\.\2\.f32")
@instruction(r"mma\.sync\.aligned\.m16n8k(4|8)\.row\.col\.f32\.(tf32)\.tf32\.f32")
def _mma(ins: Instruction, depth: str, type: str) -> Step:
    (d, a, b, c), k, packed = ins.takes(4), int(depth), 4 // TYPES[type].itemsize
    get_a, get_b = ins.read_vector(a, "b32", k // (2 * packed)), ins.read_vector(b, "b32", k // (4 * packed))
    get_c, put, accumulator = ins.read_vector(c, "f32", 4), ins.write_vector(d, "f32", 4), accumulator_fragment(8)

    def multiply(state: WarpState) -> None:
        lanes = state.lanes
        left = a_fragment(k, packed).gather(operand_values(lanes.by_warp(get_a(state)), type))
        right = b_fragment(k, packed).gather(operand_values(lanes.by_warp(get_b(state)), type))
        total = accumulator.scatter(left @ right) + lanes.by_warp(get_c(state))
        put(state, lanes.from_warps(total.astype(np.float32)))
        state.block.launch.statistics.matrix_instructions += len(total)

    return multiply


def _row_owners(state: WarpState, addresses: Array, count: int) -> tuple[Array, Array]:
    """Lanes 8i to 8i + 7 give the addresses of the rows of matrix i. Returns those addresses and their threads."""
    state.lanes.require_whole_warps()
    chosen = state.lanes.threads % 32 < 8 * count
    return addresses[chosen], state.lanes.threads[chosen]


@instruction(rf"ldmatrix\.sync\.aligned(?:\.m8n8)?\.x([124])(\.trans)?(?:\.m8n8)?\.{SHARED}\.b16")
def _load_matrices(ins: Instruction, number: str, transposed: str) -> Step:
    (target, source), count = ins.takes(2), int(number)
    put, address = ins.write_vector(target, "b32", count), ins.address(source)

    def load(state: WarpState) -> None:
        addresses, threads = _row_owners(state, address(state), count)
        data = state.block.load(state.step, True, addresses, 16, 16, threads)
        matrices = data.view(np.uint16).reshape(-1, count, 8, 8)
        # Lane i takes the i-th pair of each matrix.
        pairs = np.ascontiguousarray(matrices.swapaxes(2, 3) if transposed else matrices).view(np.uint32)
        put(state, state.lanes.from_warps(pairs.reshape(-1, count, 32).swapaxes(1, 2)))

    return load


@instruction(rf"stmatrix\.sync\.aligned(?:\.m8n8)?\.x([124])(\.trans)?(?:\.m8n8)?\.{SHARED}\.b16", since=90)
def _store_matrices(ins: Instruction, number: str, transposed: str) -> Step:
    (target, source), count = ins.takes(2), int(number)
    address, get = ins.address(target), ins.read_vector(source, "b32", count)

    def store(state: WarpState) -> None:
        addresses, threads = _row_owners(state, address(state), count)
        matrices = state.lanes.by_warp(get(state)).swapaxes(1, 2).copy().view(np.uint16).reshape(-1, 8, 8)
        rows = np.ascontiguousarray(matrices.swapaxes(1, 2) if transposed else matrices).reshape(-1, 8)
        state.block.store(state.step, True, addresses, rows.view(np.uint8), 16, threads)

    return store
